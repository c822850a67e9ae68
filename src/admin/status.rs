//! What the admin port shows of the running sidecar, and what it can ask of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

use super::explain::{CallExplainer, Explanation, ImaginedCall};
use super::figures::{Figures, LinkSecurity};
use super::period::CountingPeriod;
use crate::cache::{Cache, Selection};
use crate::config::{self, Config};
use crate::http::{CallerNames, Problem, ProxyError, Reason};
use crate::kube::Probes;
use crate::limit::Limits;
use crate::survey::Survey;
use crate::survey::view::{ObservedHits, PresentCalls, View};
use crate::telemetry::{METRICS, UncoveredCallers};
use crate::upstream::Endpoints;

const MAX_OFFENDERS: usize = 50;
/// How far apart two looks may be for a rate.
const RATE_SECONDS: std::ops::Range<f64> = 0.5..5.0;

/// The kubelet starts the hooks of the app and of the sidecar at about the same time.
const DRAIN_BEGINS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct AdminState {
    current: ArcSwapOption<InForce>,
    reload_error: Mutex<Option<String>>,
    period: Mutex<Option<CountingPeriod>>,
    /// The last one or two that a status page was given.
    looks: Mutex<Vec<Figures>>,
    is_draining: AtomicBool,
    drain_wanted: Notify,
    drained: SetOnce<Drained>,
    /// Set in a pod.
    pub(super) probes: Option<Arc<Probes>>,
}

/// What is in force.
pub struct InForce {
    pub config: Arc<Config>,
    pub workers: usize,
    pub explainer: Box<dyn CallExplainer>,
    pub cache: Arc<Cache>,
    pub limits: Arc<Limits>,
    pub endpoints: BTreeMap<String, Arc<Endpoints>>,
    pub survey: Arc<Survey>,
    pub uncovered: Option<Arc<UncoveredCallers>>,
}

/// How the drain of the inbound side ended.
#[derive(Debug, Clone, Copy, Deserialize, Serialize)]
pub struct Drained {
    /// Connections that were still open when the time ran out.
    pub cut: usize,
}

#[derive(Debug, Clone, Copy, Deserialize, Serialize)]
pub struct Purged {
    /// Stored answers that were removed.
    pub purged: usize,
    /// With `cluster` set: whether Redis has taken the purge for the other sidecars.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

impl AdminState {
    pub fn new(probes: Option<Arc<Probes>>) -> Self {
        Self { probes, ..Self::default() }
    }

    pub fn config(&self) -> Arc<Config> {
        self.current.load().as_ref().map(|own| Arc::clone(&own.config)).unwrap_or_default()
    }

    pub fn set_current(&self, current: InForce) {
        let mut period = self.period.lock();
        let counts = || Figures::of_metrics(&METRICS.text());
        *period = Some(CountingPeriod::after(period.take(), &current.config, counts));
        self.current.store(Some(current.into()));
    }

    pub fn set_reload_error(&self, error: Option<String>) {
        METRICS.config_rejected.set(error.is_some().into());
        *self.reload_error.lock() = error;
    }

    pub(super) fn figures(&self) -> Figures {
        let (config, current, now) = (self.config(), self.current.load_full(), Instant::now());
        let endpoints = current.iter().flat_map(|own| &own.endpoints);
        let mut most_limited =
            current.as_ref().map(|own| own.limits.offenders()).unwrap_or_default();
        let more_limited = most_limited.len().saturating_sub(MAX_OFFENDERS);
        most_limited.truncate(MAX_OFFENDERS);
        let security = |(name, own): (&String, &config::Service)| {
            Some((name.clone(), LinkSecurity::of(&own.or(&config.service_defaults))?))
        };
        let counts = Figures {
            name: config.name.clone().unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            mode: config.mode,
            is_draining: !self.is_ready(),
            is_drained: self.drained.initialized(),
            reload_error: self.reload_error.lock().clone(),
            notice: self.workers_until_restart().map(|running| {
                format!("{running} workers run; the new number takes effect at the next start.")
            }),
            most_limited,
            more_limited,
            endpoints: endpoints.map(|(name, own)| (name.clone(), own.states(now))).collect(),
            security: config.services.iter().filter_map(security).collect(),
            ..Figures::of_metrics(&METRICS.text())
        };
        match &mut *self.period.lock() {
            Some(period) => period.of(counts),
            None => counts,
        }
    }

    /// For the probes port, which anyone can reach: no more than its metrics show.
    pub(super) fn public_figures(&self) -> Figures {
        let all = self.figures();
        let reload_error = all.reload_error.as_ref().map(|_| "its log says why".to_owned());
        Figures {
            reload_error,
            most_limited: Vec::new(),
            more_limited: 0,
            endpoints: BTreeMap::new(),
            ..all
        }
    }

