//! The control plane: the only part that talks to the API server.

mod admission;
mod authority;
mod coverage;
mod gateway;
mod keyring;
mod members;
mod older;
mod policies;
mod preflight;
mod publish;
mod secrets;
mod serve;
mod settings;
mod sidecars;
mod status;
mod surroundings;
mod tokens;
mod watch;
mod world;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep, timeout};

use self::policies::PolicyJudge;
pub use self::preflight::check;
use self::secrets::Secrets;
pub use self::settings::ControlSettings;
use self::tokens::TokenReviews;
use self::watch::Watched;
use self::world::ClusterState;
use super::KubeError;
use crate::config::{Policy, WorkloadPolicy, install_provider};
use crate::net::{Connections, DrainPhase, spawn_owned};
use crate::telemetry::log::Throttle;

/// The chart gives every object of its own this name.
const NAME: &str = "nearside";
/// Keys come due, and files change, with no event.
const PASS_EVERY: Duration = Duration::from_secs(1);
const SETTLE: Duration = Duration::from_millis(10);
/// Until the API server and the sidecars are no longer sent here.
const LEAVING_TAKES: Duration = Duration::from_secs(5);

struct Control {
    settings: ControlSettings,
    client: kube::Client,
    watched: Watched,
    tokens: TokenReviews,
    service_policies: PolicyJudge<Policy>,
    workload_policies: PolicyJudge<WorkloadPolicy>,
    /// The `Question::keys` of the sidecars that have asked this replica, by their pod's uid.
    known_keys: RefCell<HashMap<String, u32>>,
    secrets: RefCell<Option<Rc<Secrets>>>,
    /// `None` until every resource has been listed, since a partial view would give wrong answers.
    world: Sender<Option<Rc<ClusterState>>>,
    /// Whether the API server has been told whom to trust.
    is_published: Cell<bool>,
}

pub async fn run(settings: ControlSettings) -> Result<(), KubeError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = connect().await?;
    let control = Rc::new(Control {
        watched: Watched::start(&client, &settings),
        tokens: TokenReviews::new(&client),
        service_policies: PolicyJudge::new(),
        workload_policies: PolicyJudge::new(),
        known_keys: RefCell::default(),
        secrets: RefCell::default(),
        world: Sender::default(),
        is_published: Cell::new(false),
        settings,
        client,
    });
    let connections = Arc::new(Connections::default());
    let _serving = serve::start(&control, &connections)?;
    // Separate tasks, so that a slow write to the API server delays no update to the sidecars.
    let _passes = [
        spawn_owned(Rc::clone(&control).keep_world()),
        spawn_owned(Rc::clone(&control).keep("keys", Secrets::reconcile)),
        spawn_owned(Rc::clone(&control).keep("roots", publish::roots)),
        spawn_owned(Rc::clone(&control).keep("statuses", status::report)),
        spawn_owned(Rc::clone(&control).keep("routes' statuses", gateway::status::report)),
    ];
    terminate.recv().await;
    connections.advance(DrainPhase::Leaving);
    sleep(LEAVING_TAKES).await;
    tracing::info!("stopped");
    Ok(())
}

async fn connect() -> Result<kube::Client, KubeError> {
    install_provider();
    let client = kube::Client::try_default().await;
    Ok(client.map_err(|error| format!("cannot reach Kubernetes: {error}"))?)
}

impl Control {
    async fn keep_world(self: Rc<Self>) {
        self.watched.listed().await;
        let mut changes = self.watched.changes.subscribe();
        loop {
            let began = Instant::now();
            changes.mark_unchanged();
            if let Some(secrets) = self.secrets() {
                let world = ClusterState::new(&self, &secrets);
                if self.world.send_replace(Some(Rc::new(world))).is_none() {
                    tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");
                }
            }
            // However fast the cluster changes, this leaves most of the time for the sidecars.
            sleep(SETTLE.max(2 * began.elapsed())).await;
            let _ = changes.changed().await;
        }
    }

    /// Each pass compares the whole actual state with the desired state, so none depends on an
    /// event.
    async fn keep(self: Rc<Self>, what: &str, pass: impl AsyncFn(&Self) -> Result<(), KubeError>) {
        let throttle = Throttle::new();
        self.watched.listed().await;
        let mut changes = self.watched.changes.subscribe();
        loop {
            let passed = timeout(Duration::from_mins(1), pass(&self)).await;
            if let Err(error) = passed.unwrap_or_else(|late| Err(late.into())) {
                if throttle.admit(Instant::now()).is_some() {
                    tracing::warn!(%error, "cannot bring the {what} up to date yet");
                }
                sleep(PASS_EVERY).await;
            }
            // For the watch to bring back what was just written.
            sleep(10 * SETTLE).await;
            let _ = timeout(PASS_EVERY, changes.changed()).await;
        }
    }

    fn secrets(&self) -> Option<Rc<Secrets>> {
        self.secrets.borrow().clone()
    }

    fn is_ready(&self) -> bool {
        self.is_published.get() && self.world.borrow().is_some()
    }
}

/// Another replica got there first, or the object has gone. The next pass sees which.
fn lost_race<T>(written: Result<T, kube::Error>) -> Result<(), kube::Error> {
    match written {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        other => other.map(drop),
    }
}
