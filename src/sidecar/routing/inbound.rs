//! An inbound port's routes, and the app that it leads to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::Method;

use super::{Common, Directory, OriginalDst, Router};
use crate::allow::{AllowPolicy, Allowlist};
use crate::authorize::{AuthorizePolicy, Authorizer};
use crate::caller::peer;
use crate::config::{Authorize, Config, InboundRoute, Patience, PodPort, Port, Protocol};
use crate::cors::CorsPolicy;
use crate::deny::Rules;
use crate::events::Shaper;
use crate::http::{
    Destination, Direction, Downstream, OwnService, Problem, ProxyError, Request, Route,
    RouteTable, Stage, target,
};
use crate::kube::AddressInfo;
use crate::limit::Limits;
use crate::net::SocketAddresses;
use crate::net::tls::{Acceptor, Connector, TlsError};
use crate::route::{Address, PathReadings, Peer};
use crate::shed::Shedder;
use crate::sidecar::handshake::plain_refused;
use crate::survey::SurveyPolicy;
use crate::telemetry::{PeerMeters, RouteMeter};
use crate::upstream::{ClientPolicy, timeout};

pub struct InboundRouter {
    routes: RouteTable,
    app: App,
    is_guarded: bool,
    /// By `Protocol`.
    acceptors: Option<Arc<[Acceptor; 2]>>,
    patience: Patience,
    peers: Arc<PeerMeters>,
}

/// Where an inbound port leads.
pub enum App {
    At(Port),
    /// With the protocols of those of its ports that have one.
    InPod(PodPort, BTreeMap<u16, Protocol>),
}

/// What all inbound ports have in common.
pub struct InboundRules<'a> {
    common: &'a Common,
    limits: &'a Arc<Limits>,
    shedder: Option<&'a Arc<Shedder>>,
    /// In the order of `inbound.routes`.
    shapers: &'a [Option<Arc<Shaper>>],
    peers: Arc<peer::PeerPolicy>,
    cors: Option<Arc<CorsPolicy>>,
    deny: Option<Arc<Rules>>,
    authorize: Option<Arc<AuthorizePolicy>>,
    own_service: Option<Arc<OwnService>>,
    acceptors: Option<Arc<[Acceptor; 2]>>,
}

impl<'a> InboundRules<'a> {
    pub fn new(
        common: &'a Common,
        directory: &Directory,
        limits: &'a Arc<Limits>,
        shedder: Option<&'a Arc<Shedder>>,
        shapers: &'a [Option<Arc<Shaper>>],
    ) -> Result<Self, TlsError> {
        let config = &common.config;
        let for_both = |tls| -> Result<_, TlsError> {
            Ok(Arc::new([Acceptor::new(tls, Protocol::Http)?, Acceptor::new(tls, Protocol::Tcp)?]))
        };
        let announced_as = config.name.as_deref().filter(|_| config.cluster.is_some());
        Ok(Self {
            common,
            limits,
            shedder,
            shapers,
            peers: Arc::new(peer::PeerPolicy::new(config)),
            cors: config
                .inbound
                .refusals
                .as_ref()
                .map(|own| Arc::new(CorsPolicy(own.allow_origins.to_vec()))),
            deny: Rules::new(&config.inbound.deny).map(Arc::new),
            authorize: authorize_policy(config)?.map(Arc::new),
            own_service: announced_as
                .map(|name| Arc::new(OwnService(directory.routes_of(name, common)))),
            acceptors: config.tls.as_ref().map(for_both).transpose()?,
        })
    }

    pub fn router(&self, app: App, timeout: Option<Duration>) -> InboundRouter {
        let config = &self.common.config;
        let listed = config.inbound.routes.iter().zip(self.shapers);
        let port = if let App::At(port) = &app { Some(port.app_port()) } else { None };
        let allow = self.common.allowlist.clone().map(|list| Arc::new(AllowPolicy { list, port }));
        let route = |own, shaper| {
            let mut route = self.route(own, shaper, timeout);
            route.attach(allow.clone());
            Arc::new(route)
        };
        let other = InboundRoute::default();
        InboundRouter {
            routes: RouteTable {
                listed: listed.map(|(own, shaper)| route(own, shaper.clone())).collect(),
                other: route(&other, None),
            },
            peers: Arc::clone(&self.common.peers),
            app,
            is_guarded: config.has_rules_for_http(),
            acceptors: self.acceptors.clone(),
            patience: config.inbound.patience,
        }
    }

