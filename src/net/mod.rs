//! Sockets, and what is done with them below HTTP.

mod connections;
mod dial;
mod gathered;
mod idle;
mod kernel_queues;
mod link;
mod listener;
mod original;
pub mod outbox;
mod own_calls;
mod packing;
mod pause;
mod resolve;
mod runtime;
mod stream;
mod task;
mod timer;
pub mod tls;
mod tls_socket;
pub mod tunnel;

#[cfg(any(test, fuzzing))]
pub use self::{link::properties::link_frames, packing::properties::http2_frames};
pub use connections::{Connections, DrainPhase, Guard};
pub use dial::{AddressSource, CONNECT_TIMEOUT, DialError, Dialer, OwnPort, secure};
pub use gathered::GatheredStream;
pub use idle::{IdleConnection, evict_idle};
pub use link::{Link, serve_link};
pub use listener::{Accepted, FileHeadroom, accept_until_closing, bind};
pub use original::SocketAddresses;
pub use own_calls::{MeshPeers, dial_in_mesh, join_mesh};
pub use packing::{FrameDemand, PackedStreams};
pub use runtime::{allow_many_sockets, runtime};
pub use stream::{MAX_JOINED_BYTES, Stream};
pub use task::{Task, spawn_owned};
pub use timer::LazyTimer;

/// Tells this process from every other sidecar.
pub static THIS_SIDECAR: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| format!("{:016x}", rand::random::<u64>()));
