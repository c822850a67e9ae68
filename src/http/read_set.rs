//! What an answer was built from, and so which changes outdate it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut};
use tokio::time::Instant;

use super::Subject;
use crate::config::Share;

/// An answer that is built from more services keeps only its `ttl`.
const MAX_SERVICES: usize = 32;
/// With more, a read widens to every caller, or to every name.
const MAX_CALLERS: usize = 8;
const MAX_NAMES: usize = 64;
/// Beyond this, a set travels as one of whole services.
const MAX_ENCODED_BYTES: usize = 3 << 10;
const MAX_STRAY_AGES: usize = 256;
const NEVER: u32 = u32::MAX;

/// Names one message about a service's changes. It is Redis's time in microseconds, so no stamp
/// comes twice, even from a Redis that has lost its data or failed over.
pub type ChangeStamp = u64;

/// What a caller's sidecar asks of the provider's, along with a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadsQuery {
    /// What is this answer built from? It will go to the audience `share`.
    Read { share: Share, is_observed: bool },
    /// Will this write be announced?
    Write,
    /// Build this answer past every cache.
    Verify,
}

/// What was read of one service. No change up to `stamp` is missing from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceRead {
    pub service: Arc<str>,
    pub stamp: ChangeStamp,
    pub callers: Vec<Subject>,
    /// Paths, trees and groups.
    pub names: Vec<Subject>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReadSet {
    pub reads: Vec<ServiceRead>,
    /// The last time at which all of it was known to be current.
    pub verified: Instant,
    /// From then on, a part of it may change with no message to say so.
    pub expires: Option<Instant>,
    /// A part of it is from a route with only a `ttl`, and so may rightly be stale until then.
    pub has_plain_part: bool,
}

/// The provider's reply to a `ReadsQuery`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReturnedReads {
    /// Absent unless that sidecar is announcing its service's writes.
    pub own: Option<ServiceRead>,
    pub below: ReadSet,
}

/// Unites the read sets of the calls that one request makes.
pub struct ReadCollector {
    set: ReadSet,
    open_calls: usize,
}

/// The calls that have named no scope, each of which may have been made for any that was open.
#[derive(Default)]
pub struct StrayCalls {
    /// Of their beginnings and ends.
    count: u64,
    /// The count at which an answer came, and its `verified`. Both rise, since an older answer
    /// replaces the newer ones before it.
    oldest: VecDeque<(u64, Instant)>,
}

impl StrayCalls {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn begin_call(&mut self) {
        self.count += 1;
    }

    pub fn end_call(&mut self, set: Option<&ReadSet>) {
        let Some(&ReadSet { verified, .. }) = set else { return };
        self.count += 1;
        self.oldest.truncate(self.oldest.partition_point(|own| own.1 < verified));
        self.oldest.push_back((self.count, verified));
        if self.oldest.len() > MAX_STRAY_AGES
            && let Some((_, first)) = self.oldest.pop_front()
        {
            self.oldest[0].1 = first;
        }
    }

    /// Counts those since `count` against an answer, and says whether there were any. Their age
    /// counts too, or the `ttl`s of a chain of such apps would add up.
    pub fn charge(&self, count: u64, reads: &mut ReadCollector) -> bool {
        if let Some((_, verified)) = self.oldest.iter().find(|own| own.0 > count) {
            reads.set.verified = reads.set.verified.min(*verified);
        }
        self.count != count
    }
}

impl ServiceRead {
    pub fn subjects(&self) -> impl Iterator<Item = Subject> {
        self.callers.iter().chain(&self.names).copied()
    }

    pub fn add(&mut self, callers: &[Subject], names: impl IntoIterator<Item = Subject>) {
        self.callers.extend(callers);
        self.names.extend(names);
        self.limit(MAX_CALLERS, MAX_NAMES);
    }

    fn limit(&mut self, callers: usize, names: usize) {
        for (list, most, widest) in [
            (&mut self.callers, callers, &[Subject::ANY_CUSTOMER, Subject::ANY_USER][..]),
            (&mut self.names, names, &[Subject::ANY_NAME]),
        ] {
            list.sort_unstable();
            list.dedup();
            if list.len() > most || widest.iter().all(|one| list.contains(one)) {
                *list = widest.to_vec();
            }
        }
    }

