//! Where an inbound port leads.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::port::Heading;
use crate::config::{Address, PodPort, Protocol};
use crate::http::{Problem, ProxyError};
use crate::kube::Place;
use crate::net::Ends;
use crate::upstream::Destination;

pub enum App {
    At(Destination, Protocol),
    /// With the protocols of those of its ports that have one.
    InPod(PodPort, BTreeMap<u16, Protocol>),
}

impl App {
    /// Only the port is the caller's choice, so that nobody is relayed to another host.
    pub fn heading(&self, ends: impl FnOnce() -> Option<Ends>) -> Option<Heading> {
        let Self::InPod(own, protocols) = self else { return None };
        let Ends { local, original } = ends()?;
        let port = own.app_port.or(original.map(|original| original.port()))?;
        // What listens on loopback alone was not meant for callers.
        let ip = if local.ip().is_loopback() { own.pod } else { local.ip() };
        let place = Place { protocol: protocols.get(&port).copied(), ..Place::default() };
        Some(Heading { address: SocketAddr::new(ip, port), place })
    }

    pub fn protocol(&self) -> Protocol {
        if let Self::At(_, protocol) = self { *protocol } else { Protocol::Http }
    }

    pub fn destination(&self, heading: Option<&Heading>) -> Result<Cow<'_, Destination>, Problem> {
        match (self, heading) {
            (Self::At(destination, _), _) => Ok(Cow::Borrowed(destination)),
            (Self::InPod(..), Some(to)) => {
                Ok(Cow::Owned(Destination::App(Address::Ip(to.address))))
            }
            (Self::InPod(..), None) => {
                Err(Problem::new(ProxyError::Prohibited, "that is one of the sidecar's own ports"))
            }
        }
    }
}
