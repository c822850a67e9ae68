//! Where a request may go, and on what terms.

use std::collections::HashSet;
use std::sync::Arc;

use http::header::HOST;
use http::uri::Scheme;
use http::{HeaderValue, Uri};

use super::endpoints::Endpoints;
use super::retry::Retrier;
use crate::config::{self, Address};
use crate::http::Request;
use crate::net::Reach;
use crate::net::tls::Connector;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

#[derive(Clone)]
pub enum Destination {
    App(Address),
    /// Where the app was going.
    Asked(Address, Arc<Terms>),
    Listed(Arc<Endpoints>, Arc<Terms>),
    /// One pod, with the TLS that it takes in place of its service's.
    Pod(Address, Arc<Terms>, Option<Arc<Connector>>),
}

/// How the calls of one route are made.
#[derive(Default)]
pub struct Terms {
    pub endpoints: Option<Arc<Endpoints>>,
    pub tls: Option<Arc<Connector>>,
    /// Endpoints that are called without `tls`.
    pub unmeshed: Arc<HashSet<Address>>,
    pub pool: config::Pool,
    pub retrier: Option<Retrier>,
}

impl Destination {
    /// `asked` is needed only if the terms have no endpoints.
    pub fn new(terms: &Arc<Terms>, asked: Option<(&str, u16)>) -> Option<Self> {
        if let Some(endpoints) = &terms.endpoints {
            return Some(Self::Listed(Arc::clone(endpoints), Arc::clone(terms)));
        }
        let (host, port) = asked?;
        let port =
            if port == HTTP_PORT && terms.outside_tls().is_some() { HTTPS_PORT } else { port };
        Some(Self::Asked(Address::from_host(host, port)?, Arc::clone(terms)))
    }

    pub fn asked(&self) -> Option<&Address> {
        if let Self::Asked(address, _) | Self::Pod(address, ..) = self {
            Some(address)
        } else {
            None
        }
    }

    /// Endpoints to choose from, or else the one address.
    pub(super) fn place(&self) -> Result<&Endpoints, &Address> {
        match self {
            Self::App(address) | Self::Asked(address, _) | Self::Pod(address, ..) => Err(address),
            Self::Listed(endpoints, _) => Ok(endpoints),
        }
    }

    pub(super) fn terms(&self) -> Option<&Terms> {
        match self {
            Self::App(_) => None,
            Self::Asked(_, terms) | Self::Listed(_, terms) | Self::Pod(_, terms, _) => Some(terms),
        }
    }

    pub(super) fn tls_for(&self, address: &Address) -> Option<&Arc<Connector>> {
        match self {
            Self::App(_) => None,
            Self::Pod(.., tls) => tls.as_ref(),
            Self::Asked(_, terms) | Self::Listed(_, terms) => {
                terms.tls.as_ref().filter(|_| !terms.unmeshed.contains(address))
            }
        }
    }

    pub(super) fn reach(&self) -> Reach {
        match self {
            Self::App(_) => Reach::App,
            Self::Listed(..) => Reach::Endpoint,
            Self::Asked(..) | Self::Pod(..) => Reach::Asked,
        }
    }
}

impl Terms {
    pub(super) fn outside_tls(&self) -> Option<&Connector> {
        self.tls.as_deref().filter(|tls| !tls.is_mesh)
    }
}

/// An outside service knows itself by its own name, and not by the one that the app uses.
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
