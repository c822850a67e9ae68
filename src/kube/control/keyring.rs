//! When a key is made, used and forgotten. Each is distributed before it is used, and for a while
//! after its successor has taken over.

use serde::{Deserialize, Serialize};

const MAX_GENERATIONS: usize = 16;

/// The oldest is first.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct ContextKeys<T>(Vec<KeyGeneration<T>>);

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct KeyGeneration<T> {
    key: T,
    made: u64,
    used_from: Option<u64>,
}

/// In seconds.
#[derive(Clone, Copy)]
pub struct RotationSchedule {
    pub every: u64,
    pub overlap: u64,
    pub kept_for: u64,
    /// Time before this does not count as overlap, since nobody may have been distributing.
    pub serving_since: u64,
}

impl<T> Default for ContextKeys<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: PartialEq> ContextKeys<T> {
    pub fn in_use(&self) -> Option<&T> {
        self.0.iter().rfind(|one| one.used_from.is_some()).map(|one| &one.key)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|one| &one.key)
    }

    pub fn is_due(&self, schedule: RotationSchedule, now: u64) -> bool {
        self.0
            .last()
            .is_none_or(|last| last.used_from.is_some_and(|since| now >= since + schedule.every))
    }

    /// One that it has already is not added again: replicas see a new file at different times.
    pub fn add(&mut self, key: T, now: u64) {
        if self.0.len() < MAX_GENERATIONS && !self.all().any(|own| *own == key) {
            self.0.push(KeyGeneration {
                key,
                made: now,
                used_from: self.0.is_empty().then_some(now),
            });
        }
    }

    pub fn advance(&mut self, schedule: RotationSchedule, now: u64) {
        for one in self.0.iter_mut().filter(|one| one.used_from.is_none()) {
            one.used_from =
                (now > one.made.max(schedule.serving_since) + schedule.overlap).then_some(now);
        }
        let is_settled = |one: &KeyGeneration<T>| {
            one.used_from.is_some_and(|since| now > since + schedule.kept_for)
        };
        self.0.drain(..self.0.iter().rposition(is_settled).unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEDULE: RotationSchedule =
        RotationSchedule { every: 1000, overlap: 10, kept_for: 100, serving_since: 0 };

    fn at(ring: &mut ContextKeys<char>, schedule: RotationSchedule, now: u64) -> (char, String) {
        ring.advance(schedule, now);
        (*ring.in_use().unwrap(), ring.all().collect())
    }

    #[test]
    fn a_key_is_known_before_it_is_used_and_after() {
        let mut ring = ContextKeys::default();
        ring.add('a', 0);
        assert!(!ring.is_due(SCHEDULE, 999) && ring.is_due(SCHEDULE, 1000));
        ring.add('b', 1000);

        assert_eq!(at(&mut ring, SCHEDULE, 1010), ('a', "ab".into()));
        assert!(!ring.is_due(SCHEDULE, 1010));
        assert_eq!(at(&mut ring, SCHEDULE, 1011), ('b', "ab".into()));
        assert_eq!(at(&mut ring, SCHEDULE, 1111), ('b', "ab".into()));
        assert_eq!(at(&mut ring, SCHEDULE, 1112), ('b', "b".into()));
    }

    #[test]
    fn an_outage_does_not_count_as_distribution() {
        let mut ring = ContextKeys::default();
        ring.add('a', 0);
        ring.add('b', 1000);
        let restarted = RotationSchedule { serving_since: 5000, ..SCHEDULE };

        assert_eq!(at(&mut ring, restarted, 5010).0, 'a');
        assert_eq!(at(&mut ring, restarted, 5011).0, 'b');
    }
}
