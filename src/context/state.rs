//! The facts and marks of one scope.

use bytes::Bytes;
use http::HeaderMap;

use super::fact::{Fact, WallTime};
use super::marks::WriteMarks;
use crate::http::backend_vary::{BackendVary, HeaderDigests};
use crate::http::{Digest, ReadCollector};

/// A scope forgets its oldest facts beyond this.
const MAX_BYTES: usize = 64 << 10;
const MAX_FACTS: usize = 64;

#[derive(Default)]
pub struct ScopeState {
    pub marks: WriteMarks,
    /// Set while a caller's cache wants to know what the answer is built from.
    pub reads: Option<Box<ReadCollector>>,
    /// What has decided the backends of its calls.
    pub backend_vary: BackendVary,
    /// The headers that the request came with, if any backend may depend on them.
    pub arrived: Option<HeaderDigests>,
    /// Its calls to split services that have not been answered, or never will be.
    pub open_split_calls: usize,
    /// Oldest first.
    facts: Vec<SealedFact>,
}

pub struct SealedFact {
    pub fact: Fact,
    /// As it is sent on. Never sealed again, so no hop can change what it says. Absent if it is
    /// too large for the header, and so serves only this pod.
    pub sealed: Option<Bytes>,
}

impl ScopeState {
    /// Of two facts for the same requests, the later answer stays.
    pub fn learn(&mut self, known: SealedFact, now: WallTime) {
        let Self { marks, facts, .. } = self;
        let is_current = |fact: &Fact| fact.is_live(now) && marks.allow(fact.service, fact.stamp);
        if !is_current(&known.fact) {
            return;
        }
        let is_rival = |old: &SealedFact| {
            let (old, new) = (&old.fact, &known.fact);
            old.key == new.key && old.variant == new.variant
        };
        facts.retain(|old| {
            is_current(&old.fact) && !(is_rival(old) && old.fact.born <= known.fact.born)
        });
        if !facts.iter().any(is_rival) {
            facts.push(known);
        }
        while facts.len() > MAX_FACTS
            || facts.iter().map(SealedFact::size).sum::<usize>() > MAX_BYTES
        {
            facts.remove(0);
        }
    }

    pub fn forget(&mut self, key: Digest, request: &HeaderMap) {
        self.facts
            .retain(|SealedFact { fact, .. }| !(fact.key == key && fact.variant.fits(request)));
    }

    pub fn find(&self, key: Digest, request: &HeaderMap, now: WallTime) -> Option<&Fact> {
        let mut facts = self.current(now).map(|known| &known.fact);
        facts.find(|fact| fact.key == key && fact.variant.fits(request))
    }

    /// The facts that have neither expired nor been outdated by a write, newest first.
    pub fn current(&self, now: WallTime) -> impl Iterator<Item = &SealedFact> {
        self.facts.iter().rev().filter(move |SealedFact { fact, .. }| {
            fact.is_live(now) && self.marks.allow(fact.service, fact.stamp)
        })
    }
}

impl SealedFact {
    fn size(&self) -> usize {
        self.sealed.as_ref().map_or(0, Bytes::len) + self.fact.answer.size()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use http::StatusCode;
    use tokio::time::Instant;

    use super::*;
    use crate::context::marks::ServiceId;
    use crate::http::{StoredResponse, Variant};

    fn known(key: u8, born: WallTime, size: usize) -> SealedFact {
        let answer =
            StoredResponse::from_lines(StatusCode::OK, b"", &vec![0; size], Instant::now());
        let fact = Fact {
            key: Digest([key; 32]),
            service: ServiceId::of("users"),
            stamp: None,
            born,
            expires: born + 10_000,
            variant: Variant::of(&HeaderMap::new(), &HeaderMap::new()).unwrap(),
            answer: Arc::new(answer),
        };
        SealedFact { fact, sealed: None }
    }

    fn born(state: &ScopeState, key: u8, now: WallTime) -> Option<WallTime> {
        state.find(Digest([key; 32]), &HeaderMap::new(), now).map(|fact| fact.born)
    }

    #[test]
    fn a_fact_lasts_from_the_origins_answer_to_its_expiry() {
        let mut state = ScopeState::default();
        state.learn(known(1, 5000, 0), 9000);
        assert_eq!([14_999, 15_000].map(|now| born(&state, 1, now)), [Some(5000), None]);
        let fact = known(1, 5000, 0).fact;
        assert_eq!(
            [6999, 7000].map(|now| fact.is_younger_than(Duration::from_secs(2), now)),
            [true, false]
        );
    }

    #[test]
    fn a_fact_from_a_clock_far_ahead_is_not_believed() {
        let mut state = ScopeState::default();
        state.learn(known(1, 9000, 0), 5000);
        assert_eq!(born(&state, 1, 9000), None);
    }

    #[test]
    fn the_later_answer_stays_in_either_order() {
        for order in [[1000, 2000], [2000, 1000]] {
            let mut state = ScopeState::default();
            for born in order {
                state.learn(known(1, born, 0), 3000);
            }
            assert_eq!((born(&state, 1, 3000), state.facts.len()), (Some(2000), 1));
        }
    }

    #[test]
    fn a_write_outdates_facts_even_those_still_being_fetched() {
        let mut state = ScopeState::default();
        state.learn(known(1, 0, 0), 0);
        state.marks.write(ServiceId::of("users"));
        state.learn(known(2, 0, 0), 0);
        assert_eq!(state.current(0).count(), 0);
    }

    #[test]
    fn a_full_scope_forgets_its_oldest_facts() {
        let mut state = ScopeState::default();
        for key in 0..10 {
            state.learn(known(key, 0, MAX_BYTES / 4), 0);
        }
        assert_eq!([5, 6, 9].map(|key| born(&state, key, 0)), [None, Some(0), Some(0)]);
    }
}
