//! Sockets, and what is done with them below HTTP.

mod alarm;
mod connections;
mod dial;
mod listener;
mod original;
pub mod outbox;
mod resting;
mod runtime;
mod secured;
mod stream;
mod task;
pub mod tls;
pub mod tunnel;

pub use alarm::Alarm;
pub use connections::{Connections, Guard, Phase};
pub use dial::{DialError, Dialer, OwnPort, Reach};
pub use listener::{Accepted, Room, accept_until_closing, bind};
pub use original::Ends;
pub use resting::Rest;
pub use runtime::{allow_many_sockets, runtime};
pub use stream::{MAX_JOINED_BYTES, Stream};
pub use task::Task;
