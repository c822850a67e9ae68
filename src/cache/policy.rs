//! One route's cache settings, and its counts.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tokio::time::Instant;

use super::Cache;
use super::entry::EntrySource;
use super::status::CacheStatus;
use crate::config::{Mode, Route, RouteCache};
use crate::http::{Digest, Key, Outcome};
use crate::telemetry::{CacheCounts, CallMeter};

pub struct CachePolicy {
    pub(super) cache: Arc<Cache>,
    pub(super) is_observed: bool,
    pub(super) service: Arc<str>,
    pub(super) config: RouteCache,
    pub(super) timeout: Option<Duration>,
    /// A conditional request cannot join a batch, which saves more than a 304 does.
    pub(super) is_batched: bool,
    /// Mixed into every key, so that entries made under other settings are never found.
    pub(super) salt: Digest,
    pub(super) calls: Arc<CallMeter>,
}

impl CachePolicy {
    /// `unchanged` is the policy whose entries this one may go on using.
    pub fn new(
        cache: &Arc<Cache>,
        service: &str,
        route: &Route,
        config: &RouteCache,
        timeout: Option<Duration>,
        calls: &Arc<CallMeter>,
        unchanged: Option<&Self>,
    ) -> Self {
        let is_observed = route.mode == Some(Mode::Observe);
        let unchanged = unchanged.filter(|old| old.is_observed == is_observed);
        Self {
            cache: Arc::clone(cache),
            is_observed,
            service: service.into(),
            config: config.clone(),
            timeout,
            is_batched: route.batch.is_some(),
            salt: unchanged.map_or_else(|| Digest(rand::random()), |old| old.salt),
            calls: Arc::clone(calls),
        }
    }

    pub(super) fn counts(&self) -> &CacheCounts {
        self.calls.cache_counts(&CacheStatus::RESULTS)
    }

    pub(super) fn own(&self, key: Key) -> Key {
        Key { digest: key.digest.and(self.salt), ..key }
    }

    pub(super) fn source(&self, uri: &Uri) -> EntrySource {
        EntrySource {
            service: Arc::clone(&self.service),
            target: uri.path_and_query().map_or("", |target| target.as_str()).into(),
            asked: Instant::now(),
            generation: self.cache.generations.generation(&self.service, uri.path()),
        }
    }

    /// Says what the cache did, to the caller and in the metrics.
    pub(super) fn report(&self, status: &CacheStatus, mut outcome: Outcome) -> Outcome {
        self.counts().by_result[status.result()].inc();
        if let Ok(response) = &mut outcome {
            status.add_to(response);
        }
        outcome
    }
}
