//! What injection writes into a pod, and its sidecar and the control plane read back.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use super::probes::Probe;
use crate::config::{HumanDuration, Mode};

/// Only traffic with both this user and the group escapes capture, so an app may have either.
pub const USER: u32 = 6470;
pub const GROUP: u32 = 16470;

pub const INBOUND_PORT: u16 = 6470;
pub const OUTBOUND_PORT: u16 = 6471;
pub const ADMIN_PORT: u16 = 6472;
pub const PROBES_PORT: u16 = 6473;
pub const CONTROL_PORT: u16 = 6474;
/// Without capture, each of the app's ports has one of the sidecar's, from this one up.
pub const FIRST_FORWARDED_PORT: u16 = 6480;
/// Capture turns the sidecar's calls to this address back into its own inbound port.
pub const OWN_POD: Ipv4Addr = Ipv4Addr::new(127, 64, 70, 1);

pub const SIDECAR: &str = "nearside";
pub const INJECTED_LABEL: &str = "nearside.io/injected";
pub const SETTINGS_VARIABLE: &str = "NEARSIDE_POD";
pub const TOKEN_AUDIENCE: &str = "nearside";
pub const ROOTS_CONFIG_MAP: &str = "nearside-roots";
/// Holds `token` and `ca.crt`.
pub const IDENTITY_DIRECTORY: &str = "/var/run/nearside/identity";
/// Outlasts a restart of the sidecar's container.
pub const STATE_DIRECTORY: &str = "/var/run/nearside/state";
/// Shared with containers whose own hooks need the `nearside` program.
pub const HOOK_DIRECTORY: &str = "/.nearside";

pub const DRAINED_PATH: &str = "/drained";
pub const PROBE_PATH: &str = "/probe";

#[derive(Debug, Clone, Default, Deserialize, Serialize)]
pub struct Settings {
    pub version: u32,
    /// The namespace of the control plane.
    pub control: String,
    pub capture: Capture,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    pub drain_delay: Option<HumanDuration>,
    pub drain_timeout: Option<HumanDuration>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<Probe>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_hooks: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Capture {
    Transparent { excluded_ports: Vec<u16> },
    Proxy { ports: Vec<u16> },
}

impl Default for Capture {
    fn default() -> Self {
        Self::Transparent { excluded_ports: Vec::new() }
    }
}

impl Capture {
    /// Where another sidecar reaches this one, for one of the app's ports.
    #[cfg(feature = "control")]
    pub fn sidecar_port_for(&self, port: u16) -> Option<u16> {
        match self {
            Self::Transparent { excluded_ports } => {
                (port != PROBES_PORT && !excluded_ports.contains(&port)).then_some(port)
            }
            Self::Proxy { ports } => {
                forwarded(ports).find(|pair| pair.1 == port).map(|pair| pair.0)
            }
        }
    }
}

/// Each of the sidecar's ports, with the app's that it leads to.
pub fn forwarded(ports: &[u16]) -> impl Iterator<Item = (u16, u16)> {
    (FIRST_FORWARDED_PORT..u16::MAX).zip(ports.iter().copied())
}

pub fn control_host(namespace: &str) -> String {
    format!("nearside.{namespace}.svc")
}
