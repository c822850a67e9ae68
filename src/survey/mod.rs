//! The stage in which a sidecar in observe mode learns of its traffic, for `nearside advise`.
//!
//! It has a fixed size. Of bodies, queries, ids and header values it holds only digests.

mod callers;
mod repeats;
mod shapes;
mod slots;
pub mod view;

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::service_fn;

use self::callers::CallerStats;
use self::repeats::{Repeats, SeenLookup};
use self::shapes::Shapes;
use self::view::{Forwarding, Step, View};
use crate::config::{Config, Service};
use crate::http::reuse::{self, ReuseMode};
use crate::http::trace;
use crate::http::{
    CallerNames, Digest, Direction, Fingerprint, Key, Outcome, Request, RequestClass,
    ResponseClass, Stage,
};
use crate::route::Address;

const MAX_STEPS: usize = 4096;
/// A larger answer would not be cached by default.
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct SurveyPolicy {
    pub survey: Arc<Survey>,
    pub names: CallerNames,
}

pub struct Survey {
    began: Instant,
    calls: Mutex<Calls>,
    callers: Mutex<CallerStats>,
}

#[derive(Default)]
struct Calls {
    shapes: Shapes,
    repeats: Repeats,
    steps: VecDeque<Step>,
    forwarding: Forwarding,
}

/// A call whose answer is still to come.
struct PendingCall {
    survey: Arc<Survey>,
    service: String,
    route: String,
    method: Method,
    path: String,
    key: Key,
    /// Absent for what no cache could answer.
    lookup: Option<(SeenLookup, HeaderMap)>,
    path_digest: u64,
    trace: Option<u128>,
    has_scope: bool,
    is_write: bool,
    sent: Instant,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

async fn serve(request: Request, next: impl Stage) -> Outcome {
    match request.policy::<SurveyPolicy>() {
        Some(policy) => Box::pin(policy.record(request, next)).await,
        None => next.send(request).await,
    }
}

impl SurveyPolicy {
    async fn record(&self, request: Request, next: impl Stage) -> Outcome {
        if request.route().direction == Direction::Inbound {
            let second = self.survey.micros(request.now()) / 1_000_000;
            let (path, caller) = (request.uri().path(), request.caller());
            self.survey.callers.lock().note(path, caller, self.names, second);
            return next.send(request).await;
        }
        let call = self.survey.begin(&request);
        let mut outcome = next.send(request).await;
        call.end_with(&mut outcome);
        outcome
    }
}

impl Survey {
    pub fn new(now: Instant) -> Self {
        Self { began: now, calls: Mutex::default(), callers: Mutex::default() }
    }

    fn begin(self: &Arc<Self>, request: &Request) -> PendingCall {
        let (origin, key) = (request.origin(), request.key());
        let (uri, headers) = (request.uri(), request.headers());
        let server = (origin.service, origin.address);
        let lookup = (ReuseMode::of(request) == ReuseMode::Any).then(|| {
            let resource = digest(&(server, uri.path(), uri.query()));
            (
                SeenLookup::new(key.digest.short(), resource, headers, uri.query().is_some()),
                headers.clone(),
            )
        });
        let unlisted = || origin.address.and_then(Address::host).unwrap_or_default();
        PendingCall {
            survey: Arc::clone(self),
            service: if origin.service.is_empty() { unlisted() } else { origin.service.to_owned() },
            route: request.route().label.clone(),
            method: request.method().clone(),
            path: uri.path().to_owned(),
            key,
            lookup,
            path_digest: digest(&(server, uri.path())),
            trace: trace::extract(headers)
                .map(|own| u128::from_be_bytes(own.trace_id().to_bytes())),
            has_scope: request.hints().has_scope_token,
            is_write: request.class() == RequestClass::Write,
            sent: request.now(),
        }
    }

    pub fn view(&self, config: &Config) -> View {
        let policy = |(name, own): (&String, &Service)| {
            Some((name.clone(), own.discovered.as_ref()?.policy.clone()))
        };
        let (seconds, traffic) = (self.began.elapsed().as_secs(), self.callers.lock().traffic());
        let calls = self.calls.lock();
        View {
            version: 1,
            seconds,
            config: config.to_json(),
            policies: config.services.iter().filter_map(policy).collect(),
            shapes: calls.shapes.all(),
            steps: calls.steps.iter().cloned().collect(),
            has_dropped_steps: calls.steps.len() == MAX_STEPS,
            forwarding: calls.forwarding,
            traffic,
        }
    }

    /// From 1, so that 0 can mean never.
    fn micros(&self, at: Instant) -> u64 {
        u64::try_from(at.saturating_duration_since(self.began).as_micros()).unwrap_or_default() + 1
    }
}

impl PendingCall {
    fn end_with(self, outcome: &mut Outcome) {
        let (Ok(response), Some((_, asked))) = (outcome, &self.lookup) else {
            return self.record(None, false);
        };
        let status = response.status();
        if ResponseClass::of_response(response).is_failure() || status == StatusCode::NOT_MODIFIED {
            return self.record(None, false);
        }
        let is_shareable = status == StatusCode::OK
            && reuse::variant(self.key, asked, response.headers()).is_some();
        Fingerprint::take(response, MAX_ANSWER_BYTES, move |answer| {
            self.record(answer, is_shareable);
        });
    }

    fn record(self, answer: Option<Fingerprint>, is_shareable: bool) {
        let (survey, now) = (&self.survey, Instant::now());
        let (sent, ended) = (survey.micros(self.sent), survey.micros(now));
        let Calls { shapes, repeats, steps, forwarding } = &mut *survey.calls.lock();
        forwarding.calls += 1;
        forwarding.with_trace += u64::from(self.trace.is_some());
        forwarding.with_state += u64::from(self.has_scope);
        if self.is_write {
            repeats.note_write(self.path_digest, ended);
        }
        let Some(shape) = shapes.of(&self.service, &self.route, &self.method, &self.path) else {
            return;
        };
        shape.counts.calls += 1;
        let mut hits = 0;
        if let Some(((lookup, headers), answer)) = self.lookup.as_ref().zip(answer) {
            let seen = repeats::Seen {
                answer: answer.0,
                is_shareable,
                path_digest: self.path_digest,
                sent,
                ended,
            };
            hits = repeats.note_lookup(lookup, headers, &seen, shape);
        }
        let Some(trace) = self.trace else { return };
        // Mixed with the trace's id, which is not kept, so that nobody can test a guess at a credential.
        let within_trace = |bytes: &[u8]| {
            Digest(
                blake3::Hasher::new().update(&trace.to_be_bytes()).update(bytes).finalize().into(),
            )
            .short()
        };
        let micros = |ago: Duration| {
            let since_1970 =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(ago);
            since_1970.as_micros().try_into().unwrap_or_default()
        };
        if steps.len() == MAX_STEPS {
            steps.pop_front();
        }
        let answer = answer.filter(|_| is_shareable);
        steps.push_back(Step {
            trace: within_trace(b""),
            service: self.service,
            pattern: shape.pattern.clone(),
            lookup: answer
                .map(|own| (within_trace(&self.key.digest.0), within_trace(&own.0.to_be_bytes()))),
            is_write: self.is_write,
            has_scope: self.has_scope,
            hits,
            sent: micros(now.saturating_duration_since(self.sent)),
            ended: micros(Duration::ZERO),
        });
    }
}

/// Keyed, so that nobody can aim at a slot.
fn digest(value: &impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}
