//! A service that the app calls, and its routes.

use std::sync::Arc;

use foldhash::HashMap;

use super::Common;
use super::backends::ServiceBackends;
use super::client::ServiceClient;
use crate::batch::Batcher;
use crate::cache::invalidation::{InvalidationPolicy, ServiceWrites};
use crate::cache::{CachePolicy, CachedRoute};
use crate::config::{self, Balance, Mode};
use crate::context::{self, facts::FactPolicy};
use crate::http::{Destination, Digest, Direction, Route, RouteTable, Sharing};
use crate::reads::ReadPolicy;
use crate::survey::SurveyPolicy;
use crate::telemetry::{CallMeter, RouteMeter};
use crate::upstream::{ClientPolicy, timeout};

pub struct OutboundService {
    pub name: Arc<str>,
    pub config: config::Service,
    pub client: ServiceClient,
    pub backends: ServiceBackends,
    pub routes: RouteTable,
    pub has_cache: bool,
}

/// What the routes of one service are built from.
struct RouteBuilder<'a> {
    name: &'a Arc<str>,
    service: &'a config::Service,
    client: &'a ServiceClient,
    backends: &'a ServiceBackends,
    common: &'a Common,
    context: Option<Arc<context::ContextPolicy>>,
    /// Set if a cache, here or in another sidecar, may hold what a write outdates.
    writes: Option<Arc<ServiceWrites>>,
    has_cache_or_facts: bool,
}

impl OutboundService {
    pub fn bare(name: &str, common: &Common) -> Self {
        Self::new(name, config::Service::default(), Default::default(), common, None)
    }

    /// This pod's own service, if it is not listed.
    pub fn own(name: &str, common: &Common) -> Self {
        let config::Service { writes_affect, settle, .. } = common.config.service_defaults;
        let config = config::Service { writes_affect, settle, ..config::Service::default() };
        Self::new(name, config, Default::default(), common, None)
    }

    /// A route that gives the same answers as under `previous` keeps its cache entries.
    pub fn new(
        name: &str,
        config: config::Service,
        (client, backends): (ServiceClient, ServiceBackends),
        common: &Common,
        previous: Option<&Self>,
    ) -> Self {
        let previous = previous.filter(|old| is_same_server(&old.config, &config));
        let (name, listed) = (Arc::<str>::from(name), config.routes());
        let has_cache = listed.iter().any(|route| route.cache.is_some());
        let has_facts = listed.iter().any(|route| route.propagate.is_some());
        let minds_writes = has_cache || (common.cache.outlets().is_some() && !name.is_empty());
        let writes = || ServiceWrites {
            cache: Arc::clone(&common.cache),
            name: Arc::clone(&name),
            provider: config.provider(&name).into(),
            settle: config.settle.unwrap_or_default().0,
            is_lasting: common.follows_changes && config.has_lasting_answers(),
            is_provided: common.provided.as_ref().is_some_and(|own| own.name == name),
            sweeps_until: None.into(),
        };
        let builder = RouteBuilder {
            name: &name,
            service: &config,
            client: &client,
            backends: &backends,
            common,
            context: common
                .context
                .as_ref()
                .map(|own| Arc::new(context::ContextPolicy::new(own, &name, listed))),
            writes: minds_writes.then(writes).map(Arc::new),
            has_cache_or_facts: has_cache || has_facts,
        };
        let alike = previous.map(Self::routes_alike);
        let build = |route| builder.build(route, alike.as_ref().and_then(|find| find(route)));
        let routes = RouteTable {
            listed: listed.iter().map(build).collect(),
            other: builder.build(&config::Route::default(), None),
        };
        Self { name, config, client, backends, routes, has_cache }
    }

    pub fn is_discovered(&self) -> bool {
        self.config.discovered.is_some()
    }

    /// `asked` is needed only if it has neither endpoints nor backends.
    pub fn destination(&self, asked: Option<(&str, u16)>) -> Option<Destination> {
        match self.backends.policy {
            Some(_) => Some(Destination::Endpoints),
            None => self.client.policy.destination(asked),
        }
    }

    /// Gateway API's routes are only for HTTP, so a Kubernetes Service's tunnels go to its own pods.
    pub fn tunnel_destination(&self, of_calls: Destination) -> Destination {
        let policy = self.backends.policy.as_ref().filter(|_| !self.is_discovered());
        policy.and_then(|own| own.draw_for_tunnel()).unwrap_or(of_calls)
    }

    /// Its own, and those of the backends that get calls, by the backend's name.
    pub fn clients(&self) -> impl Iterator<Item = (Option<&str>, &ClientPolicy)> {
        let of_backends = self.backends.active.iter();
        let of_backends = of_backends.map(|(name, own)| (Some(name.as_str()), &*own.client.policy));
        [(None, &*self.client.policy)].into_iter().chain(of_backends)
    }

