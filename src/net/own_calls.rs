//! Connections that the sidecar opens for itself, to Redis, an issuer or a collector.
//!
//! Capture leaves them alone, so they add mutual TLS themselves if their server is in the mesh.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;

use super::resolve::resolve;
use super::tls::{Alpn, Connector};
use super::{AddressSource, DialError, Dialer, Stream};
use crate::route::Address;

static MESH: OnceLock<Arc<dyn MeshPeers>> = OnceLock::new();

pub trait MeshPeers: Send + Sync {
    /// `None` if what is at the address has no sidecar.
    fn tls_for(&self, address: SocketAddr) -> BoxFuture<'_, Option<Connector>>;
}

/// Call it once, in a pod.
pub fn join_mesh(peers: Arc<dyn MeshPeers>) {
    MESH.get_or_init(|| peers);
}

/// `None` if the server is not in the mesh.
pub async fn dial_in_mesh(address: &Address) -> Result<Option<Stream>, DialError> {
    let (mesh, targets) = match (MESH.get(), address) {
        (Some(mesh), Address::Ip(target)) => (mesh, vec![*target]),
        (Some(mesh), Address::Name(host, port)) => (mesh, resolve(host, *port).await?),
        (None, _) | (_, Address::Unix(_)) => return Ok(None),
    };
    let mut outcome = Ok(None);
    for target in targets.into_iter().filter(|own| !own.ip().is_loopback()) {
        let Some(tls) = mesh.tls_for(target).await else { continue };
        let (dialer, target) = (Dialer::default(), Address::Ip(target));
        outcome = dialer
            .dial_with(&target, AddressSource::Endpoint, Some(&tls), Alpn::Bytes)
            .await
            .map(Some);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
