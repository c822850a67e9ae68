//! The six services, and their sidecars.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;
use tempfile::TempDir;

use super::DemoError;
use super::apps::{DemoApp, Routes, SimulatedCapacity};
use super::child::Sidecar;
use crate::config::Url;

/// Each calls only those before it, so each can be told where they are.
pub const SERVICES: [&str; 6] = ["customers", "users", "deals", "contacts", "activities", "api"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MeshSetup {
    None,
    /// With no policy.
    Observing,
    Context,
    ContextAndCache,
}

impl MeshSetup {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "no mesh",
            Self::Observing => "observing",
            Self::Context => "context",
            Self::ContextAndCache => "context + cache",
        }
    }

    /// What the config says of a service, besides where it is.
    fn policy(self, service: &str) -> String {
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
            ("customers", Self::ContextAndCache) => route + propagate + CACHE,
            ("customers", _) => route + propagate,
            ("users", Self::ContextAndCache) => route + CACHE + BATCH,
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
    /// The `customers` app itself, for scenes that put sidecars of their own in front of it.
    pub customers: SocketAddr,
    pub sidecars: Vec<Sidecar>,
    inside_calls: Arc<AtomicU64>,
    _apps: Vec<DemoApp>,
    pub directory: TempDir,
}

impl System {
    pub fn start(
        mesh: MeshSetup,
        capacity: SimulatedCapacity,
        otlp: Option<&Url>,
    ) -> Result<Self, DemoError> {
        let directory = tempfile::Builder::new().prefix("nearside-demo-").tempdir()?;
        let key = blake3::Hash::from(rand::random::<[u8; 32]>());
        std::fs::write(directory.path().join("mesh.key"), key.to_hex().as_bytes())?;

        let inside_calls = Arc::<AtomicU64>::default();
        let (mut apps, mut sidecars, mut entrances) = (Vec::new(), Vec::new(), Routes::new());
        let traces = |url: &Url| {
            let endpoint = serde_json::json!(url.uri.to_string());
            format!("\ntelemetry:\n  otlp: {{ endpoint: {endpoint}, delay: 200ms }}\n")
        };
        let mut config = otlp.map(traces).unwrap_or_default();
        if mesh == MeshSetup::Observing {
            config += "mode: observe\n";
        }
        config += "\ncontext:\n  keys: [{ file: mesh.key }]\n\nservices:\n";
        for name in SERVICES {
            let app = DemoApp::start(name, capacity, Arc::clone(&inside_calls))?;
            let (mut entrance, mut routes) = (app.address, entrances.clone());
            if mesh != MeshSetup::None {
                let sidecar = Sidecar::start(
                    directory.path(),
                    name,
                    app.address,
                    &inbound_routes(name),
                    &config,
                )?;
                entrance = sidecar.inbound;
                routes = routes.into_keys().map(|service| (service, sidecar.outbound)).collect();
                sidecars.push(sidecar);
            }
            // Writing to a string cannot fail.
            let _ = writeln!(
                config,
                "  {name}:\n    endpoints: [{entrance}]\n    {}",
                mesh.policy(name)
            );
            app.routes.get_or_init(|| routes);
            entrances.insert(name, entrance);
            apps.push(app);
        }
        let (entrance, customers) = (entrances["api"], apps[0].address);
        Ok(Self { entrance, customers, sidecars, inside_calls, _apps: apps, directory })
    }

    /// Requests that have reached a service other than `api`, as those services count them.
    pub fn inside_calls(&self) -> u64 {
        self.inside_calls.load(Ordering::Relaxed)
    }
}
