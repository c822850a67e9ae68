//! One config, built into what requests use. Unchanged parts are reused from the previous snapshot.

use std::sync::Arc;

use tokio::time::Instant;

use super::explain::PipelineExplainer;
use super::listeners::Wanted;
use super::redis_tasks::RedisTasks;
use super::routing::{App, Common, Directory, InboundRouter, InboundRules, OutboundRouter};
use crate::admin::{Access, InForce};
use crate::allow::Allowlist;
use crate::cache::{Cache, ProvidedService};
use crate::caller::CallerResolver;
use crate::config::{self, AllowMode, Config, InboundRoute, Listen, TlsMode};
use crate::context::Context;
use crate::events::{ShapedStreams, Shaper};
use crate::kube::Finder;
use crate::limit::Limits;
use crate::net::tls::TlsError;
use crate::shed::Shedder;
use crate::survey::Survey;
use crate::telemetry::{Exporter, PeerMeters, RequestTracer};

pub struct Snapshot {
    /// As it was given. The rest is built from what its modes leave of it.
    pub given: Arc<Config>,
    pub common: Common,
    pub directory: Arc<Directory>,
    pub limits: Arc<Limits>,
    pub shedder: Option<Arc<Shedder>>,
    /// In the order of `inbound.routes`.
    pub shapers: Vec<Option<Arc<Shaper>>>,
}

impl Snapshot {
    pub fn new(
        given: Config,
        previous: Option<&Self>,
        redis: &RedisTasks,
        exporter: &Arc<Exporter>,
        streams: &Arc<ShapedStreams>,
        finder: Option<Arc<Finder>>,
    ) -> Result<Self, TlsError> {
        let (config, old) = (Arc::new(given.in_effect()), previous.map(|old| &old.common));
        let old_context = old.and_then(|old| old.context.as_deref());
        let survey =
            old.map_or_else(|| Survey::new(Instant::now()).into(), |old| Arc::clone(&old.survey));
        // In observe mode the config in effect may have a key of its own, which no other sidecar has.
        let follows_changes =
            config.cluster.is_some() && config.context.is_some() && given.context.is_some();
        let mut services = config.services.values().chain([&config.service_defaults]);
        let has_feeds = follows_changes && services.any(config::Service::has_lasting_answers);
        let cache = Cache::new(&config.cache, has_feeds, old.map(|old| &*old.cache));
        let outlets = config.cluster.as_ref().map(|_| redis.outlets.clone());
        let peers =
            PeerMeters::new(config.name.as_deref().unwrap_or_default(), old.map(|old| &old.peers));
        let old_allowlist = old.and_then(|old| old.allowlist.as_deref());
        let common = Common {
            allowlist: Allowlist::new(&config, &peers, old_allowlist).map(Arc::new),
            peers,
            config: Arc::clone(&config),
            cache: Arc::new(cache.publishing_to(outlets)),
            follows_changes,
            provided: provided_service(&config).filter(|_| follows_changes),
            resolver: CallerResolver::new(&config.caller, old.map(|old| &old.resolver)),
            context: config
                .context
                .as_ref()
                .map(|own| Arc::new(Context::new(own, &config.caller, old_context))),
            survey,
            tracer: RequestTracer::new(&config, exporter),
        };
        let old_limits = previous.map(|old| Arc::clone(&old.limits)).unwrap_or_default();
        let old_shedder = previous.and_then(|old| old.shedder.as_ref());
        let shaper = |route: &InboundRoute| {
            let label = route.label();
            let old = previous.and_then(|old| old.shaper_named(&label));
            Some(Arc::new(Shaper::new(&label, route.events.as_ref()?, streams, old)))
        };
        Ok(Self {
            given: Arc::new(given),
            directory: Arc::new(Directory::new(
                &common,
                finder,
                previous.map(|old| &*old.directory),
            )?),
            limits: Arc::new(Limits::new(&config, &old_limits, &redis.link)),
            shedder: config.inbound.shed.as_ref().map(|own| Shedder::new(own, old_shedder)),
            shapers: config.inbound.routes.iter().map(shaper).collect(),
            common,
        })
    }

    pub fn config(&self) -> &Config {
        &self.common.config
    }

    /// Whether what this pod has answered under `old` may go on being kept by its callers.
    pub fn upholds_answers_of(&self, old: &Self) -> bool {
        self.config().caller.names_alike(&old.config().caller)
            && self.admits_as(old)
            && self.config().inbound.authorize == old.config().inbound.authorize
            && old.directory.lasting_salts().is_subset(&self.directory.lasting_salts())
    }

    pub fn admits_as(&self, old: &Self) -> bool {
        self.admission() == old.admission()
    }

