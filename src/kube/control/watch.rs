//! Copies of the objects that the control plane depends on, kept current by kube's reflectors.

use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;

use futures_util::StreamExt;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Object};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{Store, reflector};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch::Sender;

use super::NAME;
use crate::config::Policy;
use crate::kube::crd;
use crate::kube::pod::{INJECTED_LABEL, ROOTS_CONFIG_MAP, SETTINGS_VARIABLE, SIDECAR, Settings};
use crate::net::{Task, spawn_owned};

pub const KEYS_SECRET: &str = "nearside-keys";

pub struct Watched {
    pub pods: Store<Pod>,
    pub services: Store<Service>,
    pub slices: Store<EndpointSlice>,
    pub policies: Store<DynamicObject>,
    pub namespaces: Store<Namespace>,
    pub roots: Store<ConfigMap>,
    pub keys: Store<Secret>,
    pub injectors: Store<MutatingWebhookConfiguration>,
    pub validators: Store<ValidatingWebhookConfiguration>,
    pub changes: Sender<()>,
    _tasks: Vec<Task>,
}

/// With only the fields that matter, since whole pods would be most of the memory.
pub type Pod = Object<PodSpec, PodStatus>;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub service_account_name: String,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    #[serde(skip)]
    pub sidecar: Option<crate::kube::pod::Capture>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Container {
    name: String,
    env: Vec<Variable>,
    pub ports: Vec<ContainerPort>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Variable {
    name: String,
    value: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: u16,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIPs")]
    pub addresses: Vec<PodAddress>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PodAddress {
    pub ip: String,
}

impl Watched {
    pub fn start(client: &Client, namespace: &str) -> Self {
        let mut starter = Starter { changes: Sender::default(), tasks: Vec::new() };
        let all = watcher::Config::default;
        let named = |name: &str| all().fields(&format!("metadata.name={name}"));
        let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
        let policies = policy_resource();
        let injected = all().labels(INJECTED_LABEL);
        Self {
            pods: starter.start(Api::all_with(client.clone(), &pods), pods, injected, trim),
            policies: starter.start(
                Api::all_with(client.clone(), &policies),
                policies,
                all(),
                |_| {},
            ),
            services: starter.typed(Api::all(client.clone()), all()),
            slices: starter.typed(Api::all(client.clone()), all()),
            namespaces: starter.typed(Api::all(client.clone()), all()),
            roots: starter.typed(Api::all(client.clone()), named(ROOTS_CONFIG_MAP)),
            keys: starter.typed(Api::namespaced(client.clone(), namespace), named(KEYS_SECRET)),
            injectors: starter.typed(Api::all(client.clone()), named(NAME)),
            validators: starter.typed(Api::all(client.clone()), named(NAME)),
            changes: starter.changes,
            _tasks: starter.tasks,
        }
    }

    pub async fn listed(&self) {
        // Their writers last as long as `self`, so none fails.
        let _ = tokio::join!(
            self.pods.wait_until_ready(),
            self.services.wait_until_ready(),
            self.slices.wait_until_ready(),
            self.policies.wait_until_ready(),
            self.namespaces.wait_until_ready(),
            self.roots.wait_until_ready(),
            self.keys.wait_until_ready(),
            self.injectors.wait_until_ready(),
            self.validators.wait_until_ready(),
        );
    }
}

pub fn policy_resource() -> ApiResource {
    let kind = GroupVersionKind::gvk(Policy::GROUP, Policy::VERSION, Policy::KIND);
    ApiResource::from_gvk_with_plural(&kind, crd::PLURAL)
}

fn trim(pod: &mut Pod) {
    let spec = &mut pod.spec;
    let sidecar = spec.init_containers.iter().find(|container| container.name == SIDECAR);
    let variable = sidecar.and_then(|own| own.env.iter().find(|one| one.name == SETTINGS_VARIABLE));
    let settings = variable.and_then(|own| serde_json::from_str::<Settings>(&own.value).ok());
    spec.sidecar = settings.map(|settings| settings.capture);
    spec.containers.append(&mut spec.init_containers);
    spec.containers.retain_mut(|container| {
        container.env = Vec::new();
        !container.ports.is_empty()
    });
}

struct Starter {
    changes: Sender<()>,
    tasks: Vec<Task>,
}

impl Starter {
    fn typed<K>(&mut self, api: Api<K>, which: watcher::Config) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        self.start(api, (), which, |_| {})
    }

    fn start<K>(
        &mut self,
        api: Api<K>,
        kind: K::DynamicType,
        which: watcher::Config,
        trim: fn(&mut K),
    ) -> Store<K>
    where
        K: Resource<DynamicType: Eq + Hash + Clone>
            + Clone
            + DeserializeOwned
            + Debug
            + Send
            + 'static,
    {
        let (name, changes) = (K::plural(&kind).into_owned(), self.changes.clone());
        let writer = Writer::new(kind);
        let store = writer.as_reader();
        let events = watcher(api, which).default_backoff().modify(move |object| {
            (object.meta_mut().managed_fields, object.meta_mut().annotations) = (None, None);
            trim(object);
        });
        self.tasks.push(spawn_owned(async move {
            let mut events = pin!(reflector(writer, events));
            while let Some(event) = events.next().await {
                match event {
                    Ok(_) => changes.send_replace(()),
                    Err(error) => {
                        tracing::warn!(%error, "the watch of {name} broke, and will resume");
                    }
                }
            }
        }));
        store
    }
}
