//! An answer, with what decides who may get it and until when.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use http::HeaderMap;
use http::header::AGE;
use http::response::Parts;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::answer;
use super::changes::tracker::Tracking;
use super::index::{EntryTicket, Standing};
use super::lifetime::{Freshness, Lifetime};
use super::request::CacheRequest;
use super::rules::{self, Reuse};
use crate::http::{ChangeStamp, Reason, Response, StoredResponse, Variant};

/// With this many hits, an answer is in heavy use.
const HOT: u8 = 5;
/// A refresh that failed is not tried again sooner.
const REFRESH_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Entry {
    pub stored: Arc<StoredResponse>,
    pub source: EntrySource,
    pub variant: Variant,
    pub lifetime: Lifetime,
    pub is_for_waiters: bool,
    /// Set on a route with `until_changed`.
    pub tracking: Option<Box<Tracking>>,
    /// Set if it was outdated during its fetch, or is old. Who joined later must not get it.
    pub joinable_until: Option<Instant>,
    /// What `Age` starts from. With a `ttl`, it does not count against the lifetime.
    age_on_arrival: Duration,
    is_retired: AtomicBool,
    hits: AtomicU8,
    last_refresh: Mutex<Option<Instant>>,
}

/// What was asked for, and the state of writes to it at that moment.
#[derive(Debug, Clone)]
pub struct EntrySource {
    pub asked: Instant,
    /// The last change of its service that had been heard.
    pub heard: Option<ChangeStamp>,
    pub ticket: Arc<EntryTicket>,
}

impl Entry {
    pub fn new(source: EntrySource, head: Parts, body: &[u8], reuse: Reuse) -> Self {
        let Reuse { variant, lifetime, is_for_waiters } = reuse;
        Self {
            age_on_arrival: rules::stated_age(&head.headers)
                .unwrap_or_default()
                .max(lifetime.initial_age),
            stored: Arc::new(StoredResponse::new(head, body, lifetime.received)),
            source,
            variant,
            lifetime,
            is_for_waiters,
            tracking: None,
            joinable_until: None,
            is_retired: AtomicBool::new(false),
            hits: AtomicU8::new(0),
            last_refresh: Mutex::new(None),
        }
    }

    pub fn standing(&self, now: Instant) -> Standing {
        let validity = &self.source.ticket.validity;
        validity.standing(|| {
            self.tracking.as_ref().map_or(Standing::Outdated, |own| own.after_write(validity, now))
        })
    }

    pub fn freshness(&self, cache_request: &CacheRequest, now: Instant) -> Freshness {
        let lifetime = match &self.tracking {
            None => &self.lifetime,
            Some(own) if own.token_expires.is_some_and(|at| at <= now) => {
                return Freshness::Expired;
            }
            Some(own) => &self.lifetime.until(own.fresh_until(&self.source.ticket.validity, now)),
        };
        let freshness = match &cache_request.directives {
            None => lifetime.at(now),
            Some(directives) => lifetime.for_request(now, directives),
        };
        match self.standing(now) {
            Standing::Current => freshness,
            Standing::Doubtful if lifetime.if_error.is_zero() => Freshness::Expired,
            Standing::Doubtful if freshness != Freshness::Expired => Freshness::Fallback,
            Standing::Doubtful | Standing::Outdated => Freshness::Expired,
        }
    }

    /// The longest that it can have.
    pub fn longest_lifetime(&self) -> Lifetime {
        self.tracking.as_ref().map_or(self.lifetime, |own| self.lifetime.until(own.longest()))
    }

    /// For an entry that cannot be served at `now`.
    pub fn why_expired(&self, now: Instant) -> Reason {
        match (self.standing(now), &self.tracking) {
            (Standing::Doubtful | Standing::Outdated, _) => Reason::Invalidated,
            (Standing::Current, Some(tracking)) => tracking.why_expired(now),
            (Standing::Current, None) => Reason::Expired,
        }
    }

    /// `reused_at` is absent for those who waited for the fetch.
    pub fn respond(
        &self,
        cache_request: &CacheRequest,
        request: &HeaderMap,
        reused_at: Option<Instant>,
    ) -> Response {
        let mut response = answer::from(&self.stored, cache_request, request);
        let resident = reused_at.map(|now| now.saturating_duration_since(self.lifetime.received));
        let age = (self.age_on_arrival + resident.unwrap_or_default()).as_secs();
        if resident.is_some() || age > 0 {
            response.headers_mut().insert(AGE, age.into());
        }
        response
    }

    /// The origin has said something else since. This reaches every slot that the entry is in.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Release);
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Acquire)
    }

    /// Says whether it is in heavy use. Past that point, a hit writes nothing that workers share.
    pub fn count_hit(&self) -> bool {
        self.hits.load(Ordering::Relaxed) >= HOT
            || self.hits.fetch_add(1, Ordering::Relaxed) + 1 >= HOT
    }

    pub fn claim_refresh(&self, now: Instant) -> bool {
        let mut last = self.last_refresh.lock();
        let is_due = last.is_none_or(|last| now >= last + REFRESH_EVERY);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}
