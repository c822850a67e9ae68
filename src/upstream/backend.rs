//! The servers that a request may go to, and how they are connected to.

use std::collections::HashSet;
use std::sync::Arc;

use http::header::HOST;
use http::uri::Scheme;
use http::{HeaderValue, Uri};

use super::endpoints::Endpoints;
use crate::config;
use crate::http::{Destination, Request, Route};
use crate::net::AddressSource;
use crate::net::tls::Connector;
use crate::route::Address;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// How to connect to a service. All of its routes share one policy.
#[derive(Default)]
pub struct ClientPolicy {
    pub endpoints: Option<Arc<Endpoints>>,
    pub tls: Option<Arc<Connector>>,
    /// Endpoints that are called without `tls`.
    pub unmeshed: HashSet<Address>,
    pub pool: config::Pool,
}

/// A destination, together with its service's policy.
#[derive(Clone, Copy)]
pub struct Backend<'a> {
    destination: &'a Destination,
    policy: Option<&'a ClientPolicy>,
}

impl ClientPolicy {
    /// `asked` is needed only if the service has no endpoints.
    pub fn destination(&self, asked: Option<(&str, u16)>) -> Option<Destination> {
        if self.endpoints.is_some() {
            return Some(Destination::Endpoints);
        }
        let (host, port) = asked?;
        let port =
            if port == HTTP_PORT && self.outside_tls().is_some() { HTTPS_PORT } else { port };
        Address::from_host(host, port).map(Destination::Asked)
    }

    fn outside_tls(&self) -> Option<&Arc<Connector>> {
        self.tls.as_ref().filter(|tls| !tls.is_mesh)
    }
}

impl<'a> Backend<'a> {
    pub fn new(route: &'a Route, destination: &'a Destination) -> Self {
        let policies = destination.backend().map_or(&route.policies, |own| &own.policies);
        Self { destination, policy: policies.get::<ClientPolicy>().map(Arc::as_ref) }
    }

    pub fn of(request: &'a Request) -> Self {
        Self::new(request.route(), request.destination())
    }

    /// `None` when there are endpoints to choose from.
    pub fn address(self) -> Option<&'a Address> {
        match self.destination {
            Destination::Endpoints | Destination::Backend(_) => None,
            Destination::App(own)
            | Destination::Asked(own)
            | Destination::Own(own)
            | Destination::Pod(own, _) => Some(own),
        }
    }

    pub fn endpoints(self) -> Option<&'a Arc<Endpoints>> {
        self.policy?.endpoints.as_ref()
    }

    pub fn pool_limits(self) -> config::Pool {
        self.policy.map(|policy| policy.pool).unwrap_or_default()
    }

    pub fn tls_for(self, address: &Address) -> Option<&'a Arc<Connector>> {
        match (self.destination, self.policy?) {
            (Destination::Pod(_, tls), _) => tls.as_ref(),
            (_, policy) => policy.tls.as_ref().filter(|_| !policy.unmeshed.contains(address)),
        }
    }

    pub fn outside_tls(self) -> Option<&'a Arc<Connector>> {
        self.policy?.outside_tls()
    }

    pub fn source(self) -> AddressSource {
        match self.destination {
            Destination::App(_) => AddressSource::App,
            Destination::Endpoints | Destination::Backend(_) => AddressSource::Endpoint,
            Destination::Own(_) => AddressSource::Own,
            Destination::Asked(_) | Destination::Pod(..) => AddressSource::Asked,
        }
    }
}

/// Addresses the request to the external service's own name, which may differ from the app's name
/// for it.
pub fn address_to_outside(request: &mut Request, tls: &Connector) {
    let host = tls
        .server_name
        .as_ref()
        .map(|name| if name.contains(':') { format!("[{name}]") } else { name.clone() });
    if let Some(value) = host.as_deref().and_then(|host| HeaderValue::from_str(host).ok())
        && let Some(own) = request.headers_mut().get_mut(HOST)
    {
        *own = value;
    }
    let mut uri = request.uri().clone().into_parts();
    if uri.scheme.is_some() {
        uri.scheme = Some(Scheme::HTTPS);
        uri.authority = host.and_then(|host| host.parse().ok()).or(uri.authority);
        *request.uri_mut() = Uri::from_parts(uri).unwrap_or_default();
    }
}