    fn route(
        &self,
        own: &InboundRoute,
        shaper: Option<Arc<Shaper>>,
        timeout: Option<Duration>,
    ) -> Route {
        let config = &self.common.config;
        let mut route = Route {
            direction: Direction::Inbound,
            name: own.name.clone(),
            label: own.label(),
            patterns: own.patterns.to_vec(),
            mode: own.mode.unwrap_or(config.mode),
            sidecar_mode: config.mode,
            ..Route::default()
        };
        let meter = RouteMeter::of(
            Direction::Inbound,
            config.name.as_deref().unwrap_or_default(),
            &route.label,
        );
        self.common.attach_to(&mut route, meter, None);
        route.attach(SurveyPolicy::inbound(&self.common.survey, &self.common.config).map(Arc::new));
        route.attach(Some(Arc::clone(&self.peers)));
        route.attach(self.cors.clone());
        route.attach(self.deny.clone());
        route.attach((!self.limits.is_empty()).then(|| Arc::clone(self.limits)));
        route.attach(self.authorize.clone());
        route.attach(self.shedder.cloned());
        route.attach(shaper);
        route.attach(self.common.context.clone());
        route.attach(self.own_service.clone());
        route.attach(self.common.cache.outlets().map(|own| Arc::clone(&own.announcer)));
        route.attach(timeout.map(timeout::TimeoutPolicy).map(Arc::new));
        route
    }
}

fn authorize_policy(config: &Config) -> Result<Option<AuthorizePolicy>, TlsError> {
    let authorizer = |rule: &Authorize| {
        let tls = rule.url.is_https().then(|| Connector::remote(None, None)).transpose()?;
        let mut route = Route::default();
        route.attach(Some(Arc::new(ClientPolicy {
            tls: tls.map(Arc::new),
            ..ClientPolicy::default()
        })));
        Ok(Authorizer::new(rule, route))
    };
    let all =
        config.inbound.authorize.iter().map(authorizer).collect::<Result<Vec<_>, TlsError>>()?;
    Ok((!all.is_empty()).then(|| AuthorizePolicy::new(all, &config.caller)))
}

impl Router for InboundRouter {
    const DIRECTION: Direction = Direction::Inbound;

    fn pipeline() -> impl Stage {
        crate::sidecar::inbound::pipeline()
    }

