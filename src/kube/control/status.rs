//! Writes each policy's status: whether it is valid, which pods it covers, and where it cannot work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};
use serde_json::{Value as Json, json};

use super::policies::{PolicyJudge, PolicyVerdict, PolicyVerdicts};
use super::watch::{Pod, is_external_name, policy_resource, selects, sidecar_image};
use super::world::ClusterState;
use super::{Control, lost_race, older};
use crate::config::{Policy, PolicyInbound, PolicyKind, Route, Sticky, WorkloadPolicy};
use crate::kube::pod::Capture;
use crate::kube::{KubeError, wire};

const MAX_LISTED_PODS: usize = 20;
const NO_PODS: &str = "NoPods";

/// Why a condition is false: its reason and its message.
type Shortfall = Option<(&'static str, String)>;

struct StatusWriter<'a> {
    control: &'a Control,
    world: &'a ClusterState,
    /// Whether an image's sidecar is of an earlier release, as far as this replica has heard.
    is_older: BTreeMap<&'a str, bool>,
}

/// What one kind of policy has to say.
struct PolicyReport<'a> {
    pods: Vec<&'a Arc<Pod>>,
    detached: Shortfall,
    /// False if it is only for callers.
    is_for_pods: bool,
    /// A route sends them the Service's calls, though it does not select them.
    unselected: Vec<&'a Arc<Pod>>,
    more: Vec<(&'static str, Shortfall)>,
}

pub async fn report(control: &Control) -> Result<(), KubeError> {
    let Some(world) = control.world.borrow().clone() else { return Ok(()) };
    let mut heard = control.known_keys.take();
    heard.retain(|uid, _| world.members.get(uid).is_some());
    let is_older = heard.iter().filter_map(|(uid, keys)| {
        Some((sidecar_image(&world.members.get(uid)?.pod)?, *keys < wire::ROUTING_KEYS))
    });
    let writer = StatusWriter { control, world: &world, is_older: is_older.collect() };
    control.known_keys.replace(heard);
    let of_services = writer
        .write(&control.service_policies, &world.service_policies, |own| writer.of_service(own));
    let of_workloads = writer
        .write(&control.workload_policies, &world.workload_policies, |own| writer.of_workload(own));
    Ok(of_workloads.await.and(of_services.await)?)
}

impl<'a> StatusWriter<'a> {
    async fn write<P: PolicyKind>(
        &self,
        kind: &PolicyJudge<P>,
        verdicts: &PolicyVerdicts<P>,
        report: impl Fn(&PolicyVerdict<P>) -> PolicyReport<'a>,
    ) -> Result<(), kube::Error> {
        let (mut failure, mut with_gaps) = (Ok(()), 0);
        for ((namespace, name), verdict) in verdicts {
            let (status, old) =
                (self.status(verdict, report(verdict)), &verdict.object.data["status"]);
            with_gaps += i64::from(status["notEnforced"].is_array());
            if status.as_object().into_iter().flatten().all(|(key, value)| *value == old[key]) {
                continue;
            }
            if !kind.may_write(verdict, &status) {
                continue;
            }
            let version = verdict.object.resource_version();
            let patch = Patch::Merge(
                json!({ "metadata": { "resourceVersion": version }, "status": status }),
            );
            let client = self.control.client.clone();
            let api =
                Api::<DynamicObject>::namespaced_with(client, namespace, &policy_resource::<P>());
            failure = failure
                .and(lost_race(api.patch_status(name, &PatchParams::default(), &patch).await));
        }
        kind.not_enforced.set(with_gaps);
        failure
    }

