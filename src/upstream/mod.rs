//! The last stages of a pipeline, which send a request to an app or a service over pooled
//! connections.

pub mod affinity;
mod backend;
mod balance;
mod discovery;
mod endpoints;
mod failure;
mod framing;
mod h1;
mod h2;
mod health;
mod links;
mod peer_status;
mod pool;
mod replay;
pub mod retry;
pub mod send;
pub mod timeout;
pub mod tunnel;

pub use self::backend::ClientPolicy;
pub use self::discovery::Discovery;
pub use self::endpoints::{EndpointState, Endpoints};
#[cfg(any(test, fuzzing))]
pub use self::h1::properties;
#[cfg(any(test, fuzzing))]
pub use self::h2::http2_probe;
pub use self::peer_status::PeerStatus;
pub use self::pool::Pools;
