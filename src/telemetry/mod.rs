//! Traces, metrics and logs.

mod calls;
mod counted;
pub mod log;
mod meter;
mod metrics;
mod observer;
mod process;
mod record;
mod spool;
mod table;
mod traces;

pub use calls::CallMeter;
pub use counted::Counted;
pub use meter::{Direction, RouteMeter};
pub use metrics::METRICS;
pub use observer::{Naming, Observer, Site};
pub use prometheus_client::metrics::counter::Counter;
pub use prometheus_client::metrics::gauge::Gauge;
pub use record::Record;
pub use traces::Exporter;
