//! Traces, metrics and logs.

pub mod backend;
mod calls;
mod counted;
pub mod log;
mod malformed;
mod meter;
mod metrics;
mod peers;
mod process;
mod record;
pub mod request;
pub mod sent;
mod spool;
mod table;
mod tap;
mod tracer;
mod traces;
mod uncovered;
pub mod unsaved;

pub use calls::{CacheCounts, CallMeter};
pub use counted::Counted;
pub use meter::{Histogram, RouteMeter};
pub use metrics::METRICS;
pub use peers::{PeerMeter, PeerMeters};
pub use prometheus_client::metrics::counter::Counter;
pub use prometheus_client::metrics::gauge::Gauge;
pub use record::Record;
pub use tap::{TapFilter, TapLine, TapListener};
pub use tracer::RequestTracer;
pub use traces::Exporter;
pub use uncovered::{UncoveredCaller, UncoveredCallers};

use crate::http::Direction;
