//! The stage that looks a read up in the cache. It decides here; `enforce.rs` acts on the
//! decision, and `observe.rs` only records it.

use std::future::{Ready, ready};
use std::sync::Arc;

use futures_util::future::{Either, LocalBoxFuture};
use http::header::{IF_RANGE, RANGE};
use http::{HeaderName, Method, StatusCode};
use tokio::time::Instant;
use tower::service_fn;

use super::Policy;
use super::entry::{Entry, Place};
use super::fetch::Fetch;
use super::flight::{Flight, Role, Waiter};
use super::lifetime::Freshness;
use super::status::{Forward, Status};
use super::store::Found;
use super::wish::Wish;
use crate::http::{Digest, Key, Outcome, Request, RequestClass, Stage, loops};

/// How often a request waits for another's fetch whose answer then turns out not to fit it.
pub(super) const MAX_WAITS: usize = 2;

/// One request, and where its answer is kept.
pub(super) struct Lookup {
    pub policy: Arc<Policy>,
    pub request: Request,
    pub began: Instant,
    pub wish: Wish,
    pub key: Key,
    /// The key of the whole answer, which `key` is too until a range misses.
    pub whole: Key,
    /// What a fetch has just shown the answers to vary by, which the store may not know.
    pub vary: Option<Box<[HeaderName]>>,
    /// How many fetches of other requests it has waited for.
    pub waits: usize,
}

/// What the cache does with a request. Each `Forward` says why it was not a hit.
pub(super) enum Decision {
    Hit(Hit),
    /// Wait for another request's fetch.
    Join(Waiter, Forward),
    /// Ask the origin, for the store and for those who join.
    Fetch(Box<Fetch>, Forward),
    /// Send it on and keep nothing, since the answer to a HEAD has no body.
    Forward(Forward),
    /// It takes only a stored answer, and there is none.
    Refuse,
}

pub(super) struct Hit {
    pub entry: Arc<Entry>,
    pub is_stale: bool,
    pub at: Instant,
    /// Set when this hit sets off a refresh in the background.
    pub refresh: Option<Box<Fetch>>,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

async fn serve(request: Request, next: impl Stage) -> Outcome {
    let hints = request.hints();
    let is_skipped = hints.class == RequestClass::Write || hints.follows_write || hints.is_spared;
    match request.policy::<Policy>().filter(|_| !is_skipped) {
        Some(policy) => start(policy, request, next).await,
        None => next.send(request).await,
    }
}

/// A hit is ready at once, and allocates no future.
fn start(
    policy: Arc<Policy>,
    request: Request,
    next: impl Stage,
) -> Either<Ready<Outcome>, LocalBoxFuture<'static, Outcome>> {
    let wish = match Wish::of(&request) {
        Ok(wish) => wish,
        Err(reason) => return Either::Right(Box::pin(bypass(policy, reason, request, next))),
    };
    let (key, began) = (policy.own(request.key()), request.now());
    let mut lookup = Lookup { policy, request, began, wish, key, whole: key, vary: None, waits: 0 };
    match lookup.decide(began) {
        decision if lookup.policy.is_observed => {
            Either::Right(Box::pin(lookup.observe(decision, next)))
        }
        Decision::Hit(hit) => Either::Left(ready(lookup.answer(hit, next))),
        decision => Either::Right(Box::pin(lookup.enforce(decision, next))),
    }
}

async fn bypass(
    policy: Arc<Policy>,
    reason: Forward,
    request: Request,
    next: impl Stage,
) -> Outcome {
    let outcome = next.send(request).await;
    if policy.is_observed { outcome } else { policy.report(Status::Bypassed(reason), outcome) }
}

impl Lookup {
    pub fn decide(&mut self, now: Instant) -> Decision {
        if let (slot, Found::Entry(entry)) = self.find(now)
            && let Some(freshness) = self.may_serve(&entry, now)
        {
            return self.hit(slot, entry, freshness, now);
        }
        self.decide_miss()
    }

