//! The sidecars that a command is about, and what they answer.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Method, StatusCode};
use hyper::body::Incoming;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::ConsoleError;
use super::cluster::KubeCluster;
use crate::admin::client::{self, AdminError};
use crate::admin::{Advice, Confirmed, Figures};
use crate::route::Address;
use crate::survey::view::View;

/// Each takes one connection to the API server.
pub const AT_ONCE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many sidecars, advice reads only a part of the traces, though each of them whole.
const WITH_EVERY_TRACE: usize = 25;

#[derive(Clone)]
pub enum FleetScope {
    Admins(Vec<Address>),
    Pods(PodScope),
}

#[derive(Clone, Default)]
#[cfg_attr(not(feature = "control"), expect(dead_code, reason = "only a cluster reads them"))]
pub struct PodScope {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Default: the context's.
    pub namespace: Option<String>,
    pub is_everywhere: bool,
    pub selector: Option<String>,
    /// A pod's name, or `KIND/NAME`.
    pub target: Option<String>,
}

pub struct Fleet {
    pub members: Vec<FleetMember>,
    cluster: Option<(Rc<KubeCluster>, PodScope)>,
    shows_progress: bool,
}

pub struct FleetMember {
    /// `NAMESPACE/POD`, or an address.
    pub name: String,
    place: MemberPlace,
}

enum MemberPlace {
    Admin(Address),
    Pod(Rc<KubeCluster>, FoundPod),
}

pub struct FoundPod {
    pub namespace: String,
    pub name: String,
    pub is_running: bool,
    pub is_leaving: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[cfg_attr(not(feature = "control"), expect(dead_code, reason = "only a cluster forbids"))]
    #[error("{0}")]
    Forbidden(String),
    #[error("its sidecar is too old for this; replace the pod")]
    TooOld,
    /// By the sidecar, with its reason.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

/// A sidecar that a result lacks, or has only a part of.
#[derive(Clone, Serialize)]
pub struct FleetGap {
    pub sidecar: String,
    pub reason: String,
}

pub struct Answers<T> {
    /// By the members' names, in their order.
    pub got: Vec<(String, T)>,
    pub gaps: Vec<FleetGap>,
}

impl Fleet {
    pub async fn find(scope: FleetScope) -> Result<Self, ConsoleError> {
        let mut fleet = Self { members: Vec::new(), cluster: None, shows_progress: true };
        match scope {
            FleetScope::Admins(mut all) => {
                let mut seen = std::collections::HashSet::new();
                all.retain(|admin| seen.insert(admin.clone()));
                let member = |admin: Address| FleetMember {
                    name: admin.to_string(),
                    place: MemberPlace::Admin(admin),
                };
                fleet.members = all.into_iter().map(member).collect();
            }
            FleetScope::Pods(scope) => {
                fleet.cluster = Some((Rc::new(KubeCluster::connect(&scope).await?), scope));
                fleet.refresh().await?;
            }
        }
        Ok(fleet)
    }

    #[cfg(feature = "control")]
    pub(super) fn of_pods(cluster: &Rc<KubeCluster>, pods: Vec<FoundPod>) -> Self {
        Self { members: members(cluster, pods), cluster: None, shows_progress: false }
    }

    /// Pods come and go.
    pub async fn refresh(&mut self) -> Result<(), ConsoleError> {
        if let Some((cluster, scope)) = &self.cluster {
            let listed = timeout(3 * TIMEOUT, cluster.meshed_pods(scope)).await;
            self.members = members(cluster, listed.map_err(|_| "the API server does not answer")??);
        }
        Ok(())
    }

    pub fn hide_progress(&mut self) {
        self.shows_progress = false;
    }

    /// Set in Kubernetes.
    pub fn namespace(&self) -> Option<&str> {
        self.cluster.as_ref().map(|(cluster, _)| cluster.namespace())
    }

