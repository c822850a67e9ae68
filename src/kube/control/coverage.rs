//! Which Services and policies of a namespace apply to a pod.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::{Value as Json, json};

use super::policies::PolicyInForce;
use super::watch::{Pod, selects};
use super::world::{host_of, protocol, tcp_ports};
use crate::config::{
    AdvisedPolicy, AllowMode, Caller, PodPolicies, Policy, Protocol, WorkloadPolicy, without_nulls,
};
use crate::kube::wire::Own;

/// Labels that name an app, and that its pods keep through a rollout. The first set that a pod has counts.
const APP_LABELS: [&[&str]; 3] = [
    &["app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/component"],
    &["app", "component"],
    &["k8s-app"],
];

type GovernedService = (Arc<Service>, Option<Rc<PolicyInForce<Policy>>>);

#[derive(Default)]
pub struct NamespacePolicies {
    pub services: Vec<GovernedService>,
    pub workloads: Vec<(String, Rc<PolicyInForce<WorkloadPolicy>>)>,
    /// The Services that a route offers as versions of one that has a policy, with that one.
    pub versions: BTreeMap<String, String>,
}

impl NamespacePolicies {
    /// By selector and not by endpoints, so that a pod has its rules before it is ready.
    pub fn own(&self, pod: &Pod, trust_domain: &str) -> Own {
        let (mut name, mut policies, mut protocols) = (None, BTreeMap::new(), BTreeMap::new());
        for (service, in_force) in &self.services {
            let Some(spec) = service.spec.as_ref().filter(|spec| selects(spec, pod)) else {
                continue;
            };
            if name.is_none() || (in_force.is_some() && policies.is_empty()) {
                name = Some(host_of(service));
            }
            policies.extend(in_force.as_ref().map(|own| (service.name_any(), own.spec.clone())));
            for port in tcp_ports(spec) {
                if let Some((number, protocol)) = target_port(port, pod).zip(protocol(port)) {
                    // Another Service's protocol must not switch off this one's rules.
                    let own = protocols.entry(number).or_insert(protocol);
                    *own = if protocol == Protocol::Http { protocol } else { *own };
                }
            }
        }
        let (account, namespace) =
            (&pod.spec.service_account_name, pod.namespace().unwrap_or_default());
        let workloads = self.workloads_of(pod).map(|(name, own)| (name.clone(), own.spec.clone()));
        Own {
            name: self
                .parent_of(pod)
                .cloned()
                .or(name)
                .unwrap_or_else(|| format!("{account}.{namespace}.sa")),
            policies,
            workloads: Some(workloads.collect()),
            protocols,
            advised: self.advised(pod).map(|(name, spec)| AdvisedPolicy {
                name,
                namespace,
                trust_domain: trust_domain.to_owned(),
                spec,
            }),
        }
    }

    /// A canary's pods take the name of the Service that they stand in for, so that their writes
    /// outdate its answers. Those that have a `ServicePolicy` keep their own.
    pub fn parent_of(&self, pod: &Pod) -> Option<&String> {
        if self.versions.is_empty() {
            return None;
        }
        let selecting = || {
            self.services
                .iter()
                .filter(|(own, _)| own.spec.as_ref().is_some_and(|spec| selects(spec, pod)))
        };
        let parent = selecting().find_map(|(own, _)| self.versions.get(&host_of(own)));
        parent.filter(|_| selecting().all(|(_, policy)| policy.is_none()))
    }

    /// The `caller` of a Service's pods, if a `WorkloadPolicy` has a say in it. Its callers may share
    /// answers by customer or user only if they name those alike.
    pub fn caller_of<'a>(
        &self,
        service: &ServiceSpec,
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        mesh_wide: &Caller,
    ) -> Option<Json> {
        if self.workloads.iter().all(|(_, own)| own.policy.caller.is_none()) {
            return None;
        }
        let mut all = pods.filter(|pod| selects(service, pod)).map(|pod| {
            let Caller { customer, user, .. } = self.policies_of(pod).caller_over(mesh_wide);
            json!({ "customer": customer, "user": user })
        });
        let first = all.next()?;
        let unlike_any = || json!({ "customer": { "header": "nearside-pods-differ" } });
        Some(without_nulls(if all.all(|other| other == first) { first } else { unlike_any() }))
    }

    fn policies_of(&self, pod: &Pod) -> PodPolicies {
        let mut all = PodPolicies::default();
        for (service, in_force) in &self.services {
            let is_selected = service.spec.as_ref().is_some_and(|spec| selects(spec, pod));
            if let Some(own) = in_force.as_ref().filter(|_| is_selected) {
                all.add_of_service(&service.name_any(), own.policy.clone());
            }
        }
        self.workloads_of(pod).for_each(|(name, own)| all.add_of_workload(name, &own.policy));
        all
    }

    fn workloads_of(
        &self,
        pod: &Pod,
    ) -> impl Iterator<Item = &(String, Rc<PolicyInForce<WorkloadPolicy>>)> {
        self.workloads.iter().filter(|(_, own)| own.policy.selector.matches(pod.labels()))
    }

    /// The policy that `advise` adds the pod's callers to. Never the whole namespace's, which would
    /// let them call every pod.
    fn advised(&self, pod: &Pod) -> Option<(String, Json)> {
        let is_tried = |policy: &WorkloadPolicy| {
            !policy.selector.is_empty() && policy.inbound.allow_mode == Some(AllowMode::Observe)
        };
        if let Some((name, own)) = self.workloads_of(pod).find(|(_, own)| is_tried(&own.policy)) {
            return Some((name.clone(), own.written.clone()));
        }
        let keys = APP_LABELS.iter().find(|keys| pod.labels().contains_key(keys[0]))?;
        let labels: Vec<_> =
            keys.iter().filter_map(|key| pod.labels().get_key_value(*key)).collect();
        let mut parts: Vec<_> = labels.iter().map(|(_, value)| value.to_lowercase()).collect();
        parts.dedup();
        let mut name = (parts.join("-") + "-callers").replace(['_', '.'], "-");
        while self.workloads.iter().any(|(taken, _)| *taken == name) {
            name += "-more";
        }
        Some((name, json!({ "selector": { "matchLabels": BTreeMap::from_iter(labels) } })))
    }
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
