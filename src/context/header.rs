//! The `nearside-context` header: a list of sealed entries, the marks first, then the facts, and
//! last a cache's query, the reply to it, or whose request the app is shown it for.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::carried::Carried;
use super::fact::{Fact, WallTime, wall_time};
use super::marks::WriteMarks;
use super::message::ContextOrigin;
use super::seal::{EntryError, Keyring};
use super::state::{ScopeState, SealedFact};
use crate::config::{self, Share};
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::http::{ReadsQuery, ReturnedReads, coding};
use crate::telemetry::{Counter, METRICS};

/// The first byte of an entry's plain text.
const MARKS: u8 = b'M';
const FACT: u8 = b'F';
/// A fact in zlib's format. A sidecar that does not know it ignores the entry.
const PACKED_FACT: u8 = b'Z';
const ORIGIN: u8 = b'O';
const QUERY: u8 = b'Q';
const READS: u8 = b'R';
/// What follows `QUERY` is a place in this list.
const QUERIES: [ReadsQuery; 10] = {
    const fn read(share: Share, is_observed: bool) -> ReadsQuery {
        ReadsQuery::Read { share, is_observed }
    }
    [
        ReadsQuery::Write,
        ReadsQuery::Verify,
        read(Share::Exact, false),
        read(Share::User, false),
        read(Share::Customer, false),
        read(Share::Everyone, false),
        read(Share::Exact, true),
        read(Share::User, true),
        read(Share::Customer, true),
        read(Share::Everyone, true),
    ]
};
/// Bounds the work that one message can ask for.
const MAX_ENTRIES_READ: usize = 256;
const MAX_BYTES_READ: usize = 512 << 10;

pub struct Codec {
    keyring: Keyring,
    max_bytes: usize,
    /// The first entry of a header with no writes to report. It proves that a sidecar sent the
    /// header.
    no_marks: Option<Bytes>,
    ignored: [Arc<Counter>; EntryError::NAMES.len()],
}

enum HeaderEntry {
    Marks(WriteMarks),
    Fact(Fact),
    Query(ReadsQuery),
    Reads(Bytes),
    Origin(Box<ContextOrigin>),
}

/// What a header held besides the state of a scope.
#[derive(Default)]
pub struct ReceivedContext {
    /// Another sidecar has sent its scope.
    pub has_marks: bool,
    pub query: Option<ReadsQuery>,
    /// Encoded `ReturnedReads`.
    pub reads: Option<Bytes>,
    pub origin: Option<Box<ContextOrigin>>,
    /// When the earliest of its facts was given.
    pub oldest_fact: Option<WallTime>,
}

impl Codec {
    pub fn new(config: &config::Context) -> Self {
        let keyring = Keyring::new(config.keys.iter().map(|key| key.secret.bytes()));
        Self {
            no_marks: keyring.seal(&[MARKS]),
            keyring,
            max_bytes: config.max_header.bytes(),
            ignored: EntryError::NAMES
                .map(|reason| METRICS.context_ignored.series(&[("reason", reason)])),
        }
    }

    pub fn read_into(&self, state: &mut ScopeState, headers: &HeaderMap) -> ReceivedContext {
        let mut received = ReceivedContext::default();
        if !fields::has(headers, &NEARSIDE_CONTEXT) {
            return received;
        }
        let now = wall_time();
        let mut facts: SmallVec<[SealedFact; 2]> = SmallVec::new();
        let mut size = 0;
        for sealed in fields::members(headers, &NEARSIDE_CONTEXT).take(MAX_ENTRIES_READ) {
            if size > MAX_BYTES_READ {
                break;
            }
            match self.open(sealed, now) {
                Ok(HeaderEntry::Marks(marks)) => {
                    state.marks.merge(&marks);
                    received.has_marks = true;
                }
                Ok(HeaderEntry::Fact(fact)) => {
                    size += fact.answer.size();
                    facts.push(SealedFact { fact, sealed: Some(Bytes::copy_from_slice(sealed)) });
                }
                Ok(HeaderEntry::Query(query)) => received.query = Some(query),
                Ok(HeaderEntry::Reads(reads)) => received.reads = Some(reads),
                Ok(HeaderEntry::Origin(origin)) => received.origin = Some(origin),
                Err(error) => _ = self.ignored[error as usize].inc(),
            }
        }
        received.oldest_fact = facts.iter().map(|known| known.fact.born).min();
        // A fact does not say what it was built from.
        if let Some(reads) = state.reads.as_mut().filter(|_| !facts.is_empty()) {
            reads.spoil();
        }
        // After all the marks, which decide whether a fact still holds.
        for known in facts.into_iter().rev() {
            state.learn(known, now);
        }
        received
    }

