//! Acts on the cache's decisions.

use http::header::{IF_RANGE, RANGE};
use http::{Method, StatusCode};
use tokio::time::Instant;

use super::flight::Landing;
use super::lifetime::Freshness;
use super::lookup::{Decision, Hit, Lookup, MAX_WAITS};
use super::rules::{is_outage, supersedes};
use super::status::{Forward, Status};
use super::store::Found;
use crate::http::{Outcome, Problem, Remedy, Stage, fields, loops};

impl Lookup {
    pub async fn enforce(mut self, mut decision: Decision, next: impl Stage) -> Outcome {
        loop {
            match decision {
                Decision::Hit(hit) => return self.answer(hit, next),
                Decision::Join(waiter, reason) => {
                    let landing = waiter.landing(self.policy.timeout).await;
                    if let Some(outcome) = self.take_from(landing) {
                        self.policy.calls.count_saved(Remedy::Coalesced, &self.request);
                        return self.conclude(Status::Coalesced(reason), outcome);
                    }
                }
                Decision::Fetch(fetch, reason) => {
                    let own = self.request.copy_head();
                    let fetched =
                        fetch.start(std::mem::replace(&mut self.request, own), next).await;
                    let (fetched, delivery) = fetched.unwrap_or_default();
                    let outcome = delivery.into_outcome(&self.wish, self.request.headers());
                    return self.conclude(Status::Fetched(reason, fetched), outcome);
                }
                Decision::Forward(reason) => {
                    let outcome = next.send(self.request.copy_head()).await;
                    return self.conclude(Status::Bypassed(reason), outcome);
                }
                Decision::Refuse => {
                    let detail = "no stored answer, and `only-if-cached`";
                    let problem = Problem::refusal(StatusCode::GATEWAY_TIMEOUT, detail);
                    return self.policy.report(Status::Bypassed(Forward::Request), Err(problem));
                }
            }
            self.request.hints_mut().arrived = None;
            decision = self.decide(Instant::now());
        }
    }

    pub fn answer(self, Hit { entry, is_stale, at, refresh }: Hit, next: impl Stage) -> Outcome {
        let Self { policy, mut request, wish, .. } = self;
        let response = entry.respond(&wish, request.headers(), Some(at));
        policy.calls.count_saved(if is_stale { Remedy::Stale } else { Remedy::Cache }, &request);
        // The request has had its answer, so it can go on as the refresh.
        if let Some(fetch) = refresh {
            policy.refreshes.inc();
            request.set_trail(None);
            *request.method_mut() = Method::GET;
            if entry.stored.status != StatusCode::PARTIAL_CONTENT {
                fields::remove_where(request.headers_mut(), |name| {
                    matches!(*name, RANGE | IF_RANGE)
                });
            }
            drop(fetch.start(request, next));
        }
        policy.report(if is_stale { Status::StaleHit } else { Status::Hit }, Ok(response))
    }

    /// `None` when the request has to look again.
    fn take_from(&mut self, landing: Landing) -> Option<Outcome> {
        self.waits += 1;
        match landing {
            Landing::Shared(entry) if entry.variant.fits(self.request.headers()) => {
                return Some(Ok(entry.respond(&self.wish, self.request.headers(), None)));
            }
            Landing::Failed(problem) => return Some(Err(problem)),
            Landing::Shared(entry) => {
                self.vary = Some(entry.variant.names.clone()).filter(|names| !names.is_empty());
            }
            Landing::Retry => {}
            Landing::Unshareable => self.waits = MAX_WAITS,
            Landing::Overdue => {
                self.waits = MAX_WAITS;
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
