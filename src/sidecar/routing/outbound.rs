//! An outbound port, on which the app's calls come in.

use std::sync::Arc;

use http::header::PROXY_AUTHORIZATION;
use http::uri::Scheme;
use http::{Method, StatusCode, Version};

use super::service::Service;
use super::{Directory, Heading, Router};
use crate::config::Peer;
use crate::http::{
    Destination, Direction, Problem, ProxyError, Request, Route, Stage, fields, target,
};
use crate::net::Ends;

pub struct OutboundRouter {
    directory: Arc<Directory>,
    /// Set on a service's own port.
    only: Option<Arc<Service>>,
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

    fn route(&self, request: &mut Request, heading: Option<&Heading>) -> Result<(), Problem> {
        refuse_unservable(request, self.only.is_some() || heading.is_some())?;
        target::address_to_origin(request);
        if heading.is_none() {
            fields::remove_where(request.headers_mut(), |name| name == PROXY_AUTHORIZATION);
        }
        let asked = target::host_and_port(request);
        let (service, destination) =
            self.directory.resolve(asked, self.only.as_deref(), heading)?;
        request.set_route(service.routes.find(request), destination);
        Ok(())
    }

    fn fallback(&self) -> &Arc<Route> {
        &self.directory.unlisted.routes.other
    }

    fn tunnel_for(
        &self,
        _: Peer<'_>,
        heading: Option<&Heading>,
    ) -> Result<(Arc<Route>, Destination), Problem> {
        let (service, destination) = self.directory.resolve(None, None, heading)?;
        Ok((Arc::clone(&service.routes.other), destination))
    }

    async fn heading(&self, ends: impl FnOnce() -> Option<Ends>) -> Option<Heading> {
        self.directory.heading(ends).await
    }

    fn preparation(
        &self,
        request: &Request,
        heading: Option<&Heading>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        self.directory.introduction(request, heading)
    }
}

fn refuse_unservable(request: &Request, is_own_port: bool) -> Result<(), Problem> {
    if is_own_port && request.method() == Method::CONNECT {
        return Err(Problem::refusal(StatusCode::METHOD_NOT_ALLOWED, "this port is not a proxy"));
    }
    // Sending it on would put in plain text what the app meant to be encrypted.
    let is_plain = request.uri().scheme().is_none_or(|scheme| *scheme == Scheme::HTTP);
    if !is_plain && request.version() != Version::HTTP_2 {
        let detail = "only http:// URLs can be sent to this proxy; use CONNECT for https://";
        return Err(Problem::new(ProxyError::BadRequest, detail));
    }
    Ok(())
}
