//! Writes this mesh's entries in each route's `status.parents`, and leaves other controllers' alone.

use kube::api::{DynamicObject, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value as Json, json};

use super::{RouteFault, RouteReport};
use crate::kube::KubeError;
use crate::kube::control::status::stamped;
use crate::kube::control::{Control, lost_race};

const CONTROLLER: &str = "nearside.io/mesh";
/// The definitions allow 32 KiB.
const MAX_MESSAGE_CHARS: usize = 4096;

pub async fn report(control: &Control) -> Result<(), KubeError> {
    let Some(world) = control.world.borrow().clone() else { return Ok(()) };
    let mut failure = Ok(());
    for report in &world.routes.reports {
        let (Some(parents), object) = (report.changed_parents(), &report.object) else { continue };
        let version = object.resource_version();
        let patch =
            json!({ "metadata": { "resourceVersion": version }, "status": { "parents": parents } });
        let (client, namespace) = (control.client.clone(), object.namespace().unwrap_or_default());
        let api =
            Api::<DynamicObject>::namespaced_with(client, &namespace, &report.kind.resource());
        let written = api
            .patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await;
        failure = failure.and(lost_race(written));
    }
    Ok(failure?)
}

impl RouteReport {
    /// The whole list as it should be. `None` if this mesh's entries are so already.
    pub(super) fn changed_parents(&self) -> Option<Vec<Json>> {
        let stated = self.object.data["status"]["parents"].as_array().into_iter().flatten();
        let (old, others): (Vec<_>, Vec<_>) =
            stated.partition(|own| own["controllerName"] == CONTROLLER);
        let entry = |(parent, accepted): &(Json, _)| {
            let last = old.iter().find(|own| own["parentRef"] == *parent).copied();
            let conditions = self.conditions(accepted, &last.unwrap_or(&Json::Null)["conditions"]);
            json!({ "parentRef": parent, "controllerName": CONTROLLER, "conditions": conditions })
        };
        let new: Vec<_> = self.parents.iter().map(entry).collect();
        let is_current = new.len() == old.len() && new.iter().all(|own| old.contains(&own));
        (!is_current).then(|| others.into_iter().cloned().chain(new).collect())
    }

    fn conditions(&self, accepted: &Result<Vec<String>, RouteFault>, old: &Json) -> Vec<Json> {
        let (route, generation) = (&self.route, self.object.metadata.generation);
        let condition = |kind, is_true, reason, message: String| {
            let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
            stamped(kind, is_true, (reason, &message), generation, old)
        };
        let unresolved: Vec<_> = route.unresolved.iter().map(|(_, own)| own.as_str()).collect();
        let reason = route.unresolved.first().map_or("ResolvedRefs", |(reason, _)| reason);
        let mut all = vec![
            match accepted {
                Ok(remarks) => condition("Accepted", true, "Accepted", remarks.join("; ")),
                Err((reason, message)) => condition("Accepted", false, reason, message.clone()),
            },
            condition("ResolvedRefs", unresolved.is_empty(), reason, unresolved.join("; ")),
        ];
        if accepted.is_ok() && !route.dropped.is_empty() {
            // The spec asks for these first words.
            let message = format!("Dropped Rule(s): {}", route.dropped.join("; "));
            all.push(condition("PartiallyInvalid", true, "UnsupportedValue", message));
        }
        all
    }
}
