//! A link: one TLS connection between two sidecars, which carries many HTTP/1 connections.
//!
//! Each of those is a *channel*, and behaves like a socket of its own: its bytes pass unread, it has
//! its own flow control, and it can be half-closed or reset. What the channels write in one turn of
//! the event loop leaves in one write. `docs/tls.md` has the format.

mod channel;
mod driver;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod properties;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use foldhash::HashMap;
use parking_lot::Mutex;

pub use self::channel::Channel;
use self::channel::ChannelState;
use self::driver::{LinkDriver, Role};
use self::frame::{FrameHeader, FrameKind};
use super::pause::ReadPause;
use super::{Guard, Stream};

/// For ALPN. A sidecar that does not know it picks plain HTTP/1.
pub const LINK_PROTOCOL: &[u8] = b"nearside-link/1";
const MAX_CHANNELS: usize = 128;

/// The end that opens channels.
#[derive(Clone)]
pub struct Link {
    shared: SharedLink,
    dialled: u32,
}

/// It stays on one thread, and has a lock only because a `Stream` must be `Send`.
type SharedLink = Arc<Mutex<LinkState>>;

#[derive(Default)]
struct LinkState {
    channels: HashMap<u32, ChannelState>,
    last_id: u32,
    /// Frames that have yet to be written.
    output: Vec<u8>,
    /// Counts the times that `output` was written to its end.
    round: u64,
    /// Channels that wait for the next round.
    blocked: Vec<Waker>,
    driver: Option<Waker>,
    status: LinkStatus,
    /// What ended it.
    failure: Option<Arc<io::Error>>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LinkStatus {
    #[default]
    Open,
    /// It takes no more channels.
    Full,
    /// Its channels take no more requests either.
    Leaving,
}

impl Link {
    /// `stream` has agreed on `LINK_PROTOCOL`.
    pub fn over(stream: Stream) -> Self {
        let dialled = stream.peer_address().map_or(0, address_mark);
        let link = Self { shared: SharedLink::default(), dialled };
        let driver = LinkDriver::new(stream, &link.shared, ReadPause::of_upstream());
        tokio::task::spawn_local(driver.run(Role::Client));
        link
    }

    pub fn is_open(&self) -> bool {
        self.shared.lock().status == LinkStatus::Open
    }

    pub fn has_room(&self) -> bool {
        self.is_open() && self.shared.lock().channels.len() < MAX_CHANNELS
    }

    /// Lets its channels finish, and takes no new ones.
    pub fn retire(&self) {
        self.shared.lock().advance(LinkStatus::Leaving);
    }

    /// Like connecting, this waits for the other end to agree. So a request is never written to a
    /// channel that is then refused.
    pub fn open(&self) -> impl Future<Output = io::Result<Stream>> + use<> {
        let mut link = self.shared.lock();
        link.last_id += 1;
        let id = link.last_id;
        if id == u32::MAX {
            link.advance(LinkStatus::Full);
        }
        link.channels.insert(id, ChannelState::opening());
        link.send(FrameHeader { kind: FrameKind::Open, id, value: self.dialled });
        let channel = Channel::new(&self.shared, id);
        async move {
            poll_fn(|cx| channel.poll_accepted(cx)).await?;
            Ok(Stream::channel(channel))
        }
    }
}

/// Serves the other end of a link, and gives each new channel to `accept`. Run it under `guard`.
pub async fn serve_link(stream: Stream, guard: &Guard, mut accept: impl FnMut(Stream)) {
    guard.describe("link");
    let address = stream.ends().map_or(0, |own| address_mark(own.original.unwrap_or(own.local)));
    let role = Role::Server { guard, address, accept: &mut accept };
    LinkDriver::new(stream, &SharedLink::default(), ReadPause::of_caller()).run(role).await;
}

/// If the two ends differ about the server's address, a load balancer may be between them. It
/// spreads connections, so each channel then needs a link of its own.
fn address_mark(address: SocketAddr) -> u32 {
    let text = SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();
    let [a, b, c, ..] = *blake3::hash(text.as_bytes()).as_bytes();
    u32::from_be_bytes([0, a, b, c])
}

impl LinkState {
    fn send(&mut self, header: FrameHeader) {
        header.write(&mut self.output);
        // Woken now, it runs after every task that is already due.
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    fn advance(&mut self, status: LinkStatus) {
        self.status = self.status.max(status);
    }
}
