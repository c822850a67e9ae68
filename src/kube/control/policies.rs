//! Which spec of each `ServicePolicy` is in force, and the status that says so.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, ResourceExt};
use serde_json::{Value as Json, json};

use super::watch::{Watched, policy_resource};
use super::{Control, lost_race};
use crate::config::{Config, Policy, Route};
use crate::kube::KubeError;
use crate::telemetry::{Gauge, METRICS};

/// By namespace and name.
pub type PolicyVerdicts = HashMap<(String, String), Rc<PolicyVerdict>>;

pub struct ServicePolicies {
    verdicts: RefCell<Rc<PolicyVerdicts>>,
    counts: [Arc<Gauge>; 2],
}

pub struct PolicyVerdict {
    object: Arc<DynamicObject>,
    refusal: Option<String>,
    /// A spec that got past the webhook, or that the mesh has outgrown, leaves the last good one.
    pub in_force: Option<(Json, Policy)>,
}

impl ServicePolicies {
    pub fn new() -> Self {
        let count = |accepted| METRICS.control_policies.series(&[("accepted", accepted)]);
        Self { verdicts: RefCell::default(), counts: ["true", "false"].map(count) }
    }

    pub fn judge(&self, watched: &Watched, mesh_wide: &Config) -> Rc<PolicyVerdicts> {
        let known = self.verdicts.take();
        let verdict = |object: Arc<DynamicObject>| {
            let key = (object.namespace().unwrap_or_default(), object.name_any());
            let same = known.get(&key).filter(|own| Arc::ptr_eq(&own.object, &object)).cloned();
            (key, same.unwrap_or_else(|| Rc::new(PolicyVerdict::on(object, mesh_wide))))
        };
        let verdicts: Rc<PolicyVerdicts> =
            Rc::new(watched.policies.state().into_iter().map(verdict).collect());
        let refused = verdicts.values().filter(|verdict| verdict.refusal.is_some()).count();
        for (gauge, count) in self.counts.iter().zip([verdicts.len() - refused, refused]) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
        self.verdicts.replace(Rc::clone(&verdicts));
        verdicts
    }

    pub async fn report(control: &Control) -> Result<(), KubeError> {
        let mut failure = Ok(());
        let verdicts = control.policies.judge(&control.watched, &control.settings.mesh_wide);
        for ((namespace, name), verdict) in verdicts.iter() {
            let service = control.watched.services.get(&ObjectRef::new(name).within(namespace));
            let (status, old) = (
                verdict.status(service.as_deref(), &control.settings.mesh_wide),
                &verdict.object.data["status"],
            );
            if ["conditions", "inForce"].iter().all(|key| status[key] == old[key]) {
                continue;
            }
            let patch = json!({ "metadata": { "resourceVersion": verdict.object.resource_version() }, "status": status });
            let api = Api::<DynamicObject>::namespaced_with(
                control.client.clone(),
                namespace,
                &policy_resource(),
            );
            failure = failure.and(lost_race(
                api.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await,
            ));
        }
        Ok(failure?)
    }
}

impl PolicyVerdict {
    fn on(object: Arc<DynamicObject>, mesh_wide: &Config) -> Self {
        let spec = &object.data["spec"];
        let last_good = || {
            let spec = serde_json::from_str(object.data["status"]["inForce"].as_str()?).ok()?;
            Policy::read(&spec).ok().map(|policy| (spec, policy))
        };
        let (in_force, refusal) = match Policy::checked(spec, mesh_wide) {
            Ok(policy) => (Some((spec.clone(), policy)), None),
            Err(violation) => (last_good(), Some(violation.to_string())),
        };
        Self { object, refusal, in_force }
    }

    fn status(&self, service: Option<&Service>, mesh_wide: &Config) -> Json {
        let old = self.object.data["status"]["conditions"].as_array();
        let condition = |kind: &str, failure: Option<(&str, &str)>| {
            let status = if failure.is_some() { "False" } else { "True" };
            let (reason, message) = failure.unwrap_or((kind, ""));
            let same = old
                .into_iter()
                .flatten()
                .find(|own| own["type"] == kind && own["status"] == status);
            let now = || format!("{:.0}", jiff::Timestamp::now()).into();
            json!({
                "type": kind,
                "status": status,
                "reason": reason,
                "message": message,
                "observedGeneration": self.object.metadata.generation,
                "lastTransitionTime": same.map_or_else(now, |own| own["lastTransitionTime"].clone()),
            })
        };
        let detached = match service.and_then(|service| service.spec.as_ref()) {
            None => Some(("NoService", "there is no Service of this name in this namespace")),
            Some(spec) if spec.external_name.is_some() => {
                Some(("ExternalName", "the Service is only a DNS name"))
            }
            Some(spec) if spec.selector.is_none() => Some((
                "NoSelector",
                "the Service selects no pods, so only its callers enforce this",
            )),
            Some(_) => None,
        };
        let mut conditions = vec![
            condition("Accepted", self.refusal.as_deref().map(|why| ("Invalid", why))),
            condition("Attached", detached),
        ];
        let routes = self.in_force.iter().flat_map(|(_, policy)| &policy.routes);
        if routes.flat_map(|all| all.iter()).any(Route::has_lasting_answers) {
            let lack = match (&mesh_wide.cluster, detached) {
                (None, _) => Some((
                    "NoCluster",
                    "the mesh has no Redis, so only `ttl` applies; set the chart's `redis.enabled`",
                )),
                (_, Some(_)) => Some((
                    "NoProvider",
                    "no sidecar announces this Service's writes, so only `ttl` applies",
                )),
                (Some(_), None) => None,
            };
            conditions.push(condition("UntilChanged", lack));
        }
        json!({
            "conditions": conditions,
            "inForce": self.in_force.as_ref().map(|(spec, _)| spec.to_string()),
        })
    }
}
