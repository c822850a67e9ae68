//! The stage that looks a read up in the cache. It decides here; `enforce.rs` acts on the
//! decision, and `observe.rs` only records it.

use std::future::{Ready, ready};
use std::sync::Arc;

use futures_util::future::Either;
use http::header::{IF_RANGE, RANGE};
use http::{HeaderName, Method, StatusCode};
use tokio::time::Instant;
use tower::service_fn;

use super::CachePolicy;
use super::coalesce::{FetchLeader, FetchRole, FetchWaiter, JOIN_WINDOW};
use super::entry::Entry;
use super::fetch::Fetch;
use super::index::Standing;
use super::lifetime::Freshness;
use super::request::CacheRequest;
use super::status::{CacheStatus, Forward, ForwardKind};
use super::store::Found;
use crate::http::{
    Digest, Key, MaybeDetour, Outcome, ReadsQuery, Reason, Remedy, Request, RequestClass, Stage,
    StageVerdict, detour, loops,
};

/// How often a request waits for another's fetch whose answer then turns out not to fit it.
pub(super) const MAX_WAITS: usize = 2;

/// One request, and where its answer is kept.
pub(super) struct CacheLookup {
    pub policy: Arc<CachePolicy>,
    pub request: Request,
    pub began: Instant,
    pub cache_request: CacheRequest,
    pub key: Key,
    /// The key of the whole answer, which `key` is too until a range misses.
    pub whole: Key,
    /// What a fetch has just shown the answers to vary by, which the store may not know.
    pub vary: Option<Box<[HeaderName]>>,
    /// How many fetches of other requests it has waited for.
    pub waits: usize,
}

/// What the cache does with a request. Each `Forward` says why it was not a hit.
pub(super) enum CacheDecision {
    Hit(Hit),
    /// Wait for another request's fetch.
    Join(FetchWaiter, ForwardKind),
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

/// A hit is ready at once, and allocates no future.
type HitOr<Next> = Either<Ready<Outcome>, MaybeDetour<Next>>;

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let is_skipped = request.class() == RequestClass::Write || request.hints().is_spared;
    Either::Left(match request.policy::<CachePolicy>().filter(|_| !is_skipped) {
        Some(policy) if request.hints().follows_write => {
            if request.is_shareable() {
                request.explain(Reason::FollowsWrite);
            }
            Either::Right(detour(bypass(policy, Forward::past(request.reason()), request, next)))
        }
        Some(policy) => start(policy, request, next),
        // Not boxed, since every other route of a service with a cache comes this way.
        None if request.route().explains_bypass => {
            return Either::Right(explain_bypass(request, next));
        }
        None => Either::Right(next.pass_on(request)),
    })
}

fn start<N: Stage>(policy: Arc<CachePolicy>, request: Request, next: N) -> HitOr<N::Future> {
    let mut lookup = match CacheRequest::of(&request) {
        Ok(cache_request) => CacheLookup::new(policy, request, cache_request),
        Err(reason) => return Either::Right(detour(bypass(policy, reason, request, next))),
    };
    if lookup.request.hints().query == Some(ReadsQuery::Verify) {
        return Either::Right(detour(lookup.verify_in_passing(next)));
    }
    match lookup.decide(lookup.began) {
        decision if lookup.policy.is_observed => {
            Either::Right(detour(lookup.observe(decision, next)))
        }
        CacheDecision::Hit(hit) => Either::Left(ready(lookup.answer(hit, next))),
        decision => Either::Right(detour(lookup.enforce(decision, next))),
    }
}

async fn explain_bypass(request: Request, next: impl Stage) -> Outcome {
    let status = CacheStatus::Bypassed(Forward::past(request.reason()));
    let mut response = next.send(request).await?;
    status.add_to(&mut response);
    Ok(response)
}

async fn bypass(
    policy: Arc<CachePolicy>,
    forward: Forward,
    mut request: Request,
    next: impl Stage,
) -> Outcome {
    request.explain(forward.reason.clone());
    let outcome = next.send(request).await;
    if policy.is_observed {
        outcome
    } else {
        policy.report(&CacheStatus::Bypassed(forward), outcome)
    }
}

/// It counts no hit, joins no fetch and starts none.
pub fn explain(request: &Request) -> Option<StageVerdict> {
    let policy =
        request.policy::<CachePolicy>().filter(|_| request.class() != RequestClass::Write)?;
    let cache_request = match CacheRequest::of(request) {
        _ if request.hints().follows_write => {
            return Some(StageVerdict::misses(&Reason::FollowsWrite));
        }
        Err(forward) => return Some(StageVerdict::misses(&forward.reason)),
        Ok(cache_request) => cache_request,
    };
    let lookup = CacheLookup::new(policy, request.copy_head(), cache_request);
    let (slot, found) = lookup.find(lookup.began);
    let reason = match &found {
        Found::Entry(entry) => match lookup.may_serve(entry, lookup.began) {
            Some(freshness) => {
                let remedy =
                    if freshness == Freshness::Revalidate { Remedy::Stale } else { Remedy::Cache };
                let age = lookup.began.saturating_duration_since(entry.stored.received).as_secs();
                let hit = StageVerdict::answers(
                    remedy.name(),
                    format!("a hit, on an answer from {age} s ago"),
                );
                return Some(hit.observed_if(lookup.policy.is_observed));
            }
            None => lookup.why_not_served(entry, lookup.began).reason,
        },
        Found::Unshareable | Found::Nothing => lookup.explain_miss(slot, lookup.began),
    };
    Some(StageVerdict::misses(&reason))
}

