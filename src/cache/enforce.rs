//! Acts on the cache's decisions.

use std::sync::Arc;

use http::header::{IF_RANGE, RANGE};
use http::{Method, StatusCode};
use tokio::time::Instant;

use super::coalesce::FetchOutcome;
use super::entry::Entry;
use super::first_caller::Delivery;
use super::lifetime::Freshness;
use super::lookup::{CacheDecision, CacheLookup, Hit, MAX_WAITS};
use super::rules::{is_outage, supersedes};
use super::status::{CacheStatus, Forward};
use super::store::Found;
use super::verify;
use crate::http::{Outcome, Problem, Remedy, Response, Stage, StoredResponse, fields, loops};

impl CacheLookup {
    pub async fn enforce(mut self, mut decision: CacheDecision, next: impl Stage) -> Outcome {
        loop {
            match decision {
                CacheDecision::Hit(hit) => return self.answer(hit, next),
                CacheDecision::Join(waiter, kind) => {
                    let outcome = waiter.outcome(self.policy.timeout).await;
                    if let Some(outcome) = self.take_from(outcome) {
                        self.policy.calls.count_saved(Remedy::Coalesced, &self.request);
                        return self.conclude(&CacheStatus::Coalesced(kind), outcome);
                    }
                }
                CacheDecision::Fetch(fetch, forward) => {
                    self.request.explain(forward.reason.clone());
                    let own = self.request.copy_head();
                    let fetched =
                        fetch.start(std::mem::replace(&mut self.request, own), next).await;
                    let (fetched, delivery) = fetched.unwrap_or_default();
                    let outcome = match delivery {
                        Delivery::Entry(entry, _loan) => Ok(self.respond_with(&entry)),
                        Delivery::Own(outcome) => outcome,
                    };
                    return self.conclude(&CacheStatus::Fetched(forward, fetched), outcome);
                }
                CacheDecision::Forward(forward) => {
                    self.request.explain(forward.reason.clone());
                    let outcome = next.send(self.request.copy_head()).await;
                    return self.conclude(&CacheStatus::Bypassed(forward), outcome);
                }
                CacheDecision::Refuse => {
                    let detail = "no stored answer, and `only-if-cached`";
                    let problem = Problem::refusal(StatusCode::GATEWAY_TIMEOUT, detail);
                    return self
                        .policy
                        .report(&CacheStatus::Bypassed(Forward::ON_REQUEST), Err(problem));
                }
            }
            self.request.hints_mut().arrived = None;
            decision = self.decide(Instant::now());
        }
    }

    pub fn answer(self, Hit { entry, is_stale, at, refresh }: Hit, next: impl Stage) -> Outcome {
        let Self { policy, mut request, cache_request, .. } = self;
        let mut response = entry.respond(&cache_request, request.headers(), Some(at));
        if !is_stale {
            policy.note_reads(&entry, &request, &mut response);
        }
        policy.calls.count_saved(if is_stale { Remedy::Stale } else { Remedy::Cache }, &request);
        // The request has had its answer, so it can go on as the refresh.
        if let Some(fetch) = refresh {
            policy.counts().refreshes.inc();
            request.set_span(None);
            request.hints_mut().is_own_work = true;
            if request.method() == Method::HEAD {
                *request.method_mut() = Method::GET;
            }
            if entry.stored.status != StatusCode::PARTIAL_CONTENT {
                fields::remove_where(request.headers_mut(), |name| {
                    matches!(*name, RANGE | IF_RANGE)
                });
            }
            drop(fetch.start(request, next));
        } else if let Some(room) = policy.verifier.picks(&entry).filter(|_| !is_stale) {
            verify::start(Arc::clone(&policy), entry, request, next, room);
        }
        policy
            .report(if is_stale { &CacheStatus::StaleHit } else { &CacheStatus::Hit }, Ok(response))
    }

    /// For a request that has waited for the entry's fetch.
    fn respond_with(&self, entry: &Entry) -> Response {
        let mut response = entry.respond(&self.cache_request, self.request.headers(), None);
        self.policy.note_reads(entry, &self.request, &mut response);
        response
    }

    /// `None` when the request has to look again.
    fn take_from(&mut self, outcome: FetchOutcome) -> Option<Outcome> {
        self.waits += 1;
        match outcome {
            FetchOutcome::Shared(entry)
                if entry.joinable_until.is_some_and(|end| end <= self.began) => {}
            FetchOutcome::Shared(entry) if entry.variant.fits(self.request.headers()) => {
                return Some(Ok(self.respond_with(&entry)));
            }
            FetchOutcome::Failed(problem) => return Some(Err(problem)),
            FetchOutcome::Shared(entry) => {
                self.vary = Some(entry.variant.names.clone()).filter(|names| !names.is_empty());
            }
            FetchOutcome::Retry => {}
            FetchOutcome::Unshareable => self.waits = MAX_WAITS,
            FetchOutcome::Overdue => {
                self.waits = MAX_WAITS;
                loops::mark(self.request.headers_mut());
            }
        }
        None
    }

    /// A HEAD or a range can show that the whole answer has a newer version (RFC 9111 section 4.3.5).
    fn retire_older_whole(&mut self, response: &mut Response, now: Instant) {
        let is_partial = self.cache_request.has_range || self.request.method() == Method::HEAD;
        if !is_partial || !response.status().is_success() {
            return;
        }
        StoredResponse::unpack(response);
        let own = std::mem::replace(&mut self.key, self.whole);
        if let (_, Found::Entry(entry)) = self.find(now)
            && entry.source.asked < self.began
            && super::revalidate::is_other_version(&entry.stored, response.headers())
        {
            entry.retire();
        }
        self.key = own;
    }

    /// Lets a stale answer cover a failure, if there still is one: a write may have come meanwhile.
    /// And lets a refusal of a HEAD or a range evict the whole answer.
    fn conclude(mut self, status: &CacheStatus, mut outcome: Outcome) -> Outcome {
        let now = Instant::now();
        if let Ok(response) = &mut outcome {
            self.retire_older_whole(response, now);
        }
        let code = outcome.as_ref().map_or_else(Problem::status, http::Response::status);
        let is_refusal = outcome.is_ok() && code.is_client_error() && supersedes(code);
        if !(is_outage(code) || is_refusal) {
            return self.policy.report(status, outcome);
        }
        for key in [self.key, self.whole] {
            self.key = key;
            let (_, Found::Entry(entry)) = self.find(now) else { continue };
            if is_refusal && entry.stored.status.is_success() && entry.source.asked < self.began {
                entry.retire();
            } else if !is_refusal
                && !is_outage(entry.stored.status)
                && entry.freshness(&self.cache_request, now) != Freshness::Expired
            {
                let response =
                    entry.respond(&self.cache_request, self.request.headers(), Some(now));
                self.request.note(Remedy::Stale);
                return self.policy.report(&CacheStatus::Fallback(code.as_u16()), Ok(response));
            }
        }
        self.policy.report(status, outcome)
    }
}