    pub async fn ask_all<T>(
        &self,
        ask: impl AsyncFn(&FleetMember) -> Result<T, AskError>,
    ) -> Answers<T> {
        let is_long = self.shows_progress && self.cluster.is_some();
        let progress = if is_long {
            ProgressBar::new(self.members.len() as u64)
        } else {
            ProgressBar::hidden()
        };
        progress.set_style(
            ProgressStyle::with_template("asking sidecars {wide_bar} {pos}/{len}")
                .unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
        let one = async |(at, member): (usize, &FleetMember)| {
            let answer = in_time(ask(member)).await;
            progress.inc(1);
            (at, answer)
        };
        let asking = futures_util::stream::iter(self.members.iter().enumerate()).map(one);
        let mut all: Vec<_> = asking.buffer_unordered(AT_ONCE).collect().await;
        progress.finish_and_clear();
        all.sort_by_key(|(at, _)| *at);
        let mut answers = Answers { got: Vec::new(), gaps: Vec::new() };
        for (member, (_, answer)) in self.members.iter().zip(all) {
            match answer {
                Ok(answer) => answers.got.push((member.name.clone(), answer)),
                Err(_) if member.has_left() => {}
                Err(error) => answers
                    .gaps
                    .push(FleetGap { sidecar: member.name.clone(), reason: error.to_string() }),
            }
        }
        answers
    }

    /// A sidecar of the first release is shown, and named for what it lacks.
    pub async fn figures(&self) -> Answers<Figures> {
        let mut answers = self.ask_all(FleetMember::figures).await;
        let old = answers.got.iter().filter(|(_, own)| own.period.is_empty());
        answers.gaps.extend(old.map(|(name, own)| FleetGap {
            sidecar: name.clone(),
            reason: format!(
                "its sidecar is {}, so its figures lack reasons, refusals by rule and TLS",
                own.version
            ),
        }));
        answers
    }

    /// A sidecar that has seen nothing is no gap, as long as another has seen something.
    pub async fn advice(
        &self,
        confirmed: Confirmed,
    ) -> Result<(Advice, Vec<FleetGap>), ConsoleError> {
        let target =
            format!("/observations?one_in={}", self.members.len().div_ceil(WITH_EVERY_TRACE));
        let needs_providers = !confirmed.until_changed.is_empty();
        let config_of = async |member: &FleetMember| {
            let asking = needs_providers.then(|| member.ask(Method::GET, "/config", Bytes::new()));
            futures_util::future::OptionFuture::from(asking).await.transpose()
        };
        let ask = async |member: &FleetMember| match member
            .ask::<View>(Method::GET, &target, Bytes::new())
            .await
        {
            // One of the first release says so of calls that it has not watched.
            Err(AskError::Refused(detail)) if !detail.contains("is not observing") => {
                Ok(Err((detail, config_of(member).await?)))
            }
            other => other.map(Ok),
        };
        let Answers { got, mut gaps } = self.ask_all(ask).await.or_error()?;
        let (mut views, mut idle_configs, mut refusal) = (Vec::new(), Vec::new(), String::new());
        for (sidecar, answer) in got {
            match answer {
                Ok(view) => {
                    let reason = "its sidecar is of the first release, which does not tell of its present savings or of gRPC".to_owned();
                    gaps.extend(view.present.is_none().then_some(FleetGap { sidecar, reason }));
                    views.push(view);
                }
                Err((detail, config)) => {
                    refusal = detail;
                    idle_configs.extend(config);
                }
            }
        }
        if views.is_empty() {
            return Err(gaps.first().map_or(refusal, ToString::to_string).into());
        }
        let caveats = gaps.iter().map(ToString::to_string).collect();
        Ok((Advice::new(views, idle_configs, confirmed).lacking(caveats), gaps))
    }
}

async fn in_time<T>(asking: impl Future<Output = Result<T, AskError>>) -> Result<T, AskError> {
    timeout(TIMEOUT, asking)
        .await
        .unwrap_or_else(|_| Err(AskError::Failed("no answer in time".to_owned())))
}

fn members(cluster: &Rc<KubeCluster>, pods: Vec<FoundPod>) -> Vec<FleetMember> {
    let member = |pod: FoundPod| FleetMember {
        name: format!("{}/{}", pod.namespace, pod.name),
        place: MemberPlace::Pod(Rc::clone(cluster), pod),
    };
    pods.into_iter().map(member).collect()
}

impl FleetMember {
    /// Returns with the head of a successful response.
    pub async fn open(
        &self,
        method: Method,
        target: &str,
        body: Bytes,
    ) -> Result<Incoming, AskError> {
        let failed = |error: &dyn ToString| AskError::Failed(error.to_string());
        let request = client::request(method, target, body).map_err(|error| failed(&error))?;
        let response = match &self.place {
            MemberPlace::Admin(admin) => {
                client::send(admin, request).await.map_err(|error| failed(&error))?
            }
            MemberPlace::Pod(_, pod) if !pod.is_running => {
                return Err(failed(&"its sidecar is not running"));
            }
            MemberPlace::Pod(cluster, pod) => cluster.forward(pod, request).await?,
        };
        let is_own = response.headers().contains_key("proxy-status");
        // Outside Kubernetes it may as well be the wrong port.
        if response.status() == StatusCode::NOT_FOUND
            && is_own
            && matches!(self.place, MemberPlace::Pod(..))
        {
            return Err(AskError::TooOld);
        }
        client::accepted(&self.name, response).await.map_err(AskError::from)
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: Bytes,
    ) -> Result<T, AskError> {
        Ok(client::read(&self.name, self.open(method, target, body).await?).await?)
    }

    pub async fn ask_in_time<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: Bytes,
    ) -> Result<T, AskError> {
        in_time(self.ask(method, target, body)).await
    }

    /// Whoever may not forward a port may still read what the probes port shows.
    pub async fn figures(&self) -> Result<Figures, AskError> {
        match (self.ask(Method::GET, "/status", Bytes::new()).await, &self.place) {
            (Err(AskError::Forbidden(_)), MemberPlace::Pod(cluster, pod)) => {
                let text = cluster.proxy(pod, "/figures").await?;
                serde_json::from_str(&text).map_err(|error| AskError::Failed(error.to_string()))
            }
            (answer, _) => answer,
        }
    }

    /// A pod that is only draining still serves, and has a cache.
    fn has_left(&self) -> bool {
        matches!(&self.place, MemberPlace::Pod(_, pod) if pod.is_leaving && !pod.is_running)
    }
}

impl<T> Answers<T> {
    /// With no answer at all there is no result, not even a partial one.
    pub fn or_error(self) -> Result<Self, ConsoleError> {
        match &self.gaps[..] {
            _ if !self.got.is_empty() => Ok(self),
            [] => Err("all of those pods are ending".into()),
            [only] => Err(only.to_string().into()),
            [first, rest @ ..] => {
                Err(format!("{first}\n  None of the other {} answered either.", rest.len()).into())
            }
        }
    }
}

impl From<AdminError> for AskError {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Refused(detail) => Self::Refused(detail),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl std::fmt::Display for FleetGap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.reason.contains(&self.sidecar) {
            self.reason.fmt(f)
        } else {
            write!(f, "{}: {}", self.sidecar, self.reason)
        }
    }
}
