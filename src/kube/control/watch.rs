//! Copies of the objects that the control plane depends on, kept current by kube's reflectors.

use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::{
    ConfigMap, LimitRange, Namespace, ResourceQuota, Secret, Service, ServiceSpec,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Object};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{Store, reflector};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep};

use super::gateway::RouteKind;
use super::{ControlSettings, NAME};
use crate::config::{Policy, PolicyKind, WorkloadPolicy};
use crate::kube::inject::PREFIX;
use crate::kube::pod::{ROOTS_CONFIG_MAP, SETTINGS_VARIABLE, SIDECAR, Settings};
use crate::net::{Task, spawn_owned};
use crate::telemetry::log::Throttle;

pub const KEYS_SECRET: &str = "nearside-keys";

/// How soon a kind that the cluster lacks is looked for again.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(3);

pub struct Watched {
    pub pods: Store<Pod>,
    pub services: Store<Service>,
    pub slices: Store<EndpointSlice>,
    pub service_policies: Store<DynamicObject>,
    pub workload_policies: Store<DynamicObject>,
    pub routes: Vec<(RouteKind, Store<DynamicObject>)>,
    pub limit_ranges: Store<LimitRange>,
    pub quotas: Store<ResourceQuota>,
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
    #[serde(rename = "initContainerStatuses")]
    init_containers: Vec<ContainerStatus>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "imageID")]
    image_id: String,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PodAddress {
    pub ip: String,
}

impl Watched {
    pub fn start(client: &Client, settings: &ControlSettings) -> Self {
        let (namespace, kinds) = (settings.namespace(), RouteKind::ALL.into_iter());
        let kinds = kinds.filter(|_| !settings.ignores_routes);
        let mut starter = Starter { changes: Sender::default(), tasks: Vec::new() };
        let all = watcher::Config::default;
        let named = |name: &str| all().fields(&format!("metadata.name={name}"));
        let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
        Self {
            // Those with no sidecar too, so that a policy's status can name them.
            pods: starter.start(Api::all_with(client.clone(), &pods), pods, all(), trim),
            service_policies: starter.policies::<Policy>(client),
            workload_policies: starter.policies::<WorkloadPolicy>(client),
            routes: kinds.map(|kind| (kind, starter.optional(client, kind.resource()))).collect(),
            limit_ranges: starter.typed(Api::all(client.clone()), all()),
            quotas: starter.typed(Api::all(client.clone()), all()),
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
            self.service_policies.wait_until_ready(),
            self.workload_policies.wait_until_ready(),
            self.limit_ranges.wait_until_ready(),
            self.quotas.wait_until_ready(),
            self.namespaces.wait_until_ready(),
            self.roots.wait_until_ready(),
            self.keys.wait_until_ready(),
            self.injectors.wait_until_ready(),
            self.validators.wait_until_ready(),
            join_all(self.routes.iter().map(|(_, own)| own.wait_until_ready())),
        );
    }
}

pub fn policy_resource<P: PolicyKind>() -> ApiResource {
    let kind = GroupVersionKind::gvk(P::GROUP, P::VERSION, P::KIND);
    ApiResource::from_gvk_with_plural(&kind, P::PLURAL)
}

/// By its digest, since a tag can move. Known once the sidecar has started.
pub fn sidecar_image(pod: &Pod) -> Option<&str> {
    let status = pod.status.as_ref()?.init_containers.first()?;
    Some(status.image_id.as_str()).filter(|image| !image.is_empty())
}

/// By its type alone: `externalName` may be left over from before a change of that.
pub fn is_external_name(service: &ServiceSpec) -> bool {
    service.type_.as_deref() == Some("ExternalName")
}

pub fn selects(service: &ServiceSpec, pod: &Pod) -> bool {
    let selector =
        service.selector.as_ref().filter(|own| !own.is_empty() && !is_external_name(service));
    selector.is_some_and(|selector| {
        selector.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
    })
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
        spec.sidecar.is_some() && !container.ports.is_empty()
    });
    spec.containers.shrink_to_fit();
    spec.init_containers.shrink_to_fit();
    pod.metadata.annotations = None;
    if let Some(status) = &mut pod.status {
        status.init_containers.retain(|own| own.name == SIDECAR);
    }
}

fn slim(object: &mut impl Resource) {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| key.contains(PREFIX)));
}

fn status_code(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}

struct Starter {
    changes: Sender<()>,
    tasks: Vec<Task>,
}

impl Starter {
    fn policies<P: PolicyKind>(&mut self, client: &Client) -> Store<DynamicObject> {
        let kind = policy_resource::<P>();
        self.start(Api::all_with(client.clone(), &kind), kind, watcher::Config::default(), |_| {})
    }

    /// For a kind whose definition may be installed later, or never. Until then there are none of it.
    fn optional(&mut self, client: &Client, kind: ApiResource) -> Store<DynamicObject> {
        let (api, changes) =
            (Api::<DynamicObject>::all_with(client.clone(), &kind), self.changes.clone());
        let mut writer = Writer::new(kind.clone());
        let store = writer.as_reader();
        self.tasks.push(spawn_owned(async move {
            let (name, throttle, mut is_listed) = (kind.plural, Throttle::new(), false);
            let mut was_refused = false;
            loop {
                let mut events =
                    pin!(watcher(api.clone(), watcher::Config::default()).modify(slim));
                while let Some(event) = events.next().await {
                    let code = event.as_ref().err().and_then(status_code);
                    match event {
                        Ok(event) => {
                            is_listed |= matches!(event, watcher::Event::InitDone);
                            writer.apply_watcher_event(&event);
                            changes.send_replace(());
                            continue;
                        }
                        Err(error)
                            if !matches!(code, Some(404 | 410))
                                && throttle.admit(Instant::now()).is_some() =>
                        {
                            tracing::warn!(%error, "the watch of {name} broke, and will resume");
                        }
                        Err(_) => {}
                    }
                    // Never once there has been a list, since a restarting API server may say either.
                    let is_refused = !is_listed && matches!(code, Some(403 | 404));
                    // Nor at the first, or a new replica could serve a mesh without its routes.
                    if is_refused && !std::mem::replace(&mut was_refused, true) {
                        break;
                    }
                    if is_refused {
                        writer.apply_watcher_event(&watcher::Event::Init);
                        writer.apply_watcher_event(&watcher::Event::InitDone);
                        is_listed = true;
                    }
                    if code != Some(410) {
                        break;
                    }
                }
                sleep(LOOK_AGAIN_AFTER).await;
            }
        }));
        store
    }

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
            slim(object);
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