    pub fn write(&self, state: &ScopeState) -> Option<HeaderValue> {
        let (header, left_out) = self.join(state, self.max_bytes)?;
        METRICS.context_left_out.inc_by(left_out);
        header.try_into().ok()
    }

    pub fn write_for_app(&self, state: &ScopeState, origin: Option<&[u8]>) -> Option<HeaderValue> {
        let (mut header, _) =
            self.join(state, self.max_bytes.saturating_sub(origin.map_or(0, |own| own.len() + 1)))?;
        if let Some(origin) = origin {
            header.push(b',');
            header.extend_from_slice(origin);
        }
        header.try_into().ok()
    }

    /// Whole facts that do not fit are left out, the oldest first, and counted.
    fn join(&self, state: &ScopeState, max_bytes: usize) -> Option<(Vec<u8>, u64)> {
        let (mut header, mut left_out) = (self.seal_marks(&state.marks)?.to_vec(), 0);
        for SealedFact { sealed, .. } in state.current(wall_time()) {
            let room = max_bytes.saturating_sub(header.len());
            if let Some(sealed) = sealed.as_ref().filter(|sealed| sealed.len() < room) {
                header.push(b',');
                header.extend_from_slice(sealed);
            } else {
                left_out += 1;
            }
        }
        Some((header, left_out))
    }

    pub fn write_marks(&self, marks: &WriteMarks) -> Option<HeaderValue> {
        let marks = Some(marks).filter(|marks| !marks.is_empty())?;
        HeaderValue::from_maybe_shared(self.seal_marks(marks)?).ok()
    }

    pub fn seal_fact(&self, fact: Fact) -> Option<SealedFact> {
        let mut plain = Vec::with_capacity(128 + fact.answer.size());
        plain.push(FACT);
        fact.encode(&mut plain)?;
        let room = self.max_bytes.saturating_sub(self.no_marks.as_ref()?.len());
        let fitting = |plain: &[u8]| {
            (plain.len() < room).then(|| self.keyring.seal(plain))?.filter(|own| own.len() < room)
        };
        // Only when it must be, since that costs CPU, and an older sidecar cannot read it.
        let packed = || fitting(&[&[PACKED_FACT], &coding::deflate(&plain[1..])?[..]].concat());
        Some(SealedFact { sealed: fitting(&plain).or_else(packed), fact })
    }

    /// `None` if it would take most of the header.
    pub fn seal_origin(&self, carried: &Carried) -> Option<Bytes> {
        let mut plain = vec![ORIGIN];
        ContextOrigin::encode(wall_time(), carried, &mut plain)?;
        self.keyring.seal(&plain).filter(|own| own.len() < self.max_bytes / 2)
    }

    pub fn seal_query(&self, query: ReadsQuery) -> Option<Bytes> {
        let place = QUERIES.iter().position(|own| *own == query)?;
        self.keyring.seal(&[QUERY, place.try_into().ok()?])
    }

    pub fn seal_reads(&self, returned: ReturnedReads, arrived: Instant) -> Option<Bytes> {
        let mut plain = vec![READS];
        returned.encode(arrived, &mut plain)?;
        self.keyring.seal(&plain)
    }

    fn seal_marks(&self, marks: &WriteMarks) -> Option<Bytes> {
        if marks.is_empty() {
            return self.no_marks.clone();
        }
        let mut plain = vec![MARKS];
        marks.encode(&mut plain);
        self.keyring.seal(&plain)
    }

