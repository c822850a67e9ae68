//! The parts of a config that Kubernetes supplies, and no file can.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::error::Fault;
use super::json::{self, Variables};
use super::validate::{self, Violation};
use super::{Config, Listen, Protocol, RoutingRule, otel};
use crate::route::Address;

/// What the control plane decides, so that the mesh-wide config may not.
const RESERVED: [&str; 12] = [
    "/name",
    "/include",
    "/admin",
    "/inbound/ports",
    "/outbound/listen",
    "/context/keys",
    "/tls/cert",
    "/tls/key",
    "/tls/ca",
    "/service_defaults/endpoints",
    "/service_defaults/identity",
    "/service_defaults/tls",
];

/// The ports of a sidecar in a pod.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodPorts {
    pub inbound: Vec<PodPort>,
    /// Of the app's ports. On any other, each connection shows what it speaks.
    pub protocols: BTreeMap<u16, Protocol>,
    /// Where calls over IPv6 are redirected to.
    pub outbound_v6: Option<Listen>,
    pub advised: Option<AdvisedPolicy>,
    /// From the widest to the narrowest.
    pub sources: Vec<PolicySource>,
}

/// Something that has a say in a sidecar's config.
#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
pub struct PolicySource {
    pub name: String,
    pub because: String,
    pub keys: Json,
}

/// The `WorkloadPolicy`, old or new, that advice adds this pod's callers to.
#[derive(Debug, Clone, PartialEq, Hash, Deserialize, Serialize)]
pub struct AdvisedPolicy {
    pub name: String,
    pub namespace: String,
    pub trust_domain: String,
    pub spec: Json,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PodPort {
    pub listen: Listen,
    pub pod: IpAddr,
    /// With none, it is the port that the caller asked for.
    pub app_port: Option<u16>,
}

/// What is known of a Kubernetes Service besides its policy.
#[derive(Debug, Clone, PartialEq)]
pub struct Discovered {
    /// Its answers stay good while this does, however its pods come and go.
    pub uid: String,
    pub addresses: Vec<SocketAddr>,
    /// Endpoints that have no sidecar.
    pub unmeshed: Vec<Address>,
    /// Its endpoints are known, and this pod is none of them.
    pub omits_this_pod: bool,
    /// As it was written, for advice to build on.
    pub policy: Json,
    /// From the Gateway API routes that have it as their parent.
    pub rules: Vec<RoutingRule>,
}

impl Config {
    /// Reads what all sidecars of a cluster start from. Certificates and keys are still to come.
    pub fn mesh_wide(settings: &Json, name: &str) -> Result<Self, Violation> {
        let refuse = |place: &str, cause: &str, hint: &str| {
            let keys = place.split(['/', '.']).filter(|key| !key.is_empty()).map(str::to_owned);
            Err(Violation { keys: keys.collect(), fault: Fault::new(cause, hint) })
        };
        if let Some(place) = RESERVED.iter().find(|place| settings.pointer(place).is_some()) {
            return refuse(place, "the control plane sets this for each pod", "remove it");
        }
        let given = json!({
            "version": 1,
            "name": name,
            "outbound": {},
            "context": { "keys": [{}] },
            "tls": { "cert": "tls.crt", "key": "tls.key", "ca": "ca.crt" },
        });
        let mut config: Self = json::settings(&overlaid(given, settings), Variables::Expanded)?;
        config.pod = Some(PodPorts::default());
        let no_files = ("a sidecar in a pod has no files or variables of yours", "remove it");
        if let Some((place, _)) = config.files_mut().iter().find(|file| !file.0.starts_with("tls"))
        {
            return refuse(place, no_files.0, no_files.1);
        }
        if config.cluster.as_ref().is_some_and(|cluster| cluster.password.is_some()) {
            return refuse("cluster.password", no_files.0, "put the password in the URL");
        }
        for (name, service) in &config.services {
            if service.tls.as_ref().is_some_and(|tls| tls.ca.is_some()) {
                return refuse(&format!("services.{name}.tls.ca"), no_files.0, no_files.1);
            }
        }
        validate::check(&config)?;
        otel::fill(&mut config);
        Ok(config)
    }
}

fn overlaid(mut under: Json, over: &Json) -> Json {
    match (&mut under, over) {
        (Json::Object(keys), Json::Object(more)) => {
            for (key, value) in more {
                let own = keys.entry(key).or_insert(Json::Null);
                *own = overlaid(own.take(), value);
            }
            under
        }
        (_, Json::Null) => under,
        _ => over.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::TlsMode;

    #[test]
    fn the_mesh_wide_config_may_choose_the_tls_mode_but_not_the_certificate() {
        let strict = Config::mesh_wide(&json!({ "tls": { "mode": "strict" } }), "a").unwrap();
        assert_eq!(strict.tls.unwrap().mode, TlsMode::Strict);

        let refused =
            Config::mesh_wide(&json!({ "tls": { "cert": "mine.crt" } }), "a").unwrap_err();
        assert!(refused.to_string().starts_with("tls.cert: the control plane sets this"));
    }

    #[test]
    fn the_mesh_wide_config_names_no_file() {
        let settings = json!({ "caller": { "jwt": { "jwks": "/etc/passwd" } } });
        let refused = Config::mesh_wide(&settings, "a").unwrap_err().to_string();
        assert!(refused.starts_with("caller.jwt.jwks: a sidecar in a pod has no files"));
    }
}
