//! Tells requests apart, as far as shedding needs to.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use http::Method;
use http::header::USER_AGENT;

use crate::http::{Caller, Request};
use crate::route::PathReadings;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Requests that should take about equally long: one method and one shape of path.
#[derive(Debug, Clone, Copy)]
pub struct Kind(pub u16);

impl Kind {
    pub const COUNT: usize = 1024;
    const SEGMENTS: usize = 6;

    pub fn of(method: &Method, path: &PathReadings<'_>) -> Self {
        let mut hasher = HASHER.build_hasher();
        method.hash(&mut hasher);
        for segment in path.segments().take(Self::SEGMENTS) {
            let is_version = matches!(segment, [b'v', _]);
            let is_id = segment.iter().any(u8::is_ascii_digit) && !is_version;
            // A gRPC service's name has a version in it, and a dot.
            (!is_id || segment.contains(&b'.')).then_some(segment).hash(&mut hasher);
        }
        let [low, high, ..] = hasher.finish().to_le_bytes();
        Self(u16::from_le_bytes([low, high]))
    }

    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }
}

/// Without customers, each user stands for one. Those who name neither count as one.
pub fn customer(caller: &Caller) -> u64 {
    HASHER.hash_one(caller.customer.as_ref().or(caller.user.as_ref()))
}

pub fn is_probe(request: &Request) -> bool {
    const AGENTS: [&str; 4] = ["kube-probe/", "ELB-HealthChecker/", "GoogleHC/", "Envoy/HC"];
    const PATHS: [&str; 5] =
        ["/health", "/healthz", "/livez", "/readyz", "/grpc.health.v1.Health/Check"];
    let agent = request.headers().get(USER_AGENT).map_or(&b""[..], AsRef::as_ref);
    AGENTS.iter().any(|own| agent.starts_with(own.as_bytes()))
        || PATHS.contains(&request.uri().path())
}
