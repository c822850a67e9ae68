//! Gateway API's `HTTPRoute` and `GRPCRoute`, where their parent is a Service (GEP-1294).
//!
//! A route in its parent's namespace is for all callers. One in another namespace is for the callers
//! there, and replaces the parent's own.

mod filters;
mod rules;
mod spec;
pub mod status;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value as Json, json};

use self::rules::{RankedRule, TranslatedRoute};
use self::spec::{ObjectReference, RouteSpec};
use super::watch::is_external_name;
use super::world::{digest, host_of, named_ports, protocol};
use crate::config::{CallMatch, Protocol, RoutingRule, TextMatch};

const GROUP: &str = "gateway.networking.k8s.io";
/// Of one Service's port, counting each of a rule's `matches`. Further routes are not accepted.
const MAX_RULES: usize = 1024;

/// Where two kinds have one port as their parent, the first in this order has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteKind {
    Grpc,
    Http,
}

/// Why a condition is false: its reason and its message.
type RouteFault = (&'static str, String);

#[derive(Default)]
pub struct MeshRoutes {
    tables: HashMap<TableKey, Arc<RoutingTable>>,
    /// The Services that a route offers as versions of another in their namespace, with that one.
    pub versions: BTreeMap<String, String>,
    reports: Vec<RouteReport>,
}

/// The name of a Service's port, and the namespace of the callers if it is only for those.
type TableKey = (String, Option<String>);

pub struct RoutingTable {
    pub digest: u64,
    pub rules: Json,
    /// The names of its backends' ports.
    pub backends: BTreeSet<String>,
}

struct RouteReport {
    kind: RouteKind,
    object: Arc<DynamicObject>,
    route: TranslatedRoute,
    /// Each `parentRef` that is a Service, as written. If it is accepted, with remarks.
    parents: Vec<(Json, Result<Vec<String>, RouteFault>)>,
}

/// By namespace and name.
struct KnownClusterServices<'a>(HashMap<(&'a str, &'a str), &'a Service>);

#[derive(Default)]
struct TableBuilder(BTreeMap<TableKey, (RouteKind, Vec<RankedRule>)>);

impl RouteKind {
    pub const ALL: [Self; 2] = [Self::Grpc, Self::Http];

    fn name(self) -> &'static str {
        ["GRPCRoute", "HTTPRoute"][self as usize]
    }

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", self.name()))
    }
}

impl MeshRoutes {
    pub fn new(
        mut routes: Vec<(RouteKind, Arc<DynamicObject>)>,
        services: &[Arc<Service>],
    ) -> Self {
        // The order in which ties are broken.
        routes.sort_by_cached_key(|(kind, own)| {
            let name = format!("{}/{}", own.namespace().unwrap_or_default(), own.name_any());
            (*kind, own.creation_timestamp(), name)
        });
        let services = KnownClusterServices::new(services);
        let (mut all, mut builder) = (Self::default(), TableBuilder::default());
        for (kind, object) in routes {
            let spec = RouteSpec::read(&object.data["spec"]);
            let parents: Vec<_> = spec.service_parents().collect();
            let rules = if parents.is_empty() { &[] } else { &spec.rules[..] };
            let route = TranslatedRoute::new(kind, &object, rules, &services);
            let home = object.namespace().unwrap_or_default();
            let attach = |(written, parent): (&Json, ObjectReference)| {
                let attached = builder.attach(kind, &route, &parent, &home, &services);
                let ignored = (!spec.hostnames.is_empty())
                    .then(|| "`hostnames` has no effect where the parent is a Service".to_owned());
                (written.clone(), attached.map(|own| own.into_iter().chain(ignored).collect()))
            };
            let parents = parents.into_iter().map(attach).collect();
            all.reports.push(RouteReport { kind, object, route, parents });
        }
        for (key, (_, mut rules)) in builder.0 {
            rules.sort_by_key(|own| Reverse(own.precedence));
            let rules: Vec<_> = rules.into_iter().map(|own| own.rule).collect();
            if key.1.is_none() {
                all.note_versions(&key.0, &rules);
            }
            all.tables.insert(key, Arc::new(RoutingTable::new(&rules)));
        }
        all
    }

