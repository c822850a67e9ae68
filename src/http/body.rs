//! The one body type of requests and responses.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use h2::Reason;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::{Problem, StoredResponse};
use crate::memory::{HeldBytes, OptionalWork};
use crate::net::{Stream, tunnel};

pub type BodyError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Default)]
pub enum Body {
    #[default]
    Empty,
    Whole(Bytes),
    /// Brings header fields with it, which come before those of the response that it is in.
    Stored(Arc<StoredResponse>),
    Incoming(Incoming),
    Wrapped(Box<dyn http_body::Body<Data = Bytes, Error = BodyError> + Unpin>),
    /// The far end of an upgrade or a CONNECT, which the server joins to the caller.
    Tunnel(Box<Tunnel>),
}

pub enum Tunnel {
    Bytes(Stream),
    /// Is given the caller's socket, to serve as it sees fit.
    Served(Box<dyn FnOnce(Stream) -> LocalBoxFuture<'static, ()>>),
}

impl Tunnel {
    pub fn join(self, caller: Stream) -> LocalBoxFuture<'static, ()> {
        match self {
            Self::Bytes(far_end) => Box::pin(tunnel::join(caller, far_end)),
            Self::Served(serve) => serve(caller),
        }
    }
}

impl Body {
    pub fn tunnel(far_end: Stream) -> Self {
        Self::Tunnel(Box::new(Tunnel::Bytes(far_end)))
    }

    pub fn wrap(
        body: impl http_body::Body<Data = Bytes, Error = BodyError> + Unpin + 'static,
    ) -> Self {
        Self::Wrapped(Box::new(body))
    }

    /// The error to pass on when one of hyper's bodies fails. hyper resets the next hop's stream with
    /// the code that it finds in the error, and clients take a reset with `NO_ERROR` for a good end.
    pub fn error(error: hyper::Error) -> BodyError {
        match h2_cause(&error) {
            Some(cause) if cause.is_reset() && cause.reason() == Some(Reason::NO_ERROR) => {
                h2::Error::from(Reason::INTERNAL_ERROR).into()
            }
            // A GOAWAY's code is about the upstream connection, and says nothing of this stream.
            Some(cause) if cause.is_go_away() => "the HTTP/2 connection ended".into(),
            _ => error.into(),
        }
    }

    /// Whether it is known that nothing more will come.
    pub fn is_empty(&self) -> bool {
        http_body::Body::is_end_stream(self)
    }

    /// Whether it is still coming from its sender.
    pub fn is_streaming(&self) -> bool {
        matches!(self, Self::Incoming(_) | Self::Wrapped(_))
    }

    /// At least so many.
    pub fn bytes_to_come(&self) -> usize {
        http_body::Body::size_hint(self).lower().try_into().unwrap_or(usize::MAX)
    }

    /// `rest`, after frames that were already taken from it.
    pub fn resumed(taken: VecDeque<Frame<Bytes>>, rest: Self) -> Self {
        Self::wrap(Resumed { taken, rest })
    }

    /// Takes the whole body, or leaves it as it was if it is too large, too slow, has trailers, or
    /// the budget has no room for it.
    pub async fn read_ahead(
        &mut self,
        max_bytes: usize,
        until: Instant,
    ) -> Result<Option<Bytes>, Problem> {
        if self.bytes_to_come() > max_bytes {
            return Ok(None);
        }
        let (mut taken, mut trailers) = (HeldBytes::default(), None);
        while taken.len() <= max_bytes
            && trailers.is_none()
            && taken.try_reserve(self.bytes_to_come(), OptionalWork::Store)
        {
            match timeout_at(until, self.frame()).await {
                Ok(None) => return Ok(Some(taken.freeze())),
                Ok(Some(Ok(frame))) => match frame.into_data() {
                    Ok(piece) => taken.extend(&piece),
                    Err(other) => trailers = Some(other),
                },
                Ok(Some(Err(_))) => return Err(Problem::broken_off()),
                Err(_) => break,
            }
        }
        let frames = [Frame::data(taken.freeze())].into_iter().chain(trailers);
        *self = Self::resumed(frames.collect(), std::mem::take(self));
        Ok(None)
    }

