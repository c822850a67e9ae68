//! Fetches a share of the hits again, to notice answers that have changed with no write seen.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, IF_RANGE, RANGE};
use http::{HeaderMap, Method, StatusCode};
use serde_json::Value as Json;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::changes::LEASE;
use super::entry::Entry;
use super::index::Standing;
use super::lookup::CacheLookup;
use super::store::Found;
use super::{CachePolicy, revalidate};
use crate::http::reuse::Unshareable;
use crate::http::{
    Body, Change, Fingerprint, Outcome, ReadsQuery, Reason, Request, Stage, StoredResponse, coding,
    fields,
};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

const DEFAULT_SHARE: f64 = 0.01;
const TIMEOUT: Duration = Duration::from_secs(10);
const COLLECT_FOR: Duration = Duration::from_secs(1);
/// The cache that began a verification judges last, so that one further down takes the blame.
const LAST_WORD: Duration = Duration::from_millis(250);
static ROOM: Semaphore = Semaphore::const_new(64);

/// One route's `verify`.
pub struct HitVerifier {
    share: f64,
    route: String,
    /// The service's `settle`.
    settle: Duration,
    counts: OnceLock<[Arc<Counter>; 4]>,
}

#[derive(Clone, Copy)]
enum VerifyResult {
    Same,
    /// It differed, and a write accounts for that.
    Explained,
    Unexplained,
    /// The call failed, writes could not be heard, or a plain cache below may be the cause.
    Unknown,
}

impl HitVerifier {
    pub fn new(share: Option<f64>, is_lasting: bool, route: String, settle: Duration) -> Self {
        let share = share.unwrap_or(if is_lasting { DEFAULT_SHARE } else { 0.0 });
        Self { share, route, settle, counts: OnceLock::new() }
    }

    pub fn picks(&self, entry: &Entry) -> Option<SemaphorePermit<'static>> {
        let is_picked = self.share > 0.0
            && rand::random_bool(self.share)
            && entry.stored.status != StatusCode::PARTIAL_CONTENT;
        is_picked.then(|| ROOM.try_acquire().ok()).flatten()
    }
}

/// `request` has had `entry` for its answer.
pub fn start(
    policy: Arc<CachePolicy>,
    entry: Arc<Entry>,
    mut request: Request,
    next: impl Stage,
    room: SemaphorePermit<'static>,
) {
    request.detach();
    request.set_span(None);
    let hints = request.hints_mut();
    (hints.is_own_work, hints.query) = (true, Some(ReadsQuery::Verify));
    if request.method() == Method::HEAD {
        *request.method_mut() = Method::GET;
    }
    fields::remove_where(request.headers_mut(), |name| matches!(*name, RANGE | IF_RANGE));
    revalidate::replace_conditions(request.headers_mut(), None);
    tokio::task::spawn_local(async move {
        let is_same = match timeout(TIMEOUT, next.send(request)).await {
            Ok(mut outcome) => policy.compare(&entry, &mut outcome).await,
            Err(_) => None,
        };
        policy.judge(&entry, is_same, LAST_WORD).await;
        drop(room);
    });
}

impl CacheLookup {
    /// For a call that another cache's verification has caused. This cache checks its own entry too.
    pub async fn verify_in_passing(self, next: impl Stage) -> Outcome {
        let entry = match self.find(self.began) {
            // An observed entry has no body to compare.
            (_, Found::Entry(entry)) if !self.policy.is_observed => Some(entry),
            _ => None,
        };
        let entry = entry.filter(|entry| {
            entry.freshness(&self.cache_request, self.began).is_fresh()
                && self.asks_for_all_of(entry)
        });
        let Self { policy, mut request, .. } = self;
        request.explain(Reason::Request);
        let mut outcome = next.send(request).await;
        if let Some((entry, room)) = entry.and_then(|entry| Some((entry, ROOM.try_acquire().ok()?)))
        {
            let is_same = policy.compare(&entry, &mut outcome).await;
            tokio::task::spawn_local(async move {
                policy.judge(&entry, is_same, Duration::ZERO).await;
                drop(room);
            });
        }
        outcome
    }
}

