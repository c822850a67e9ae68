//! Listening sockets.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::task::Poll;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use super::stream::KEEPALIVE;
use super::{DrainPhase, Guard, idle};

const BACKLOG: i32 = 4096;
/// Caps the connections, and so their memory, where the system allows more.
const MAX_FILES: u64 = 1 << 18;
/// Evicting many at once lets most new connections reuse a descriptor, and spares the reserve.
const DISMISSED_AT_ONCE: usize = 16;
const PAUSE: Duration = Duration::from_millis(50);

pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    // Accepted sockets inherit this.
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub struct Accepted {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    pub room: FileHeadroom,
}

/// How many file descriptors are left. The last ones are reserved for requests already admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileHeadroom {
    Enough,
    ForARefusal,
    ForThePodItself,
}

/// A socket gets the lowest free descriptor, so its number shows how many are in use.
fn judge((socket, peer): (TcpStream, SocketAddr), files: u64) -> io::Result<Accepted> {
    let in_use = u64::from(socket.as_raw_fd().unsigned_abs());
    let room = match 16 * in_use / files.max(1) {
        ..12 => FileHeadroom::Enough,
        _ if idle::make_room(DISMISSED_AT_ONCE, Instant::now()) => FileHeadroom::Enough,
        12 => FileHeadroom::ForARefusal,
        13 | 14 => FileHeadroom::ForThePodItself,
        _ => {
            socket.set_zero_linger()?;
            return Err(io::Error::other(format!("{in_use} of {files} open files are in use")));
        }
    };
    Ok(Accepted { socket, peer, room })
}

/// Hands each connection, or the failure to take one, to `accepted`. Run it under `guard`.
pub async fn accept_until_closing(
    listener: std::net::TcpListener,
    guard: &Guard,
    mut accepted: impl FnMut(io::Result<Accepted>),
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let files = rlimit::Resource::NOFILE.get_soft()?.min(MAX_FILES);
    while guard.phase() < DrainPhase::Closing {
        let next = poll_fn(|cx| match guard.phase() {
            DrainPhase::Serving | DrainPhase::Leaving => listener.poll_accept(cx).map(Some),
            DrainPhase::Closing | DrainPhase::Cut => Poll::Ready(None),
        });
        let Some(result) = next.await else { break };
        let has_failed = result.is_err();
        accepted(result.and_then(|newcomer| judge(newcomer, files)));
        if has_failed {
            // Out of file descriptors, most likely: trying again at once would spin.
            idle::make_room(DISMISSED_AT_ONCE, Instant::now());
            tokio::time::sleep(PAUSE).await;
        }
    }

    // Callers in the backlog believe that they are connected, and closing would reset them.
    let listener = listener.into_std()?;
    for (socket, peer) in (0..BACKLOG).map_while(|_| listener.accept().ok()) {
        let socket = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket));
        accepted(socket.map(|socket| Accepted { socket, peer, room: FileHeadroom::Enough }));
    }
    Ok(())
}
