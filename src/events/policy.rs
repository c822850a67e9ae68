//! One route's settings, and its counts.

use std::sync::Arc;

use super::budget::EventRate;
use super::label::Labeller;
use crate::config;
use crate::telemetry::{Counter, Gauge, METRICS};

pub struct EventPolicy {
    pub config: config::Events,
    pub rate: EventRate,
    pub labeller: Labeller,
    pub open: Arc<Gauge>,
    fates: [Arc<Counter>; 6],
    closes: [Arc<Counter>; 5],
}

/// What became of an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventFate {
    Sent,
    Critical,
    Superseded,
    Expired,
    Overflow,
    /// Still waiting when its stream ended.
    Closed,
}

/// Why the sidecar itself ends a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CloseReason {
    Drain,
    TooLarge,
    Undeliverable,
    Malformed,
    NoMemory,
}

impl EventPolicy {
    pub fn new(route: &str, config: &config::Events) -> Self {
        let fate = |name| METRICS.events.series(&[("route", route), ("result", name)]);
        let close =
            |name| METRICS.event_stream_closes.series(&[("route", route), ("reason", name)]);
        Self {
            config: config.clone(),
            rate: EventRate::new(config),
            labeller: Labeller::new(config),
            open: METRICS.event_streams.series(&[("route", route)]),
            fates: ["sent", "critical", "superseded", "expired", "overflow", "closed"].map(fate),
            closes: ["drain", "too_large", "undeliverable", "malformed", "no_memory"].map(close),
        }
    }

    pub fn count(&self, fate: EventFate) {
        self.fates[fate as usize].inc();
    }

    pub fn count_close(&self, reason: CloseReason) {
        self.closes[reason as usize].inc();
    }
}

impl CloseReason {
    /// The WebSocket close code, and a few words.
    pub fn explained(self) -> (u16, &'static str) {
        match self {
            Self::Drain => (1012, "the service is restarting"),
            Self::TooLarge => (1009, "the service sent a message over max_message"),
            Self::Undeliverable => {
                (1013, "critical events could not be delivered within max_queue")
            }
            Self::NoMemory => (1013, "events.max_size has no room for a message"),
            Self::Malformed => (1002, "the service sent a malformed frame"),
        }
    }
}
