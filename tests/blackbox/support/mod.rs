//! What the tests are written in: a sidecar, an origin and a client.

mod authority;
mod browser;
mod cgroup;
mod client;
mod collector;
mod key;
mod origin;
mod program;
mod raw;
mod redis;
mod sidecar;
mod streams;
mod ways;

use std::net::SocketAddr;
use std::time::Duration;

pub use self::redis::Redis;
pub use authority::Authority;
pub use browser::Browser;
pub use cgroup::Cgroup;
pub use client::{Answer, Call, Connection};
pub use collector::{Collector, Span};
pub use key::{Key, unix_time};
pub use origin::{Body, Gate, Origin, Seen, reply, streamed};
pub use program::Program;
pub use raw::{Message, Raw, RawServer};
pub use sidecar::{Sidecar, binary, nearside};
pub use streams::{H2Client, H2Server, read_to_end};
pub use ways::Ways;

/// How long a test waits for what should happen at once, before it fails instead of hanging.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("no {what} in time"))
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// An address that refuses connections. It stays bound, so that no other test can get it.
pub struct DeadPort {
    pub address: SocketAddr,
    _socket: tokio::net::TcpSocket,
}

impl DeadPort {
    pub fn new() -> Self {
        Self::bound(false)
    }

    /// A server that asks for this very port can still listen on it.
    pub fn lent() -> Self {
        Self::bound(true)
    }

    fn bound(is_lent: bool) -> Self {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(is_lent).unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        Self { address: socket.local_addr().unwrap(), _socket: socket }
    }
}

/// Runs the futures at the same time, and gives their results in order.
pub async fn all<T: Send + 'static>(
    futures: impl IntoIterator<Item = impl IntoFuture<Output = T, IntoFuture: Send + 'static>>,
) -> Vec<T> {
    let tasks: Vec<_> = futures.into_iter().map(|one| tokio::spawn(one.into_future())).collect();
    let mut results = Vec::new();
    for task in tasks {
        results.push(task.await.unwrap());
    }
    results
}

/// Bytes that do not compress, and are the same each time.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}
