//! Makes a sidecar's config out of what the control plane has said.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use serde_json::{Value as Json, json};

use super::OwnPod;
use super::knowledge::KnownServices;
use crate::config::{
    Caller, Config, Discovered, File, KeySource, List, Listen, Mode, PodPolicies, PodPort,
    PodPorts, Policy, PolicyKind, PolicySource, RoutingRule, Secret, Service, ServiceBackend,
};
use crate::kube::KubeError;
use crate::kube::pod::{self, Capture};
use crate::kube::wire::{self, CatalogEntry, PodEndpoint};
use crate::route::Address;

pub fn config(pod: &OwnPod, known: &KnownServices, is_stale: bool) -> Result<Config, KubeError> {
    let wire::DesiredState { mesh, own, services, catalog, .. } = &known.state;
    let mut config = Config::mesh_wide(&mesh.config, &own.name)?;

    let mesh_wide = config.caller.clone();
    let workloads = own.workloads.clone().unwrap_or_default();
    let policies = PodPolicies::read(&own.policies, &workloads)?;
    policies.enforce_in(&mut config);

    let is_wanted =
        |entry: &&CatalogEntry| known.wanted.contains(&entry.name) || entry.name == own.name;
    let reach = |entry: &CatalogEntry| reached(pod, entry, services.get(&entry.name), is_stale);
    for entry in catalog.iter().flatten().filter(is_wanted) {
        let state = services.get(&entry.name);
        let mut service = governed(reach(entry), entry, state, [&config.caller, &mesh_wide]);
        if let Some(rules) = state.and_then(|own| own.rules.as_ref()) {
            let find = |name: &str| catalog.iter().flatten().find(|own| own.name == name);
            add_backends(&mut service, serde_json::from_value(rules.clone())?, |name| {
                find(name).map(reach)
            });
        }
        if !takes_context(&service) {
            service.send_context = Some(false);
        }
        config.services.insert(entry.name.clone(), service);
    }

    if let Some(tls) = &mut config.tls {
        tls.cert = File::of("tls.crt", &known.certificate.chain);
        tls.key = File::of("tls.key", &known.key);
        tls.ca = File::of("ca.crt", &mesh.roots);
    }
    if let Some(context) = &mut config.context {
        let key = |text: &String| KeySource {
            file: None,
            env: None,
            secret: Secret::new(text.as_bytes()),
        };
        context.keys = List(mesh.context_keys.iter().map(key).collect());
    }
    // The switch for an incident must reach every pod.
    config.mode = pod.settings.mode.filter(|_| config.mode != Mode::Bypass).unwrap_or(config.mode);
    config.drain.delay = pod.settings.drain_delay.unwrap_or(config.drain.delay);
    config.drain.timeout = pod.settings.drain_timeout.unwrap_or(config.drain.timeout);
    open_ports(pod, own, &mut config);
    if let Some(ports) = &mut config.pod {
        ports.sources = sources(pod, &mesh.config, policies.sources(&own.policies, &workloads));
    }
    Ok(config)
}

fn sources(pod: &OwnPod, mesh_wide: &Json, policies: Vec<PolicySource>) -> Vec<PolicySource> {
    let source = |name: &str, because: &str, keys| PolicySource {
        name: name.into(),
        because: because.into(),
        keys,
    };
    // Only the names of its keys, since their values may hold a password.
    let names = mesh_wide.as_object().into_iter().flat_map(|keys| keys.keys().cloned());
    let of_chart = source("the chart's `config`", "every sidecar starts from it", names.collect());
    let of_pod = pod.settings.mode.map(|mode| {
        source(
            "`nearside.io/mode`",
            "the pod, its namespace or the chart had it when the pod was made",
            json!({ "mode": mode }),
        )
    });
    [of_chart].into_iter().chain(policies).chain(of_pod).collect()
}

fn open_ports(pod: &OwnPod, own: &wire::Own, config: &mut Config) {
    let has_v6 = UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let any =
        if has_v6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    let port =
        |own, app_port| PodPort { listen: Listen((any, own).into()), pod: pod.address, app_port };
    let inbound = match &pod.settings.capture {
        Capture::Transparent { .. } => vec![port(pod::INBOUND_PORT, None)],
        Capture::Proxy { ports } => {
            pod::forwarded(ports).map(|(own, app)| port(own, Some(app))).collect()
        }
    };
    let outbound_v6 = has_v6.then_some(Listen((Ipv6Addr::LOCALHOST, pod::OUTBOUND_PORT).into()));
    config.pod = Some(PodPorts {
        inbound,
        protocols: own.protocols.clone(),
        outbound_v6,
        advised: own.advised.clone(),
        sources: Vec::new(),
    });
    config.admin.listen = Some(Listen::loopback(pod::ADMIN_PORT));
    config.admin.probes = Some(Listen((any, pod::PROBES_PORT).into()));
}

