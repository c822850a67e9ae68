//! Where routing has decided that a request goes.

use std::sync::Arc;

use super::{Digest, Policies};
use crate::net::tls::Connector;
use crate::route::Address;

#[derive(Clone, Default)]
pub enum Destination {
    /// One of the endpoints of its route's service.
    #[default]
    Endpoints,
    /// This pod's app.
    App(Address),
    /// The host that the call names.
    Asked(Address),
    /// One pod, with its own TLS settings instead of its service's.
    Pod(Address, Option<Arc<Connector>>),
    /// One of the endpoints of one of its service's backends.
    Backend(Arc<BackendTarget>),
    /// A server that the sidecar asks for itself.
    Own(Address),
}

/// A backend, as one rule sends calls to it.
pub struct BackendTarget {
    pub name: Arc<str>,
    /// Its part of a call's key, which is the same in every sidecar.
    pub key: Digest,
    /// Its part of a cache's key, which changes when it may have become another server.
    pub salt: Digest,
    /// What it draws its callers with, which is the same in every sidecar.
    pub seed: u64,
    /// They replace those of the route.
    pub policies: Policies,
}

impl Destination {
    pub fn backend(&self) -> Option<&BackendTarget> {
        if let Self::Backend(own) = self { Some(own) } else { None }
    }

    pub fn app_port(&self) -> Option<u16> {
        if let Self::App(address) = self { address.port() } else { None }
    }

    /// The address, if the app chose it and not the config.
    pub fn asked(&self) -> Option<&Address> {
        if let Self::Asked(address) | Self::Pod(address, _) = self { Some(address) } else { None }
    }
}
