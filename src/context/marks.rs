//! Which services a request has written to.
//!
//! Each write draws a new random stamp, and a fact records the stamp under which it was fetched.
//! So whether a fact predates a write is a test of equality, with no clocks to compare.

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

/// Further marks collapse into a write to every service, so that they always fit in the header.
const MAX_MARKS: usize = 16;

/// A digest of a service's name, the same in every sidecar.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceId(pub(super) u64);

impl ServiceId {
    pub(super) const ANY: Self = Self(0);

    pub fn of(name: &str) -> Self {
        Self((&blake3::hash(name.as_bytes()).as_bytes()[..]).get_u64())
    }
}

pub type WriteStamp = u64;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WriteMarks(SmallVec<[(ServiceId, WriteStamp); 2]>);

impl WriteMarks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if the service has not been written to.
    pub fn of(&self, service: ServiceId) -> Option<WriteStamp> {
        let relevant =
            self.0.iter().filter(|(marked, _)| [service, ServiceId::ANY].contains(marked));
        relevant.map(|&(_, stamp)| stamp).reduce(|a, b| a ^ b)
    }

    /// The stamp for an answer of `service`. One that `reads_others` may have been built from any
    /// service's data, so its stamp covers every write.
    pub fn stamp(&self, service: ServiceId, reads_others: bool) -> Option<WriteStamp> {
        if reads_others {
            self.0.iter().map(|&(_, stamp)| stamp).reduce(|a, b| a ^ b)
        } else {
            self.of(service)
        }
    }

    /// Whether a fact with this stamp was fetched after the last write to its own service.
    pub fn allow(&self, service: ServiceId, stamp: Option<WriteStamp>) -> bool {
        [false, true].into_iter().any(|reads_others| stamp == self.stamp(service, reads_others))
    }

    pub fn write(&mut self, service: ServiceId) {
        self.learn(service, rand::random());
    }

    pub fn changed_since(&self, earlier: &Self) -> impl Iterator<Item = ServiceId> {
        self.0.iter().filter(|mark| !earlier.0.contains(mark)).map(|&(service, _)| service)
    }

    pub fn merge(&mut self, other: &Self) {
        for &(service, stamp) in &other.0 {
            self.learn(service, stamp);
        }
    }

    fn learn(&mut self, service: ServiceId, stamp: WriteStamp) {
        let is_full = self.0.len() >= MAX_MARKS;
        match self.0.iter_mut().find(|(marked, _)| *marked == service) {
            Some((_, known)) if *known == stamp => {}
            // The order of the two writes is unknown, so a new stamp invalidates the facts of both.
            Some((_, known)) => *known = rand::random(),
            None if is_full => self.0 = [(ServiceId::ANY, rand::random())].into_iter().collect(),
            None => self.0.push((service, stamp)),
        }
    }

    pub fn encode(&self, output: &mut Vec<u8>) {
        for (service, stamp) in &self.0 {
            output.put_u64(service.0);
            output.put_u64(*stamp);
        }
    }

    pub fn decode(mut input: &[u8]) -> Option<Self> {
        let mut marks = Self::default();
        while !input.is_empty() {
            marks.learn(ServiceId(input.try_get_u64().ok()?), input.try_get_u64().ok()?);
        }
        Some(marks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hearing_of_a_known_write_changes_nothing_and_of_another_outdates_both() {
        let (users, mut here) = (ServiceId::of("users"), WriteMarks::default());
        here.write(users);
        let (first, mut below) = (here.of(users), here.clone());
        here.merge(&below);
        assert_eq!(here.of(users), first);

        below.write(users);
        here.merge(&below);
        assert!(![None, first, below.of(users)].contains(&here.of(users)));
        assert_eq!(here.of(ServiceId::of("deals")), None);
    }

    #[test]
    fn too_many_marks_become_one_for_every_service() {
        let mut marks = WriteMarks::default();
        for number in 0..100 {
            marks.write(ServiceId::of(&number.to_string()));
        }
        assert!(marks.0.len() <= MAX_MARKS);
        assert!((0..=100).all(|number| marks.of(ServiceId::of(&number.to_string())).is_some()));
    }
}
