//! A service that the app calls, and its routes.

use std::sync::Arc;
use std::time::Duration;

use super::directory::Directory;
use super::reaching::Reaching;
use crate::batch::Batcher;
use crate::cache::{self, Cache, Write};
use crate::config::{self, Balance, Extent, HashBy, Mode, Pattern};
use crate::context::{Propagation, ServiceId};
use crate::http::{Dialect, Origin, Request, Sharing, target};
use crate::telemetry::{CallMeter, Direction, Naming, RouteMeter};
use crate::upstream::{Destination, Terms};

pub struct Service {
    pub name: Arc<str>,
    pub id: ServiceId,
    pub sends_context: bool,
    config: config::Service,
    pub reaching: Reaching,
    /// In the order of `config.routes`.
    routes: Vec<Route>,
    pub other_calls: Route,
    pub has_cache: bool,
    pub has_facts: bool,
}

pub struct Route {
    pub naming: Naming,
    pub meter: Arc<RouteMeter>,
    pub calls: Arc<CallMeter>,
    pub terms: Arc<Terms>,
    pub timeout: Option<Duration>,
    pub sharing: Sharing,
    pub cache: Option<Arc<cache::Policy>>,
    pub propagate: Option<Propagation>,
    pub batch: Option<Arc<Batcher>>,
    invalidates: Vec<Pattern>,
    pub is_read_only: bool,
    pub is_stream: bool,
    /// With none, it is the sidecar's.
    pub mode: Option<Mode>,
    pub label: String,
}

pub struct Call<'a> {
    pub service: &'a Service,
    pub route: &'a Route,
    pub destination: Destination,
}

impl Service {
    pub fn bare(caller: &str, name: &str) -> Self {
        Self::new(caller, name, config::Service::default(), Reaching::default(), None)
    }

    pub fn new(
        caller: &str,
        name: &str,
        config: config::Service,
        reaching: Reaching,
        previous: Option<&Self>,
    ) -> Self {
        let previous = previous.filter(|old| {
            let place = |own: &config::Service| {
                (
                    own.endpoints.clone(),
                    own.hosts.clone(),
                    own.identity.clone(),
                    own.tls.as_ref().map(|tls| tls.server_name.clone()),
                )
            };
            match (&old.config.discovered, &config.discovered) {
                (Some(old), Some(new)) => old.uid == new.uid,
                _ => place(&old.config) == place(&config),
            }
        });
        let timeout = config.timeout.and_then(|timeout| timeout.0);
        let routes = config.routes.as_deref().unwrap_or_default().iter();
        let routes: Vec<_> = routes
            .map(|route| {
                Route::new(
                    caller,
                    name,
                    &reaching,
                    route,
                    timeout,
                    previous.and_then(|old| old.like(route)),
                )
            })
            .collect();
        Self {
            name: name.into(),
            id: ServiceId::of(name),
            sends_context: config.send_context == Some(true),
            has_facts: routes.iter().any(|route| route.propagate.is_some()),
            has_cache: routes.iter().any(|route| route.cache.is_some()),
            routes,
            other_calls: Route::new(
                caller,
                name,
                &reaching,
                &config::Route::default(),
                timeout,
                None,
            ),
            reaching,
            config,
        }
    }

    pub fn hash_by(&self) -> Option<&HashBy> {
        if let Some(Balance::Hash(by)) = &self.config.balance { Some(by) } else { None }
    }

    pub fn is_discovered(&self) -> bool {
        self.config.discovered.is_some()
    }

    pub fn is_listed(&self) -> bool {
        !self.name.is_empty()
    }

    /// Whether a cache, here or in another sidecar, may hold what the write outdates.
    pub fn minds_writes(&self, cache: &Cache, request: &Request, route: &Route) -> bool {
        // Every gRPC call is a POST, to a path that nobody caches.
        let is_news =
            || Dialect::of(request.headers()) == Dialect::Http || !route.invalidates.is_empty();
        (self.has_cache || (cache.announcer().is_some() && self.is_listed())) && is_news()
    }

