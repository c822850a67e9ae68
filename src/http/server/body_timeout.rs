//! Notices a caller that is too slow with its request's body.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};

use crate::config::{HumanDuration, Timeout};
use crate::http::{Body, BodyError, Problem};
use crate::net::FrameDemand;

/// A caller that states a length has the body at hand, and has no reason to send it slower.
const MIN_BYTES_A_SECOND: u32 = 256;

/// How long the caller may still keep the sidecar waiting. Time does not count while the app is not
/// reading.
pub struct BodyTimeout {
    limit: Duration,
    has_length: bool,
    left: Cell<Duration>,
    waiting_since: Cell<Option<Instant>>,
}

/// Whether this is a gRPC or Connect call, whose streams may pause for any length of time.
pub fn is_rpc<B>(request: &http::Request<B>) -> bool {
    let is_streamed = |kind: &http::HeaderValue| {
        let kinds = [&b"application/grpc"[..], b"application/connect+"];
        kinds.iter().any(|start| kind.as_bytes().starts_with(start))
    };
    request.method() == Method::POST && request.headers().get(CONTENT_TYPE).is_some_and(is_streamed)
}

impl BodyTimeout {
    pub fn of(request: &http::Request<Incoming>, limit: Timeout) -> Option<Rc<Self>> {
        let body = request.body();
        let limit = limit.0.filter(|_| !body.is_end_stream() && !is_rpc(request))?;
        Some(Rc::new(Self::new(limit, body.size_hint().exact().is_some())))
    }

    fn new(limit: Duration, has_length: bool) -> Self {
        Self { limit, has_length, left: Cell::new(limit), waiting_since: Cell::new(None) }
    }

    pub async fn run_out(self: Rc<Self>) -> Problem {
        while let left = self.left_at(Instant::now())
            && !left.is_zero()
        {
            sleep(left.max(self.limit / 32)).await;
        }
        let detail =
            format!("the request's body kept the server waiting for {}", HumanDuration(self.limit));
        Problem::refusal(StatusCode::REQUEST_TIMEOUT, detail)
    }

    fn left_at(&self, now: Instant) -> Duration {
        let waited = self.waiting_since.get().map(|since| now - since);
        self.left.get().saturating_sub(waited.unwrap_or_default())
    }

    fn wait(&self, now: Instant) {
        self.waiting_since.update(|since| since.or(Some(now)));
    }

    fn receive(&self, bytes: usize, now: Instant) {
        let earned = Duration::from_secs(bytes as u64) / MIN_BYTES_A_SECOND;
        let left = self.left_at(now).saturating_add(earned).min(self.limit);
        self.left.set(if self.has_length { left } else { self.limit });
        self.waiting_since.set(None);
    }
}

pub struct TimedBody {
    pub incoming: Incoming,
    pub body_timeout: Option<Rc<BodyTimeout>>,
    /// Set on HTTP/2.
    pub demand: Option<FrameDemand>,
}

impl http_body::Body for TimedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.incoming).poll_frame(cx);
        if let Some(demand) = &mut self.demand {
            demand.note(&polled);
        }
        match (&self.body_timeout, &polled) {
            (None, _) => {}
            (Some(body_timeout), Poll::Pending) => body_timeout.wait(Instant::now()),
            (Some(body_timeout), Poll::Ready(Some(Ok(frame)))) => {
                body_timeout.receive(frame.data_ref().map_or(0, Bytes::len), Instant::now());
            }
            (Some(body_timeout), Poll::Ready(_)) => {
                body_timeout.receive(usize::MAX, Instant::now());
            }
        }
        polled.map_err(Body::error)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many pauses of ten seconds, each followed by so many bytes, a minute runs out.
    fn pauses_survived(has_length: bool, bytes: usize) -> Option<usize> {
        let (body_timeout, mut now) =
            (BodyTimeout::new(Duration::from_mins(1), has_length), Instant::now());
        (0..1000).position(|_| {
            body_timeout.wait(now);
            now += Duration::from_secs(10);
            let has_run_out = body_timeout.left_at(now).is_zero();
            body_timeout.receive(bytes, now);
            has_run_out
        })
    }

    #[test]
    fn a_stated_length_must_keep_its_rate_and_a_stream_need_only_be_heard() {
        assert_eq!(pauses_survived(true, 1), Some(6));
        assert_eq!(pauses_survived(true, 2560), None);
        assert_eq!(pauses_survived(false, 1), None);
    }

    #[test]
    fn time_in_which_the_app_reads_nothing_is_not_held_against_the_caller() {
        let (body_timeout, now) = (BodyTimeout::new(Duration::from_mins(1), true), Instant::now());
        body_timeout.receive(1, now);
        assert_eq!(body_timeout.left_at(now + Duration::from_hours(1)), Duration::from_mins(1));
    }
}
