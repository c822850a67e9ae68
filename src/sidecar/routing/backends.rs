//! Builds a service's backends: a client for each, and the rules that choose between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::client::ServiceClient;
use super::service::is_same_server;
use crate::backends::BackendPolicy;
use crate::config::{self, Config, RoutingRule, WeightedBackend};
use crate::http::{BackendTarget, Digest, Policies, stable_hash};
use crate::net::tls::TlsError;
use crate::telemetry::backend::BackendMeter;
use crate::upstream::Discovery;
use crate::upstream::timeout::TimeoutPolicy;

#[derive(Default)]
pub struct ServiceBackends {
    pub policy: Option<Arc<BackendPolicy>>,
    /// Those that some call can go to.
    pub active: BTreeMap<String, ActiveBackend>,
    /// Of all, so that a backend's figures outlast its weight.
    meters: BTreeMap<String, Arc<BackendMeter>>,
}

pub struct ActiveBackend {
    config: config::Service,
    pub client: ServiceClient,
    pub salt: Digest,
}

impl ServiceBackends {
    /// A backend keeps its connections and its cache entries for as long as it gets calls. One that
    /// is given a weight again may be another version by then.
    pub fn new(
        name: &str,
        service: &config::Service,
        config: &Config,
        discovery: &Discovery,
        previous: Option<&Self>,
    ) -> Result<Self, TlsError> {
        let Some(listed) = &service.backends else { return Ok(Self::default()) };
        let meter = |own: &config::ServiceBackend| {
            (own.name.clone(), Arc::new(BackendMeter::new(name, &own.name)))
        };
        let mut all = Self { meters: listed.iter().map(meter).collect(), ..Self::default() };
        for (backend, own) in service.active_backends() {
            let old = previous.and_then(|old| old.active.get(backend));
            let labels = [("service", name), ("backend", backend)];
            let client =
                ServiceClient::new(&labels, &own, config, discovery, old.map(|old| &old.client))?;
            let kept = old.filter(|old| is_same_server(&old.config, &own));
            let salt = kept.map_or_else(|| Digest(rand::random()), |old| old.salt);
            all.active.insert(backend.to_owned(), ActiveBackend { config: own, client, salt });
        }
        let (rules, sticky) = (service.routing_rules(), service.sticky.unwrap_or_default());
        let target = |rule: &_, backend: &_| all.target(rule, backend);
        let policy = BackendPolicy::new(service.provider(name), rules, sticky, target);
        Ok(Self { policy: Some(Arc::new(policy)), ..all })
    }

    fn target(&self, rule: &RoutingRule, backend: &WeightedBackend) -> Option<BackendTarget> {
        let name = backend.name.as_deref()?;
        let (active, mut policies) = (self.active.get(name)?, Policies::default());
        policies.attach(Some(Arc::clone(&active.client.policy)));
        policies.attach(self.meters.get(name).cloned());
        policies.attach(rule.timeout.map(|own| Arc::new(TimeoutPolicy(own.0))));
        // Under a wide `share`, nothing else in the key would show that the headers were edited.
        let edits = serde_json::to_string(&backend.request_edits).ok()?;
        // A call must not wait for a shared fetch under another rule's timeout.
        let timeout = rule.timeout.unwrap_or_default().0.as_nanos();
        Some(BackendTarget {
            name: name.into(),
            key: Digest(blake3::hash(format!("{name}\n{edits}\n{timeout}").as_bytes()).into()),
            salt: active.salt,
            seed: stable_hash(&[active.config.provider(name).as_bytes()]),
            policies,
        })
    }
}