    fn encode(&self, output: &mut Vec<u8>) -> Option<()> {
        output.put_u8(self.service.len().try_into().ok()?);
        output.put_slice(self.service.as_bytes());
        output.put_u64(self.stamp);
        for list in [&self.callers, &self.names] {
            output.put_u8(list.len().try_into().ok()?);
            output.extend(list.iter().flat_map(|subject| subject.0.to_be_bytes()));
        }
        Some(())
    }

    fn decode(input: &mut &[u8]) -> Option<Self> {
        let length = input.try_get_u8().ok()?.into();
        let service = str::from_utf8(input.split_off(..length)?).ok()?.into();
        let stamp = input.try_get_u64().ok()?;
        let mut list = || -> Option<Vec<_>> {
            (0..input.try_get_u8().ok()?).map(|_| input.try_get_u64().ok().map(Subject)).collect()
        };
        Some(Self { service, stamp, callers: list()?, names: list()? })
    }
}

impl ReadSet {
    pub fn empty(now: Instant) -> Self {
        Self { reads: Vec::new(), verified: now, expires: None, has_plain_part: false }
    }

    /// That of an answer which only its route's `ttl` keeps.
    pub fn plain(expires: Instant, now: Instant) -> Self {
        Self { expires: Some(expires), has_plain_part: true, ..Self::empty(now) }
    }

    pub fn expire_by(&mut self, at: Instant) {
        self.expires = Some(self.expires.map_or(at, |own| own.min(at)));
    }

    /// Something was read that no message will be about, so only `ttl` is left.
    pub fn spoil(&mut self) {
        self.expire_by(self.verified);
    }

    pub fn merge(&mut self, other: &Self) {
        self.verified = self.verified.min(other.verified);
        self.has_plain_part |= other.has_plain_part;
        other.expires.inspect(|at| self.expire_by(*at));
        other.reads.iter().for_each(|read| self.add(read));
    }

    pub fn add(&mut self, read: &ServiceRead) {
        let is_full = self.reads.len() >= MAX_SERVICES;
        match self.reads.iter_mut().find(|own| own.service == read.service) {
            Some(own) => {
                own.stamp = own.stamp.min(read.stamp);
                own.add(&read.callers, read.names.iter().copied());
            }
            None if is_full => self.spoil(),
            None => self.reads.push(read.clone()),
        }
    }
}

impl ReturnedReads {
    /// Its times count from the request's arrival. The caller counts them from when it sent the
    /// request, which is earlier, so no clocks are compared and each errs on the safe side.
    pub fn encode(mut self, arrived: Instant, output: &mut Vec<u8>) -> Option<()> {
        let start = output.len();
        self.write(arrived, output)?;
        if output.len() - start > MAX_ENCODED_BYTES {
            self.own.iter_mut().chain(&mut self.below.reads).for_each(|read| read.limit(0, 0));
            output.truncate(start);
            self.write(arrived, output)?;
        }
        Some(())
    }

    fn write(&self, arrived: Instant, output: &mut Vec<u8>) -> Option<()> {
        let millis = |span: Duration| span.as_millis().try_into().unwrap_or(NEVER - 1);
        let ReadSet { reads, verified, expires, has_plain_part } = &self.below;
        output.put_u32(millis(arrived.saturating_duration_since(*verified)).saturating_add(1));
        output.put_u32(expires.map_or(NEVER, |at| millis(at.saturating_duration_since(arrived))));
        output.put_u8(u8::from(self.own.is_some()) | u8::from(*has_plain_part) << 1);
        self.own.iter().chain(reads).try_for_each(|read| read.encode(output))
    }

