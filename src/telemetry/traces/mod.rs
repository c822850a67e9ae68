//! Spans, and their way to a collector.

mod exporter;
mod otlp;
mod span;
mod throttling;

pub use exporter::Exporter;
pub(super) use span::span;