    fn decide_miss(&mut self) -> Decision {
        if self.wish.has_range {
            // With no whole answer to cut it from, a range is an answer of its own.
            let range = Digest::of_fields(&[RANGE, IF_RANGE], self.request.headers());
            self.key.digest = self.whole.digest.and(range);
        }
        // A call that may be going round in a loop would wait for itself.
        let may_wait = self.waits < MAX_WAITS
            && !self.wish.insists()
            && !loops::is_marked(self.request.headers());
        let mut flight = None;
        loop {
            let (now, place) = (Instant::now(), self.policy.place(self.request.uri()));
            let (slot, found) = self.find(now);
            let (reason, is_shareable) = match &found {
                Found::Entry(entry) => match self.may_serve(entry, now) {
                    Some(freshness) => {
                        drop(flight);
                        return self.hit(slot, Arc::clone(entry), freshness, now);
                    }
                    None if self.wish.insists() => (Forward::Request, false),
                    None => (Forward::Stale, entry.is_for_waiters),
                },
                Found::Unshareable => (Forward::Miss, false),
                Found::Nothing => (Forward::Miss, true),
            };
            if self.wish.says(|said| said.only_if_cached) {
                return Decision::Refuse;
            }
            if self.request.method() == Method::HEAD {
                return Decision::Forward(reason);
            }
            if flight.is_none() && is_shareable && may_wait {
                match self.policy.cache.flights.join(slot, &place.stamp, self.trail(), now) {
                    Role::Waiter(waiter) => return Decision::Join(waiter, reason),
                    // Another worker's fetch may have ended since the look, so look once more.
                    Role::Leader(own) => {
                        flight = Some(own);
                        continue;
                    }
                    Role::Alone => {}
                }
            }
            return Decision::Fetch(self.fetch(slot, place, found, flight), reason);
        }
    }

    pub fn find(&self, now: Instant) -> (Digest, Found) {
        let cache = &self.policy.cache;
        match cache.store.find(self.key.digest, self.vary.as_deref(), self.request.headers(), now) {
            (slot, Found::Entry(entry))
                if entry.is_retired() || !cache.changes.is_current(&entry.place.stamp) =>
            {
                (slot, Found::Nothing)
            }
            found => found,
        }
    }

    fn may_serve(&self, entry: &Entry, now: Instant) -> Option<Freshness> {
        Some(entry.freshness(&self.wish, now)).filter(|freshness| freshness.is_servable())
    }

    fn hit(&self, slot: Digest, entry: Arc<Entry>, freshness: Freshness, now: Instant) -> Decision {
        let (is_hot, is_stale) = (entry.count_hit(), freshness == Freshness::Revalidate);
        let is_due = (is_stale || (freshness == Freshness::Aging && is_hot))
            && !self.wish.says(|said| said.only_if_cached)
            && entry.claim_refresh(now);
        let refresh = is_due.then(|| self.refresh(slot, &entry, now)).flatten();
        Decision::Hit(Hit { entry, is_stale, at: now, refresh })
    }

    /// `None` if the answer is being fetched already.
    fn refresh(&self, slot: Digest, entry: &Arc<Entry>, now: Instant) -> Option<Box<Fetch>> {
        let place = self.policy.place(self.request.uri());
        let Role::Leader(flight) = self.policy.cache.flights.join(slot, &place.stamp, None, now)
        else {
            return None;
        };
        Some(self.fetch(slot, place, Found::Entry(Arc::clone(entry)), Some(flight)))
    }

    /// Whether the request itself asks for all that `entry` holds, and for no more.
    pub fn asks_for_all_of(&self, entry: &Entry) -> bool {
        self.request.method() != Method::HEAD
            && (!self.wish.has_range || entry.stored.status == StatusCode::PARTIAL_CONTENT)
    }

    /// A span is linked only to a fetch that it really waits for.
    fn trail(&self) -> Option<&Arc<crate::http::Trail>> {
        self.request.trail().filter(|_| !self.policy.is_observed)
    }

    fn fetch(
        &self,
        slot: Digest,
        place: Place,
        found: Found,
        flight: Option<Flight>,
    ) -> Box<Fetch> {
        Box::new(Fetch {
            policy: Arc::clone(&self.policy),
            key: self.key,
            slot,
            place,
            found,
            flight,
        })
    }
}