    pub fn table_for(&self, service: &str, caller_namespace: &str) -> Option<&RoutingTable> {
        if self.tables.is_empty() {
            return None;
        }
        let find = |callers| self.tables.get(&(service.to_owned(), callers));
        find(Some(caller_namespace.to_owned())).or_else(|| find(None)).map(Arc::as_ref)
    }

    pub fn has_parent(&self, service: &str) -> bool {
        self.tables.keys().any(|(port, _)| host(port) == service)
    }

    /// Backends that may get the same call are versions. Those that get different paths are not.
    fn note_versions(&mut self, parent: &str, rules: &[RoutingRule]) {
        let namespace = |port: &str| port.split('.').nth(1).map(str::to_owned);
        let hosts = |rule: &RoutingRule| -> Vec<_> {
            rule.backends.iter().filter_map(|own| own.name.as_deref().map(host)).collect()
        };
        let all: BTreeSet<_> = rules.iter().flat_map(hosts).collect();
        // The last step of a rollout may name only the new version.
        let mut versions = if all.len() == 1 { all } else { BTreeSet::new() };
        for (at, rule) in rules.iter().enumerate() {
            // A call without the header or the query goes on to a later rule.
            let is_conditional = !rule.matches.headers.is_empty() || !rule.matches.query.is_empty();
            let fallback =
                rules[at + 1..].iter().find(|later| covers(&later.matches, &rule.matches));
            let rivals = [rule].into_iter().chain(fallback.filter(|_| is_conditional));
            let rivals: BTreeSet<_> = rivals.flat_map(hosts).collect();
            if rivals.len() > 1 {
                versions.extend(rivals);
            }
        }
        for version in versions {
            if version != host(parent) && namespace(&version) == namespace(parent) {
                self.versions.entry(version).or_insert_with(|| host(parent));
            }
        }
    }
}

/// Whether `wide` matches every call that `narrow` does, leaving their headers and queries aside.
fn covers(wide: &CallMatch, narrow: &CallMatch) -> bool {
    let covers_text = |wide: &Option<TextMatch>, narrow: &Option<TextMatch>| match (wide, narrow) {
        (None, _) => true,
        (Some(TextMatch::Prefix(own)), _) if own.is_empty() => true,
        (
            Some(own @ TextMatch::Prefix(_)),
            Some(TextMatch::Exact(text) | TextMatch::Prefix(text)),
        ) => own.matches(text.as_bytes()),
        _ => wide == narrow,
    };
    (wide.method.is_none() || wide.method == narrow.method)
        && covers_text(&wide.path, &narrow.path)
        && covers_text(&wide.grpc_service, &narrow.grpc_service)
        && covers_text(&wide.grpc_method, &narrow.grpc_method)
}

/// Of a port's name, which is `SERVICE.NAMESPACE` or `SERVICE.NAMESPACE.PORT`.
fn host(port: &str) -> String {
    port.split('.').take(2).collect::<Vec<_>>().join(".")
}

impl RoutingTable {
    fn new(rules: &[RoutingRule]) -> Self {
        let backends = rules.iter().flat_map(|rule| &rule.backends);
        let (backends, rules) =
            (backends.filter_map(|own| own.name.clone()).collect(), json!(rules));
        Self { digest: digest(&rules), rules, backends }
    }
}

