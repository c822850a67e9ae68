//! Decides which requests get a span or a line in the access log, and sets their trace headers.

use std::sync::Arc;

use super::Direction;
use super::record::Record;
use super::traces::Exporter;
use crate::config::Config;
use crate::http::trace::{self, SpanContext, TRACESTATE};
use crate::http::{Request, SpanHandle, fields};
use crate::route::Peers;

pub struct RequestTracer {
    pub(super) exporter: Option<Arc<Exporter>>,
    pub(super) access_log: bool,
    /// Set with a collector, or without one if the config says how much to sample.
    sample: Option<f64>,
    believed: Vec<Peers>,
}

impl RequestTracer {
    /// `None` when there is nothing to do.
    pub fn new(config: &Config, exporter: &Arc<Exporter>) -> Option<Arc<Self>> {
        let telemetry = &config.telemetry;
        (telemetry.otlp.is_some() || telemetry.sample.is_some() || telemetry.access_log).then(
            || {
                Arc::new(Self {
                    exporter: telemetry.otlp.as_ref().map(|_| Arc::clone(exporter)),
                    access_log: telemetry.access_log,
                    sample: telemetry
                        .sample
                        .map(|ratio| ratio.0)
                        .or(telemetry.otlp.as_ref().map(|_| 1.0)),
                    believed: config.caller.trust.identity.to_vec(),
                })
            },
        )
    }

    pub fn begin(self: &Arc<Self>, request: &mut Request) -> Option<Box<Record>> {
        let parent = trace::extract(request.headers());
        let own = if self.sample.is_some() {
            Some(self.continue_trace(request, parent.as_ref()))
        } else {
            parent.clone()
        };
        let is_recorded =
            self.exporter.is_some() && own.as_ref().is_some_and(SpanContext::is_sampled);
        request.set_span(own.as_ref().filter(|_| is_recorded).cloned().map(SpanHandle::new));
        (is_recorded || self.access_log).then(|| Record::new(self, request, own, parent))
    }

    /// For a call that the sidecar makes for several requests, some of which are traced.
    pub fn begin_bulk_call(self: &Arc<Self>, request: &mut Request) -> Option<Box<Record>> {
        let span = request.span()?;
        let (own, parent) = (span.context.clone(), span.on_behalf_of.clone()?);
        trace::inject(&own, request.headers_mut());
        let mut record = Record::new(self, request, Some(own), Some(parent));
        (record.route_name, record.template) = (Some(format!("batch {}", record.service)), None);
        Some(record)
    }

    fn continue_trace(&self, request: &mut Request, parent: Option<&SpanContext>) -> SpanContext {
        let direction = request.route().direction;
        let is_believed =
            || direction == Direction::Outbound || request.peer().is_among(&self.believed);
        // By chance and not by the trace's id, which a caller can choose.
        let is_chosen = || Some(rand::random::<f64>()) < self.sample;
        let own = match parent {
            None => trace::root(is_chosen()),
            Some(parent) if !parent.is_sampled() => trace::with_known_flags(parent),
            Some(parent) if !(is_believed() || is_chosen()) => trace::child(parent, false),
            // With no span of its own, it must not become the parent of the next.
            Some(parent) if self.exporter.is_none() => parent.clone(),
            Some(parent) => trace::child(parent, true),
        };
        // An outside host may have been sent a signature over the headers.
        if direction == Direction::Outbound && !request.route().is_of_listed_service() {
            return own;
        }
        let headers = request.headers_mut();
        if parent != Some(&own) {
            trace::inject(&own, headers);
        }
        // On the way out, trimming a valid state could cost the scope its token.
        if fields::has(headers, &TRACESTATE)
            && (direction == Direction::Inbound || parent.is_none())
        {
            let is_own = |member: &[u8]| {
                direction == Direction::Outbound && member.starts_with(trace::OWN_KEY.as_bytes())
            };
            trace::rewrite_state(headers, None, |member| parent.is_some() || is_own(member));
        }
        own
    }
}