    /// Changes whenever some caller may get another backend than before.
    pub fn routing_digest(&self) -> Digest {
        let salts: Vec<_> = self.backends.active.values().map(|own| own.salt.0).collect();
        let all = (&*self.name, self.config.routing_rules(), self.config.sticky, salts);
        Digest(blake3::hash(&serde_json::to_vec(&all).unwrap_or_default()).into())
    }

    /// Finds the route that gives the same answers to the same callers as another does.
    fn routes_alike<'a>(&'a self) -> impl Fn(&config::Route) -> Option<&'a Route> {
        let essence =
            |route: &config::Route| config::Route { name: None, timeout: None, ..route.clone() };
        let patterns = move |route: &config::Route| essence(route).label();
        let mut by_patterns = HashMap::<_, Vec<_>>::default();
        let configs = self.config.routes();
        for (config, route) in configs.iter().zip(&self.routes.listed) {
            by_patterns.entry(patterns(config)).or_default().push((config, route));
        }
        move |other| {
            let (wanted, candidates) = (essence(other), by_patterns.get(&patterns(other))?);
            candidates.iter().find(|(own, _)| essence(own) == wanted).map(|(_, route)| &***route)
        }
    }
}

pub(super) fn is_same_server(old: &config::Service, new: &config::Service) -> bool {
    let server_name = |own: &config::Service| own.tls.as_ref().map(|tls| tls.server_name.clone());
    match (&old.discovered, &new.discovered) {
        (Some(old), Some(new)) => old.uid == new.uid,
        _ => {
            (&old.endpoints, &old.hosts, &old.identity, server_name(old))
                == (&new.endpoints, &new.hosts, &new.identity, server_name(new))
        }
    }
}

impl RouteBuilder<'_> {
    fn build(&self, own: &config::Route, unchanged: Option<&Route>) -> Arc<Route> {
        let Self { name, service, client, common, .. } = *self;
        let mode = own.mode.unwrap_or(common.config.mode);
        let mut route = Route {
            service: Arc::clone(name),
            name: own.name.clone(),
            label: own.label(),
            patterns: own.patterns.to_vec(),
            mode,
            sidecar_mode: common.config.mode,
            sharing: Sharing::new(own.share, own),
            is_read_only: own.read_only,
            is_graphql: own.graphql.is_some(),
            is_stream: own.stream,
            sends_context: service.send_context == Some(true) && common.context.is_some(),
            is_lasting: common.follows_changes && own.has_lasting_answers(),
            explains_bypass: self.has_cache_or_facts
                && mode == Mode::Enforce
                && (own.cache.is_some() || own.batch.is_none()),
            is_split: self.backends.policy.as_ref().is_some_and(|own| own.is_split()).into(),
            ..Route::default()
        };
        let calls =
            CallMeter::of(common.config.name.as_deref().unwrap_or_default(), name, &route.label);
        let meter = RouteMeter::of(Direction::Outbound, name, &route.label);
        let timeout = own.timeout.or(service.timeout).and_then(|timeout| timeout.0);
        let cache = own.cache.as_ref().map(|config| {
            let unchanged = unchanged.and_then(Route::policy::<CachePolicy>).map(Arc::as_ref);
            let lasting = self.writes.as_ref().filter(|writes| writes.is_lasting);
            let cached = CachedRoute {
                service: name,
                route: own,
                config,
                timeout,
                settle: service.settle.unwrap_or_default().0,
                provider: lasting.map(|writes| &writes.provider),
            };
            CachePolicy::new(&common.cache, cached, &calls, unchanged)
        });
        let invalidation = |writes: &Arc<ServiceWrites>| InvalidationPolicy {
            service: Arc::clone(writes),
            also: own.invalidates.to_vec(),
            affects: own.writes_affect.or(service.writes_affect).unwrap_or_default(),
        };

        common.attach_to(&mut route, meter, Some(Arc::clone(&calls)));
        route.attach(Some(Arc::clone(&client.policy)));
        route.attach(self.backends.policy.clone());
        route.attach(self.context.clone());
        route.attach(SurveyPolicy::outbound(&common.survey, own, mode).map(Arc::new));
        route.attach(ReadPolicy::new(own, &common.config.cache).map(Arc::new));
        if let Some(Balance::Hash(by)) = &service.balance {
            route.attach(Some(Arc::new(by.clone())));
        }
        route.attach(
            own.propagate
                .as_ref()
                .map(|config| Arc::new(FactPolicy::new(name, own, config, &calls))),
        );
        route.attach(self.writes.as_ref().map(invalidation).map(Arc::new));
        route.attach(cache.map(Arc::new));
        route.attach(
            own.batch.as_ref().map(|config| Arc::new(Batcher::new(name, own, config, &calls))),
        );
        route.attach(timeout.map(timeout::TimeoutPolicy).map(Arc::new));
        route.attach(client.retry.clone());
        Arc::new(route)
    }
}