    pub fn take_tunnel(&mut self) -> Option<Box<Tunnel>> {
        match std::mem::take(self) {
            Self::Tunnel(stream) => Some(stream),
            other => {
                *self = other;
                None
            }
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match &mut *self {
            Self::Empty | Self::Tunnel(_) => Poll::Ready(None),
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stored(stored) => {
                *self = Self::Whole(stored.lend_body());
                self.poll_frame(cx)
            }
            Self::Incoming(body) => Pin::new(body).poll_frame(cx).map_err(Self::error),
            Self::Wrapped(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Empty | Self::Tunnel(_) => true,
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stored(stored) => stored.body.is_empty(),
            Self::Incoming(body) => body.is_end_stream(),
            Self::Wrapped(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty | Self::Tunnel(_) => SizeHint::with_exact(0),
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stored(stored) => SizeHint::with_exact(stored.body.len() as u64),
            Self::Incoming(body) => body.size_hint(),
            Self::Wrapped(body) => body.size_hint(),
        }
    }
}

/// The HTTP/2 error behind another, if there is one.
pub fn h2_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a h2::Error> {
    std::iter::successors(Some(error), |error| error.source()).find_map(|one| one.downcast_ref())
}

/// How a body ended.
pub enum BodyEnd<'a> {
    /// With its trailers, which may be changed. Only a body of unknown length can gain any.
    Complete(&'a mut HeaderMap),
    Failed(&'a BodyError),
    /// Its reader left before the end.
    Dropped,
}

struct OnEnd<F: FnOnce(BodyEnd<'_>)> {
    body: Body,
    ended: Option<F>,
}

impl Body {
    /// Calls `ended` once, before the reader can learn of the end.
    pub fn on_end(&mut self, ended: impl FnOnce(BodyEnd<'_>) + Unpin + 'static) {
        *self = Self::wrap(OnEnd { body: std::mem::take(self), ended: Some(ended) });
    }

    /// Whether the sender may still be working on it: it has not said how long it is.
    pub fn is_open_ended(&self) -> bool {
        !self.is_empty() && http_body::Body::size_hint(self).exact().is_none()
    }
}

impl<F: FnOnce(BodyEnd<'_>)> OnEnd<F> {
    fn end(&mut self, end: BodyEnd<'_>) {
        if let Some(ended) = self.ended.take() {
            ended(end);
        }
    }
}

impl<F: FnOnce(BodyEnd<'_>) + Unpin> http_body::Body for OnEnd<F> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let mut trailers = match frame.map(|frame| frame.map(Frame::into_trailers)) {
            Some(Ok(Err(data))) => {
                // hyper does not poll again after the last data.
                if self.body.is_empty() {
                    self.end(BodyEnd::Complete(&mut HeaderMap::new()));
                }
                return Poll::Ready(Some(Ok(data)));
            }
            Some(Err(error)) => {
                self.end(BodyEnd::Failed(&error));
                return Poll::Ready(Some(Err(error)));
            }
            Some(Ok(Ok(trailers))) => trailers,
            None => HeaderMap::new(),
        };
        self.end(BodyEnd::Complete(&mut trailers));
        Poll::Ready((!trailers.is_empty()).then(|| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<F: FnOnce(BodyEnd<'_>)> Drop for OnEnd<F> {
    fn drop(&mut self) {
        let mut trailers = HeaderMap::new();
        let is_complete = self.body.is_empty();
        self.end(if is_complete { BodyEnd::Complete(&mut trailers) } else { BodyEnd::Dropped });
    }
}

/// What a wrapper that only looks on learns of a body.
pub trait BodyWatcher: Unpin + 'static {
    /// Called after each poll, with whether it gave a frame.
    fn polled(&mut self, gave_frame: bool);
}

struct WatchedBody<O> {
    body: Body,
    watcher: O,
}

impl Body {
    /// The onlooker is dropped with the body.
    pub fn watch(&mut self, watcher: impl BodyWatcher) {
        *self = Self::wrap(WatchedBody { body: std::mem::take(self), watcher });
    }
}

impl<O: BodyWatcher> http_body::Body for WatchedBody<O> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.watcher.polled(matches!(polled, Poll::Ready(Some(Ok(_)))));
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

struct Resumed {
    taken: VecDeque<Frame<Bytes>>,
    rest: Body,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.taken.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.taken.is_empty() && self.rest.is_empty()
    }
}