    pub fn is_guarded(&self) -> bool {
        let (lists, deny, is_strict) = self.admission();
        !lists.is_empty() || deny.iter().any(config::Deny::is_about_peers) || is_strict
    }

    /// The enforced lists, the deny rules, and whether it is strict.
    fn admission(&self) -> (Vec<config::AllowList>, &[config::Deny], bool) {
        let Config { inbound, tls, .. } = self.config();
        let mut lists = inbound.allow_lists();
        lists.retain(|list| list.mode == AllowMode::Enforce);
        (lists, &inbound.deny, tls.as_ref().is_some_and(|tls| tls.mode == TlsMode::Strict))
    }

    fn shaper_named(&self, label: &str) -> Option<&Shaper> {
        let all = self.config().inbound.routes.iter().zip(&self.shapers);
        all.filter(|(route, _)| route.label() == label).find_map(|(_, shaper)| shaper.as_deref())
    }

    pub fn inbound_ports(&self) -> Result<Vec<Wanted<InboundRouter>>, TlsError> {
        let Self { common, directory, limits, shedder, shapers, .. } = self;
        let rules = InboundRules::new(common, directory, limits, shedder.as_ref(), shapers)?;
        let listed = self.config().inbound.ports.iter().map(|port| {
            let app = App::At(port.clone());
            (port.listen, app, port.timeout.and_then(|timeout| timeout.0))
        });
        let of_pod = self.config().pod.iter().flat_map(|pod| {
            pod.inbound
                .iter()
                .map(|port| (port.listen, App::InPod(*port, pod.protocols.clone()), None))
        });
        let port = |(at, (listen, app, timeout))| {
            required(format!("inbound.ports.{at}"), listen, rules.router(app, timeout))
        };
        Ok(listed.chain(of_pod).enumerate().map(port).collect())
    }

    pub fn outbound_ports(&self) -> Vec<Wanted<OutboundRouter>> {
        let outbound = |service: Option<&str>| OutboundRouter::new(&self.directory, service);
        let shared = self.config().outbound.iter();
        let shared =
            shared.map(|config| required("outbound".into(), config.listen, outbound(None)));
        let own = self.config().services.iter().filter_map(|(name, service)| {
            Some(required(format!("services.{name}"), service.listen?, outbound(Some(name))))
        });
        let over_v6 = self.config().pod.as_ref().and_then(|pod| pod.outbound_v6);
        let over_v6 = over_v6.map(|listen| required("outbound.v6".into(), listen, outbound(None)));
        shared.chain(over_v6).chain(own).collect()
    }

    pub fn shown(&self, inbound: Vec<Arc<InboundRouter>>, workers: usize) -> InForce {
        let outbound = OutboundRouter::new(&self.directory, None);
        InForce {
            workers,
            explainer: Box::new(PipelineExplainer { inbound, outbound }),
            config: Arc::clone(&self.given),
            cache: Arc::clone(&self.common.cache),
            limits: Arc::clone(&self.limits),
            endpoints: self
                .directory
                .endpoints()
                .map(|(name, own)| (name, Arc::clone(own)))
                .collect(),
            survey: Arc::clone(&self.common.survey),
            uncovered: self.common.allowlist.as_ref().map(|own| Arc::clone(&own.uncovered)),
        }
    }

    pub fn admin_ports(&self) -> Vec<Wanted<Access>> {
        let config::Admin { listen, probes } = self.config().admin;
        let full = Wanted {
            // A second sidecar on a host should not fail over a port that nobody asked for.
            is_optional: listen.is_none(),
            ..required("admin".into(), listen.unwrap_or(config::DEFAULT_ADMIN), Access::Full)
        };
        let probes = probes.map(|listen| required("admin.probes".into(), listen, Access::Probes));
        probes.into_iter().chain([full]).collect()
    }
}

/// Only in Kubernetes does a sidecar know that no caller has `until_changed` for it.
fn provided_service(config: &Config) -> Option<ProvidedService> {
    let name = config.name.as_deref()?;
    let own = config.services.get(name).cloned().unwrap_or_default().or(&config.service_defaults);
    let is_needed = match config.pod {
        Some(_) => own.has_lasting_answers(),
        None => !config.inbound.ports.is_empty(),
    };
    is_needed.then(|| ProvidedService {
        name: name.into(),
        settle: own.settle.unwrap_or_default().0,
        is_spare: own.discovered.is_some_and(|own| own.omits_this_pod),
    })
}

fn required<T>(name: String, listen: Listen, settings: T) -> Wanted<T> {
    Wanted { name, listen, settings: Arc::new(settings), is_optional: false }
}