impl CachePolicy {
    /// `None` if the outcome does not tell what the answer is. It stays good for its own caller.
    async fn compare(&self, entry: &Entry, outcome: &mut Outcome) -> Option<bool> {
        let response = outcome.as_mut().ok()?;
        let status = response.status();
        if !matches!(status.as_u16(), 200..=204 | 300 | 301 | 308 | 404 | 410)
            || response.extensions().get::<Unshareable>().is_some()
        {
            return None;
        }
        // The sidecar words the 404 of a batch's item itself.
        if status != entry.stored.status || !status.is_success() {
            return Some(status == entry.stored.status);
        }
        let until = Instant::now() + COLLECT_FOR;
        match response.body_mut().read_ahead(self.cache.max_entry, until).await {
            Ok(body) => {
                *response.body_mut() = Body::Whole(body.clone()?);
                Some(says_the_same(&entry.stored, response.headers(), &body?))
            }
            Err(problem) => {
                *outcome = Err(problem);
                None
            }
        }
    }

    async fn judge(&self, entry: &Entry, is_same: Option<bool>, delay: Duration) {
        let result = match is_same {
            None => VerifyResult::Unknown,
            Some(true) => VerifyResult::Same,
            Some(false) => {
                entry.retire();
                sleep(LEASE + self.verifier.settle + delay).await;
                self.explain_difference(entry)
            }
        };
        let HitVerifier { route, counts, .. } = &self.verifier;
        let series = |result| {
            let labels = [("service", &*self.service), ("route", route), ("result", result)];
            METRICS.cache_verifications.series(&labels)
        };
        counts.get_or_init(|| ["same", "explained", "unexplained", "unknown"].map(series))
            [result as usize]
            .inc();
    }

    fn explain_difference(&self, entry: &Entry) -> VerifyResult {
        static THROTTLE: Throttle = Throttle::new();
        let (now, validity) = (Instant::now(), &entry.source.ticket.validity);
        let promised = entry.tracking.as_ref().filter(|own| own.may_outlast_ttl());
        match entry.standing(now) {
            Standing::Outdated => return VerifyResult::Explained,
            Standing::Doubtful => return VerifyResult::Unknown,
            Standing::Current
                if promised
                    .is_some_and(|own| own.has_plain_part || !own.is_leased(validity, now)) =>
            {
                return VerifyResult::Unknown;
            }
            Standing::Current => {}
        }
        let (service, route) = (&*self.service, &*self.verifier.route);
        if promised.is_some() {
            self.distrust(now);
        } else if let Some(left_out) = THROTTLE.admit(now) {
            tracing::warn!(service, route, left_out, "a cached answer changed with no write seen");
        }
        VerifyResult::Unexplained
    }

    fn distrust(&self, now: Instant) {
        let (service, route) = (&*self.service, &*self.verifier.route);
        let Some(lasting) = &self.lasting else { return };
        let gauge = METRICS.cache_distrusted.series(&[("service", service), ("route", route)]);
        gauge.set(1);
        if lasting.distrust.set(gauge).is_ok() {
            tracing::warn!(
                service,
                route,
                "a cached answer changed with no write seen, so its route keeps only its `ttl`"
            );
            // Other caches may hold the same answer, and answers that were built from it.
            self.cache.index.change_here(&lasting.provider, &Change::Everything, now);
            if let Some(outlets) = &self.cache.outlets {
                outlets.announcer.announce(&lasting.provider, Change::Everything);
            }
        }
    }
}

/// Equal answers may differ in their compression, or in how their JSON or protobuf is laid out.
fn says_the_same(stored: &StoredResponse, headers: &HeaderMap, body: &Bytes) -> bool {
    if stored.body == body {
        return true;
    }
    let read = |headers: &HeaderMap, body: &Bytes| {
        let decoded =
            headers.get(CONTENT_ENCODING).and_then(|own| coding::decode(own.as_bytes(), body));
        let body = decoded.map_or_else(|| body.clone(), Bytes::from);
        serde_json::from_slice::<Json>(&body)
            .map_err(|_| Fingerprint::of_whole(stored.status, headers, &body))
    };
    read(&stored.headers(), &stored.body) == read(headers, body)
}