    fn of_service(&self, verdict: &PolicyVerdict<Policy>) -> PolicyReport<'a> {
        let namespace = verdict.object.namespace().unwrap_or_default();
        let name = ObjectRef::<Service>::new(&verdict.object.name_any()).within(&namespace);
        let service = self.control.watched.services.get(&name);
        let spec = service.as_ref().and_then(|service| service.spec.as_ref());
        let detached = match spec {
            None => Some(("NoService", "there is no Service of this name in this namespace")),
            Some(spec) if is_external_name(spec) => {
                Some(("ExternalName", "the Service is only a DNS name"))
            }
            Some(spec) if spec.selector.is_none() => Some((
                "NoSelector",
                "the Service selects no pods, so only its callers enforce this",
            )),
            Some(_) => None,
        };
        let unselected = self.world.pods_of_versions(&namespace, &name.name);
        let policy = verdict.in_force.as_ref().map(|own| &own.policy);
        let routes = policy.iter().flat_map(|own| &own.routes);
        let lack = match (&self.control.settings.mesh_wide.cluster, detached) {
            (None, _) => Some((
                "NoCluster",
                "the mesh has no Redis, so only `ttl` applies; set the chart's `redis.enabled`",
            )),
            (_, Some(_)) if unselected.is_empty() => Some((
                "NoProvider",
                "no sidecar announces this Service's writes, so only `ttl` applies",
            )),
            (Some(_), _) => None,
        };
        let owned = |(reason, message): (_, &str)| (reason, message.to_owned());
        let is_lasting = routes.flat_map(|all| all.iter()).any(Route::has_lasting_answers);
        let until_changed = is_lasting.then(|| ("UntilChanged", lack.map(owned)));
        let is_routed = self.world.routes.has_parent(&format!("{}.{namespace}", name.name));
        let no_route = ("NoRoute", "no HTTPRoute or GRPCRoute has this Service as its parent");
        let sticky = policy.and_then(|own| own.sticky).filter(|own| *own != Sticky::None);
        let sticky = sticky.map(|_| ("Sticky", (!is_routed).then(|| owned(no_route))));
        let is_selected = |pod: &&Arc<Pod>| spec.is_some_and(|spec| selects(spec, pod));
        PolicyReport {
            pods: self.world.members.running_in(&namespace).filter(is_selected).collect(),
            detached: detached.map(owned),
            is_for_pods: policy.is_some_and(|own| {
                own.inbound != PolicyInbound::default() || own.tls.is_some() || own.caller.is_some()
            }),
            unselected,
            more: [until_changed, sticky].into_iter().flatten().collect(),
        }
    }

    fn of_workload(&self, verdict: &PolicyVerdict<WorkloadPolicy>) -> PolicyReport<'a> {
        let namespace = verdict.object.namespace().unwrap_or_default();
        let is_selected = |pod: &&Arc<Pod>| {
            verdict.in_force.as_ref().is_some_and(|own| own.policy.selector.matches(pod.labels()))
        };
        let pods = self.world.members.running_in(&namespace).filter(is_selected).collect();
        PolicyReport {
            pods,
            detached: None,
            is_for_pods: true,
            unselected: Vec::new(),
            more: Vec::new(),
        }
    }

    fn status<P>(&self, verdict: &PolicyVerdict<P>, mut report: PolicyReport<'_>) -> Json {
        report.pods.sort_by_key(|pod| &pod.metadata.name);
        let older_images = self.older_images(verdict, &report.pods);
        let gap = |pod: &&Arc<Pod>| Some((pod.name_any(), gap_of(pod, &older_images)?));
        report.unselected.sort_by_key(|pod| &pod.metadata.name);
        let why = "gets calls by a route, but the Service does not select it; use a WorkloadPolicy";
        let unselected =
            report.unselected.iter().map(|pod| (pod.name_any(), ("NotSelected", why.to_owned())));
        let gaps = report.pods.iter().filter_map(gap).chain(unselected);
        let gaps: Vec<_> = gaps.filter(|_| report.is_for_pods).collect();
        let served = report.pods.len() + report.unselected.len();
        let detached = report.detached.or_else(|| {
            report.pods.is_empty().then(|| (NO_PODS, "it selects no running pod".to_owned()))
        });
        let not_enforced = gaps.first().map(|(pod, (reason, why))| {
            (*reason, format!("on {} of {} pods; {pod} {why}", gaps.len(), served))
        });
        let conditions = [
            Some(("Accepted", verdict.refusal.clone().map(|why| ("Invalid", why)))),
            Some(("Attached", detached.clone())),
            report.is_for_pods.then(|| ("Enforced", detached.or(not_enforced))),
        ];
        let conditions = conditions
            .into_iter()
            .flatten()
            .chain(report.more)
            .map(|own| condition(&verdict.object, own));
        let listed = |all: Vec<Json>| Some(all).filter(|all| !all.is_empty());
        let gap = |(pod, (reason, why)): &(_, (_, _))| json!({ "pod": pod, "reason": reason, "message": format!("it {why}") });
        json!({
            "conditions": conditions.collect::<Json>(),
            "inForce": verdict.in_force.as_ref().map(|own| own.written.to_string()),
            "podCount": report.pods.len(),
            "pods": listed(report.pods.iter().take(MAX_LISTED_PODS).map(|pod| json!(pod.name_any())).collect()),
            "notEnforced": listed(gaps.iter().take(MAX_LISTED_PODS).map(gap).collect()),
            "olderImages": listed(older_images.iter().map(|image| json!(image)).collect()),
        })
    }

    /// A sidecar tells one replica which keys it knows. The others learn it from the status, and so
    /// all of them write the same.
    fn older_images<'p, P>(
        &self,
        verdict: &PolicyVerdict<P>,
        pods: &[&'p Arc<Pod>],
    ) -> BTreeSet<&'p str> {
        if !verdict.in_force.as_ref().is_some_and(|own| older::needs_newer_sidecar(&own.spec)) {
            return BTreeSet::new();
        }
        let stated = verdict.object.data["status"]["olderImages"].as_array();
        let is_stated = |image: &str| stated.is_some_and(|all| all.iter().any(|own| own == image));
        let is_older =
            |image: &&str| self.is_older.get(image).copied().unwrap_or_else(|| is_stated(image));
        pods.iter().filter_map(|pod| sidecar_image(pod)).filter(is_older).collect()
    }
}

