//! What a sidecar and the control plane say to each other, as JSON over HTTPS.
//!
//! Both ignore keys that they do not know, since a rollout runs two versions side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::config::{AdvisedPolicy, Protocol};
use crate::route::Identity;

/// Takes a `Question`. Gives a `DesiredState` once it differs from the one seen, or 204 after `HOLD`.
pub const STATE_PATH: &str = "/v1/state";
/// Takes a signing request in PEM, and gives a `Certificate`.
pub const CERTIFICATE_PATH: &str = "/v1/certificate";
/// Takes an address, and gives a `Host`.
pub const HOST_PATH: &str = "/v1/host";

/// From this `Question::keys` on, a sidecar knows `until_changed` and its kin.
#[cfg(feature = "control")]
pub const LASTING_KEYS: u32 = 1;
/// From this one on, it knows `WorkloadPolicy`, `allow`, `refusals`, `jwt.claims` and `tls.mode: observe`.
#[cfg(feature = "control")]
pub const WORKLOAD_KEYS: u32 = 2;
/// From this one on, it knows `authorize`, `backends`, `sticky` and a Service's `rules`.
pub const ROUTING_KEYS: u32 = 3;

pub const HOLD: Duration = Duration::from_secs(10);
pub const MAX_SERVICES: usize = 4096;

#[derive(Default, Deserialize, Serialize)]
pub struct Question {
    /// Those that the app has called.
    pub services: BTreeSet<String>,
    pub seen: Option<u64>,
    pub catalog_seen: Option<u64>,
    /// Which keys of a config the sidecar knows. The first release does not say, and has 0.
    #[serde(default)]
    pub keys: u32,
}

/// All that one sidecar needs. It has no `Debug`, since it holds keys.
#[derive(Clone, Deserialize, Serialize)]
pub struct DesiredState {
    pub digest: u64,
    pub mesh: Mesh,
    pub own: Own,
    pub services: BTreeMap<String, Service>,
    pub catalog_digest: u64,
    /// Left out when the sidecar has it.
    pub catalog: Option<Vec<CatalogEntry>>,
}

#[derive(Clone, Default, Hash, Deserialize, Serialize)]
pub struct Mesh {
    pub config: Json,
    pub cluster_domain: String,
    pub roots: String,
    /// Changes when certificates are to be renewed early.
    pub issuer: u64,
    /// The first seals.
    pub context_keys: Vec<String>,
}

#[derive(Clone, Hash, Deserialize, Serialize)]
pub struct Own {
    pub name: String,
    /// Of the Services that select the pod, by name.
    pub policies: BTreeMap<String, Json>,
    /// The `WorkloadPolicy` specs that select it. Absent from a control plane that knows of none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workloads: Option<BTreeMap<String, Json>>,
    pub protocols: BTreeMap<u16, Protocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advised: Option<AdvisedPolicy>,
}

impl Own {
    /// A replica of an earlier release, in an upgrade or after a rollback, must not open the pod. For
    /// a policy with a key that it does not know, it sends none or an older one.
    pub fn keep_protection_of(&mut self, last: &Self) {
        if self.workloads.is_some() || last.workloads.is_none() {
            return;
        }
        self.workloads.clone_from(&last.workloads);
        for (name, spec) in &last.policies {
            let protects =
                ["allow", "authorize"].iter().any(|key| spec["inbound"].get(key).is_some());
            if !self.policies.contains_key(name) || protects {
                self.policies.insert(name.clone(), spec.clone());
            }
        }
    }
}

impl Service {
    /// The spec that its callers go by.
    pub fn policy_for_callers(&self) -> Option<Json> {
        let mut spec = self.policy.clone()?;
        if let Some((keys, caller)) = spec.as_object_mut().zip(self.caller.clone()) {
            keys.insert("caller".to_owned(), caller);
        }
        Some(spec)
    }
}

/// One port of a Service. Every sidecar knows of all, so that it can call one unaided.
#[derive(Clone, Hash, Deserialize, Serialize)]
pub struct CatalogEntry {
    pub name: String,
    /// `service.namespace`.
    pub host: String,
    pub port: u16,
    /// None for a headless Service.
    pub addresses: Vec<IpAddr>,
    pub protocol: Option<Protocol>,
    /// Empty unless every endpoint takes mutual TLS on the Service's own target port.
    pub identities: Vec<Identity>,
}

#[derive(Clone, Hash, Deserialize, Serialize)]
pub struct Service {
    pub uid: String,
    pub policy: Option<Json>,
    /// In place of the policy's `caller`, when a `WorkloadPolicy` has a say in that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<Json>,
    /// Absent when it is for Kubernetes to choose the endpoint.
    pub endpoints: Option<Vec<PodEndpoint>>,
    /// `RoutingRule`s, from its Gateway API routes. The state has each backend's Service too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Json>,
}

#[derive(Clone, Hash, Deserialize, Serialize)]
pub struct PodEndpoint {
    pub address: SocketAddr,
    /// Absent for one with no sidecar.
    pub identity: Option<Identity>,
}

/// What is at an address that is no Service's.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Host {
    pub identity: Option<Identity>,
    /// The headless Service that it is an endpoint of.
    pub service: Option<String>,
    /// Another kind of Service that it is an endpoint of.
    pub endpoint_of: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Certificate {
    pub chain: String,
    pub issuer: u64,
    pub renew_at: u64,
    pub expires_at: u64,
}
