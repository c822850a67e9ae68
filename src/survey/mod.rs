//! The stage in which a sidecar learns of its traffic, for `nearside advise`.
//!
//! It has a fixed size. Of bodies, queries, ids and header values it holds only digests.

mod answer;
mod call;
mod callers;
mod latest;
mod quota;
mod repeats;
mod shapes;
mod steps;
mod tee;
pub mod view;

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use http::Method;
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::service_fn;

use self::call::WatchedCall;
use self::callers::CallerStats;
use self::quota::WatchQuota;
use self::repeats::Repeats;
use self::shapes::Shapes;
use self::steps::Steps;
use self::view::{Forwarding, View};
use crate::config::{self, Config, Mode, Service};
use crate::http::{CallerNames, Outcome, Request, Stage, detour};

pub struct SurveyPolicy {
    survey: Arc<Survey>,
    watched: WatchedTraffic,
}

enum WatchedTraffic {
    /// The requests of an inbound route.
    Callers(CallerNames),
    EveryCall,
    /// On an enforced route, within the quota. Its GETs may have a policy already.
    SomeCalls {
        are_posts_only: bool,
    },
}

pub struct Survey {
    began: Instant,
    quota: WatchQuota,
    calls: Mutex<Calls>,
    callers: Mutex<CallerStats>,
}

#[derive(Default)]
struct Calls {
    shapes: Shapes,
    repeats: Repeats,
    steps: Steps,
    forwarding: Forwarding,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.route().policy::<SurveyPolicy>().and_then(|policy| policy.admit(&request)) {
        Some(survey) => detour(WatchedCall::send(survey, request, next)),
        None => next.pass_on(request),
    }
}

impl SurveyPolicy {
    /// `None` unless something is observed.
    pub fn inbound(survey: &Arc<Survey>, config: &Config) -> Option<Self> {
        let watched = WatchedTraffic::Callers(CallerNames::new(&config.caller));
        config.observes_calls().then(|| Self { survey: Arc::clone(survey), watched })
    }

    /// `None` for a route that needs no advice.
    pub fn outbound(survey: &Arc<Survey>, route: &config::Route, mode: Mode) -> Option<Self> {
        let has_policy = route.shares_answers() || route.batch.is_some();
        let watched = match mode {
            Mode::Observe => WatchedTraffic::EveryCall,
            Mode::Enforce if !(has_policy && route.shares_posts()) => {
                WatchedTraffic::SomeCalls { are_posts_only: has_policy }
            }
            Mode::Enforce | Mode::Bypass => return None,
        };
        Some(Self { survey: Arc::clone(survey), watched })
    }

    /// Gives the survey, if the request is a call to be followed to its end.
    fn admit(&self, request: &Request) -> Option<Arc<Survey>> {
        let now = || self.survey.micros(request.now());
        let is_followed = match self.watched {
            WatchedTraffic::Callers(names) => {
                let (path, caller) = (request.uri().path(), request.caller());
                self.survey.callers.lock().note(path, caller, names, now() / 1_000_000);
                false
            }
            WatchedTraffic::EveryCall => true,
            WatchedTraffic::SomeCalls { are_posts_only } => {
                (!are_posts_only || request.method() == Method::POST)
                    && self.survey.quota.admit(now())
            }
        };
        is_followed.then(|| Arc::clone(&self.survey))
    }
}

impl Survey {
    pub fn new(now: Instant) -> Self {
        let quota = WatchQuota::default();
        Self { began: now, quota, calls: Mutex::default(), callers: Mutex::default() }
    }

    pub fn view(&self, config: &Config) -> View {
        let policy = |(name, own): (&String, &Service)| {
            Some((name.clone(), own.discovered.as_ref()?.policy.clone()))
        };
        let (seconds, traffic) = (self.began.elapsed().as_secs(), self.callers.lock().traffic());
        let advised_policy = config.pod.as_ref().and_then(|pod| pod.advised.clone());
        let (policies, config) =
            (config.services.iter().filter_map(policy).collect(), config.to_json());
        let calls = self.calls.lock();
        let mut shapes = calls.shapes.all();
        let began = micros_since_1970(self.began);
        for shape in &mut shapes {
            shape.counts.latest.prepare_for_view(began);
        }
        let (shapes, other_shapes) = shapes.into_iter().partition(view::Shape::is_plain);
        View {
            version: 1,
            seconds,
            config,
            policies,
            shapes,
            other_shapes,
            steps: calls.steps.all(),
            has_dropped_steps: calls.steps.is_full(),
            has_gaps: self.quota.was_spent(),
            tunnels: std::collections::BTreeMap::new(),
            uncovered: std::collections::BTreeMap::new(),
            advised_policy,
            present: None,
            dry_runs: Vec::new(),
            forwarding: calls.forwarding,
            traffic,
        }
    }

    /// From 1, so that 0 can mean never.
    fn micros(&self, at: Instant) -> u64 {
        u64::try_from(at.saturating_duration_since(self.began).as_micros()).unwrap_or_default() + 1
    }
}

/// Unlike an `Instant`, it can be held against the times of other sidecars.
fn micros_since_1970(at: Instant) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_sub(at.elapsed()).as_micros().try_into().unwrap_or_default()
}

/// Keyed, so that nobody can aim at a slot.
fn digest(value: &impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}
