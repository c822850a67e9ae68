//! Answers a caller's `ReadsQuery`, in the head of the app's response.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::Context;
use super::scope::{AskedScope, Scope};
use crate::http::{
    Body, BodyEnd, Problem, ReadCollector, ReadSet, Response, ReturnedReads, ServiceRead, fields,
};
use crate::telemetry::log::Throttle;

/// An answer that takes longer to end may still be making calls, and keeps only its `ttl`.
const HOLD_FOR: Duration = Duration::from_millis(50);
const MAX_HELD_BYTES: usize = 4 << 20;

/// The entry for the response's header. The head is held until the body has ended, since an app
/// may make calls after its head.
pub async fn entry(
    context: &Context,
    scope: &Scope,
    asked: Option<&AskedScope>,
    arrived: Instant,
    response: &mut Response,
) -> Result<Option<Bytes>, Problem> {
    let is_collected = scope.state().reads.is_some();
    let has_ended = is_collected && await_end(response).await?;
    let collected = scope.state().reads.take().zip(asked);
    let below = collected
        .map_or_else(|| ReadSet::empty(arrived), |(reads, asked)| finish(*reads, asked, has_ended));
    let own = response.extensions_mut().remove::<ServiceRead>();
    Ok(context.codec.seal_reads(ReturnedReads { own, below }, arrived))
}

fn finish(mut reads: ReadCollector, asked: &AskedScope, has_ended: bool) -> ReadSet {
    static THROTTLE: Throttle = Throttle::new();
    let (has_strays, tunnel_to) = (asked.charge_stray_calls(&mut reads), asked.tunnelled_service());
    let cause = [
        (
            tunnel_to.is_some(),
            "it has had a tunnel; for CONNECT, set `outbound.connect: inspect` and restart",
        ),
        (has_strays, "it made a call without the `tracestate` of a request that it is serving"),
        (!has_ended, "its body went on for over 50 ms after its head, or was too large to hold"),
    ]
    .into_iter()
    .find_map(|(holds, cause)| holds.then_some(cause));
    if let Some(left_out) = cause.and_then(|_| THROTTLE.admit(Instant::now())) {
        tracing::warn!(cause, tunnel_to, left_out, "this app's answer keeps only its `ttl`");
    }
    reads.finish(cause.is_none())
}

/// Says whether the body has ended. Either way it is still whole for the caller.
async fn await_end(response: &mut Response) -> Result<bool, Problem> {
    if fields::is_event_stream(response.headers()) {
        return Ok(false);
    }
    let body = response.body_mut();
    if !body.is_streaming() || body.is_empty() {
        return Ok(true);
    }
    // `read_ahead` gives nothing for a body that has ended with trailers, as gRPC's do.
    let has_ended = Rc::new(Cell::new(false));
    let end = Rc::clone(&has_ended);
    body.on_end(move |how| end.set(matches!(how, BodyEnd::Complete(_))));
    if let Some(whole) = body.read_ahead(MAX_HELD_BYTES, Instant::now() + HOLD_FOR).await? {
        *body = Body::Whole(whole);
    }
    Ok(has_ended.get())
}
