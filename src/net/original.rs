//! Where a connection was going before it was redirected to the sidecar.

use std::net::SocketAddr;

use socket2::SockRef;
use tokio::net::TcpStream;

#[derive(Debug, Clone, Copy)]
pub struct SocketAddresses {
    pub local: SocketAddr,
    /// Absent for a connection that was made to the sidecar's own port.
    pub original: Option<SocketAddr>,
}

impl SocketAddresses {
    pub fn of(socket: &TcpStream) -> Option<Self> {
        let local = socket.local_addr().ok()?;
        let local = SocketAddr::new(local.ip().to_canonical(), local.port());
        let socket = SockRef::from(socket);
        let original =
            if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
        let original = original.ok().and_then(|address| address.as_socket());
        Some(Self { local, original: original.filter(|original| *original != local) })
    }
}
