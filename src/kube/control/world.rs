//! The whole cluster as sidecars need it, built anew after every change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{self as discovery, EndpointSlice};
use kube::ResourceExt;

use super::Control;
use super::coverage::NamespacePolicies;
use super::gateway::MeshRoutes;
use super::members::Members;
use super::policies::PolicyVerdicts;
use super::secrets::Secrets;
use super::watch::{Pod, is_external_name};
use crate::config::{Policy, Protocol, WorkloadPolicy};
use crate::kube::wire::{self, CatalogEntry, DesiredState, Host, PodEndpoint, Question};

pub struct ClusterState {
    mesh: (u64, wire::Mesh),
    trust_domain: String,
    catalog: (u64, Vec<CatalogEntry>),
    services: HashMap<String, (u64, wire::Service)>,
    by_namespace: HashMap<String, NamespacePolicies>,
    /// The Service that a call to a pod's own address counts as a call to.
    by_endpoint: HashMap<SocketAddr, EndpointOwner>,
    pub members: Members,
    pub routes: MeshRoutes,
    pub service_policies: PolicyVerdicts<Policy>,
    pub workload_policies: PolicyVerdicts<WorkloadPolicy>,
}

/// Of several, the greatest wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EndpointOwner {
    has_policy: bool,
    is_headless: bool,
    name: Reverse<String>,
}

