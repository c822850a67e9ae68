//! An HTTP/1 upstream's socket, and what requests need of it that hyper does not offer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use http_body::{Body as _, Frame};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::head::{RequestHead, ResponseHead};
use super::trailers::RequestTrailers;
use crate::http::fields::LAST_CHUNK;
use crate::http::header_case::HeaderCase;
use crate::http::{Body, BodyError, Request};
use crate::net::{AddressSource, Stream};

/// Shared by a socket and its current request. It has a lock only because hyper requires `Send`.
pub type SharedExchange = Arc<Mutex<Exchange>>;

#[derive(Default)]
pub struct Exchange {
    pub sent: RequestHead,
    pub received: ResponseHead,
    /// Whether hyper may still have part of a request to write.
    pub is_unflushed: bool,
    /// Set while a request that cannot be repeated waits to be written to a used connection.
    pub checks_for_close: bool,
    is_abandoned: bool,
    last_chunk: Option<RequestTrailers>,
}

impl Exchange {
    pub fn begin(&mut self, request: &mut Request) {
        self.sent.expect(std::mem::take(request.header_case_mut()));
        self.received.expect();
        self.is_abandoned = false;
        self.last_chunk =
            request.body().size_hint().exact().is_none().then(|| RequestTrailers::of(request));
    }
}

/// Held while a response is awaited. Dropping it without `complete` abandons the exchange.
pub struct ExchangeGuard(Option<SharedExchange>);

impl ExchangeGuard {
    pub fn new(exchange: &SharedExchange) -> Self {
        Self(Some(Arc::clone(exchange)))
    }

    pub fn take_header_case(&self) -> HeaderCase {
        self.0
            .as_ref()
            .map(|exchange| exchange.lock().received.take_header_case())
            .unwrap_or_default()
    }

    /// Restores `request` after a failure, if it can be sent again: either hyper returned it
    /// unwritten, or it is safe to repeat and no byte of a response arrived.
    pub fn restore(
        self,
        mut request: Request,
        unwritten: Option<http::Request<Body>>,
        can_repeat: bool,
    ) -> Option<Request> {
        let mut exchange = self.0.as_ref()?.lock();
        let may_repeat = can_repeat && exchange.received.is_nothing();
        *request = unwritten.or_else(|| may_repeat.then(|| exchange.sent.read_back())?)?;
        *request.header_case_mut() = exchange.sent.take_header_case();
        Some(request)
    }

    pub fn complete(mut self) {
        self.0 = None;
    }

    /// Keeps the guard until a body of unknown length ends, since it may be a quiet stream.
    pub fn follow(self, body: Incoming) -> Body {
        if body.size_hint().exact().is_some() {
            self.complete();
            return Body::Incoming(body);
        }
        Body::wrap(Http1Download { body, guard: self })
    }
}

impl Drop for ExchangeGuard {
    fn drop(&mut self) {
        if let Some(exchange) = &self.0 {
            exchange.lock().is_abandoned = true;
        }
    }
}

struct Http1Download {
    body: Incoming,
    guard: ExchangeGuard,
}

impl http_body::Body for Http1Download {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
            self.guard.0 = None;
        }
        Poll::Ready(frame).map_err(Into::into)
    }
}

pub struct Http1Socket {
    pub stream: Stream,
    exchange: SharedExchange,
    source: AddressSource,
    /// What is left to write of the last chunk and its trailers.
    last_chunk: Option<BytesMut>,
}

impl Http1Socket {
    pub fn new(stream: Stream, exchange: &SharedExchange, source: AddressSource) -> Self {
        Self { stream, exchange: Arc::clone(exchange), source, last_chunk: None }
    }
}

/// Hides a write error caused by a server that answered an upload early and closed. hyper would
/// otherwise give up before reading that response.
fn poll_send(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    first: &[u8],
    rest: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    let written = ready!(stream.poll_write_after(cx, first, rest));
    Poll::Ready(written.or_else(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Ok(rest.iter().fold(first.len(), |sum, slice| sum + slice.len()))
        }
        _ => Err(error),
    }))
}

impl AsyncRead for Http1Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if Pin::new(&mut self.stream).poll_read(cx, buffer)?.is_pending() {
            // hyper reads before it takes a request, and returns the request unsent on EOF.
            let has_closed = std::mem::take(&mut self.exchange.lock().checks_for_close)
                && !self.stream.is_silent();
            return if has_closed { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        self.exchange.lock().received.feed(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http1Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, exchange, last_chunk, .. } = &mut *self;
        let Some((first, mut rest)) = slices.split_first() else { return Poll::Ready(Ok(0)) };
        let mut exchange = exchange.lock();
        (exchange.is_unflushed, exchange.checks_for_close) = (true, false);
        let is_last = slices.last().is_some_and(|last| **last == *LAST_CHUNK);
        if is_last && last_chunk.is_none() {
            *last_chunk = exchange.last_chunk.as_ref().and_then(RequestTrailers::take);
        }
        // Whatever comes before the last chunk goes first, by itself.
        let is_due = is_last && last_chunk.is_some() && rest.split_off_last().is_none();
        let Some(unwritten) = last_chunk.as_mut().filter(|_| is_due) else {
            let written = ready!(poll_send(stream, cx, exchange.sent.respelled(first), rest))?;
            exchange.sent.advance(written);
            return Poll::Ready(Ok(written));
        };
        while !unwritten.is_empty() {
            match ready!(poll_send(stream, cx, unwritten, &[]))? {
                0 => return Poll::Ready(Ok(0)),
                written => unwritten.advance(written),
            }
        }
        *last_chunk = None;
        Poll::Ready(Ok(LAST_CHUNK.len()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.exchange.lock().is_unflushed = false;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Sends no FIN: the socket is dropped right after this, which closes it.
    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Another sidecar would take an early close for a half-close, and keep its app working.
        if self.exchange.lock().is_abandoned && self.source != AddressSource::App {
            self.stream.reset_on_drop(true);
        }
        Poll::Ready(Ok(()))
    }
}
