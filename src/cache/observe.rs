//! Records the cache's decisions, and sends every request on.
//!
//! An observed route's entries hold an answer's fingerprint in place of its body. They are never
//! served, since a policy that enforces has other keys.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::CachePolicy;
use super::coalesce::{FetchOutcome, FetchWaiter};
use super::entry::Entry;
use super::fetch::Fetch;
use super::lookup::{CacheDecision, CacheLookup};
use crate::http::{Fingerprint, Outcome, ReadSet, Reason, Remedy, Request, Response, Stage};

/// How long after its own answer a request is still counted if the fetch that it joined ends.
const MAX_LAG: Duration = Duration::from_secs(1);

impl CacheLookup {
    pub async fn observe(self, decision: CacheDecision, next: impl Stage) -> Outcome {
        let is_comparable =
            matches!(&decision, CacheDecision::Hit(hit) if self.asks_for_all_of(&hit.entry));
        let Self { policy, mut request, .. } = self;
        // The stages below see what they would see under `enforce`.
        request.hints_mut().is_spared = match &decision {
            CacheDecision::Hit(hit) => hit.refresh.is_none(),
            CacheDecision::Join(..) | CacheDecision::Refuse => true,
            CacheDecision::Fetch(..) | CacheDecision::Forward(_) => false,
        };
        request.explain(match &decision {
            CacheDecision::Fetch(_, forward) | CacheDecision::Forward(forward) => {
                forward.reason.clone()
            }
            _ => Reason::Observed,
        });
        let head = request.hints().is_collected.then(|| request.copy_head());
        if !matches!(decision, CacheDecision::Forward(_)) {
            request.detach();
            request.hints_mut().query = policy.query();
        }
        let (asked, sent) = (request.headers().clone(), Instant::now());
        let mut outcome = next.send(request).await;
        if let Some((head, response)) = head.zip(outcome.as_mut().ok()) {
            policy.note_observed_reads(&decision, &head, sent, response);
        }
        match decision {
            CacheDecision::Hit(hit) => {
                let remedy = if hit.is_stale { Remedy::Stale } else { Remedy::Cache };
                let expected = fingerprint(&hit.entry).filter(|_| is_comparable);
                policy.calls.compare(remedy, expected, &mut outcome);
                if let Some(refresh) = hit.refresh.filter(|_| is_comparable) {
                    refresh.observe(asked, sent, &mut outcome);
                }
            }
            CacheDecision::Join(waiter, _) => {
                let (sender, real) = oneshot::channel();
                Fingerprint::of_outcome(&mut outcome, move |own| _ = sender.send(own));
                tokio::task::spawn_local(count_joined(policy, waiter, asked, real));
            }
            CacheDecision::Fetch(fetch, _) => fetch.observe(asked, sent, &mut outcome),
            CacheDecision::Forward(_) | CacheDecision::Refuse => {}
        }
        outcome
    }
}

impl CachePolicy {
    /// What the answer would have been built from under `enforce`.
    fn note_observed_reads(
        &self,
        decision: &CacheDecision,
        request: &Request,
        sent: Instant,
        response: &mut Response,
    ) {
        let is_good = response.status().is_success() || response.status() == StatusCode::NOT_FOUND;
        let reads = match (decision, self.trusted()) {
            (CacheDecision::Hit(hit), _) => return self.note_reads(&hit.entry, request, response),
            _ if !(is_good && request.hints().is_collected_to_observe) => None,
            (_, Some(lasting)) => {
                let returned = response.extensions().get();
                Some(lasting.read_set(request.uri().path(), None, sent, returned))
                    .and_then(|(set, is_stamped)| is_stamped.then_some(set))
            }
            (_, None) => self.config.ttl.map(|ttl| ReadSet::plain(sent + ttl.0, sent)),
        };
        if let Some(reads) = reads {
            response.extensions_mut().insert(reads);
        }
    }
}

async fn count_joined(
    policy: Arc<CachePolicy>,
    waiter: FetchWaiter,
    asked: HeaderMap,
    real: oneshot::Receiver<Option<Fingerprint>>,
) {
    let real = real.await.ok().flatten();
    let expected = match timeout(MAX_LAG, waiter.outcome(policy.timeout)).await {
        Ok(FetchOutcome::Shared(entry)) if entry.variant.fits(&asked) => fingerprint(&entry),
        Ok(FetchOutcome::Failed(_)) => None,
        _ => return,
    };
    let is_same = expected.zip(real).map(|(expected, real)| expected == real);
    policy.calls.count_observed(Remedy::Coalesced, is_same);
}

impl Fetch {
    /// Ends the fetch with a request's own answer, as that goes by.
    fn observe(mut self: Box<Self>, asked: HeaderMap, sent: Instant, outcome: &mut Outcome) {
        let response = match outcome {
            Ok(response) => response,
            Err(problem) => return self.finish(FetchOutcome::Failed(problem.clone())),
        };
        let (mut head, body) = std::mem::take(response).into_parts();
        *response = http::Response::from_parts(head.clone(), body);
        // `enforce` would have asked without the caller's condition, and stored a body that is unknown here.
        let is_body_known = head.status != StatusCode::NOT_MODIFIED;
        if !is_body_known {
            head.status = StatusCode::OK;
        }
        let Some(reuse) = self.assess(&asked, sent, &head, response.body()) else { return };
        Fingerprint::take(response, self.policy.cache.max_entry, move |taken| {
            let Some(Fingerprint(taken)) = taken else {
                return self.give_up_sharing(head.status, Reason::TooLarge);
            };
            let body = if is_body_known { &taken.to_be_bytes()[..] } else { &[] };
            let entry = self.policy.entry(self.source.clone(), &asked, head, body, reuse);
            self.complete(&asked, &entry);
        });
    }
}

fn fingerprint(entry: &Entry) -> Option<Fingerprint> {
    entry.stored.body.first_chunk().map(|bytes| Fingerprint(u64::from_be_bytes(*bytes)))
}