impl ClusterState {
    pub fn new(control: &Control, secrets: &Secrets) -> Self {
        let Control { watched, settings, .. } = control;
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
            by_endpoint: HashMap::new(),
            trust_domain: settings.trust_domain.clone(),
            service_policies: control.service_policies.judge(&watched.service_policies, settings),
            workload_policies: control
                .workload_policies
                .judge(&watched.workload_policies, settings),
            members: Members::new(watched.pods.state(), settings),
            routes: MeshRoutes::default(),
        };
        let mut slices: HashMap<_, Vec<_>> = HashMap::new();
        for slice in watched.slices.state() {
            let service =
                slice.labels().get("kubernetes.io/service-name").cloned().unwrap_or_default();
            slices.entry((slice.namespace().unwrap_or_default(), service)).or_default().push(slice);
        }
        let mut services = watched.services.state();
        services.sort_by(|a, b| {
            (&a.metadata.namespace, &a.metadata.name)
                .cmp(&(&b.metadata.namespace, &b.metadata.name))
        });
        let mut by_namespace: HashMap<_, NamespacePolicies> = HashMap::new();
        for ((namespace, name), verdict) in &world.workload_policies {
            let in_force = verdict.in_force.clone().map(|own| (name.clone(), own));
            by_namespace.entry(namespace.clone()).or_default().workloads.extend(in_force);
        }
        for service in &services {
            let key = (service.namespace().unwrap_or_default(), service.name_any());
            let in_force = world.service_policies.get(&key).and_then(|own| own.in_force.clone());
            by_namespace.entry(key.0).or_default().services.push((Arc::clone(service), in_force));
        }
        for service in &services {
            let key = (service.namespace().unwrap_or_default(), service.name_any());
            let Some(spec) = service.spec.as_ref().filter(|spec| !is_external_name(spec)) else {
                continue;
            };
            let in_force = world.service_policies.get(&key).and_then(|own| own.in_force.as_ref());
            let caller = by_namespace.get(&key.0).filter(|_| in_force.is_some()).and_then(|own| {
                own.caller_of(spec, world.members.running_in(&key.0), &settings.mesh_wide.caller)
            });
            let shared = wire::Service {
                uid: service.uid().unwrap_or_default(),
                policy: in_force.map(|own| own.spec.clone()),
                caller,
                endpoints: None,
                rules: None,
            };
            let slices = slices.get(&key).map(Vec::as_slice).unwrap_or_default();
            world.add(&host_of(service), spec, &shared, slices);
        }
        let routes = watched
            .routes
            .iter()
            .flat_map(|(kind, all)| all.state().into_iter().map(|own| (*kind, own)));
        world.routes = MeshRoutes::new(routes.collect(), &services);
        for (version, parent) in &world.routes.versions {
            let Some((name, namespace)) = parent.split_once('.') else { continue };
            let policy = world.service_policies.get(&(namespace.to_owned(), name.to_owned()));
            if let Some(own) = by_namespace
                .get_mut(namespace)
                .filter(|_| policy.is_some_and(|own| own.in_force.is_some()))
            {
                own.versions.insert(version.clone(), parent.clone());
            }
        }
        world.by_namespace = by_namespace;
        world.catalog.0 = digest(&world.catalog.1);
        world
    }

    /// Adds each port of a Service. `shared` is what they have in common.
    fn add(
        &mut self,
        host: &str,
        spec: &ServiceSpec,
        shared: &wire::Service,
        slices: &[Arc<EndpointSlice>],
    ) {
        let addresses: Vec<IpAddr> =
            spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok()).collect();
        for (name, number, port) in named_ports(host, spec) {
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
            // Ready or not, since a gateway may hear that one is ready before this replica does.
            for (target, _) in self.endpoints_where(port, slices, None, |_| true) {
                let owner = EndpointOwner {
                    has_policy: shared.policy.is_some(),
                    is_headless: addresses.is_empty(),
                    name: Reverse(name.clone()),
                };
                if self.by_endpoint.get(&target).is_none_or(|other| owner > *other) {
                    self.by_endpoint.insert(target, owner);
                }
            }
            let is_balanced_here = !addresses.is_empty() && !is_routed_specially(spec, slices);
            let own = wire::Service {
                uid: format!("{}:{number}", shared.uid),
                endpoints: is_balanced_here
                    .then(|| found.into_iter().map(|(_, own)| own).collect()),
                ..shared.clone()
            };
            self.services.insert(name.clone(), (digest(&own), own));
            let (host, addresses, protocol) = (host.to_owned(), addresses.clone(), protocol(port));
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
        let those = |is_wanted| self.endpoints_where(port, slices, like, is_wanted);
        let ready = those(|state| state.ready != Some(false));
        if ready.is_empty() { those(|state| state.serving == Some(true)) } else { ready }
    }

    fn endpoints_where(
        &self,
        port: &ServicePort,
        slices: &[Arc<EndpointSlice>],
        like: Option<IpAddr>,
        is_wanted: fn(&discovery::EndpointConditions) -> bool,
    ) -> Vec<(SocketAddr, PodEndpoint)> {
        let (name, mut found) = (port.name.as_deref().unwrap_or_default(), BTreeMap::new());
        for slice in slices {
            let mut ports = slice.ports.iter().flatten();
            let own = ports.find(|own| own.name.as_deref().unwrap_or_default() == name);
            let Some(number) = own.and_then(|own| u16::try_from(own.port?).ok()) else { continue };
            for endpoint in
                slice.endpoints.iter().filter(|one| one.conditions.as_ref().is_none_or(is_wanted))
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
    }

    /// The pod's desired state, or `None` if its sidecar has that already.
    pub fn changed_state_for(&self, pod: &Pod, question: &Question) -> Option<DesiredState> {
        let (here, none) = (pod.metadata.namespace.as_ref(), NamespacePolicies::default());
        let policies = here.and_then(|name| self.by_namespace.get(name)).unwrap_or(&none);
        let own = policies.own(pod, &self.trust_domain);
        let called = || question.services.iter().chain([&own.name]);
        let table = |name: &String| self.routes.table_for(name, here?);
        let tables: BTreeMap<_, _> =
            called().filter_map(|name| Some((name, table(name)?))).collect();
        let wanted = || {
            let backends = tables.values().flat_map(|own| &own.backends);
            called().chain(backends).filter_map(|name| self.services.get_key_value(name))
        };
        let table_of = |name| tables.get(name).copied();
        let parts: Vec<_> = wanted()
            .map(|(name, (digest, _))| (name, digest, table_of(name).map(|own| own.digest)))
            .collect();
        let digest = digest(&(self.mesh.0, self.catalog.0, &own, parts));
        (question.seen != Some(digest)).then(|| DesiredState {
            digest,
            mesh: self.mesh.1.clone(),
            services: wanted()
                .map(|(name, (_, service))| {
                    let rules = table_of(name).map(|own| own.rules.clone());
                    (name.clone(), wire::Service { rules, ..service.clone() })
                })
                .collect(),
            catalog_digest: self.catalog.0,
            catalog: (question.catalog_seen != Some(self.catalog.0))
                .then(|| self.catalog.1.clone()),
            own: own.clone(),
        })
    }

    /// Those that a route sends its calls to, though they have no `ServicePolicy` of their own.
    pub fn pods_of_versions(&self, namespace: &str, service: &str) -> Vec<&Arc<Pod>> {
        let Some(policies) =
            self.by_namespace.get(namespace).filter(|own| !own.versions.is_empty())
        else {
            return Vec::new();
        };
        let host = format!("{service}.{namespace}");
        self.members
            .running_in(namespace)
            .filter(|pod| policies.parent_of(pod) == Some(&host))
            .collect()
    }

    pub fn host_at(&self, address: SocketAddr) -> Host {
        let endpoint = self.members.endpoint(address, None);
        let identity = endpoint.identity.filter(|_| endpoint.address == address);
        let name_if = |is_headless| {
            let owner = self.by_endpoint.get(&address).filter(|own| own.is_headless == is_headless);
            owner.map(|own| own.name.0.clone())
        };
        Host { identity, service: name_if(true), endpoint_of: name_if(false) }
    }
}

/// The same in every replica.
pub fn digest(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

pub fn host_of(service: &Service) -> String {
    format!("{}.{}", service.name_any(), service.namespace().unwrap_or_default())
}

pub fn tcp_ports(spec: &ServiceSpec) -> impl Iterator<Item = &ServicePort> {
    spec.ports
        .iter()
        .flatten()
        .filter(|port| port.protocol.as_deref().is_none_or(|own| own == "TCP"))
}

/// Each with its name in the mesh, and its number.
pub fn named_ports<'a>(
    host: &'a str,
    spec: &'a ServiceSpec,
) -> impl Iterator<Item = (String, u16, &'a ServicePort)> {
    tcp_ports(spec).enumerate().filter_map(move |(at, port)| {
        let number = port.port.try_into().ok()?;
        Some((if at == 0 { host.to_owned() } else { format!("{host}.{number}") }, number, port))
    })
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

/// Port names are unreliable: a `grpc` port often speaks TLS, and a `tcp` port HTTP.
pub fn protocol(port: &ServicePort) -> Option<Protocol> {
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
