//! Tells the API server and new pods whom to trust.

use std::collections::HashMap;
use std::fmt::Debug;

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::authority::Credential;
use super::{Control, NAME, lost_race};
use crate::kube::KubeError;
use crate::kube::pod::ROOTS_CONFIG_MAP;

const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----";
/// Of a user's earlier roots, which another replica's certificate may still lead to.
const MAX_FORMER_ROOTS: usize = 2;

/// In every namespace, since a pod may opt in by itself.
pub async fn roots(control: &Control) -> Result<(), KubeError> {
    let Some(roots) = control.secrets().map(|secrets| secrets.roots()) else { return Ok(()) };
    // So that uninstalling the chart takes them all away.
    let Some(owner) = control.watched.injectors.state().pop().and_then(|own| own.owner_ref(&()))
    else {
        return Ok(());
    };
    let maps: HashMap<_, _> =
        control.watched.roots.state().into_iter().map(|map| (map.namespace(), map)).collect();
    let mut failure = Ok(());
    for namespace in control.watched.namespaces.state() {
        let is_current = maps.get(&namespace.metadata.name).is_some_and(|map| {
            map.data.as_ref().and_then(|data| data.get("ca.crt")) == Some(&roots)
                && map.owner_references().contains(&owner)
        });
        if is_current || namespace.metadata.deletion_timestamp.is_some() {
            continue;
        }
        let map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": ROOTS_CONFIG_MAP, "ownerReferences": [owner] },
            "data": { "ca.crt": roots },
        });
        let api = Api::<ConfigMap>::namespaced(control.client.clone(), &namespace.name_any());
        let applied = api
            .patch(ROOTS_CONFIG_MAP, &PatchParams::apply(NAME).force(), &Patch::Apply(map))
            .await;
        // One namespace's quota must not hold up the others.
        failure = failure.and(lost_race(applied));
    }
    Ok(failure?)
}

pub async fn to_webhooks(
    control: &Control,
    own_roots: &str,
    users: Option<&Credential>,
) -> Result<(), KubeError> {
    let missing = || format!("the chart's webhook configurations `{NAME}` are missing");
    let injector = control.watched.injectors.state().pop().ok_or_else(missing)?;
    let validator = control.watched.validators.state().pop().ok_or_else(missing)?;
    let bundle = |hook: &WebhookClientConfig| {
        let current = hook
            .ca_bundle
            .as_ref()
            .map(|bytes| String::from_utf8_lossy(&bytes.0))
            .unwrap_or_default();
        let wanted = match users {
            None => own_roots.to_owned(),
            Some(users) if current.contains(users.roots.trim()) => return None,
            Some(users) => {
                let former: String =
                    current.split_inclusive(END_OF_CERTIFICATE).take(MAX_FORMER_ROOTS).collect();
                format!("{}\n{former}", users.roots.trim())
            }
        };
        (wanted != current).then_some(wanted)
    };
    let of_injector =
        injector.webhooks.iter().flatten().map(|hook| (&hook.name, bundle(&hook.client_config)));
    set_bundles(control, &*injector, of_injector).await?;
    let of_validator =
        validator.webhooks.iter().flatten().map(|hook| (&hook.name, bundle(&hook.client_config)));
    set_bundles(control, &*validator, of_validator).await
}

async fn set_bundles<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug>(
    control: &Control,
    configuration: &K,
    bundles: impl Iterator<Item = (&String, Option<String>)>,
) -> Result<(), KubeError> {
    let hook = |(name, bundle): (_, Option<String>)| {
        Some(json!({ "name": name, "clientConfig": { "caBundle": ByteString(bundle?.into()) } }))
    };
    let hooks: Vec<_> = bundles.filter_map(hook).collect();
    if hooks.is_empty() {
        return Ok(());
    }
    let patch = json!({ "metadata": { "resourceVersion": configuration.resource_version() }, "webhooks": hooks });
    let api = Api::<K>::all(control.client.clone());
    Ok(lost_race(api.patch(NAME, &PatchParams::default(), &Patch::Strategic(patch)).await)?)
}
