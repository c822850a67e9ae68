//! Chooses an endpoint for one request.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::endpoints::Endpoint;
use crate::http::mix_bits;

/// Latencies within this factor, or this many seconds, count as equal.
const SAME_LATENCY_FACTOR: f64 = 2.0;
const SLACK: f64 = 0.002;
/// Hashing skips an endpoint whose load reaches both this multiple of the mean and
/// `MIN_LOAD_BOUND`.
const MAX_LOAD_FACTOR: f64 = 1.25;
const MIN_LOAD_BOUND: f64 = 8.0;
/// After this many random draws find no usable endpoint, the whole list is searched.
const DRAWS: usize = 16;

pub struct Choice<'a> {
    pub endpoints: &'a [Arc<Endpoint>],
    /// The hashes of the endpoints that this request has already tried.
    pub tried: &'a [u64],
    pub warm_up: Duration,
    pub now: Instant,
}

impl<'a> Choice<'a> {
    /// If every untried endpoint is ejected, picks the one whose ejection ends first.
    pub fn make(&self, affinity: Option<u64>) -> Option<&'a Arc<Endpoint>> {
        let chosen = affinity.map_or_else(|| self.better_of_two(), |key| self.by_hash(key));
        chosen.or_else(|| self.untried().min_by_key(|one| one.health.lock().out_until(self.now)))
    }

    fn better_of_two(&self) -> Option<&'a Arc<Endpoint>> {
        let mut random = rand::rng();
        let mut draw = |other: Option<&Arc<Endpoint>>| {
            (0..DRAWS).find_map(|_| {
                let one =
                    self.endpoints.get(random.random_range(0..self.endpoints.len().max(1)))?;
                (other.is_none_or(|other| !Arc::ptr_eq(other, one)) && self.is_usable(one))
                    .then_some(one)
            })
        };
        let first = draw(None)?;
        let Some(second) = draw(Some(first)) else { return Some(first) };
        let (better, worse) =
            if self.is_better(second, first) { (second, first) } else { (first, second) };
        // An endpoint that fails fast always looks idle, so its failures must count too.
        let [own, other] =
            [better, worse].map(|one| one.health.lock().weight(self.warm_up, self.now));
        Some(if own >= other || rand::random_bool(own / other) { better } else { worse })
    }

    fn is_better(&self, one: &Endpoint, other: &Endpoint) -> bool {
        let latency =
            |own: &Endpoint| own.health.lock().latency(self.now).map(|seconds| seconds + SLACK);
        let slowness = latency(one).zip(latency(other)).map(|(own, other)| own / other);
        let slowness = slowness
            .filter(|factor| !(1.0 / SAME_LATENCY_FACTOR..=SAME_LATENCY_FACTOR).contains(factor))
            .unwrap_or(1.0);
        slowness * (one.load() + 1.0) < other.load() + 1.0
    }

    /// Rendezvous hashing: when an endpoint goes, only its own keys move.
    fn by_hash(&self, key: u64) -> Option<&'a Arc<Endpoint>> {
        let usable: SmallVec<[_; 16]> =
            self.endpoints.iter().filter(|one| self.is_usable(one)).collect();
        let (load, count) =
            usable.iter().fold((1.0, 0.0), |(load, count), one| (load + one.load(), count + 1.0));
        let bound = (MAX_LOAD_FACTOR * load / count).max(MIN_LOAD_BOUND);
        // A warming endpoint takes over its keys a few at a time, and keeps each.
        let key_fraction = f64::from(key.to_le_bytes()[0]) / 256.0;
        let rank = |one: &&Arc<Endpoint>| {
            (one.load() < bound, key_fraction < self.warmth(one), mix_bits(key ^ one.hash))
        };
        usable.into_iter().max_by_key(rank)
    }

    fn untried(&self) -> impl Iterator<Item = &'a Arc<Endpoint>> {
        self.endpoints.iter().filter(|one| !self.is_tried(one))
    }

    fn is_tried(&self, one: &Arc<Endpoint>) -> bool {
        self.tried.contains(&one.hash)
    }

    fn is_usable(&self, one: &Arc<Endpoint>) -> bool {
        !self.is_tried(one) && one.health.lock().out_until(self.now).is_none()
    }

    fn warmth(&self, one: &Endpoint) -> f64 {
        one.health.lock().warmth(self.warm_up, self.now)
    }
}
