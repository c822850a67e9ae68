//! The HTTP vocabulary that all features share, and the server that speaks it.

pub mod analytics;
pub mod backend_vary;
mod body;
mod caller;
mod causes;
mod class;
pub mod classify;
pub mod coding;
mod destination;
pub mod directives;
mod downstream;
pub mod fields;
mod fingerprint;
pub mod folded;
pub mod forgery;
pub mod graphql;
pub mod grpc;
pub mod header_case;
mod incidental;
mod key;
pub mod loops;
pub mod page;
mod problem;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod protobuf;
mod read_set;
mod reason;
pub mod remote;
mod request;
pub mod reuse;
mod route;
pub mod server;
mod span;
pub mod splits;
mod stable_hash;
mod stage;
mod stored;
mod subject;
pub mod target;
pub mod timeouts;
pub mod trace;
mod verdict;

pub use body::{Body, BodyEnd, BodyError, BodyWatcher, Tunnel, h2_cause};
pub use caller::{Caller, CallerNames};
pub use class::ResponseClass;
pub use classify::RequestClass;
pub use destination::{BackendTarget, Destination};
pub use downstream::{Downstream, HungUp};
pub use fingerprint::Fingerprint;
pub use key::{Digest, Key, Origin, Sharing, Variant};
pub use problem::{Dialect, Problem, ProxyError};
pub use read_set::{
    ChangeStamp, ReadCollector, ReadSet, ReadsQuery, ReturnedReads, ServiceRead, StrayCalls,
};
pub use reason::{Reason, Splitter};
pub use request::{Content, Request};
pub use route::{Direction, OwnService, Policies, Route, RouteTable};
pub use span::{MAX_LINKS, Remedy, SpanHandle, SpanNotes};
pub use stable_hash::{mix_bits, stable_hash};
pub use stage::{MaybeDetour, Stage, detour};
pub use stored::StoredResponse;
pub use subject::{Change, Subject};
pub use verdict::StageVerdict;

pub type Response = http::Response<Body>;

/// What every stage returns. A problem becomes a response in one place, at the very end.
pub type Outcome = Result<Response, Problem>;

/// The most that a request's or response's first line and headers may take, on every hop.
pub const MAX_HEAD_BYTES: u32 = 96 << 10;
/// hyper allocates room for this many at each parse. At 256 that block would be the size of its
/// read buffers, and the allocator would map and free a page for it with every request.
pub const MAX_FIELDS: usize = 200;

/// The most that is read at once, and the largest window of an HTTP/2 stream.
pub const MAX_BUFFER_BYTES: u32 = 256 << 10;
/// The window of a caller's HTTP/2 stream. hyper cannot change it once the connection is open, and
/// the caller decides how many streams there are.
pub const UPLOAD_WINDOW: u32 = 64 << 10;
/// What an HTTP/2 stream queues for a peer that is not reading its socket.
pub const MAX_SEND_QUEUE_BYTES: usize = 16 << 10;
pub const MAX_STREAMS: u32 = 1024;
/// Room for every stream's window, so that stalled streams cannot starve the others.
pub const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * MAX_BUFFER_BYTES;
