//! What a request is matched and directed by: patterns, readings of its path, peers and addresses.

mod address;
mod pattern;
mod peer;
mod readings;
mod wildcard;

pub use address::{Address, is_host_name};
pub use pattern::{Extent, Pattern, Segment};
pub use peer::{Identity, Peer, Peers};
pub use readings::PathReadings;
pub use wildcard::Wildcard;
