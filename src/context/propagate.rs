//! A lookup on a `propagate` route: answered from the scope, or fetched and added to it.

use std::sync::Arc;
use std::time::Duration;

use http::header::AGE;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::Instant;

use super::Call;
use super::fact::{Fact, millis, wall_time};
use super::marks::Stamp;
use crate::config;
use crate::http::fields::{self, CACHE_STATUS};
use crate::http::reuse::{self, Demand};
use crate::http::{
    Body, Caller, Fingerprint, Key, Origin, Outcome, Problem, Remedy, Request, Response, Sharing,
    Stored, Variant,
};
use crate::telemetry::{CallMeter, Counter, METRICS};

/// A larger answer would not fit in a scope beside its sealed form.
const MAX_ANSWER_BYTES: usize = 24 << 10;
/// A body that takes longer is a stream, which must not be held back.
const COLLECT_FOR: Duration = Duration::from_millis(50);

/// One route's settings, and its counts.
pub struct Propagation {
    ttl: Duration,
    sharing: Sharing,
    hits: Arc<Counter>,
    misses: Arc<Counter>,
    calls: Arc<CallMeter>,
}

impl Propagation {
    pub fn new(
        service: &str,
        route: &config::Route,
        config: &config::Propagate,
        calls: &Arc<CallMeter>,
    ) -> Self {
        let label = route.label();
        let count = |result| {
            METRICS.context_requests.series(&[
                ("service", service),
                ("route", &label),
                ("result", result),
            ])
        };
        Self {
            ttl: config.ttl.0,
            sharing: Sharing::new(config.share.unwrap_or(route.share), &route.key_headers),
            hits: count("hit"),
            misses: count("miss"),
            calls: Arc::clone(calls),
        }
    }

    pub fn key(&self, origin: Origin<'_>, request: &Request, caller: &Caller) -> Key {
        self.sharing.key(origin, request, caller)
    }
}

impl Call<'_> {
    pub async fn look_up<F: Future<Output = Outcome>>(
        &self,
        policy: &Propagation,
        key: Key,
        request: Request,
        fetch: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let demand = Demand::of(&request);
        if demand == Demand::Bypass {
            return fetch(request).await;
        }
        let known = (demand == Demand::Any).then(|| self.recall(policy, key, request.headers()));
        let mut response = if let Some(response) = known.flatten() {
            policy.hits.inc();
            policy.calls.count_saved(Remedy::Context, &request);
            response
        } else {
            policy.misses.inc();
            self.learn(policy, key, request, fetch).await?
        };
        self.show(response.headers_mut());
        Ok(response)
    }

    /// Fetches every time, and counts what `look_up` would have done. Facts still travel, so that
    /// the sidecars further down can count too.
    pub async fn observe<F: Future<Output = Outcome>>(
        &self,
        policy: &Propagation,
        key: Key,
        mut request: Request,
        fetch: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let demand = Demand::of(&request);
        let known =
            (demand == Demand::Any).then(|| self.recall(policy, key, request.headers())).flatten();
        match known.map(Response::into_body) {
            Some(Body::Stored(answer)) => {
                request.hints_mut().is_spared = true;
                let mut outcome = fetch(request).await;
                policy.calls.compare(Remedy::Context, Fingerprint::of(&answer), &mut outcome);
                outcome
            }
            _ if demand == Demand::Bypass => fetch(request).await,
            _ => self.learn(policy, key, request, fetch).await,
        }
    }

    async fn learn<F: Future<Output = Outcome>>(
        &self,
        policy: &Propagation,
        key: Key,
        request: Request,
        fetch: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let stamp = {
            let mut knowledge = self.scope.knowledge();
            // Whatever the service says now, a refusal included, replaces what it said before.
            knowledge.forget(key.digest, request.headers());
            knowledge.marks.stamp(self.service, self.sends_context)
        };
        let asked = request.headers().clone();
        let mut response = fetch(request).await?;
        if let Some(answer) = whole_answer(key, &asked, &mut response).await? {
            self.remember(policy, key, stamp, answer);
        }
        Ok(response)
    }

    fn recall(&self, policy: &Propagation, key: Key, request: &HeaderMap) -> Option<Response> {
        let now = wall_time();
        let knowledge = self.scope.knowledge();
        let fact = knowledge.find(key.digest, request, now)?;
        if self.sends_context && fact.stamp != knowledge.marks.stamp(self.service, true) {
            return None;
        }
        let mut response = fact.is_younger_than(policy.ttl, now).then(|| fact.answer.respond())?;
        let headers = response.headers_mut();
        headers.insert(AGE, (now.saturating_sub(fact.born) / 1000).into());
        headers.insert(CACHE_STATUS, HeaderValue::from_static("nearside; hit; detail=context"));
        Some(response)
    }

    fn remember(
        &self,
        policy: &Propagation,
        key: Key,
        stamp: Option<Stamp>,
        (answer, variant): (Arc<Stored>, Variant),
    ) {
        let (now, wall) = (Instant::now(), wall_time());
        // An answer from the cache is as old as its fetch.
        let born = wall.saturating_sub(millis(now.saturating_duration_since(answer.received)));
        let deadline =
            self.scope.deadline().map(|at| wall + millis(at.saturating_duration_since(now)));
        let expires = deadline.unwrap_or(u64::MAX).min(born + millis(policy.ttl));
        let fact =
            Fact { key: key.digest, service: self.service, stamp, born, expires, variant, answer };
        if let Some(known) = self.context.codec.seal_fact(fact) {
            self.scope.knowledge().learn(known, wall);
        }
    }
}

/// The response as a stored one, if it can be a fact. The response stays good for its own caller.
async fn whole_answer(
    key: Key,
    asked: &HeaderMap,
    response: &mut Response,
) -> Result<Option<(Arc<Stored>, Variant)>, Problem> {
    if response.status() != StatusCode::OK || response.extensions().get::<reuse::Stale>().is_some()
    {
        return Ok(None);
    }
    let (answer, variant) = if let Body::Stored(stored) = response.body() {
        let Some(variant) = reuse::variant(key, asked, &stored.headers()) else { return Ok(None) };
        (Some(Arc::clone(stored)).filter(|stored| stored.size() <= MAX_ANSWER_BYTES), variant)
    } else {
        let Some(variant) = reuse::variant(key, asked, response.headers()) else { return Ok(None) };
        // How this one call went is no part of the answer.
        let statuses: Vec<_> = response.headers().get_all(CACHE_STATUS).iter().cloned().collect();
        fields::set(response.headers_mut(), CACHE_STATUS, None);
        let stored = Box::pin(Stored::collect(response, MAX_ANSWER_BYTES, COLLECT_FOR)).await?;
        response.headers_mut().extend(statuses.into_iter().map(|status| (CACHE_STATUS, status)));
        (stored.map(Arc::new), variant)
    };
    if answer.is_none() {
        METRICS.context_left_out.inc();
    }
    Ok(answer.map(|answer| (answer, variant)))
}
