//! A small system on loopback, with real sidecars, measured with and without them.

mod app;
mod child;
mod client;
mod cpu;
mod crm;
mod data;
mod events;
mod lasting;
mod load;
mod mixed;
mod progress;
mod report;
mod scenes;
mod shop;
mod system;
mod visits;

use std::time::Duration;

use self::crm::SimulatedCapacity;
pub use self::crm::serve_alone;
use self::lasting::LastingScene;
use self::mixed::{DASHBOARDS, HOME_PAGES, MixedScene};
use self::progress::Progress;
use self::report::DemoRun;
pub use self::report::{DemoReport, Serving};
pub use self::system::SERVICES;
use self::system::{MeshSetup, System};
use crate::config::{RedisUrl, Url};

#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the demo could not start: {0}")]
    Io(#[from] std::io::Error),
    #[error("the demo's sidecar `{0}` did not start:\n{1}")]
    Sidecar(String, String),
    #[error("the demo failed: {0}")]
    Failed(String),
}

const CAPACITIES: [SimulatedCapacity; 2] = [SimulatedCapacity::Limited, SimulatedCapacity::Free];
const MESHES: [MeshSetup; 3] = [MeshSetup::None, MeshSetup::Context, MeshSetup::ContextAndCache];
const MIXED_MESHES: [MeshSetup; 4] =
    [MeshSetup::None, MeshSetup::Context, MeshSetup::ContextAndCache, MeshSetup::TwoReplicas];
const SHOP_MESHES: [MeshSetup; 2] = [MeshSetup::None, MeshSetup::Cache];

/// Each run is measured for `duration`. In the mixed traffic, a lookup takes `cost` of CPU.
pub async fn measure(
    duration: Duration,
    cost: Duration,
    otlp: Option<&Url>,
) -> Result<DemoReport, DemoError> {
    let progress =
        Progress::new(CAPACITIES.len() * MESHES.len() + MIXED_MESHES.len() + SHOP_MESHES.len() + 4);
    let mut runs = Vec::new();
    for capacity in CAPACITIES {
        for mesh in MESHES {
            progress.step(format!("{}, {}", mesh.name(), capacity.name()));
            let system = System::start(mesh, capacity, None)?;
            runs.push(DemoRun { capacity, mesh, figures: load::measure(&system, duration).await? });
        }
    }
    let (mut dashboards, mut home_pages) = (Vec::new(), Vec::new());
    for mesh in MIXED_MESHES {
        let capacity = SimulatedCapacity::Computed(cost);
        progress.step(format!("{}, {}", mesh.name(), capacity.name()));
        dashboards.push(
            mixed::measure(&System::start(mesh, capacity, None)?, &DASHBOARDS, duration).await?,
        );
    }
    for mesh in SHOP_MESHES {
        progress.step(format!("{}, a shop on gRPC", mesh.name()));
        home_pages
            .push(mixed::measure(&System::start_shop(mesh, cost)?, &HOME_PAGES, duration).await?);
    }
    let scenes = [
        MixedScene::new(&DASHBOARDS, cost, dashboards),
        MixedScene::new(&HOME_PAGES, cost, home_pages),
    ];
    // Apart from the runs, so that tracing does not change their figures.
    let system = System::start(MeshSetup::ContextAndCache, SimulatedCapacity::Limited, otlp)?;
    if otlp.is_some() {
        scenes::one_cold_and_one_warm(&system).await?;
    }
    progress.step("batching".to_owned());
    let batching = scenes::batching(&system).await?;
    progress.step("a flooding customer".to_owned());
    let flood = scenes::flood(&system).await?;
    progress.step("a million events".to_owned());
    let events = events::flood(&system).await?;
    progress.step("a drain under load".to_owned());
    let drain = scenes::drain(&system).await?;
    Ok(DemoReport::new(runs, scenes, batching, flood, events, drain))
}

/// The runs to compare with are measured for `duration`, since their figures settle sooner.
pub async fn measure_lasting(
    duration: Duration,
    redis: &RedisUrl,
) -> Result<LastingScene, DemoError> {
    let meshes = [MeshSetup::None, MeshSetup::ShortTtl, MeshSetup::UntilChanged];
    let (progress, mut runs) = (Progress::new(meshes.len()), Vec::new());
    for (mesh, duration) in meshes.into_iter().zip([duration, duration, lasting::RUN_FOR]) {
        progress.step(format!(
            "{}, {} requests",
            mesh.name(),
            duration.as_secs() * u64::from(lasting::REQUESTS_A_SECOND)
        ));
        let system = System::start_with(mesh, SimulatedCapacity::Free, None, Some(redis))?;
        runs.push(lasting::measure(&system, duration).await?);
    }
    Ok(LastingScene { runs })
}

/// Sidecars go on without Redis, so its absence would only show in the figures.
pub async fn reach(redis: &RedisUrl) -> Result<(), DemoError> {
    let connecting =
        async { redis::Client::open(redis.info.clone())?.get_multiplexed_async_connection().await };
    let failed = |error| DemoError::Failed(format!("cannot reach Redis at {redis}: {error}"));
    connecting.await.map(drop).map_err(failed)
}

/// Starts the system with everything on, or only observing. It runs until the result is dropped.
pub fn serve(
    observes: bool,
    otlp: Option<&Url>,
    redis: Option<&RedisUrl>,
) -> Result<(Serving, impl Sized), DemoError> {
    let mesh = match redis {
        _ if observes => MeshSetup::Observing,
        Some(_) => MeshSetup::UntilChanged,
        None => MeshSetup::ContextAndCache,
    };
    let system = System::start_with(mesh, SimulatedCapacity::Limited, otlp, redis)?;
    let limited = scenes::limited_sidecar(&system)?;
    Ok((Serving::new(&system, &limited), (limited, system)))
}
