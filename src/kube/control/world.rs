//! The whole cluster as sidecars need it, built anew after every change.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{self as discovery, EndpointSlice};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::ControlSettings;
use super::members::Members;
use super::policies::{PolicyVerdict, ServicePolicies};
use super::secrets::Secrets;
use super::watch::{Pod, Watched};
use crate::config::Protocol;
use crate::kube::wire::{self, CatalogEntry, DesiredState, Host, Own, PodEndpoint, Question};

type Governed = (Arc<Service>, Option<Rc<PolicyVerdict>>);

pub struct ClusterState {
    mesh: (u64, wire::Mesh),
    catalog: (u64, Vec<CatalogEntry>),
    services: HashMap<String, (u64, wire::Service)>,
    by_namespace: HashMap<String, Vec<Governed>>,
    /// The endpoints of headless Services.
    headless: HashMap<SocketAddr, String>,
    pub members: Members,
}

impl ClusterState {
    pub fn new(
        watched: &Watched,
        policies: &ServicePolicies,
        settings: &ControlSettings,
        secrets: &Secrets,
    ) -> Self {
        let mesh = wire::Mesh {
            config: settings.config.clone(),
            cluster_domain: settings.cluster_domain.clone(),
            roots: secrets.roots(),
            issuer: secrets.authority.id,
            context_keys: secrets.context_keys(),
        };
        let mut world = Self {
            mesh: (digest(&mesh), mesh),
            catalog: (0, Vec::new()),
            services: HashMap::new(),
            by_namespace: HashMap::new(),
            headless: HashMap::new(),
            members: Members::new(watched.pods.state(), settings),
        };
        let mut slices: HashMap<_, Vec<_>> = HashMap::new();
        for slice in watched.slices.state() {
            let service =
                slice.labels().get("kubernetes.io/service-name").cloned().unwrap_or_default();
            slices.entry((slice.namespace().unwrap_or_default(), service)).or_default().push(slice);
        }
        let verdicts = policies.judge(watched, &settings.mesh_wide);
        let mut services = watched.services.state();
        services.sort_by(|a, b| {
            (&a.metadata.namespace, &a.metadata.name)
                .cmp(&(&b.metadata.namespace, &b.metadata.name))
        });
        for service in services {
            let key = (service.namespace().unwrap_or_default(), service.name_any());
            let verdict = verdicts.get(&key).filter(|verdict| verdict.in_force.is_some()).cloned();
            world.add(
                &service,
                verdict.as_deref(),
                slices.get(&key).map(Vec::as_slice).unwrap_or_default(),
            );
            world.by_namespace.entry(key.0).or_default().push((service, verdict));
        }
        world.catalog.0 = digest(&world.catalog.1);
        world
    }

