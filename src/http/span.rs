//! What the stages note about a request that is being traced, for its span.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Reason;
use super::trace::{self, SpanContext};

/// OpenTelemetry's usual limit.
pub const MAX_LINKS: usize = 128;

/// The feature that saved a call to the service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    Cache,
    Stale,
    Coalesced,
    Context,
    Batch,
}

pub struct SpanHandle {
    pub context: SpanContext,
    /// Set on work that is done for several requests: the span of the first.
    pub on_behalf_of: Option<SpanContext>,
    pub notes: Mutex<SpanNotes>,
}

#[derive(Default)]
pub struct SpanNotes {
    pub remedy: Option<Remedy>,
    pub reason: Option<Reason>,
    pub backend: Option<Arc<str>>,
    pub links: Vec<SpanContext>,
}

impl Remedy {
    pub const NAMES: [&str; 5] = ["cache", "stale", "coalesced", "context", "batch"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl SpanHandle {
    pub fn new(context: SpanContext) -> Arc<Self> {
        Arc::new(Self { context, on_behalf_of: None, notes: Mutex::default() })
    }

    /// For one call that serves all of these.
    pub fn shared_by(served: &[Arc<Self>]) -> Option<Arc<Self>> {
        let first = &served.first()?.context;
        let shared = Self {
            context: trace::child(first, true),
            on_behalf_of: Some(first.clone()),
            notes: Mutex::default(),
        };
        for one in served {
            shared.link_with(one);
        }
        Some(Arc::new(shared))
    }

    /// Both ways, so that either trace leads to the other.
    pub fn link_with(&self, other: &Self) {
        for (from, to) in [(self, other), (other, self)] {
            let links = &mut from.notes.lock().links;
            if links.len() < MAX_LINKS {
                links.push(to.context.clone());
            }
        }
    }
}
