//! Opens connections, though never back into the sidecar itself.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use arc_swap::ArcSwap;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::resolve::resolve;
use super::stream::KEEPALIVE;
use super::tls::{Alpn, Connector};
use super::{Stream, kernel_queues};
use crate::config::Listen;
use crate::route::Address;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Dialer {
    own_ports: ArcSwap<Vec<OwnPort>>,
}

pub struct OwnPort {
    pub address: SocketAddr,
    pub is_inbound: bool,
}

/// Who chose an address, which decides where it may lead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AddressSource {
    App,
    /// May be this pod's own inbound port, since a service can call itself.
    Endpoint,
    /// Taken from a request.
    Asked,
    /// A server that the sidecar asks for itself, which may have a sidecar too.
    Own,
}

/// When the last packet of TCP's handshake is sent. The server accepts only once it has that.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FinalAck {
    AtOnce,
    /// Or after 200 ms. A permissive `tcp` port takes a caller that is slow to speak for a plain one.
    WithFirstBytes,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("the name did not resolve: {0}")]
    Unresolved(io::Error),
    #[error("it is one of the sidecar's own ports")]
    OwnPort,
    #[error("no connection in time")]
    TimedOut,
    #[error("the TLS handshake failed: {0}")]
    Handshake(io::Error),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

impl Dialer {
    pub fn set_own_ports(&self, ports: Vec<OwnPort>) {
        self.own_ports.store(ports.into());
    }

    pub async fn dial(
        &self,
        address: &Address,
        source: AddressSource,
    ) -> Result<Stream, DialError> {
        self.connect(address, source, FinalAck::AtOnce).await
    }

    async fn connect(
        &self,
        address: &Address,
        source: AddressSource,
        ack: FinalAck,
    ) -> Result<Stream, DialError> {
        match address {
            Address::Ip(target) => self.first_to_answer(&[*target], source, ack).await,
            Address::Name(host, port) => {
                self.first_to_answer(&resolve(host, *port).await?, source, ack).await
            }
            Address::Unix(path) => in_time(connect_unix(path)).await.map(Stream::unix),
        }
    }

    pub async fn dial_with(
        &self,
        address: &Address,
        source: AddressSource,
        tls: Option<&Connector>,
        alpn: Alpn,
    ) -> Result<Stream, DialError> {
        let is_mesh_tunnel = matches!(alpn, Alpn::Bytes) && tls.is_some_and(|tls| tls.is_mesh);
        let ack = if is_mesh_tunnel { FinalAck::WithFirstBytes } else { FinalAck::AtOnce };
        secure(self.connect(address, source, ack).await?, address, tls, alpn).await
    }

    async fn first_to_answer(
        &self,
        targets: &[SocketAddr],
        source: AddressSource,
        ack: FinalAck,
    ) -> Result<Stream, DialError> {
        if targets.iter().any(|&target| self.is_own(target, source)) {
            return Err(DialError::OwnPort);
        }
        let mut first_failure = None;
        for target in targets {
            match in_time(connect_tcp(*target, source, ack)).await {
                Ok(socket) => return Ok(Stream::tcp(socket)),
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        Err(first_failure.unwrap_or_else(|| DialError::Unresolved(io::ErrorKind::NotFound.into())))
    }

    fn is_own(&self, target: SocketAddr, source: AddressSource) -> bool {
        let ip = match target.ip().to_canonical() {
            // The kernel sends these to loopback.
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let target = Listen((ip, target.port()).into());
        let own_ports = self.own_ports.load();
        own_ports.iter().filter(|own| !(own.is_inbound && source == AddressSource::Endpoint)).any(
            |own| {
                // Only an address of this host can be bound.
                Listen(own.address).clashes_with(target) && UdpSocket::bind((ip, 0)).is_ok()
            },
        )
    }
}

/// The TLS handshake gets its own timeout, as long as the connect timeout.
pub async fn secure(
    stream: Stream,
    address: &Address,
    tls: Option<&Connector>,
    alpn: Alpn,
) -> Result<Stream, DialError> {
    let Some(tls) = tls else { return Ok(stream) };
    let handshake = timeout(CONNECT_TIMEOUT, Box::pin(tls.secure(stream, address, alpn))).await;
    handshake.map_err(|_| DialError::TimedOut)?.map_err(DialError::Handshake)
}

async fn in_time<T>(connect: impl Future<Output = io::Result<T>>) -> Result<T, DialError> {
    Ok(timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| DialError::TimedOut)??)
}

async fn connect_tcp(
    target: SocketAddr,
    source: AddressSource,
    ack: FinalAck,
) -> io::Result<TcpStream> {
    let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if source == AddressSource::App {
        kernel_queues::shorten_for_app(&socket);
    }
    if ack == FinalAck::WithFirstBytes {
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&socket).set_tcp_quickack(false);
    }
    let socket = socket.connect(target).await?;
    // With nobody listening, the kernel can pick the target as the source port and connect the
    // socket to itself.
    if socket.local_addr()? == target {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(socket)
}

async fn connect_unix(path: &std::path::Path) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(path).await {
            // A full backlog refuses at once here, where TCP would wait.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                sleep(Duration::from_millis(5)).await;
            }
            connected => return connected,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_server_does_not_see_a_tunnel_before_its_first_bytes() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (target, began) = (listener.local_addr().unwrap(), tokio::time::Instant::now());
        let _client =
            connect_tcp(target, AddressSource::Endpoint, FinalAck::WithFirstBytes).await.unwrap();
        // On a stalled machine, the kernel may have stopped waiting.
        assert!(listener.accept().is_err() || began.elapsed() > Duration::from_millis(100));
    }
}
