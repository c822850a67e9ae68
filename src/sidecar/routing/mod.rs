//! Builds each port's routes from the config, and gives each request its route and destination.
//!
//! A stage is turned on for a route by attaching its policy, in `inbound.rs` or `service.rs`.

mod backends;
mod client;
mod directory;
mod inbound;
mod outbound;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;

pub use self::directory::Directory;
pub use self::inbound::{App, InboundRouter, InboundRules};
pub use self::outbound::OutboundRouter;
use crate::allow::Allowlist;
use crate::cache::{Cache, ProvidedService};
use crate::caller::CallerResolver;
use crate::config::{Config, Mode, Patience, Protocol};
use crate::context::Context;
use crate::http::{Destination, Direction, Downstream, Problem, Request, Route, Stage};
use crate::kube::AddressInfo;
use crate::net::SocketAddresses;
use crate::net::tls::Acceptor;
use crate::route::Peer;
use crate::survey::Survey;
use crate::telemetry::{self, CallMeter, PeerMeters, RequestTracer, RouteMeter};

/// The settings of one port.
pub trait Router: Send + Sync + 'static {
    const DIRECTION: Direction;

    fn pipeline() -> impl Stage;

    /// Gives the request its route and destination, and the form that its origin expects.
    fn route(
        &self,
        request: &mut Request,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(), Problem>;

    /// Whether the request's `Host` only says that it was sent to a service's own port.
    fn is_named_by(&self, _request: &Request, _port: u16) -> bool {
        false
    }

    /// For a CONNECT that has been routed: where it leads, if the calls inside it are to be served.
    fn target_to_inspect(&self, _connect: &Request) -> Option<ConnectTarget> {
        None
    }

    /// As `route`, for a call that came inside CONNECT.
    fn route_to(&self, request: &mut Request, _target: &ConnectTarget) -> Result<(), Problem> {
        self.route(request, None)
    }

    /// The route of what has no other.
    fn fallback(&self) -> &Arc<Route>;

    /// Where the bytes of a connection go, if they are not HTTP.
    fn tunnel_for(
        &self,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(Arc<Route>, Destination), Problem>;

    /// Lets a connection that is not HTTP in, or counts its refusal.
    fn admit_tunnel(
        &self,
        _peer: Peer<'_>,
        _original_dst: Option<SocketAddr>,
    ) -> Result<(), Problem> {
        Ok(())
    }

    /// Whether the policies in force let the connection be open. Nothing is counted.
    fn permits(
        &self,
        _connection: &Downstream,
        _original_dst: Option<SocketAddr>,
        _protocol: Protocol,
    ) -> bool {
        true
    }

    /// Set where callers are counted by identity.
    fn peers(&self) -> Option<&PeerMeters> {
        None
    }

    /// Where a connection in a pod is going.
    fn original_dst(
        &self,
        ends: impl FnOnce() -> Option<SocketAddresses>,
    ) -> impl Future<Output = Option<OriginalDst>>;

    /// What a connection with no heading carries.
    fn protocol(&self) -> Protocol {
        Protocol::Http
    }

    /// The pod's own app may be as slow as it likes.
    fn patience(&self) -> Patience {
        Patience::default().for_head_only()
    }

    /// Whether it has rules that only HTTP can be held to.
    fn is_guarded(&self) -> bool {
        false
    }

    fn acceptor(&self, _protocol: Protocol) -> Option<&Acceptor> {
        None
    }

    /// Work that must be done before the request can be routed, and that replaces this router.
    fn preparation(
        &self,
        _request: &Request,
        _heading: Option<&OriginalDst>,
    ) -> Option<impl Future<Output = ()> + use<Self>> {
        None::<std::future::Ready<()>>
    }
}

/// Where all that comes inside a CONNECT goes, whatever its `Host` says.
pub struct ConnectTarget {
    host: String,
    port: u16,
    /// For what turns out not to be HTTP.
    pub tunnel: (Arc<Route>, Destination),
}

/// Where a captured connection was going, and what the cluster has there.
#[derive(Clone)]
pub struct OriginalDst {
    pub address: SocketAddr,
    pub info: AddressInfo,
}

/// What the routes of one config have in common.
pub struct Common {
    /// With every `mode` filled in, and without what is not to run.
    pub config: Arc<Config>,
    pub cache: Arc<Cache>,
    /// Whether it has what `until_changed` needs.
    pub follows_changes: bool,

    pub provided: Option<ProvidedService>,
    pub allowlist: Option<Arc<Allowlist>>,
    pub peers: Arc<PeerMeters>,
    pub resolver: Arc<CallerResolver>,
    pub context: Option<Arc<Context>>,
    pub survey: Arc<Survey>,
    pub tracer: Option<Arc<RequestTracer>>,
}

impl Common {
    /// Attaches the policies that inbound and outbound routes both have.
    fn attach_to(&self, route: &mut Route, meter: Arc<RouteMeter>, calls: Option<Arc<CallMeter>>) {
        let tracer = self.tracer.clone();
        route.attach(Some(Arc::new(telemetry::request::TelemetryPolicy { meter, calls, tracer })));
        let names_callers = self.resolver.is_on() && self.config.mode != Mode::Bypass;
        route.attach(names_callers.then(|| Arc::clone(&self.resolver)));
    }
}
