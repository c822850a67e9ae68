//! An outbound port, on which the app's calls come in.

use std::sync::Arc;

use http::header::PROXY_AUTHORIZATION;
use http::uri::Scheme;
use http::{Method, Version};

use super::service::OutboundService;
use super::{ConnectTarget, Directory, OriginalDst, Router};
use crate::http::{
    Destination, Direction, Problem, ProxyError, Request, Route, Stage, fields, target,
};
use crate::net::SocketAddresses;

pub struct OutboundRouter {
    directory: Arc<Directory>,
    /// Set on a service's own port.
    only: Option<Arc<OutboundService>>,
}

impl OutboundRouter {
    /// `service` is the one that owns the port, if one does.
    pub fn new(directory: &Arc<Directory>, service: Option<&str>) -> Self {
        Self {
            directory: Arc::clone(directory),
            only: service.and_then(|name| directory.find(name)).cloned(),
        }
    }
}

impl Router for OutboundRouter {
    const DIRECTION: Direction = Direction::Outbound;

    fn pipeline() -> impl Stage {
        crate::sidecar::outbound::pipeline()
    }

    fn route(
        &self,
        request: &mut Request,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(), Problem> {
        refuse_unservable(request, self.only.is_some() || original_dst.is_some())?;
        target::address_to_origin(request);
        if original_dst.is_none() {
            fields::remove_where(request.headers_mut(), |name| name == PROXY_AUTHORIZATION);
        }
        let asked = target::host_and_port(request);
        let (service, destination) =
            self.directory.resolve(asked, self.only.as_deref(), original_dst)?;
        let is_tunnel = request.method() == Method::CONNECT;
        let destination =
            if is_tunnel { service.tunnel_destination(destination) } else { destination };
        request.set_route(service.routes.find(request), destination);
        Ok(())
    }

    fn is_named_by(&self, request: &Request, port: u16) -> bool {
        let is_own =
            |asked| matches!(asked, ("127.0.0.1" | "localhost" | "[::1]", own) if own == port);
        self.only.is_some() && target::host_and_port(request).is_some_and(is_own)
    }

    fn target_to_inspect(&self, connect: &Request) -> Option<ConnectTarget> {
        let may_inspect = self.directory.inspects_connect && connect.version() != Version::HTTP_2;
        // TLS cannot be inspected, and its clients are best told at once if the host is unreachable.
        let (host, port) =
            target::host_and_port(connect).filter(|(_, port)| may_inspect && *port != 443)?;
        let tunnel = (Arc::clone(connect.route()), connect.destination().clone());
        Some(ConnectTarget { host: host.to_owned(), port, tunnel })
    }

    fn route_to(&self, request: &mut Request, to: &ConnectTarget) -> Result<(), Problem> {
        refuse_unservable(request, true)?;
        target::address_to_origin(request);
        let asked = Some((to.host.as_str(), to.port));
        request.hints_mut().names_other_host = target::host_and_port(request) != asked;
        let (service, destination) = self.directory.resolve(asked, None, None)?;
        request.set_route(service.routes.find(request), destination);
        Ok(())
    }

    fn fallback(&self) -> &Arc<Route> {
        &self.directory.unlisted.routes.other
    }

    fn tunnel_for(
        &self,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(Arc<Route>, Destination), Problem> {
        let (service, destination) = self.directory.resolve(None, None, original_dst)?;
        Ok((Arc::clone(&service.routes.other), service.tunnel_destination(destination)))
    }

    async fn original_dst(
        &self,
        ends: impl FnOnce() -> Option<SocketAddresses>,
    ) -> Option<OriginalDst> {
        self.directory.original_dst(ends).await
    }

    fn preparation(
        &self,
        request: &Request,
        original_dst: Option<&OriginalDst>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        self.directory.introduction(request, original_dst)
    }
}

fn refuse_unservable(request: &Request, is_own_port: bool) -> Result<(), Problem> {
    if is_own_port && request.method() == Method::CONNECT {
        return Err(Problem::not_a_proxy());
    }
    // Sending it on would put in plain text what the app meant to be encrypted.
    let is_plain = request.uri().scheme().is_none_or(|scheme| *scheme == Scheme::HTTP);
    if !is_plain && request.version() != Version::HTTP_2 {
        let detail = "only http:// URLs can be sent to this proxy; use CONNECT for https://";
        return Err(Problem::new(ProxyError::BadRequest, detail));
    }
    Ok(())
}