impl TableBuilder {
    /// Gives a remark for each port that it could not have, unless it could have none.
    fn attach(
        &mut self,
        kind: RouteKind,
        route: &TranslatedRoute,
        parent: &ObjectReference,
        home: &str,
        services: &KnownClusterServices<'_>,
    ) -> Result<Vec<String>, RouteFault> {
        let ports = services.ports_of_parent(parent, home)?;
        if let Some(fault) = route.refusal() {
            return Err(fault);
        }
        let is_consumer = parent.namespace.as_ref().is_some_and(|own| own != home);
        let mut lost = Vec::new();
        for (name, number) in &ports {
            let key = (name.clone(), is_consumer.then(|| home.to_owned()));
            let (owner, rules) = self.0.entry(key).or_insert((kind, Vec::new()));
            if *owner != kind {
                lost.push(("Conflicted", format!("a {} has port {number}", owner.name())));
            } else if rules.len() + route.rules.len() > MAX_RULES {
                let why = format!("port {number} would have over {MAX_RULES} matches");
                lost.push(("UnsupportedValue", why));
            } else {
                rules.extend(route.rules.iter().map(|own| own.at_port(*number)));
            }
        }
        if lost.len() == ports.len() {
            return Err(lost.remove(0));
        }
        Ok(lost.into_iter().map(|(_, message)| message).collect())
    }
}

impl<'a> KnownClusterServices<'a> {
    fn new(all: &'a [Arc<Service>]) -> Self {
        let entry = |own: &'a Arc<Service>| {
            Some(((own.metadata.namespace.as_deref()?, own.metadata.name.as_deref()?), &**own))
        };
        Self(all.iter().filter_map(entry).collect())
    }

    /// With its host. The error says why calls to it cannot be routed, or sent to it.
    fn find(&self, wanted: &ObjectReference, home: &str) -> Result<(String, &ServiceSpec), String> {
        let (namespace, name) = (wanted.namespace.as_deref().unwrap_or(home), &wanted.name);
        let service = self.0.get(&(namespace, name.as_str())).copied();
        match service.and_then(|own| Some((host_of(own), own.spec.as_ref()?))) {
            None => Err(format!("there is no Service `{name}` in `{namespace}`")),
            Some((_, spec)) if is_external_name(spec) => {
                Err(format!("`{name}` is only a DNS name"))
            }
            Some((_, spec)) if spec.cluster_ip.as_deref() == Some("None") => {
                Err(format!("`{name}` is headless, which is not supported"))
            }
            Some(found) => Ok(found),
        }
    }

    /// Never empty.
    fn ports_of_parent(
        &self,
        parent: &ObjectReference,
        home: &str,
    ) -> Result<Vec<(String, u16)>, RouteFault> {
        let fault = |message| ("NoMatchingParent", message);
        if !parent.is_of_core_group() {
            return Err(fault("a Service as parent needs `group: \"\"`".to_owned()));
        }
        let (host, spec) = self.find(parent, home).map_err(fault)?;
        let ports = named_ports(&host, spec).filter(|(_, number, port)| {
            parent.port.is_none_or(|wanted| wanted == *number)
                && (parent.section_name.is_none() || parent.section_name == port.name)
                && protocol(port) != Some(Protocol::Tcp)
        });
        let ports: Vec<_> = ports.map(|(name, number, _)| (name, number)).collect();
        if ports.is_empty() {
            return Err(fault(format!("`{}` has no such port for HTTP", parent.name)));
        }
        Ok(ports)
    }

    /// The name of its port. In a mesh, another namespace's needs no `ReferenceGrant`.
    fn backend(&self, wanted: &ObjectReference, home: &str) -> Result<String, RouteFault> {
        if !wanted.is_of_core_group() || wanted.kind.as_ref().is_some_and(|own| own != "Service") {
            return Err(("InvalidKind", format!("the backend `{}` is no Service", wanted.name)));
        }
        let fault = |message| ("BackendNotFound", message);
        let (host, spec) = self.find(wanted, home).map_err(fault)?;
        let port = named_ports(&host, spec).find(|(_, number, _)| Some(*number) == wanted.port);
        let number = wanted.port.unwrap_or_default();
        let missing = || fault(format!("`{}` has no TCP port {number}", wanted.name));
        Ok(port.ok_or_else(missing)?.0)
    }
}

#[cfg(test)]
mod tests;