    /// The route that gives the same answers to the same callers as `other` does.
    fn like(&self, other: &config::Route) -> Option<&Route> {
        let essence =
            |route: &config::Route| config::Route { name: None, timeout: None, ..route.clone() };
        let wanted = essence(other);
        let configs = self.config.routes.as_deref().unwrap_or_default();
        self.routes.get(configs.iter().position(|own| essence(own) == wanted)?)
    }

    pub fn route(&self, request: &Request) -> &Route {
        let (method, path) = (request.method(), request.uri().path());
        let matches =
            |route: &&Route| route.naming.patterns.iter().any(|one| one.matches(method, path));
        // `/public/../me` is not the public page that its pattern takes it for.
        let found = self.routes.iter().find(matches).filter(|_| !target::has_dot_segment(path));
        found.unwrap_or(&self.other_calls)
    }
}

impl Route {
    fn new(
        caller: &str,
        service: &str,
        reaching: &Reaching,
        config: &config::Route,
        service_timeout: Option<Duration>,
        unchanged: Option<&Self>,
    ) -> Self {
        let label = config.label();
        let calls = CallMeter::of(caller, service, &label);
        let timeout = config.timeout.map_or(service_timeout, |timeout| timeout.0);
        let policy = |cache| {
            let unchanged = unchanged.and_then(|old| old.cache.as_deref());
            Arc::new(cache::Policy::new(service, config, cache, timeout, &calls, unchanged))
        };
        Self {
            naming: Naming { name: config.name.clone(), patterns: config.patterns.to_vec() },
            meter: RouteMeter::of(Direction::Outbound, service, &label),
            timeout,
            sharing: Sharing::new(config.share, &config.key_headers),
            propagate: config
                .propagate
                .as_ref()
                .map(|own| Propagation::new(service, config, own, &calls)),
            batch: config
                .batch
                .as_ref()
                .map(|own| Arc::new(Batcher::new(service, config, own, &calls))),
            invalidates: config.invalidates.to_vec(),
            is_read_only: config.read_only,
            is_stream: config.stream,
            mode: config.mode,
            cache: config.cache.as_ref().map(policy),
            terms: reaching.terms(config, &calls),
            calls,
            label,
        }
    }

    /// What `invalidates` names for a write, with the write's own arguments filled in.
    pub fn invalidated_by(&self, request: &Request) -> Vec<Extent> {
        let (method, path) = (request.method(), request.uri().path());
        let own = self.naming.patterns.iter().find(|pattern| pattern.matches(method, path));
        let argument =
            |wanted: &str| Some(own?.arguments(path).find(|(name, _)| *name == wanted)?.1);
        self.invalidates.iter().map(|pattern| pattern.fill(argument)).collect()
    }
}

/// This pod's own service, as its callers' sidecars know it.
#[derive(Clone)]
pub struct OwnService {
    service: Arc<Service>,
    cache: Arc<Cache>,
}

impl OwnService {
    pub fn new(name: &str, directory: &Directory, cache: &Arc<Cache>) -> Self {
        let unlisted = || Arc::new(Service::bare(name, name));
        Self {
            service: directory.find(name).cloned().unwrap_or_else(unlisted),
            cache: Arc::clone(cache),
        }
    }

    pub fn write_by(&self, request: &Request) -> Option<(&Arc<Cache>, Write<'_>)> {
        let route = (!request.method().is_safe()).then(|| self.service.route(request))?;
        (!route.is_read_only && self.service.minds_writes(&self.cache, request, route)).then(|| {
            let also = route.invalidated_by(request);
            (&self.cache, Write { service: &self.service.name, also, cached_as: None })
        })
    }
}

impl Call<'_> {
    pub fn origin(&self) -> Origin<'_> {
        Origin { service: &self.service.name, address: self.destination.asked() }
    }
}
