//! In observe mode, the store holds each answer's fingerprint in place of the answer.

use std::sync::Arc;
use std::time::SystemTime;

use http::{Method, Response};
use tokio::time::Instant;

use super::entry::Entry;
use super::lifetime::Freshness;
use super::rules::Exchange;
use super::store::Found;
use super::wish::Wish;
use super::{Cache, Policy};
use crate::http::{Digest, Fingerprint, Key, Outcome, Remedy, Request};

/// Mixed into the key, so that a fingerprint can never be served as an answer.
const SHADOW: Digest = Digest([0x5a; 32]);

impl Cache {
    /// Sends every request on, and counts what `read` would have done with it.
    pub async fn observe<F: Future<Output = Outcome>>(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        key: Key,
        mut request: Request,
        sent: Instant,
        next: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let is_whole_get = |wish: &Wish| request.method() == Method::GET && !wish.has_range;
        let Some(wish) = Wish::of(&request).ok().filter(is_whole_get) else {
            return next(request).await;
        };
        let key = Key { digest: policy.own(key).digest.and(SHADOW), ..key };
        let (asked, place) = (request.headers().clone(), self.place(policy, request.uri()));
        let known = self.shadow_of(key, &asked, &wish, sent);
        request.hints_mut().is_spared = known.is_some();
        let mut outcome = next(request).await;

        // Had another's fetch been under way, this request would have waited for it.
        let joined = || {
            self.shadow_of(key, &asked, &wish, Instant::now())
                .filter(|own| own.0.place.asked <= sent)
        };
        let remedy = match &known {
            Some((_, Freshness::Revalidate)) => Remedy::Stale,
            Some(_) => Remedy::Cache,
            None => Remedy::Coalesced,
        };
        if let Some((entry, freshness)) = known.or_else(joined) {
            let expected = entry.stored.body.first_chunk().copied().map(u64::from_be_bytes);
            policy.calls.compare(remedy, Fingerprint(expected.unwrap_or_default()), &mut outcome);
            let would_refresh = freshness == Freshness::Revalidate
                || (entry.count_hit() && freshness == Freshness::Aging);
            if !(would_refresh && entry.claim_refresh(sent)) {
                return outcome;
            }
        }
        let mut response = outcome?;
        let (status, received, clock) = (response.status(), Instant::now(), SystemTime::now());
        let exchange = Exchange {
            key,
            request: &asked,
            status,
            response: response.headers(),
            sent,
            received,
            clock,
        };
        if let Some(reuse) = exchange.reuse(&policy.config) {
            let cache = Arc::clone(self);
            Fingerprint::take(&mut response, self.max_entry, move |taken| {
                let Some(Fingerprint(taken)) = taken else { return };
                let entry = Arc::new(Entry::new(
                    place,
                    Response::new(()).into_parts().0,
                    &taken.to_be_bytes(),
                    reuse,
                ));
                cache.changes.unless_outdated(&entry.place.stamp, || {
                    cache.store.insert(key.digest, &asked, &entry);
                });
            });
        }
        Ok(response)
    }

    fn shadow_of(
        &self,
        key: Key,
        asked: &http::HeaderMap,
        wish: &Wish,
        now: Instant,
    ) -> Option<(Arc<Entry>, Freshness)> {
        let (_, Found::Entry(entry)) = self.store.find(key.digest, None, asked, now) else {
            return None;
        };
        let freshness = entry.freshness(wish, now);
        (freshness.is_servable() && self.changes.is_current(&entry.place.stamp))
            .then_some((entry, freshness))
    }
}
