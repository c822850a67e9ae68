//! A route's `until_changed`: what it asks of the provider, and what it makes of the reply.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::response::Parts;
use tokio::time::Instant;

use super::token;
use super::tracker::{ChangeTracker, LastingTerms, Tracking};
use crate::cache::entry::EntrySource;
use crate::cache::lifetime::Lifetime;
use crate::config::Share;
use crate::http::{ChangeStamp, ReadSet, ReturnedReads, Subject};
use crate::telemetry::Gauge;
use crate::telemetry::log::Throttle;

pub struct Lasting {
    /// The `name` of the service's own sidecars.
    pub provider: Arc<str>,
    pub until_changed: Duration,
    pub share: Share,
    /// The route's patterns have no parameters.
    pub has_fixed_paths: bool,
    /// Set by `verify`, and kept for as long as the route's settings are.
    pub distrust: Arc<OnceLock<Arc<Gauge>>>,
}

impl Lasting {
    pub fn is_trusted(&self) -> bool {
        self.distrust.get().is_none()
    }

    /// `lifetime` is what the answer would have without `until_changed`.
    pub fn track(
        &self,
        changes: &ChangeTracker,
        source: &EntrySource,
        request: &HeaderMap,
        head: &Parts,
        lifetime: &Lifetime,
    ) -> Tracking {
        let (received, target) = (lifetime.received, source.ticket.validity.target());
        let path = target.split('?').next().unwrap_or_default();
        let (set, is_stamped) =
            self.read_set(path, source.heard, source.asked, head.extensions.get());
        let token_left = token::time_left(target, request, SystemTime::now());
        let terms = LastingTerms {
            asked: source.asked,
            received,
            ttl: lifetime.fresh_for,
            until_changed: self.until_changed.mul_f64(lifetime.jitter),
            token_expires: token_left.map(|left| received + left),
            is_stamped,
        };
        changes.admit(&source.ticket, &Subject::tags(&head.headers).collect::<Vec<_>>(), set, terms)
    }

    /// Also says whether the provider's sidecar has vouched for it.
    pub fn read_set(
        &self,
        path: &str,
        heard: Option<ChangeStamp>,
        asked: Instant,
        returned: Option<&ReturnedReads>,
    ) -> (ReadSet, bool) {
        let mut set = returned.map_or(ReadSet::empty(asked), |own| own.below.clone());
        let own =
            returned.and_then(|all| all.own.clone()).filter(|own| own.service == self.provider);
        let Some(mut own) = own else { return (set, false) };
        // One replica learns of another's messages late, and this sidecar may have heard them.
        own.stamp = own.stamp.max(heard.unwrap_or_default());
        // The path is added here, since that of a bulk call is not its item's.
        own.add(&[], Subject::of_path(path, self.has_fixed_paths));
        set.add(&own);
        (set, true)
    }
}

impl ChangeTracker {
    /// Looks at the answer to a call that had a query. A good one that no sidecar of `provider`
    /// has vouched for shows a pod whose writes go untold.
    pub fn witness(&self, provider: &Arc<str>, returned: Option<&ReturnedReads>, now: Instant) {
        static THROTTLE: Throttle = Throttle::new();
        let named = returned.and_then(|all| all.own.as_ref()).map(|own| &own.service);
        if named == Some(provider) {
            return;
        }
        self.veto(provider, now);
        if let Some(left_out) = THROTTLE.admit(now) {
            let cause = match (returned, named) {
                (None, _) => {
                    "it has no sidecar, an older one, one in `bypass`, or one without this `context` key"
                }
                (Some(_), None) => "its sidecar cannot reach Redis, or has no `name` or `cluster`",
                (Some(_), Some(_)) => "its sidecar has another `name`",
            };
            let service = &**provider;
            tracing::warn!(service, cause, left_out, "a service's answers keep only their `ttl`");
        }
    }
}
