//! The demo's services, and their sidecars.

use std::cell::RefCell;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;

use super::DemoError;
use super::app::{DemoApp, ServiceCounts};
use super::child::Sidecar;
use super::crm::{DemoService, Routes, SimulatedCapacity};
use super::shop::{self, ShopBackend, ShopFrontend};
use crate::config::{RedisUrl, Url};

/// Each calls only those before it, so each can be told where they are.
pub const SERVICES: [&str; 6] = ["customers", "users", "deals", "contacts", "activities", "api"];
const SECOND_API: &str = "api-2";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MeshSetup {
    None,
    /// With no policy.
    Observing,
    Context,
    ContextAndCache,
    /// The same with two replicas of `api`, neither of which hears of the other's writes.
    TwoReplicas,
    Cache,
    /// Every call is cached for two seconds, and Redis spreads writes by their paths.
    ShortTtl,
    UntilChanged,
}

impl MeshSetup {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "no mesh",
            Self::Observing => "observing",
            Self::Context => "context",
            Self::ContextAndCache => "context + cache",
            Self::TwoReplicas => "... on 2 replicas",
            Self::Cache => "cache",
            Self::ShortTtl => "ttl: 2s",
            Self::UntilChanged => "until_changed",
        }
    }

    fn caches_every_call(self) -> bool {
        matches!(self, Self::ShortTtl | Self::UntilChanged)
    }

    /// What the config says of a service, besides where it is.
    fn policy(self, service: &str, capacity: SimulatedCapacity) -> String {
        const CACHE: &str = "\n        cache: { ttl: 1m }";
        const BATCH: &str = "
        batch:
          request: GET /users?ids={ids}
          response: { items: /data, id: /id }";
        let route =
            format!("routes:\n      - match: GET /{service}/{{id}}\n        share: customer");
        let propagate = "\n        propagate: { ttl: 10s }";
        match (service, self) {
            (_, Self::Observing) => String::new(),
            (_, Self::ShortTtl | Self::UntilChanged) => {
                let (of_service, of_cache) = match self {
                    Self::UntilChanged => ("writes_affect: customer", ", until_changed: 1h"),
                    _ => ("send_context: true", ""),
                };
                format!(
                    "{of_service}
    routes:
      - match: [GET /{service}, 'GET /{service}/{{id}}']
        share: customer
        cache: {{ ttl: 2s{of_cache} }}"
                )
            }
            ("customers", Self::ContextAndCache | Self::TwoReplicas) => route + propagate + CACHE,
            ("customers", _) => route + propagate,
            ("users", Self::ContextAndCache | Self::TwoReplicas) => match capacity {
                // The mixed traffic has no bursts to merge.
                SimulatedCapacity::Computed(_) => route + CACHE,
                SimulatedCapacity::Limited | SimulatedCapacity::Free => route + CACHE + BATCH,
            },
            ("users", _) => route,
            _ => format!("send_context: true\n    routes: [{{ match: GET /{service} }}]"),
        }
    }
}

/// They only give spans and metrics their names.
fn inbound_routes(service: &str) -> String {
    match service {
        "api" => "routes: [{ match: GET /dashboard }, { match: GET /team }]".to_owned(),
        _ => format!("routes: [{{ match: [GET /{service}, 'GET /{service}/{{id}}'] }}]"),
    }
}

pub struct System {
    /// Where outside requests come in.
    pub entrance: SocketAddr,
    pub second_entrance: Option<SocketAddr>,
    pub mesh: MeshSetup,
    pub sidecars: Vec<Sidecar>,
    pub counts: Arc<ServiceCounts>,
    apps: Vec<DemoApp>,
    pub directory: TempDir,
}

impl System {
    pub fn start(
        mesh: MeshSetup,
        capacity: SimulatedCapacity,
        otlp: Option<&Url>,
    ) -> Result<Self, DemoError> {
        Self::start_with(mesh, capacity, otlp, None)
    }

