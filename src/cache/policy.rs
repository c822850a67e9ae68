//! One route's cache settings, and its counts.

use std::sync::Arc;
use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, Uri};
use tokio::time::Instant;

use super::Cache;
use super::changes::lasting::Lasting;
use super::entry::{Entry, EntrySource};
use super::rules::Reuse;
use super::status::CacheStatus;
use super::verify::HitVerifier;
use crate::config::{Mode, Route, RouteCache};
use crate::http::{Digest, Key, Outcome, ReadSet, ReadsQuery, Reason, Request, Response, Subject};
use crate::telemetry::{CacheCounts, CallMeter};

pub struct CachePolicy {
    pub(super) cache: Arc<Cache>,
    pub(super) is_observed: bool,
    pub(super) service: Arc<str>,
    pub(super) config: RouteCache,
    pub(super) timeout: Option<Duration>,
    /// A conditional request cannot join a batch, which saves more than a 304 does.
    pub(super) is_batched: bool,
    /// Mixed into every key, so that entries made under other settings are never found.
    pub(super) salt: Digest,
    pub(super) calls: Arc<CallMeter>,
    pub(super) lasting: Option<Box<Lasting>>,
    pub(super) verifier: HitVerifier,
}

/// A route with a cache, and what it takes from its service.
#[derive(Clone, Copy)]
pub struct CachedRoute<'a> {
    pub service: &'a Arc<str>,
    pub route: &'a Route,
    pub config: &'a RouteCache,
    pub timeout: Option<Duration>,
    pub settle: Duration,
    /// The `name` of the service's own sidecars, if this one has what `until_changed` needs.
    pub provider: Option<&'a Arc<str>>,
}

impl CachePolicy {
    /// `unchanged` is the policy whose entries this one may go on using.
    pub fn new(
        cache: &Arc<Cache>,
        CachedRoute { service, route, config, timeout, settle, provider }: CachedRoute<'_>,
        calls: &Arc<CallMeter>,
        unchanged: Option<&Self>,
    ) -> Self {
        let is_observed = route.mode == Some(Mode::Observe);
        let lasts = config.until_changed.zip(provider);
        let unchanged = unchanged.filter(|old| {
            old.is_observed == is_observed && old.lasting.is_some() == lasts.is_some()
        });
        let distrust = unchanged.and_then(|old| Some(Arc::clone(&old.lasting.as_ref()?.distrust)));
        let share = config.verify.map(|share| share.0);
        Self {
            cache: Arc::clone(cache),
            is_observed,
            service: Arc::clone(service),
            config: config.clone(),
            timeout,
            is_batched: route.batch.is_some(),
            salt: unchanged.map_or_else(|| Digest(rand::random()), |old| old.salt),
            calls: Arc::clone(calls),
            lasting: lasts.map(|(until_changed, provider)| {
                Box::new(Lasting {
                    provider: Arc::clone(provider),
                    until_changed: until_changed.0,
                    share: route.share,
                    has_fixed_paths: route
                        .patterns
                        .iter()
                        .all(|own| own.parameters().next().is_none() && !own.is_open_ended()),
                    distrust: distrust.unwrap_or_default(),
                })
            }),
            verifier: HitVerifier::new(share, lasts.is_some(), route.label(), settle),
        }
    }

    /// Stays the same for as long as answers that were built from this route's may last.
    pub fn lasting_salt(&self) -> Option<Digest> {
        self.lasting.as_ref().map(|_| self.salt)
    }

    /// `None` unless the route has `until_changed`, and `verify` has found no fault with that.
    pub(super) fn trusted(&self) -> Option<&Lasting> {
        self.lasting.as_deref().filter(|own| own.is_trusted())
    }

    /// A route that has `until_changed` says why that was of no use.
    pub(super) fn blame_expiry(&self, reason: Reason) -> Reason {
        match (reason, &self.lasting) {
            (Reason::Expired, Some(own)) if !own.is_trusted() => Reason::Distrusted,
            (Reason::Expired, None) if self.config.until_changed.is_some() => Reason::NoStamp,
            (reason, _) => reason,
        }
    }

    /// Tells the request being served what it has read, if it wants to know.
    pub(super) fn note_reads(&self, entry: &Entry, request: &Request, response: &mut Response) {
        let hints = request.hints();
        if !hints.is_collected
            || (self.is_observed && !hints.is_collected_to_observe)
            || entry.stored.status.is_server_error()
        {
            return;
        }
        let now = Instant::now();
        response.extensions_mut().insert(match &entry.tracking {
            Some(own) => self.cache.changes.export(own, &entry.source.ticket.validity, now),
            None => ReadSet::plain(entry.lifetime.fresh_until(), now),
        });
    }

    /// What a fetch asks of the provider's sidecar.
    pub(super) fn query(&self) -> Option<ReadsQuery> {
        self.trusted()
            .map(|own| ReadsQuery::Read { share: own.share, is_observed: self.is_observed })
    }

    pub(super) fn entry(
        &self,
        source: EntrySource,
        request: &HeaderMap,
        head: Parts,
        body: &[u8],
        reuse: Reuse,
    ) -> Arc<Entry> {
        let lasting = self.trusted().filter(|_| !head.status.is_server_error());
        let tracking = lasting
            .map(|own| own.track(&self.cache.changes, &source, request, &head, &reuse.lifetime));
        let joinable_until = tracking.as_ref().map(|own| own.joinable_until).or_else(|| {
            source.ticket.list(&Subject::tags(&head.headers).collect::<Vec<_>>(), &[], source.asked)
        });
        let mut entry = Entry::new(source, head, body, reuse);
        (entry.tracking, entry.joinable_until) = (tracking.map(Box::new), joinable_until);
        Arc::new(entry)
    }

    pub(super) fn counts(&self) -> &CacheCounts {
        self.calls.cache_counts(&CacheStatus::RESULTS)
    }

    pub(super) fn key_of(&self, request: &Request) -> Key {
        let (key, backend) = (request.key(), request.destination().backend());
        let salt = backend.map_or(self.salt, |own| self.salt.and(own.salt));
        Key { digest: key.digest.and(salt), ..key }
    }

    pub(super) fn source(&self, uri: &Uri) -> EntrySource {
        let (target, lasting) =
            (uri.path_and_query().map_or("", |own| own.as_str()), self.trusted());
        EntrySource {
            asked: Instant::now(),
            heard: lasting.and_then(|own| self.cache.changes.position(&own.provider)),
            ticket: Arc::new(self.cache.index.ticket(&self.service, target, lasting.is_some())),
        }
    }

    /// Says what the cache did, to the caller and in the metrics.
    pub(super) fn report(&self, status: &CacheStatus, mut outcome: Outcome) -> Outcome {
        self.counts().by_result[status.result()].inc();
        if let Ok(response) = &mut outcome {
            status.add_to(response);
        }
        outcome
    }
}
