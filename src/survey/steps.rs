//! The latest calls that were part of a trace, which the advice joins across sidecars.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::micros_since_1970;
use super::repeats::SeenLookup;
use super::tee::SeenBody;
use super::view::{CallKind, Shape, Step};
use crate::http::reuse::MAX_FACT_BYTES;
use crate::http::{Digest, Request, coding, trace};

const MAX_STEPS: usize = 4096;
const MAX_PARTS_BYTES: usize = 320;
/// A smaller answer fits in the default header as it is.
const WORTH_PACKING: usize = 3 << 10;

#[derive(Default)]
pub struct Steps(VecDeque<Step>);

impl Steps {
    pub fn push(&mut self, step: Step) {
        if self.is_full() {
            self.0.pop_front();
        }
        self.0.push_back(step);
    }

    pub fn is_full(&self) -> bool {
        self.0.len() == MAX_STEPS
    }

    pub fn all(&self) -> Vec<Step> {
        self.0.iter().cloned().collect()
    }
}

/// As much of a step as can be worked out before the survey is locked.
pub struct TracedCall(Step);

impl TracedCall {
    /// `None` for a call that is in no trace.
    pub fn of(
        head: &Request,
        sent: Instant,
        lookup: Option<(&SeenLookup, &SeenBody)>,
    ) -> Option<Self> {
        let trace = trace::extract(head.headers())?.trace_id().to_bytes();
        // Mixed with the trace's id, which is not kept, so that nobody can test a guess at a credential.
        let within_trace = |bytes: &[u8]| {
            Digest(blake3::Hasher::new().update(&trace).update(bytes).finalize().into()).short()
        };
        let mut step = Step {
            trace: within_trace(b""),
            has_scope: head.hints().has_scope_token,
            follows_write: head.hints().follows_write,
            sent: micros_since_1970(sent),
            ended: micros_since_1970(Instant::now()),
            ..Step::default()
        };
        if let Some((lookup, body)) = lookup.filter(|(own, _)| own.is_shareable && step.has_scope) {
            step.lookup =
                Some((within_trace(&lookup.key.0), within_trace(&lookup.answer.to_be_bytes())));
            step.resource = within_trace(&lookup.resource.0);
            let parts = head.route().sharing.parts(head, &[], |_, value| within_trace(value));
            for part in parts.0.iter().map(|(name, digest)| format!("{name}={:x} ", digest >> 48)) {
                if step.parts.len() + part.len() <= MAX_PARTS_BYTES {
                    step.parts.push_str(&part);
                }
            }
            let to_pack = body
                .copy
                .as_deref()
                .filter(|own| (WORTH_PACKING..=MAX_FACT_BYTES).contains(&own.len()));
            step.bytes = body.size;
            step.packed_bytes =
                to_pack.and_then(coding::deflate).map_or(body.size, |own| own.len());
        }
        Some(Self(step))
    }

    pub fn into_step(self, shape: &Shape, is_write: bool, hits: u8) -> Step {
        Step {
            service: shape.service.clone(),
            pattern: shape.pattern.clone(),
            is_write,
            is_query: matches!(shape.kind, CallKind::Graphql(_)),
            hits,
            ..self.0
        }
    }
}
