//! The way of a request through the cache.

use std::sync::Arc;

use http::header::{IF_RANGE, RANGE};
use http::{HeaderName, Method, StatusCode, Uri};
use tokio::time::Instant;

use super::entry::{Entry, Place};
use super::fetch::Fetch;
use super::flight::{Flight, Landing, Role};
use super::lifetime::Freshness;
use super::rules::{is_outage, supersedes};
use super::status::{Forward, Status};
use super::store::Found;
use super::wish::Wish;
use super::{Cache, Policy};
use crate::http::{Digest, Key, Next, Outcome, Problem, Remedy, Request, fields, loops};

/// How often a request waits for another's fetch whose answer then turns out not to fit it.
const MAX_WAITS: usize = 2;

/// One request, and where its answer is kept.
struct Read<'a> {
    cache: &'a Arc<Cache>,
    policy: &'a Arc<Policy>,
    began: Instant,
    wish: Wish,
    key: Key,
    /// The key of the whole answer, which `key` is too until a range misses.
    whole: Key,
    /// What a fetch has just shown the answers to vary by, which the store may not know.
    vary: Option<Box<[HeaderName]>>,
    request: Request,
}

impl Cache {
    pub fn may_answer(request: &Request) -> bool {
        Wish::of(request).is_ok()
    }

    /// Serves a request on a route that has a cache.
    pub async fn read<N: Next>(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        key: Key,
        request: Request,
        now: Instant,
        next: impl FnOnce() -> N,
    ) -> Outcome {
        let wish = match Wish::of(&request) {
            Ok(wish) => wish,
            Err(reason) => return Box::pin(bypass(policy, reason, request, next())).await,
        };
        let key = policy.own(key);
        let read =
            Read { cache: self, policy, began: now, wish, key, whole: key, vary: None, request };
        if let (slot, Found::Entry(entry)) = read.find(now)
            && let Some(freshness) = read.may_serve(&entry, now)
        {
            return read.serve(slot, &entry, freshness, now, next);
        }
        Box::pin(read.miss(next())).await
    }

    pub(super) fn place(&self, policy: &Policy, uri: &Uri) -> Place {
        Place {
            service: Arc::clone(&policy.service),
            target: uri.path_and_query().map_or("", |target| target.as_str()).into(),
            asked: Instant::now(),
            stamp: self.changes.stamp(&policy.service, uri.path()),
        }
    }
}

async fn bypass(policy: &Policy, reason: Forward, request: Request, next: impl Next) -> Outcome {
    policy.report(Status::Bypassed(reason), next.send(request).await)
}