    fn add(
        &mut self,
        service: &Service,
        verdict: Option<&PolicyVerdict>,
        slices: &[Arc<EndpointSlice>],
    ) {
        let Some(spec) = service.spec.as_ref().filter(|spec| spec.external_name.is_none()) else {
            return;
        };
        let addresses: Vec<IpAddr> =
            spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok()).collect();
        let host = host_of(service);
        for (at, port) in tcp_ports(spec).enumerate() {
            let Ok(number) = port.port.try_into() else { continue };
            let name = if at == 0 { host.clone() } else { format!("{host}.{number}") };
            let found = self.endpoints(port, slices, addresses.first().copied());
            let is_behind_own_port = |(target, own): &(SocketAddr, PodEndpoint)| {
                own.identity.clone().filter(|_| own.address == *target)
            };
            let mut identities = found
                .iter()
                .map(is_behind_own_port)
                .collect::<Option<Vec<_>>>()
                .unwrap_or_default();
            identities.sort();
            identities.dedup();
            if addresses.is_empty() {
                // Of several, one with a policy wins.
                for (target, _) in &found {
                    if verdict.is_some() || !self.headless.contains_key(target) {
                        self.headless.insert(*target, name.clone());
                    }
                }
            }
            let is_balanced_here = !addresses.is_empty() && !is_routed_specially(spec, slices);
            let own = wire::Service {
                uid: format!("{}:{number}", service.uid().unwrap_or_default()),
                policy: verdict.and_then(|own| own.in_force.as_ref()).map(|(spec, _)| spec.clone()),
                endpoints: is_balanced_here
                    .then(|| found.into_iter().map(|(_, own)| own).collect()),
            };
            self.services.insert(name.clone(), (digest(&own), own));
            let (host, addresses, protocol) = (host.clone(), addresses.clone(), protocol(port));
            self.catalog.1.push(CatalogEntry {
                name,
                host,
                port: number,
                addresses,
                protocol,
                identities,
            });
        }
    }

    /// Each with the address that Kubernetes has for it. As kube-proxy does, it falls back on pods
    /// that are terminating.
    fn endpoints(
        &self,
        port: &ServicePort,
        slices: &[Arc<EndpointSlice>],
        like: Option<IpAddr>,
    ) -> Vec<(SocketAddr, PodEndpoint)> {
        let name = port.name.as_deref().unwrap_or_default();
        let those = |is_wanted: fn(&discovery::EndpointConditions) -> bool| {
            let mut found = BTreeMap::new();
            for slice in slices {
                let own = slice
                    .ports
                    .iter()
                    .flatten()
                    .find(|own| own.name.as_deref().unwrap_or_default() == name);
                let Some(number) = own.and_then(|own| u16::try_from(own.port?).ok()) else {
                    continue;
                };
                for endpoint in slice
                    .endpoints
                    .iter()
                    .filter(|one| one.conditions.as_ref().is_none_or(is_wanted))
                {
                    let ip = endpoint.addresses.first().and_then(|ip| ip.parse::<IpAddr>().ok());
                    let Some(ip) =
                        ip.filter(|ip| like.is_none_or(|like| like.is_ipv4() == ip.is_ipv4()))
                    else {
                        continue;
                    };
                    let uid = endpoint.target_ref.as_ref().and_then(|pod| pod.uid.as_deref());
                    found.insert(
                        SocketAddr::new(ip, number),
                        self.members.endpoint((ip, number).into(), uid),
                    );
                }
            }
            Vec::from_iter(found)
        };
        let ready = those(|state| state.ready != Some(false));
        if ready.is_empty() { those(|state| state.serving == Some(true)) } else { ready }
    }

    /// The pod's desired state, or `None` if its sidecar has that already.
    pub fn changed_state_for(&self, pod: &Pod, question: &Question) -> Option<DesiredState> {
        let own = self.own(pod);
        let wanted = || {
            question
                .services
                .iter()
                .chain([&own.name])
                .filter_map(|name| self.services.get_key_value(name))
        };
        let parts: Vec<_> = wanted().map(|(name, (digest, _))| (name, digest)).collect();
        let digest = digest(&(self.mesh.0, self.catalog.0, &own, parts));
        (question.seen != Some(digest)).then(|| DesiredState {
            digest,
            mesh: self.mesh.1.clone(),
            services: wanted()
                .map(|(name, (_, service))| (name.clone(), service.clone()))
                .collect(),
            catalog_digest: self.catalog.0,
            catalog: (question.catalog_seen != Some(self.catalog.0))
                .then(|| self.catalog.1.clone()),
            own: own.clone(),
        })
    }

    /// By selector and not by endpoints, so that a pod has its rules before it is ready.
    fn own(&self, pod: &Pod) -> Own {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let (mut name, mut policies, mut protocols) = (None, BTreeMap::new(), BTreeMap::new());
        for (service, verdict) in self.by_namespace.get(namespace).into_iter().flatten() {
            let Some(spec) = service.spec.as_ref().filter(|spec| selects(spec, pod)) else {
                continue;
            };
            let in_force = verdict.as_ref().and_then(|verdict| verdict.in_force.as_ref());
            if name.is_none() || (in_force.is_some() && policies.is_empty()) {
                name = Some(host_of(service));
            }
            policies.extend(in_force.map(|(spec, _)| (service.name_any(), spec.clone())));
            for port in tcp_ports(spec) {
                if let Some((number, protocol)) = target_port(port, pod).zip(protocol(port)) {
                    // Another Service's protocol must not switch off this one's rules.
                    let own = protocols.entry(number).or_insert(protocol);
                    *own = if protocol == Protocol::Http { protocol } else { *own };
                }
            }
        }
        let name =
            name.unwrap_or_else(|| format!("{}.{namespace}.sa", pod.spec.service_account_name));
        Own { name, policies, protocols }
    }

    pub fn host_at(&self, address: SocketAddr) -> Host {
        let endpoint = self.members.endpoint(address, None);
        let identity = endpoint.identity.filter(|_| endpoint.address == address);
        Host { identity, service: self.headless.get(&address).cloned() }
    }
}

/// The same in every replica.
pub fn digest(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn host_of(service: &Service) -> String {
    format!("{}.{}", service.name_any(), service.namespace().unwrap_or_default())
}

fn tcp_ports(spec: &ServiceSpec) -> impl Iterator<Item = &ServicePort> {
    spec.ports
        .iter()
        .flatten()
        .filter(|port| port.protocol.as_deref().is_none_or(|own| own == "TCP"))
}

/// Whether its owners have asked for a choice of endpoint that only kube-proxy makes.
fn is_routed_specially(spec: &ServiceSpec, slices: &[Arc<EndpointSlice>]) -> bool {
    // The annotation `topology-mode` shows only in these.
    let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    endpoints.any(|endpoint| endpoint.hints.is_some())
        || spec.session_affinity.as_deref() == Some("ClientIP")
        || spec.internal_traffic_policy.as_deref() == Some("Local")
        || spec.traffic_distribution.is_some()
}

fn selects(spec: &ServiceSpec, pod: &Pod) -> bool {
    let selector = spec.selector.as_ref().filter(|selector| !selector.is_empty());
    selector.is_some_and(|selector| {
        selector.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
    })
}

fn target_port(port: &ServicePort, pod: &Pod) -> Option<u16> {
    match &port.target_port {
        Some(IntOrString::String(name)) => {
            let mut all = pod.spec.containers.iter().flat_map(|container| &container.ports);
            all.find(|own| own.name == *name).map(|own| own.container_port)
        }
        Some(IntOrString::Int(number)) => (*number).try_into().ok(),
        None => port.port.try_into().ok(),
    }
}

/// Port names are unreliable: a `grpc` port often speaks TLS, and a `tcp` port HTTP.
fn protocol(port: &ServicePort) -> Option<Protocol> {
    match port.app_protocol.as_deref()?.to_ascii_lowercase().as_str() {
        "tcp" => Some(Protocol::Tcp),
        "http" | "kubernetes.io/h2c" | "kubernetes.io/ws" => Some(Protocol::Http),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn hints_for_zones_leave_the_choice_to_kube_proxy() {
        let is_left = |hints| {
            let endpoints = json!([{ "addresses": ["10.0.0.1"], "hints": hints }]);
            let slice =
                from_value(json!({ "addressType": "IPv4", "endpoints": endpoints })).unwrap();
            is_routed_specially(&ServiceSpec::default(), &[Arc::new(slice)])
        };
        assert!(is_left(json!({ "forZones": [{ "name": "a" }] })) && !is_left(json!(null)));
    }
}
