//! Long-polls the control plane for changes, and turns each answer into a config.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use rcgen::{CertificateParams, KeyPair};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::catalog::Catalog;
use super::finder::{self, Finder, Introduction};
use super::knowledge::KnownServices;
use super::link::ControlClient;
use super::{Desired, OwnPod, assemble};
use crate::config::Config;
use crate::kube::wire::{self, Certificate, DesiredState, Question};
use crate::kube::{KubeError, unix_time};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Gauge, METRICS};

const TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();
/// After this long without an answer, the endpoints are stale and Kubernetes chooses the pod.
const ENDPOINTS_GO_STALE: Duration = Duration::from_secs(15);
/// A single failure may only mean that one replica has gone.
const FAILURES_OF_AN_OUTAGE: u32 = 3;

pub struct ControlWatcher {
    pod: OwnPod,
    link: ControlClient,
    finder: Arc<Finder>,
    outlet: mpsc::Sender<Desired>,
    knowledge: Option<KnownServices>,
    waiting: Vec<oneshot::Sender<()>>,
    failures: u32,
    backoff: ExponentialBackoff,
    next_try: Instant,
    last_heard: Instant,
    /// Whether the config last given had stale endpoints left out, if there was one.
    was_stale: Option<bool>,
    up: Arc<Gauge>,
    expiry: Arc<Gauge>,
    renewal: Arc<Gauge>,
}

impl ControlWatcher {
    pub fn new(
        pod: OwnPod,
        link: ControlClient,
        finder: Arc<Finder>,
        outlet: mpsc::Sender<Desired>,
    ) -> Self {
        let knowledge = KnownServices::recall();
        link.trust(knowledge.as_ref().map_or("", |known| &known.state.mesh.roots));
        Self {
            pod,
            link,
            finder,
            outlet,
            knowledge,
            waiting: Vec::new(),
            failures: 0,
            backoff: BACKOFF.build(),
            next_try: Instant::now(),
            last_heard: Instant::now(),
            was_stale: None,
            up: METRICS.control_up.series(&[]),
            expiry: METRICS.certificate_expiry_timestamp_seconds.series(&[]),
            renewal: METRICS.certificate_renewal_timestamp_seconds.series(&[]),
        }
    }

    pub async fn run(mut self, mut introductions: mpsc::Receiver<Introduction>) {
        loop {
            // While calls wait, further ones queue, so that a stream of them starves none.
            let is_free = self.waiting.is_empty();
            let has_changed = tokio::select! {
                asked = self.ask() => self.note(asked),
                Some(first) = introductions.recv(), if is_free => {
                    let more = std::iter::from_fn(|| introductions.try_recv().ok());
                    [first].into_iter().chain(more).for_each(|one| self.want(one));
                    if self.failures < FAILURES_OF_AN_OUTAGE {
                        continue;
                    }
                    true
                }
            };
            let is_stale = self.failures > 0 && self.last_heard.elapsed() > ENDPOINTS_GO_STALE;
            if has_changed || !self.waiting.is_empty() || self.was_stale != Some(is_stale) {
                self.give_config(is_stale).await;
            }
        }
    }

    fn want(&mut self, (name, done): Introduction) {
        if let Some(known) =
            self.knowledge.as_mut().filter(|known| known.wanted.len() < wire::MAX_SERVICES)
        {
            known.wanted.insert(name.to_string());
            self.waiting.push(done);
        }
    }