    pub fn start_with(
        mesh: MeshSetup,
        capacity: SimulatedCapacity,
        otlp: Option<&Url>,
        redis: Option<&RedisUrl>,
    ) -> Result<Self, DemoError> {
        let directory = new_directory()?;
        let key = blake3::Hash::from(rand::random::<[u8; 32]>());
        std::fs::write(directory.path().join("mesh.key"), key.to_hex().as_bytes())?;

        let counts = Arc::<ServiceCounts>::default();
        let (mut apps, mut sidecars, mut entrances) = (Vec::new(), Vec::new(), Routes::new());
        let traces = |url: &Url| {
            let endpoint = json!(url.uri.to_string());
            format!("\ntelemetry:\n  otlp: {{ endpoint: {endpoint}, delay: 200ms }}\n")
        };
        let mut config = otlp.map(traces).unwrap_or_default();
        if mesh == MeshSetup::Observing {
            config += "mode: observe\n";
        }
        // Writing to a string cannot fail.
        if let Some(url) = redis {
            let prefix = format!("nearside-demo-{:08x}", rand::random::<u32>());
            let _ =
                writeln!(config, "cluster: {}", json!({ "redis": url.secret(), "prefix": prefix }));
        }
        config += "\ncontext:\n  keys: [{ file: mesh.key }]\n\nservices:\n";
        for name in
            SERVICES.into_iter().chain((mesh == MeshSetup::TwoReplicas).then_some(SECOND_API))
        {
            let role = if name == SECOND_API { "api" } else { name };
            let (counts, own_routes) = (Arc::clone(&counts), Arc::<OnceLock<Routes>>::default());
            let shared = Some(Arc::clone(&own_routes));
            let app = DemoApp::start(name, move || {
                let mut service = DemoService::new(role, capacity, counts, shared);
                service.is_live &= !mesh.caches_every_call();
                service
            })?;
            let (mut entrance, mut routes) = (app.address, entrances.clone());
            if mesh != MeshSetup::None {
                // A provider's sidecar reads `writes_affect` from its own entry.
                let own = match mesh {
                    MeshSetup::UntilChanged => format!("  {name}: {{ writes_affect: customer }}\n"),
                    _ => String::new(),
                };
                let sidecar = Sidecar::start(
                    directory.path(),
                    name,
                    app.address,
                    &inbound_routes(role),
                    &format!("{config}{own}"),
                )?;
                entrance = sidecar.inbound;
                routes = routes.into_keys().map(|service| (service, sidecar.outbound)).collect();
                sidecars.push(sidecar);
            }
            let _ = writeln!(
                config,
                "  {name}:\n    endpoints: [{entrance}]\n    {}",
                mesh.policy(name, capacity)
            );
            own_routes.get_or_init(|| routes);
            entrances.insert(name, entrance);
            apps.push(app);
        }
        let (entrance, second_entrance) = (entrances["api"], entrances.get(SECOND_API).copied());
        Ok(Self { entrance, second_entrance, mesh, sidecars, counts, apps, directory })
    }

    /// The gRPC shop: a frontend and one backend, each with a sidecar unless there is no mesh.
    pub fn start_shop(mesh: MeshSetup, cost: Duration) -> Result<Self, DemoError> {
        let (directory, counts, mut sidecars) =
            (new_directory()?, Arc::<ServiceCounts>::default(), Vec::new());
        let own = Arc::clone(&counts);
        let backend = DemoApp::start("shop", move || ShopBackend {
            cost,
            counts: own,
            carts: RefCell::default(),
        })?;
        // The frontend learns where to call once its sidecar, which needs its port, has started.
        let (tell, told) = std::sync::mpsc::channel();
        let direct = backend.address;
        let frontend =
            DemoApp::start("frontend", move || ShopFrontend::new(told.recv().unwrap_or(direct)))?;
        let mut entrance = frontend.address;
        if mesh != MeshSetup::None {
            let provider = Sidecar::start(directory.path(), "shop", backend.address, "", "")?;
            let services = format!(
                "services:\n  shop:\n    endpoints: [{}]\n    {}",
                provider.inbound,
                shop::ROUTES
            );
            let consumer =
                Sidecar::start(directory.path(), "frontend", frontend.address, "", &services)?;
            tell.send(consumer.outbound).map_err(|error| DemoError::Failed(error.to_string()))?;
            entrance = consumer.inbound;
            sidecars.extend([provider, consumer]);
        }
        let apps = vec![backend, frontend];
        Ok(Self { entrance, second_entrance: None, mesh, sidecars, counts, apps, directory })
    }

    /// The `customers` app itself, for scenes that put sidecars of their own in front of it.
    pub fn customers(&self) -> SocketAddr {
        self.apps[0].address
    }

    /// Requests that have reached a service behind the first, as those services count them.
    pub fn inside_calls(&self) -> u64 {
        self.counts.inside_calls.load(Ordering::Relaxed)
    }
}

fn new_directory() -> std::io::Result<TempDir> {
    tempfile::Builder::new().prefix("nearside-demo-").tempdir()
}
