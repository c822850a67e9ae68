//! The keys of the config file. Doc comments here are what editors show.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    FieldName, File, HumanDuration, Jwks, List, Listen, PodPorts, RedisUrl, Secret, Size, Timeout,
};

use crate::route::Pattern;

pub const VERSION: u32 = 1;
pub const DEFAULT_ADMIN: Listen = Listen::loopback(6472);

/// A group of keys. An unknown key is an error, unless it starts with `x-`.
macro_rules! section {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, PartialEq, Deserialize, Serialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(extend("patternProperties" = { "^x-": true }))]
        $item
    )*};
}

/// A choice between words.
macro_rules! choice {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}

mod allow;
mod authorize;
mod backends;
mod batch;
mod caller;
mod events;
mod inbound;
mod mesh;
mod policy;
mod service;
mod telemetry;
mod workload;

pub use allow::*;
pub use authorize::*;
pub use backends::*;
pub use batch::*;
pub use caller::*;
pub use events::*;
pub use inbound::*;
pub use mesh::*;
pub use policy::*;
pub use service::*;
pub use telemetry::*;
pub use workload::*;

section! {
    /// The config of one nearside sidecar.
    #[derive(Default)]
    pub struct Config {
        /// The version of this format: 1.
        #[schemars(range(min = 1, max = 1))]
        pub version: u32,
        /// This service's name.
        pub name: Option<String>,
        /// Files, or patterns for them, that hold more `services`.
        #[serde(default)]
        pub include: List<String>,
        #[serde(default)]
        pub mode: Mode,
        /// Threads that serve requests. Default: the CPU limit, at most 2.
        pub workers: Option<NonZeroU32>,
        #[serde(default)]
        pub admin: Admin,
        #[serde(default)]
        pub caller: Caller,
        #[serde(default)]
        pub inbound: Inbound,
        pub outbound: Option<Outbound>,
        /// Keys for every service that does not set them itself.
        #[serde(default)]
        pub service_defaults: Service,
        /// The services that the app calls, by name.
        #[serde(default)]
        pub services: BTreeMap<String, Service>,
        pub context: Option<Context>,
        #[serde(default)]
        pub cache: CacheStore,
        #[serde(default)]
        pub events: EventStore,
        #[serde(default)]
        pub buffers: Buffers,
        pub cluster: Option<Cluster>,
        pub tls: Option<Tls>,
        pub dns: Option<Dns>,
        #[serde(default)]
        pub drain: Drain,
        #[serde(default)]
        pub telemetry: Telemetry,
        #[serde(skip)]
        pub pod: Option<PodPorts>,
        /// From whatever put it together.
        #[serde(skip)]
        pub warnings: Vec<String>,
    }

    /// What a file named by `include` holds.
    pub struct Included {
        pub version: Option<u32>,
        #[serde(default)]
        pub services: BTreeMap<String, Service>,
    }

    /// The ports for operators and probes.
    #[derive(Default)]
    pub struct Admin {
        /// Serves /config, /drain and all that `probes` has. Default: 127.0.0.1:6472.
        pub listen: Option<Listen>,
        /// Serves /healthz, /readyz and /metrics, and changes nothing.
        pub probes: Option<Listen>,
    }

    /// Calls from this pod's app to other services.
    #[serde(default)]
    pub struct Outbound {
        /// Use it as HTTP_PROXY, or send calls here with the service as Host.
        pub listen: Listen,
        /// What happens to a call to a host that is not in `services`.
        pub unlisted: Unlisted,
        /// What happens to plain HTTP inside CONNECT.
        pub connect: ConnectMode,
    }

    /// Lets what a request has looked up travel with it.
    pub struct Context {
        /// Secrets of 32 bytes or more that the whole mesh shares. The first seals, and all open.
        pub keys: List<KeySource>,
        /// Headers that are carried from a request to its calls, like the caller.
        #[serde(default = "default_carried_headers")]
        pub headers: List<FieldName>,
        /// For a request that brings none. Default: none.
        pub deadline: Option<Timeout>,
        /// The most that the `nearside-context` header may take.
        #[serde(default = "default_max_header")]
        pub max_header: Size,
    }

    /// Where a key is: give one of the two.
    pub struct KeySource {
        pub file: Option<PathBuf>,
        /// The name of an environment variable.
        pub env: Option<String>,
        #[serde(skip)]
        pub secret: Secret,
    }

    /// The store behind every route's cache.
    #[serde(default)]
    pub struct CacheStore {
        /// The most that all entries together may take.
        pub max_size: Size,
        /// A larger answer streams through and is not stored.
        pub max_entry: Size,
    }

    /// The Redis or Valkey through which sidecars share limits and invalidations.
    pub struct Cluster {
        /// `redis://`, or `rediss://` for TLS. For a Redis Cluster, any of its nodes.
        pub redis: RedisUrl,
        /// In place of a password in the URL.
        pub password: Option<KeySource>,
        /// The roots for TLS. Default: the system's.
        pub ca: Option<File>,
        /// A client certificate, for a server that asks for one.
        pub cert: Option<File>,
        pub key: Option<File>,
        /// Starts every key and channel, so that several meshes can use one Redis.
        #[serde(default = "default_prefix")]
        pub prefix: String,
    }

    /// The memory that requests in flight hold.
    #[derive(Default)]
    pub struct Buffers {
        /// As it fills, reads shrink and optional work is skipped. Default: 64MiB, or a quarter of
        /// the container's limit if that is more.
        pub max_size: Option<Size>,
    }

    /// How the sidecar leaves without losing a request.
    #[serde(default)]
    pub struct Drain {
        /// How long it keeps accepting after /readyz has started to fail.
        pub delay: HumanDuration,
        /// How long it then waits for what is in flight.
        pub timeout: HumanDuration,
        pub streams: StreamDrain,
    }
}