    /// Says whether anything has changed.
    async fn ask(&mut self) -> Result<bool, KubeError> {
        sleep_until(self.next_try).await;
        let known = self.knowledge.as_ref();
        let is_urgent = !self.waiting.is_empty() || self.failures > 0 || self.was_stale.is_none();
        let question = Question {
            services: known.map(|known| known.wanted.clone()).unwrap_or_default(),
            seen: known.map(|known| known.state.digest).filter(|_| !is_urgent),
            keys: wire::ROUTING_KEYS,
            catalog_seen: known.map(|known| known.state.catalog_digest),
        };
        let limit = match question.seen {
            _ if !self.waiting.is_empty() => finder::TIMEOUT,
            Some(_) => wire::HOLD + TIMEOUT,
            None => TIMEOUT,
        };
        let changed: Option<DesiredState> =
            self.link.ask(wire::STATE_PATH, &question, limit).await?;
        let has_changed = changed.is_some();
        if let Some(state) = changed {
            self.learn(state).await?;
        }
        let is_due = |known: &KnownServices| {
            known.certificate.issuer != known.state.mesh.issuer
                || known.certificate.renew_at <= unix_time()
        };
        if let Some(known) = self.knowledge.as_mut().filter(|known| is_due(known)) {
            match new_certificate(&mut self.link).await {
                Ok(renewed) => (known.certificate, known.key) = renewed,
                Err(error) => tracing::warn!(%error, "cannot renew the certificate yet"),
            }
            return Ok(true);
        }
        Ok(has_changed)
    }

    async fn learn(&mut self, mut state: DesiredState) -> Result<(), KubeError> {
        self.link.trust(&state.mesh.roots);
        if let Some(known) = &mut self.knowledge {
            if let Some(catalog) = &state.catalog {
                let names: BTreeSet<_> = catalog.iter().map(|entry| &entry.name).collect();
                known.wanted.retain(|name| names.contains(name));
            }
            state.catalog = state.catalog.or(known.state.catalog.take());
            state.own.keep_protection_of(&known.state.own);
            known.state = state;
        } else {
            let (certificate, key) = new_certificate(&mut self.link).await?;
            self.knowledge =
                Some(KnownServices { state, certificate, key, wanted: BTreeSet::new() });
        }
        Ok(())
    }

    fn note(&mut self, asked: Result<bool, KubeError>) -> bool {
        static THROTTLE: Throttle = Throttle::new();
        let now = Instant::now();
        match &asked {
            Ok(_) => {
                if self.failures >= FAILURES_OF_AN_OUTAGE {
                    tracing::info!("the control plane answers again");
                }
                (self.failures, self.backoff, self.last_heard) = (0, BACKOFF.build(), now);
            }
            Err(error) => {
                self.next_try = now + self.backoff.next().unwrap_or(LONGEST_PAUSE);
                self.failures = self.failures.saturating_add(1);
                if self.failures >= FAILURES_OF_AN_OUTAGE && THROTTLE.admit(now).is_some() {
                    tracing::warn!(%error, "cannot reach the control plane");
                }
            }
        }
        let is_reachable = self.failures < FAILURES_OF_AN_OUTAGE;
        self.finder.is_reachable.store(is_reachable, Ordering::Relaxed);
        self.up.set(is_reachable.into());
        asked.unwrap_or(false)
    }

    async fn give_config(&mut self, is_stale: bool) {
        let waiting = std::mem::take(&mut self.waiting);
        let Some(known) = &self.knowledge else { return };
        self.was_stale = Some(is_stale);
        let config =
            assemble::config(&self.pod, known, is_stale).map_err(|error| error.to_string());
        let DesiredState { catalog, mesh, .. } = &known.state;
        let entries = catalog.as_deref().unwrap_or_default();
        self.finder
            .catalog
            .store(Catalog::new(entries, &self.pod.namespace, &mesh.cluster_domain).into());
        self.expiry.set(known.certificate.expires_at.try_into().unwrap_or(i64::MAX));
        self.renewal.set(known.certificate.renew_at.try_into().unwrap_or(i64::MAX));
        if let Ok(Config { tls: Some(tls), .. }) = &config {
            self.finder.own_tls.store(Some(tls.clone().into()));
        }
        // It is dropped only when the sidecar stops.
        let _ = self.outlet.send(Desired { config, _waiting: waiting }).await;
        if let Err(error) = known.save() {
            tracing::warn!(%error, "cannot save the state, so a restart will need the control plane");
        }
    }
}

/// The key never leaves the pod.
async fn new_certificate(link: &mut ControlClient) -> Result<(Certificate, String), KubeError> {
    let key = KeyPair::generate()?;
    let request = CertificateParams::default().serialize_request(&key)?.pem()?;
    let certificate = link.ask(wire::CERTIFICATE_PATH, &request, TIMEOUT).await?;
    Ok((certificate.ok_or("no certificate came")?, key.serialize_pem()))
}
