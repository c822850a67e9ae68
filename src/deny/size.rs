//! The stage that holds a body of unknown length to a rule's `max_body`.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};
use tower::service_fn;

use super::{Rule, Rules};
use crate::http::{Body, BodyError, Outcome, Problem, Request, Stage, detour};
use crate::memory::{HeldBytes, OptionalWork};

/// A body is held back this far and this long, so that the app sees nothing of one that is refused.
const HOLD_BYTES: usize = 1 << 20;
const HOLD_FOR: Duration = Duration::from_secs(2);

struct SizeCap<'a> {
    rule: &'a Rule,
    bytes: usize,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.route().policy::<Rules>().filter(|_| request.body().is_open_ended()).cloned() {
        Some(rules) => detour(apply(rules, request, next)),
        None => next.pass_on(request),
    }
}

async fn apply(rules: Arc<Rules>, mut request: Request, next: impl Stage) -> Outcome {
    let caps = rules
        .matching(&request)
        .filter_map(|rule| Some(SizeCap { rule, bytes: rule.config.max_body?.bytes() }));
    let (observed, enforced): (Vec<_>, Vec<_>) = caps.partition(|cap| cap.rule.is_observed());
    for cap in observed {
        cap.observe(request.body_mut());
    }
    match enforced.into_iter().min_by_key(|cap| cap.bytes) {
        Some(tightest) => tightest.enforce(request, next).await,
        None => next.send(request).await,
    }
}

impl SizeCap<'_> {
    /// What cannot be held goes on, and is cut off at the cap: the app never gets it whole.
    async fn enforce(self, mut request: Request, next: impl Stage) -> Outcome {
        // A gRPC stream may wait for an answer before it says more.
        if !request.is_grpc() {
            self.hold(request.body_mut()).await?;
        }
        let is_exceeded = Rc::new(Cell::new(false));
        let body = std::mem::take(request.body_mut());
        *request.body_mut() =
            Body::wrap(Capped { body, left: self.bytes, is_exceeded: Rc::clone(&is_exceeded) });
        let outcome = next.send(request).await;
        if is_exceeded.get() { Err(self.rule.refuse()) } else { outcome }
    }

    /// Only counts a body that passes the cap.
    fn observe(&self, body: &mut Body) {
        let (mut left, refusals) = (Some(self.bytes), Arc::clone(&self.rule.refusals));
        *body = Body::wrap(std::mem::take(body).map_frame(move |frame| {
            if let Some(room) = left {
                left = room.checked_sub(frame.data_ref().map_or(0, Bytes::len));
                refusals.inc_by(left.is_none().into());
            }
            frame
        }));
    }

    async fn hold(&self, body: &mut Body) -> Result<(), Problem> {
        let until = Instant::now() + HOLD_FOR;
        let (mut held, mut trailers) = (HeldBytes::default(), None);
        while trailers.is_none()
            && held.len() <= HOLD_BYTES
            && held.try_reserve(0, OptionalWork::Hold)
        {
            let Ok(Some(frame)) = timeout_at(until, body.frame()).await else { break };
            match frame.map_err(|_| Problem::bad_body())?.into_data() {
                Ok(piece) if held.len() + piece.len() > self.bytes => {
                    return Err(self.rule.refuse());
                }
                Ok(piece) => held.extend(&piece),
                Err(other) => trailers = Some(other),
            }
        }
        let data = (!held.is_empty()).then(|| Frame::data(held.freeze()));
        let frames: VecDeque<_> = data.into_iter().chain(trailers).collect();
        *body = Body::resumed(frames, std::mem::take(body));
        Ok(())
    }
}

struct Capped {
    body: Body,
    left: usize,
    is_exceeded: Rc<Cell<bool>>,
}

impl http_body::Body for Capped {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        let size = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let Some(left) = self.left.checked_sub(size) else {
            self.is_exceeded.set(true);
            return Poll::Ready(Some(Err("the body is too large".into())));
        };
        self.left = left;
        Poll::Ready(frame.map(Ok))
    }
}