impl Read<'_> {
    fn find(&self, now: Instant) -> (Digest, Found) {
        match self.cache.store.find(
            self.key.digest,
            self.vary.as_deref(),
            self.request.headers(),
            now,
        ) {
            (slot, Found::Entry(entry))
                if entry.is_retired() || !self.cache.changes.is_current(&entry.place.stamp) =>
            {
                (slot, Found::Nothing)
            }
            found => found,
        }
    }

    fn may_serve(&self, entry: &Entry, now: Instant) -> Option<Freshness> {
        let freshness = entry.freshness(&self.wish, now);
        freshness.is_servable().then_some(freshness)
    }

    fn serve<N: Next>(
        self,
        slot: Digest,
        entry: &Arc<Entry>,
        freshness: Freshness,
        now: Instant,
        next: impl FnOnce() -> N,
    ) -> Outcome {
        let (policy, is_hot) = (self.policy, entry.count_hit());
        let response = entry.respond(&self.wish, self.request.headers(), Some(now));
        let is_stale = freshness == Freshness::Revalidate;
        policy
            .calls
            .count_saved(if is_stale { Remedy::Stale } else { Remedy::Cache }, &self.request);
        if (is_stale || (freshness == Freshness::Aging && is_hot))
            && !self.wish.says(|said| said.only_if_cached)
            && entry.claim_refresh(now)
        {
            self.refresh(slot, entry, now, next());
        }
        policy.report(if is_stale { Status::StaleHit } else { Status::Hit }, Ok(response))
    }

    /// The request has had its answer, so it can go on as the refresh.
    fn refresh(mut self, slot: Digest, entry: &Arc<Entry>, now: Instant, next: impl Next) {
        let place = self.cache.place(self.policy, self.request.uri());
        self.request.set_trail(None);
        let Role::Leader(flight) = self.cache.flights.join(slot, &place.stamp, None, now) else {
            return;
        };
        self.policy.refreshes.inc();
        *self.request.method_mut() = Method::GET;
        if entry.stored.status != StatusCode::PARTIAL_CONTENT {
            fields::remove_where(self.request.headers_mut(), |name| {
                matches!(*name, RANGE | IF_RANGE)
            });
        }
        let fetch = self.fetch(slot, place, &Found::Entry(Arc::clone(entry)), Some(flight));
        drop(fetch.start(self.request, next));
    }

    async fn miss(mut self, next: impl Next) -> Outcome {
        if self.wish.has_range {
            // With no whole answer to cut it from, a range is an answer of its own.
            self.key.digest =
                self.key.digest.and(Digest::of_fields(&[RANGE, IF_RANGE], self.request.headers()));
        }
        // A call that may be going round in a loop would wait for itself.
        let mut waits = if self.wish.insists() || loops::is_marked(self.request.headers()) {
            MAX_WAITS
        } else {
            0
        };
        let mut flight = None;
        loop {
            let now = Instant::now();
            let place = self.cache.place(self.policy, self.request.uri());
            let (slot, found) = self.find(now);
            let (reason, may_wait) = match &found {
                Found::Entry(entry) => match self.may_serve(entry, now) {
                    Some(freshness) => {
                        drop(flight);
                        return self.serve(slot, entry, freshness, now, || next);
                    }
                    None if self.wish.insists() => (Forward::Request, false),
                    None => (Forward::Stale, entry.is_for_waiters),
                },
                Found::Unshareable => (Forward::Miss, false),
                Found::Nothing => (Forward::Miss, true),
            };
            if self.wish.says(|said| said.only_if_cached) {
                let problem = Problem::refusal(
                    StatusCode::GATEWAY_TIMEOUT,
                    "no stored answer, and `only-if-cached`",
                );
                return self.policy.report(Status::Bypassed(Forward::Request), Err(problem));
            }
            if self.request.method() == Method::HEAD {
                let outcome = next.send(self.request.copy_head()).await;
                return self.conclude(Status::Bypassed(reason), outcome);
            }
            if flight.is_none() && may_wait && waits < MAX_WAITS {
                match self.cache.flights.join(slot, &place.stamp, self.request.trail(), now) {
                    Role::Alone => {}
                    // Another worker's fetch may have landed since the look, so look once more.
                    Role::Leader(own) => {
                        flight = Some(own);
                        continue;
                    }
                    Role::Waiter(waiter) => {
                        let landing = waiter.landing(self.policy.timeout).await;
                        match self.take_from(landing, &mut waits) {
                            Some(outcome) => {
                                self.policy.calls.count_saved(Remedy::Coalesced, &self.request);
                                return self.conclude(Status::Coalesced(reason), outcome);
                            }
                            None => continue,
                        }
                    }
                }
            }
            let own = self.request.copy_head();
            let fetch = self.fetch(slot, place, &found, flight);
            let fetched = fetch.start(std::mem::replace(&mut self.request, own), next).await;
            let (fetched, delivery) = fetched.unwrap_or_default();
            let outcome = delivery.into_outcome(&self.wish, self.request.headers());
            return self.conclude(Status::Fetched(reason, fetched), outcome);
        }
    }

    fn fetch(&self, slot: Digest, place: Place, found: &Found, flight: Option<Flight>) -> Fetch {
        let (cache, policy) = (Arc::clone(self.cache), Arc::clone(self.policy));
        Fetch { cache, policy, key: self.key, slot, place, found: found.clone(), flight }
    }

    /// `None` when the request has to look again.
    fn take_from(&mut self, landing: Landing, waits: &mut usize) -> Option<Outcome> {
        *waits += 1;
        match landing {
            Landing::Shared(entry) if entry.variant.fits(self.request.headers()) => {
                return Some(Ok(entry.respond(&self.wish, self.request.headers(), None)));
            }
            Landing::Failed(problem) => return Some(Err(problem)),
            Landing::Shared(entry) => {
                self.vary = Some(entry.variant.names.clone()).filter(|names| !names.is_empty());
            }
            Landing::Retry => {}
            Landing::Unshareable => *waits = MAX_WAITS,
            Landing::Overdue => {
                *waits = MAX_WAITS;
                loops::mark(self.request.headers_mut());
            }
        }
        None
    }

    /// Lets a stale answer cover a failure, if there still is one: a write may have come meanwhile.
    /// And lets a refusal of a HEAD or a range evict the whole answer.
    fn conclude(mut self, status: Status, outcome: Outcome) -> Outcome {
        let now = Instant::now();
        let code = outcome.as_ref().map_or_else(Problem::status, http::Response::status);
        let is_refusal = outcome.is_ok() && code.is_client_error() && supersedes(code);
        if !(is_outage(code) || is_refusal) {
            return self.policy.report(status, outcome);
        }
        for key in [self.key, self.whole] {
            self.key = key;
            let (_, Found::Entry(entry)) = self.find(now) else { continue };
            if is_refusal && entry.stored.status.is_success() && entry.place.asked < self.began {
                entry.retire();
            } else if !is_refusal
                && !is_outage(entry.stored.status)
                && entry.freshness(&self.wish, now) != Freshness::Expired
            {
                let response = entry.respond(&self.wish, self.request.headers(), Some(now));
                self.request.note(Remedy::Stale);
                return self.policy.report(Status::Fallback(code.as_u16()), Ok(response));
            }
        }
        self.policy.report(status, outcome)
    }
}