    pub fn decode(mut input: &[u8], sent: Instant) -> Option<Self> {
        let (age, lasts) = (input.try_get_u32().ok()?, input.try_get_u32().ok()?);
        let span = |millis: u32| Duration::from_millis(millis.into());
        let mut below = ReadSet::empty(sent.checked_sub(span(age))?);
        below.expires = (lasts != NEVER).then(|| sent + span(lasts));
        let flags = input.try_get_u8().ok()?;
        below.has_plain_part = flags & 2 != 0;
        let own = if flags & 1 != 0 { Some(ServiceRead::decode(&mut input)?) } else { None };
        while !input.is_empty() {
            below.add(&ServiceRead::decode(&mut input)?);
        }
        Some(Self { own, below })
    }
}

impl ReadCollector {
    pub fn new(arrived: Instant) -> Self {
        Self { set: ReadSet::empty(arrived), open_calls: 0 }
    }

    pub fn begin_call(&mut self) {
        self.open_calls += 1;
    }

    /// A call has no set if it wrote, failed, was not cached or got a stale answer.
    pub fn end_call(&mut self, set: Option<&ReadSet>) {
        self.open_calls = self.open_calls.saturating_sub(1);
        match set {
            Some(set) => self.set.merge(set),
            None => self.spoil(),
        }
    }

    pub fn spoil(&mut self) {
        self.set.spoil();
    }

    /// `is_whole` says that the answer has ended, and that no call can have gone unseen.
    pub fn finish(mut self, is_whole: bool) -> ReadSet {
        // An app that has given up on a call has answered without it.
        if !is_whole || self.open_calls > 0 {
            self.spoil();
        }
        self.set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn read(service: &str, stamp: ChangeStamp, names: std::ops::Range<u64>) -> ServiceRead {
        let (callers, names) = (vec![Subject(7), Subject(8)], names.map(Subject).collect());
        ServiceRead { service: service.into(), stamp, callers, names }
    }

    fn returned(set: ReadSet, arrived: Instant, asked: Instant) -> ReadSet {
        let mut bytes = Vec::new();
        ReturnedReads { own: None, below: set }.encode(arrived, &mut bytes).unwrap();
        assert!(bytes.len() <= MAX_ENCODED_BYTES);
        ReturnedReads::decode(&bytes, asked).unwrap().below
    }

    #[test]
    fn many_names_widen_to_any_and_the_callers_and_the_oldest_stamp_stay() {
        let mut set = ReadSet::empty(Instant::now());
        (10..80).for_each(|id| set.add(&read("users", 100 - id, id..id + 1)));
        assert_eq!(set.reads, [read("users", 21, 3..4)]);
        assert_eq!(set.expires, None);
    }

    #[test]
    fn a_large_set_travels_as_whole_services_and_one_service_more_leaves_the_ttl() {
        let now = Instant::now();
        let mut set = ReadSet::empty(now);
        (0..MAX_SERVICES).for_each(|id| set.add(&read(&id.to_string(), 1, 10..30)));
        let far = returned(set.clone(), now, now);
        assert_eq!((far.reads.len(), far.expires), (MAX_SERVICES, None));
        assert!(far.reads.iter().all(|read| read.subjects().eq([1, 2, 3].map(Subject))));

        set.add(&read("more", 1, 0..0));
        assert_eq!(set.expires, Some(now));
    }

    #[test]
    fn times_never_grow_on_the_way() {
        let (asked, arrived) = (Instant::now(), Instant::now() + 100 * SECOND);
        let mut set = ReadSet::empty(arrived - 3 * SECOND);
        set.expire_by(arrived + 5 * SECOND);
        let far = returned(set, arrived, asked);
        assert!((asked - 4 * SECOND..=asked - 3 * SECOND).contains(&far.verified));
        assert_eq!(far.expires, Some(asked + 5 * SECOND));
    }

    #[test]
    fn the_first_format_is_read() {
        let now = Instant::now();
        let bytes = [
            &[0, 0, 0, 0, 255, 255, 255, 255, 1, 1, b'a'][..],
            &9_u64.to_be_bytes(),
            &[2],
            &7_u64.to_be_bytes(),
            &8_u64.to_be_bytes(),
            &[0],
        ];
        let expected = ReturnedReads { own: Some(read("a", 9, 0..0)), below: ReadSet::empty(now) };
        assert_eq!(ReturnedReads::decode(&bytes.concat(), now), Some(expected));
    }
}