    /// With the look that its rates count from. Pages that are open side by side share those.
    pub(super) fn figures_after(&self) -> (Option<Figures>, Figures) {
        let (now, mut looks) = (self.figures(), self.looks.lock());
        looks.retain(|look| {
            look.period == now.period && now.seconds - look.seconds < RATE_SECONDS.end
        });
        let before =
            looks.iter().rposition(|look| RATE_SECONDS.contains(&(now.seconds - look.seconds)));
        looks.drain(..before.unwrap_or(0));
        let before = before.map(|_| looks[0].clone());
        if looks.last().is_none_or(|last| now.seconds - last.seconds >= RATE_SECONDS.start) {
            looks.push(now.clone());
        }
        (before, now)
    }

    /// How many run, if the config asks for another number.
    fn workers_until_restart(&self) -> Option<usize> {
        let current = self.current.load_full()?;
        Some(current.workers).filter(|own| {
            current.config.workers.is_some_and(|wanted| wanted.get() as usize != *own)
        })
    }

    pub(super) fn config_in_force(&self) -> serde_json::Value {
        let config = self.config();
        let mut json = config.to_json();
        CallerNames::new(&config.caller).hide_overrides(&mut json);
        if let Some(running) = self.workers_until_restart() {
            json["workers"] = running.into();
        }
        json
    }

    pub(super) async fn explain(
        &self,
        call: Option<&ImaginedCall>,
    ) -> Result<Explanation, Problem> {
        let current = || self.current.load_full().ok_or_else(|| Problem::unavailable("starting"));
        let Some(call) = call else { return Ok(Explanation::new(&self.config(), None)) };
        current()?.explainer.prepare(call).await;
        let current = current()?;
        Ok(Explanation::new(&current.config, Some(current.explainer.explain(call).await?)))
    }

    /// With the steps of one trace in `one_in`.
    pub(super) fn view(&self, one_in: u64) -> Result<View, Problem> {
        let (current, config, figures) = (self.current.load_full(), self.config(), self.figures());
        let mut view = current.map(|own| View {
            uncovered: own.uncovered.as_ref().map(|own| own.by_identity()).unwrap_or_default(),
            ..own.survey.view(&config)
        });
        if let Some(view) = &mut view {
            view.steps.retain(|step| step.trace.is_multiple_of(one_in.max(1)));
            CallerNames::new(&config.caller).hide_overrides(&mut view.config);
            let has_restarted =
                self.period.lock().as_ref().is_some_and(CountingPeriod::has_restarted);
            let present =
                view.present.insert(PresentCalls { has_restarted, ..PresentCalls::default() });
            for route in figures.routes {
                let unsaved =
                    |reason: Reason| route.not_saved.get(reason.name()).copied().unwrap_or(0);
                if unsaved(Reason::Tunnel) > 0 {
                    *view.tunnels.entry(route.service.clone()).or_default() +=
                        unsaved(Reason::Tunnel);
                }
                present.asked += route.asked;
                present.saved += route.saved;
                present.would_save += route.would_save;
                present.without_policy += unsaved(Reason::NoRoute) + unsaved(Reason::Write);
                if route.compared > 0 {
                    let (compared, wrong) = (route.compared, route.would_be_wrong);
                    let (service, route) = (route.service, route.route);
                    view.dry_runs.push(ObservedHits { service, route, compared, wrong });
                }
            }
        }
        let has_seen = |view: &View| {
            view.forwarding.calls > 0
                || view.present.is_some_and(|own| own.asked > 0)
                || !view.uncovered.is_empty()
        };
        let detail =
            "this sidecar has seen no call: let some traffic pass through its `outbound` port";
        view.filter(|view| has_seen(view) || config.observes_calls())
            .ok_or_else(|| Problem::new(ProxyError::BadRequest, detail))
    }

    pub(super) async fn purge(&self, selection: &Selection) -> Purged {
        let cache = self.current.load().as_ref().map(|own| Arc::clone(&own.cache));
        let (config, service) = (self.config(), selection.service.as_deref());
        let provider =
            service.map(|name| config.services.get(name).map_or(name, |own| own.provider(name)));
        let purged = cache.as_ref().map_or(0, |cache| cache.purge(selection, provider));
        match cache.as_deref().and_then(Cache::outlets) {
            Some(outlets) => Purged { purged, shared: Some(outlets.flush().await) },
            None => Purged { purged, shared: None },
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.is_draining.load(Ordering::Acquire)
    }

    pub fn set_draining(&self) {
        self.is_draining.store(true, Ordering::Release);
    }

    /// Starts a drain, or joins the one under way, and waits for its end.
    pub(super) async fn drain(&self) -> Drained {
        self.set_draining();
        self.drain_wanted.notify_one();
        *self.drained.wait().await
    }

    /// Returns once the app may stop. A container that is only being restarted has no drain.
    pub(super) async fn release(&self) {
        if timeout(DRAIN_BEGINS_WITHIN, self.drained.wait()).await.is_err() && !self.is_ready() {
            self.drained.wait().await;
        }
    }

    pub async fn drain_wanted(&self) {
        self.drain_wanted.notified().await;
    }

    pub fn set_drained(&self, drained: Drained) {
        // A sidecar drains once.
        let _ = self.drained.set(drained);
    }
}