choice! {
    #[derive(Default)]
    pub enum Mode {
        #[default]
        Enforce,
        /// Changes no answer, and counts what `enforce` would have done.
        Observe,
        /// Only proxies. For the whole sidecar, it overrules every other `mode`.
        Bypass,
    }

    pub enum ConnectMode {
        /// It passes through unseen.
        Tunnel,
        /// It is served like any other call.
        Inspect,
    }

    pub enum Unlisted {
        /// It goes where the app was going.
        Pass,
        /// It gets 403.
        Deny,
    }
}

/// What a route is called in metrics.
fn label(name: Option<&str>, patterns: &[Pattern]) -> String {
    let first_match = || patterns.first().map(ToString::to_string);
    name.map(str::to_owned).or_else(first_match).unwrap_or_default()
}

fn default_carried_headers() -> List<FieldName> {
    List(["x-request-id", "baggage"].map(|name| FieldName(HeaderName::from_static(name))).into())
}

/// Leaves room under nginx's 8 KiB for one field, and gRPC's 8 KiB for all of them.
impl Context {
    pub const DEFAULT_MAX_HEADER: Size = Size(6 << 10);
}

fn default_max_header() -> Size {
    Context::DEFAULT_MAX_HEADER
}

fn default_prefix() -> String {
    "nearside".to_owned()
}

impl Default for Outbound {
    fn default() -> Self {
        Self {
            listen: Listen::loopback(6471),
            unlisted: Unlisted::Pass,
            connect: ConnectMode::Tunnel,
        }
    }
}

impl Default for CacheStore {
    fn default() -> Self {
        Self { max_size: Size(32 << 20), max_entry: Size(1 << 20) }
    }
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            delay: HumanDuration(Duration::from_secs(5)),
            timeout: HumanDuration(Duration::from_secs(20)),
            streams: StreamDrain::default(),
        }
    }
}

impl Config {
    /// Every file that is named, with the keys that lead to it.
    pub(super) fn files_mut(&mut self) -> Vec<(&'static str, &mut File)> {
        let mut files = Vec::new();
        if let Some(Jwt { jwks, ca, .. }) = &mut self.caller.jwt {
            let jwks = if let Jwks::File(file) = jwks { Some(file) } else { None };
            files.extend([("caller.jwt.jwks", jwks), ("caller.jwt.ca", ca.as_mut())]);
        }
        if let Some(Cluster { ca, cert, key, .. }) = &mut self.cluster {
            let named = [("cluster.ca", ca), ("cluster.cert", cert), ("cluster.key", key)];
            files.extend(named.map(|(place, file)| (place, file.as_mut())));
        }
        if let Some(Otlp { ca, cert, key, .. }) = &mut self.telemetry.otlp {
            let named = [
                ("telemetry.otlp.ca", ca),
                ("telemetry.otlp.cert", cert),
                ("telemetry.otlp.key", key),
            ];
            files.extend(named.map(|(place, file)| (place, file.as_mut())));
        }
        if let Some(Tls { ca, cert, key, .. }) = &mut self.tls {
            files.extend([("tls.ca", Some(ca)), ("tls.cert", Some(cert)), ("tls.key", Some(key))]);
        }
        files.into_iter().filter_map(|(place, file)| Some((place, file?))).collect()
    }

    /// As JSON that the loader reads back: absent keys are left out.
    pub fn to_json(&self) -> serde_json::Value {
        without_nulls(serde_json::to_value(self).unwrap_or_default())
    }
}

pub fn without_nulls(mut json: serde_json::Value) -> serde_json::Value {
    remove_nulls(&mut json);
    json
}

fn remove_nulls(json: &mut serde_json::Value) {
    match json {
        serde_json::Value::Object(keys) => {
            keys.retain(|_, value| !value.is_null());
            keys.values_mut().for_each(remove_nulls);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}
