//! Spans, and their way to a collector.

mod channel;
mod exporter;
mod grpc;
mod otlp;
mod span;
mod transport;

pub use exporter::Exporter;
pub(super) use span::{saved_span, span};