impl CacheLookup {
    #[inline]
    fn new(policy: Arc<CachePolicy>, request: Request, cache_request: CacheRequest) -> Self {
        let (key, began) = (policy.key_of(&request), request.now());
        Self { policy, request, began, cache_request, key, whole: key, vary: None, waits: 0 }
    }

    fn why_not_served(&self, entry: &Entry, now: Instant) -> Forward {
        if self.cache_request.insists() {
            return Forward::ON_REQUEST;
        }
        Forward {
            kind: ForwardKind::Stale,
            reason: self.policy.blame_expiry(entry.why_expired(now)),
        }
    }

    pub fn decide(&mut self, now: Instant) -> CacheDecision {
        if let (slot, Found::Entry(entry)) = self.find(now)
            && let Some(freshness) = self.may_serve(&entry, now)
        {
            return self.hit(slot, entry, freshness, now);
        }
        self.decide_miss()
    }

    fn decide_miss(&mut self) -> CacheDecision {
        if self.cache_request.has_range {
            // With no whole answer to cut it from, a range is an answer of its own.
            let range = Digest::of_fields(&[RANGE, IF_RANGE], self.request.headers());
            self.key.digest = self.whole.digest.and(range);
        }
        // A call that may be going round in a loop would wait for itself.
        let may_wait = self.waits < MAX_WAITS
            && !self.cache_request.insists()
            && !loops::is_marked(self.request.headers());
        let mut leader = None;
        loop {
            let now = Instant::now();
            let (slot, found) = self.find(now);
            let (known, is_shareable) = match &found {
                Found::Entry(entry) => match self.may_serve(entry, now) {
                    Some(freshness) => {
                        drop(leader);
                        return self.hit(slot, Arc::clone(entry), freshness, now);
                    }
                    None => (
                        Some(self.why_not_served(entry, now)),
                        entry.is_for_waiters && !self.cache_request.insists(),
                    ),
                },
                Found::Unshareable => (None, false),
                Found::Nothing => (None, true),
            };
            let kind = known.as_ref().map_or(ForwardKind::Miss, |own| own.kind);
            let forward =
                || known.unwrap_or_else(|| Forward { kind, reason: self.explain_miss(slot, now) });
            if self.cache_request.says(|said| said.only_if_cached) {
                return CacheDecision::Refuse;
            }
            if self.request.method() == Method::HEAD {
                return CacheDecision::Forward(forward());
            }
            if leader.is_none() && is_shareable && may_wait {
                match self.policy.cache.fetches.join(slot, self.span(), now) {
                    FetchRole::Waiter(waiter) => return CacheDecision::Join(waiter, kind),
                    // Another worker's fetch may have ended since the look, so look once more.
                    FetchRole::Leader(own) => {
                        leader = Some(own);
                        continue;
                    }
                    FetchRole::Alone => {}
                }
            }
            return CacheDecision::Fetch(self.fetch(slot, found, leader), forward());
        }
    }

    pub fn find(&self, now: Instant) -> (Digest, Found) {
        let cache = &self.policy.cache;
        match cache.store.find(self.key.digest, self.vary.as_deref(), self.request.headers(), now) {
            (slot, Found::Entry(entry))
                if entry.is_retired() || entry.standing(now) == Standing::Outdated =>
            {
                (slot, Found::Nothing)
            }
            found => found,
        }
    }

    fn may_serve(&self, entry: &Entry, now: Instant) -> Option<Freshness> {
        Some(entry.freshness(&self.cache_request, now)).filter(|freshness| freshness.is_servable())
    }

    fn hit(
        &self,
        slot: Digest,
        entry: Arc<Entry>,
        freshness: Freshness,
        now: Instant,
    ) -> CacheDecision {
        let (is_hot, is_stale) = (entry.count_hit(), freshness == Freshness::Revalidate);
        let is_due = (is_stale || (freshness == Freshness::Aging && is_hot))
            && !self.cache_request.says(|said| said.only_if_cached)
            && entry.claim_refresh(now);
        let refresh = is_due.then(|| self.refresh(slot, &entry, now)).flatten();
        CacheDecision::Hit(Hit { entry, is_stale, at: now, refresh })
    }

    /// `None` if the answer is being fetched already.
    fn refresh(&self, slot: Digest, entry: &Arc<Entry>, now: Instant) -> Option<Box<Fetch>> {
        let FetchRole::Leader(leader) = self.policy.cache.fetches.join(slot, None, now) else {
            return None;
        };
        Some(self.fetch(slot, Found::Entry(Arc::clone(entry)), Some(leader)))
    }

    /// Whether the request itself asks for all that `entry` holds, and for no more.
    pub fn asks_for_all_of(&self, entry: &Entry) -> bool {
        self.request.method() != Method::HEAD
            && (!self.cache_request.has_range || entry.stored.status == StatusCode::PARTIAL_CONTENT)
    }

    /// A span is linked only to a fetch that it really waits for.
    fn span(&self) -> Option<&Arc<crate::http::SpanHandle>> {
        self.request.span().filter(|_| !self.policy.is_observed)
    }

    fn fetch(&self, slot: Digest, found: Found, leader: Option<FetchLeader>) -> Box<Fetch> {
        let source = self.policy.source(self.request.uri());
        if let Some(leader) = &leader {
            leader.watch(&source.ticket.validity);
        }
        Box::new(Fetch {
            policy: Arc::clone(&self.policy),
            key: self.key,
            slot,
            source,
            found,
            leader,
            linger: self.policy.timeout.unwrap_or_default().max(JOIN_WINDOW),
        })
    }
}
