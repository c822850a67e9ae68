//! One config, built into what requests use. It carries over whatever the last one can still give.

use std::sync::Arc;

use tokio::time::Instant;

use super::app::App;
use super::directory::Directory;
use super::inbound::Inbound;
use super::listeners::Wanted;
use super::outbound::Outbound;
use super::routes::Routes;
use super::services::OwnService;
use super::sharing::Sharing;
use crate::admin::{Access, Current};
use crate::cache::Cache;
use crate::caller::Identifier;
use crate::config::{self, Config, Listen, Protocol};
use crate::context::Context;
use crate::deny::Rules;
use crate::events::Streams;
use crate::http::Names;
use crate::kube::Finder;
use crate::limit::Limits;
use crate::net::tls::{Acceptor, TlsError};
use crate::shed::Shedder;
use crate::survey::Survey;
use crate::telemetry::{Exporter, Observer};
use crate::upstream::Destination;

pub struct Snapshot {
    /// As it was given. The rest is built from what its modes leave of it.
    pub given: Arc<Config>,
    pub config: Arc<Config>,
    survey: Option<Arc<Survey>>,
    pub limits: Arc<Limits>,
    pub cache: Arc<Cache>,
    observer: Option<Arc<Observer>>,
    identifier: Arc<Identifier>,
    context: Option<Arc<Context>>,
    pub directory: Arc<Directory>,
    pub shedder: Option<Arc<Shedder>>,
    pub routes: Arc<Routes>,
}

impl Snapshot {
    pub fn new(
        given: Config,
        previous: Option<&Self>,
        sharing: &Sharing,
        exporter: &Arc<Exporter>,
        streams: &Arc<Streams>,
        finder: Option<Arc<Finder>>,
    ) -> Result<Self, TlsError> {
        let config = given.in_effect();
        let survey = || {
            previous
                .and_then(|old| old.survey.clone())
                .unwrap_or_else(|| Survey::new(Instant::now()).into())
        };
        let old_limits = previous.map(|old| Arc::clone(&old.limits)).unwrap_or_default();
        let old_context = previous.and_then(|old| old.context.as_deref());
        let context =
            config.context.as_ref().map(|own| Context::new(own, &config.caller, old_context));
        let old_shedder = previous.and_then(|old| old.shedder.as_ref());
        let cache = Cache::new(&config.cache, previous.map(|old| &*old.cache));
        let announcer = config.cluster.as_ref().map(|_| Arc::clone(&sharing.announcer));
        Ok(Self {
            observer: Observer::new(&config, exporter),
            routes: Arc::new(Routes::new(&config, streams, previous.map(|old| &*old.routes))),
            shedder: config.inbound.shed.as_ref().map(|own| Shedder::new(own, old_shedder)),
            context: context.map(Arc::new),
            limits: Arc::new(Limits::new(&config, &old_limits, &sharing.link)),
            cache: Arc::new(cache.announcing_to(announcer)),
            identifier: Identifier::new(&config.caller, previous.map(|old| &old.identifier)),
            directory: Arc::new(Directory::new(
                &config,
                finder,
                previous.map(|old| &*old.directory),
            )?),
            survey: config.observes_calls().then(survey),
            config: Arc::new(config),
            given: Arc::new(given),
        })
    }

    pub fn inbound_ports(&self) -> Result<Vec<Wanted<Inbound>>, TlsError> {
        let deny = Arc::new(Rules::new(&self.config.inbound.deny));
        let announced_as = self.config.name.as_deref().filter(|_| self.config.cluster.is_some());
        let own_service =
            announced_as.map(|name| OwnService::new(name, &self.directory, &self.cache));
        let for_both = |tls| -> Result<_, TlsError> {
            Ok(Arc::new([Acceptor::new(tls, Protocol::Http)?, Acceptor::new(tls, Protocol::Tcp)?]))
        };
        let acceptors = self.config.tls.as_ref().map(for_both).transpose()?;
        let listed = self.config.inbound.ports.iter().map(|port| {
            let app = App::At(Destination::App(port.app.clone()), port.protocol);
            (port.listen, app, port.timeout.and_then(|timeout| timeout.0))
        });
        let of_pod = self.config.pod.iter().flat_map(|pod| {
            pod.inbound
                .iter()
                .map(|port| (port.listen, App::InPod(*port, pod.protocols.clone()), None))
        });
        let port = |(at, (listen, app, timeout))| {
            let inbound = Inbound {
                mode: self.config.mode,
                survey: self.survey.clone().map(|survey| (survey, Names::new(&self.config.caller))),
                is_guarded: self.config.has_rules_for_http(),
                acceptors: acceptors.clone(),
                routes: Arc::clone(&self.routes),
                deny: Arc::clone(&deny),
                shedder: self.shedder.clone(),
                own_service: own_service.clone(),
                observer: self.observer.clone(),
                identifier: Arc::clone(&self.identifier),
                context: self.context.clone(),
                limits: Arc::clone(&self.limits),
                app,
                timeout,
                patience: self.config.inbound.patience,
            };
            required(format!("inbound.ports.{at}"), listen, inbound)
        };
        Ok(listed.chain(of_pod).enumerate().map(port).collect())
    }

    pub fn outbound_ports(&self) -> Vec<Wanted<Outbound>> {
        let outbound = |service: Option<&str>| Outbound {
            mode: self.config.mode,
            survey: self.survey.clone(),
            directory: Arc::clone(&self.directory),
            only: service.and_then(|name| self.directory.find(name)).cloned(),
            observer: self.observer.clone(),
            identifier: Arc::clone(&self.identifier),
            context: self.context.clone(),
            cache: Arc::clone(&self.cache),
        };
        let shared = self.config.outbound.iter();
        let shared =
            shared.map(|config| required("outbound".into(), config.listen, outbound(None)));
        let own = self.config.services.iter().filter_map(|(name, service)| {
            Some(required(format!("services.{name}"), service.listen?, outbound(Some(name))))
        });
        let over_v6 = self.config.pod.as_ref().and_then(|pod| pod.outbound_v6);
        let over_v6 = over_v6.map(|listen| required("outbound.v6".into(), listen, outbound(None)));
        shared.chain(over_v6).chain(own).collect()
    }

    pub fn shown(&self) -> Current {
        Current {
            config: Arc::clone(&self.given),
            cache: Arc::clone(&self.cache),
            limits: Arc::clone(&self.limits),
            endpoints: self
                .directory
                .endpoints()
                .map(|(name, own)| (name.to_owned(), Arc::clone(own)))
                .collect(),
            survey: self.survey.clone(),
        }
    }

    pub fn admin_ports(&self) -> Vec<Wanted<Access>> {
        let config::Admin { listen, probes } = self.config.admin;
        let full = Wanted {
            // A second sidecar on a host should not fail over a port that nobody asked for.
            is_optional: listen.is_none(),
            ..required("admin".into(), listen.unwrap_or(config::DEFAULT_ADMIN), Access::Full)
        };
        let probes = probes.map(|listen| required("admin.probes".into(), listen, Access::Probes));
        probes.into_iter().chain([full]).collect()
    }
}

fn required<T>(name: String, listen: Listen, settings: T) -> Wanted<T> {
    Wanted { name, listen, settings: Arc::new(settings), is_optional: false }
}