/// With the callers' half of its policy.
fn governed(
    reached: Service,
    entry: &CatalogEntry,
    state: Option<&wire::Service>,
    [own_caller, mesh_wide]: [&Caller; 2],
) -> Service {
    let policy = state.and_then(wire::Service::policy_for_callers).and_then(|spec| {
        let newer = |error: &_| {
            tracing::warn!(service = entry.name, %error, "ignoring a policy; this sidecar may be too old");
        };
        Policy::read(&spec).inspect_err(newer).ok()
    });
    let Service { endpoints, identity, discovered, .. } = reached;
    Service {
        endpoints,
        identity,
        discovered,
        ..policy.unwrap_or_default().outbound_for(own_caller, mesh_wide)
    }
}

/// A backend gives only its endpoints. The policy and the routes of its own Service do not apply.
fn add_backends(
    service: &mut Service,
    rules: Vec<RoutingRule>,
    reach: impl Fn(&str) -> Option<Service>,
) {
    let named = rules.iter().flat_map(|rule| &rule.backends).filter_map(|own| own.name.as_deref());
    let backend = |name: &str| {
        let Service { endpoints, identity, discovered, .. } = reach(name)?;
        let (name, endpoints) = (name.to_owned(), endpoints?);
        Some(ServiceBackend { name, endpoints, weight: None, when: None, identity, discovered })
    };
    service.backends =
        Some(List(named.collect::<BTreeSet<_>>().into_iter().filter_map(backend).collect()));
    let Some(own) = &mut service.discovered else { return };
    own.rules = rules;
    let is_omitted = service
        .active_backends()
        .all(|(_, own)| own.discovered.is_some_and(|own| own.omits_this_pod));
    service.discovered.iter_mut().for_each(|own| own.omits_this_pod &= is_omitted);
}

/// Only a sidecar may be sent a request's context.
fn takes_context(service: &Service) -> bool {
    let is_meshed = |own: &Service| {
        own.discovered.as_ref().is_some_and(|known| {
            known.unmeshed.is_empty() && (own.identity.is_some() || known.addresses.is_empty())
        })
    };
    if service.backends.is_none() {
        return is_meshed(service);
    }
    let is_idle = |own: &Service| own.endpoints.as_ref().is_some_and(|all| all.is_empty());
    service.active_backends().all(|(_, own)| is_meshed(&own) || is_idle(&own))
}

/// How its pods are reached.
fn reached(
    pod: &OwnPod,
    entry: &CatalogEntry,
    state: Option<&wire::Service>,
    is_stale: bool,
) -> Service {
    let mut service = Service::default();
    let mut discovered = Discovered {
        uid: state.map(|state| state.uid.clone()).unwrap_or_default(),
        addresses: entry.addresses.iter().map(|&ip| (ip, entry.port).into()).collect(),
        unmeshed: Vec::new(),
        omits_this_pod: false,
        policy: state.and_then(|state| state.policy.clone()).unwrap_or_default(),
        rules: Vec::new(),
    };

    // Behind one address, all must take the same kind of connection.
    let are_alike = |all: &[PodEndpoint]| {
        !entry.identities.is_empty() || all.iter().all(|one| one.identity.is_none())
    };
    let endpoints = state.and_then(|state| state.endpoints.as_deref());
    let mut identities = Vec::new();
    if let Some(endpoints) = endpoints.filter(|all| !(is_stale && are_alike(all))) {
        let address = |endpoint: &PodEndpoint| Address::Ip(address_for(pod, endpoint));
        service.endpoints = Some(List(endpoints.iter().map(address).collect()));
        discovered.unmeshed =
            endpoints.iter().filter(|one| one.identity.is_none()).map(address).collect();
        discovered.omits_this_pod =
            !endpoints.iter().any(|one| pod.addresses.contains(&one.address.ip()));
        identities.extend(endpoints.iter().filter_map(|one| one.identity.clone()));
    } else if let Some(&ip) = entry.addresses.first() {
        service.endpoints = Some(List(vec![Address::Ip((ip, entry.port).into())]));
        identities.clone_from(&entry.identities);
    }
    identities.sort();
    identities.dedup();

    service.identity = (!identities.is_empty()).then_some(List(identities));
    Service { discovered: Some(discovered), ..service }
}

/// What the sidecar sends to its own pod's address would go straight to the app.
fn address_for(pod: &OwnPod, endpoint: &PodEndpoint) -> SocketAddr {
    let is_own = endpoint.identity.is_some()
        && matches!(pod.settings.capture, Capture::Transparent { .. })
        && pod.addresses.contains(&endpoint.address.ip());
    if is_own { (pod::OWN_POD, endpoint.address.port()).into() } else { endpoint.address }
}