    fn open(&self, sealed: &[u8], now: WallTime) -> Result<HeaderEntry, EntryError> {
        let plain = self.keyring.open(sealed)?;
        let live = |encoded: Option<Bytes>| match encoded.and_then(Fact::decode) {
            Some(fact) if fact.is_live(now) => Ok(HeaderEntry::Fact(fact)),
            Some(_) => Err(EntryError::Expired),
            None => Err(EntryError::Malformed),
        };
        match plain.first() {
            Some(&MARKS) => {
                WriteMarks::decode(&plain[1..]).map(HeaderEntry::Marks).ok_or(EntryError::Malformed)
            }
            Some(&FACT) => live(Some(plain.slice(1..))),
            Some(&PACKED_FACT) => live(coding::decode(b"deflate", &plain[1..]).map(Bytes::from)),
            Some(&QUERY) => {
                let query = plain.get(1).and_then(|&place| QUERIES.get(usize::from(place)));
                query.copied().map(HeaderEntry::Query).ok_or(EntryError::UnknownVersion)
            }
            Some(&ORIGIN) => ContextOrigin::decode(plain.slice(1..), sealed)
                .map(|origin| HeaderEntry::Origin(Box::new(origin)))
                .ok_or(EntryError::Malformed),
            Some(&READS) => Ok(HeaderEntry::Reads(plain.slice(1..))),
            _ => Err(EntryError::UnknownVersion),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Secret, Share, Variables};
    use crate::http::{Body, Destination, Request, Route, Sharing};

    fn codec() -> Codec {
        let mut config: config::Context =
            config::settings(&serde_json::json!({ "keys": [{}] }), Variables::Literal).unwrap();
        config.keys.0[0].secret = Secret::new(include_bytes!("../../tests/fixtures/v1/mesh.key"));
        Codec::new(&config)
    }

    #[test]
    fn a_header_that_version_1_sealed_still_opens_and_answers_the_same_lookup() {
        const JUST_AFTER_SEALING: WallTime = 1_798_221_223_855;
        let entries = include_str!("../../tests/fixtures/v1/context.txt").split(',');
        let opened: Vec<_> = entries
            .map(|entry| codec().open(entry.trim().as_bytes(), JUST_AFTER_SEALING).ok())
            .collect();

        let [Some(HeaderEntry::Marks(_)), Some(HeaderEntry::Fact(fact))] = &opened[..] else {
            panic!("it did not open")
        };
        let lookup = http::Request::get("/customers/42")
            .header("host", "customers")
            .header("x-customer-id", "acme");
        let mut lookup = Request::new(lookup.body(Body::Empty).unwrap());
        let route = Route { service: "customers".into(), ..Route::default() };
        lookup.set_route(&Arc::new(route), Destination::Endpoints);
        assert_eq!(
            fact.key,
            Sharing::new(Share::Exact, &crate::config::Route::default()).key(&lookup).digest
        );
        assert_eq!(fact.answer.body, r#"{"id":42}"#);
    }

    #[test]
    fn the_entries_that_came_with_version_0_2_still_open() {
        const JUST_AFTER_SEALING: WallTime = 1_798_677_482_000;
        let entries = include_str!("../../tests/fixtures/0.2.0/context.txt").split(',');
        let open = |entry: &str| codec().open(entry.trim().as_bytes(), JUST_AFTER_SEALING).ok();
        let opened: Vec<_> = entries.filter_map(open).collect();

        let [
            HeaderEntry::Fact(packed),
            HeaderEntry::Origin(origin),
            HeaderEntry::Query(query),
            HeaderEntry::Reads(reads),
        ] = &opened[..]
        else {
            panic!("they did not open")
        };
        assert_eq!(packed.answer.body.len(), 9008);
        assert_eq!(
            origin.carried.complete(crate::http::Caller::default()).customer.unwrap(),
            "acme"
        );
        assert_eq!(*query, ReadsQuery::Read { share: Share::Customer, is_observed: false });
        let reads = crate::http::ReturnedReads::decode(reads, tokio::time::Instant::now()).unwrap();
        assert_eq!(&*reads.own.unwrap().service, "deals");
    }
}