fn gap_of(pod: &Pod, older_images: &BTreeSet<&str>) -> Option<(&'static str, String)> {
    Some(match &pod.spec.sidecar {
        None => ("NoSidecar", "has no sidecar".to_owned()),
        Some(Capture::Proxy { .. }) => (
            "ProxyCapture",
            "has `capture: proxy`, so callers can reach the app directly".to_owned(),
        ),
        Some(_) if sidecar_image(pod).is_some_and(|image| older_images.contains(image)) => (
            "OldSidecar",
            "has a sidecar too old for some of these keys; replace the pod".to_owned(),
        ),
        Some(Capture::Transparent { excluded_ports }) if !excluded_ports.is_empty() => {
            ("ExcludedPorts", format!("excludes the ports {excluded_ports:?} from capture"))
        }
        Some(Capture::Transparent { .. }) => return None,
    })
}

fn condition(object: &DynamicObject, (kind, shortfall): (&str, Shortfall)) -> Json {
    let why = shortfall.as_ref().map_or((kind, ""), |(reason, message)| (reason, message));
    let old = &object.data["status"]["conditions"];
    stamped(kind, shortfall.is_none(), why, object.metadata.generation, old)
}

/// A condition, which keeps its time of transition if the `old` ones have it with the same status.
pub fn stamped(
    kind: &str,
    is_true: bool,
    (reason, message): (&str, &str),
    generation: Option<i64>,
    old: &Json,
) -> Json {
    let status = if is_true { "True" } else { "False" };
    let mut old = old.as_array().into_iter().flatten();
    let same = old.find(|own| own["type"] == kind && own["status"] == status);
    let now = || format!("{:.0}", jiff::Timestamp::now()).into();
    json!({
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "observedGeneration": generation,
        "lastTransitionTime": same.map_or_else(now, |own| own["lastTransitionTime"].clone()),
    })
}