    fn route(
        &self,
        request: &mut Request,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(), Problem> {
        target::address_to_origin(request);
        // The port leads to its app and nowhere else, whatever the request's target says.
        if request.method() == Method::CONNECT {
            return Err(Problem::not_a_proxy());
        }
        // However a path is spelled, it is on the route that some server would take it for.
        let path = PathReadings::of(request.method(), request.uri().path());
        let likely = self.routes.listed.iter().find(|route| path.is_likely(&route.patterns));
        let possible = || self.routes.listed.iter().find(|route| path.may_be(&route.patterns));
        let route = likely.or_else(possible).unwrap_or(&self.routes.other);
        request.set_route(route, self.destination(original_dst)?);
        Ok(())
    }

    fn fallback(&self) -> &Arc<Route> {
        &self.routes.other
    }

    fn tunnel_for(
        &self,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(Arc<Route>, Destination), Problem> {
        Ok((Arc::clone(self.fallback()), self.destination(original_dst)?))
    }

    fn admit_tunnel(
        &self,
        peer: Peer<'_>,
        original_dst: Option<SocketAddr>,
    ) -> Result<(), Problem> {
        self.peers.of(peer).count_connection();
        if let Some((list, port)) = self.allowlist(original_dst) {
            list.judge_tunnel(peer, port)?;
        }
        if peer.identity.is_none()
            && let Some(strict) = self.acceptor(Protocol::Tcp).filter(|own| own.is_strict())
        {
            return Err(plain_refused(strict));
        }
        self.fallback().policy::<Rules>().map_or(Ok(()), |rules| rules.judge_connection(peer))
    }

    fn permits(
        &self,
        connection: &Downstream,
        original_dst: Option<SocketAddr>,
        protocol: Protocol,
    ) -> bool {
        let (peer, list) = (connection.peer(), self.allowlist(original_dst));
        if peer.identity.is_none() && self.acceptor(protocol).is_some_and(Acceptor::is_strict) {
            return false;
        }
        // Behind a proxy that is believed, each request has an address of its own.
        let is_proxy =
            || self.fallback().policy::<peer::PeerPolicy>().is_some_and(|own| own.believes(peer));
        let is_denied =
            self.fallback().policy::<Rules>().is_some_and(|own| !own.permits_connection(peer));
        match protocol {
            Protocol::Http => {
                list.is_none_or(|(list, port)| list.permits_http(connection, port))
                    && (!is_denied || is_proxy())
            }
            Protocol::Tcp => {
                list.is_none_or(|(list, port)| list.permits_tunnel(peer, port)) && !is_denied
            }
        }
    }

    fn peers(&self) -> Option<&PeerMeters> {
        Some(&self.peers)
    }

    /// Only the port is the caller's choice, so that nobody is relayed to another host.
    async fn original_dst(
        &self,
        ends: impl FnOnce() -> Option<SocketAddresses>,
    ) -> Option<OriginalDst> {
        let App::InPod(own, protocols) = &self.app else { return None };
        let SocketAddresses { local, original } = ends()?;
        let port = own.app_port.or(original.map(|original| original.port()))?;
        // What listens on loopback alone was not meant for callers.
        let ip = if local.ip().is_loopback() { own.pod } else { local.ip() };
        let info =
            AddressInfo { protocol: protocols.get(&port).copied(), ..AddressInfo::default() };
        Some(OriginalDst { address: SocketAddr::new(ip, port), info })
    }

    fn protocol(&self) -> Protocol {
        if let App::At(port) = &self.app { port.protocol } else { Protocol::Http }
    }

    fn patience(&self) -> Patience {
        self.patience
    }

    fn is_guarded(&self) -> bool {
        self.is_guarded
    }

    fn acceptor(&self, protocol: Protocol) -> Option<&Acceptor> {
        Some(&self.acceptors.as_ref()?[protocol as usize])
    }
}

impl InboundRouter {
    /// Where a connection to that port of the app would be going. `None` if it would not come here.
    #[expect(
        clippy::option_option,
        reason = "outside a pod, a connection has no original destination"
    )]
    pub fn imagined_dst(&self, port: Option<u16>) -> Option<Option<OriginalDst>> {
        match &self.app {
            App::At(own) => (own.protocol == Protocol::Http
                && port.is_none_or(|port| port == own.app_port()))
            .then_some(None),
            App::InPod(own, _) => {
                let port = port
                    .or(own.app_port)
                    .filter(|port| own.app_port.is_none_or(|own| own == *port))?;
                Some(Some(OriginalDst {
                    address: SocketAddr::new(own.pod, port),
                    info: AddressInfo::default(),
                }))
            }
        }
    }

    /// With the app's port, as the lists name it.
    fn allowlist(&self, original_dst: Option<SocketAddr>) -> Option<(&Allowlist, u16)> {
        let policy = self.fallback().policy::<AllowPolicy>()?;
        let port = policy.port.or(original_dst.map(|to| to.port()));
        Some((&policy.list, port.unwrap_or_default()))
    }

    fn destination(&self, original_dst: Option<&OriginalDst>) -> Result<Destination, Problem> {
        match (&self.app, original_dst) {
            (App::At(port), _) => Ok(Destination::App(port.app.clone())),
            (App::InPod(..), Some(to)) => Ok(Destination::App(Address::Ip(to.address))),
            (App::InPod(..), None) => {
                Err(Problem::new(ProxyError::Prohibited, "that is one of the sidecar's own ports"))
            }
        }
    }
}
