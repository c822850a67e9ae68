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

/// Shared by a socket and the request that is using it. Locked only because hyper wants `Send`.
pub type SharedExchange = Arc<Mutex<Exchange>>;

#[derive(Default)]
pub struct Exchange {
    pub sent: RequestHead,
    pub heard: ResponseHead,
    /// Whether hyper may still have part of a request to write.
    pub is_unflushed: bool,
    /// Set while a request that cannot be repeated waits to be written to a used connection.
    pub is_wary: bool,
    is_abandoned: bool,
    ending: Option<RequestTrailers>,
}

impl Exchange {
    pub fn begin(&mut self, request: &mut Request) {
        self.sent.expect(std::mem::take(request.header_case_mut()));
        self.heard.expect();
        self.is_abandoned = false;
        self.ending =
            request.body().size_hint().exact().is_none().then(|| RequestTrailers::of(request));
    }
}

/// Held while an answer is wanted. Dropped unsatisfied, it abandons the exchange.
pub struct ExchangeGuard(Option<SharedExchange>);

impl ExchangeGuard {
    pub fn new(line: &SharedExchange) -> Self {
        Self(Some(Arc::clone(line)))
    }

    pub fn take_header_case(&self) -> HeaderCase {
        self.0.as_ref().map(|line| line.lock().heard.take_header_case()).unwrap_or_default()
    }

    /// Makes `request` whole again after a failure, if it can be sent again: hyper gave it back
    /// unwritten, or it may be repeated and no byte of an answer came.
    pub fn restore(
        self,
        mut request: Request,
        unwritten: Option<http::Request<Body>>,
        can_repeat: bool,
    ) -> Option<Request> {
        let mut exchange = self.0.as_ref()?.lock();
        let may_repeat = can_repeat && exchange.heard.is_nothing();
        *request = unwritten.or_else(|| may_repeat.then(|| exchange.sent.read_back())?)?;
        *request.header_case_mut() = exchange.sent.take_header_case();
        Some(request)
    }

    pub fn satisfy(mut self) {
        self.0 = None;
    }

    /// Lasts through a body of unknown length, which may be a stream that stays quiet.
    pub fn follow(self, body: Incoming) -> Body {
        if body.size_hint().exact().is_some() {
            self.satisfy();
            return Body::Incoming(body);
        }
        Body::wrap(Http1Download { body, guard: self })
    }
}

impl Drop for ExchangeGuard {
    fn drop(&mut self) {
        if let Some(line) = &self.0 {
            line.lock().is_abandoned = true;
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
    line: SharedExchange,
    reach: AddressSource,
    /// What is left to write of an ending.
    ending: Option<BytesMut>,
}

impl Http1Socket {
    pub fn new(stream: Stream, line: &SharedExchange, reach: AddressSource) -> Self {
        Self { stream, line: Arc::clone(line), reach, ending: None }
    }
}

/// A server may answer an upload early and close. Told of the failed write, hyper would give up
/// before it read that answer; this way the read finds the answer, or the end.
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
            // hyper reads before it takes a request, and gives that back if the input has ended.
            let has_closed =
                std::mem::take(&mut self.line.lock().is_wary) && !self.stream.is_silent();
            return if has_closed { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        self.line.lock().heard.hear(&buffer.filled()[before..]);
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
        let Self { stream, line, ending, .. } = &mut *self;
        let Some((first, mut rest)) = slices.split_first() else { return Poll::Ready(Ok(0)) };
        let mut exchange = line.lock();
        (exchange.is_unflushed, exchange.is_wary) = (true, false);
        let is_last = slices.last().is_some_and(|last| **last == *LAST_CHUNK);
        if is_last && ending.is_none() {
            *ending = exchange.ending.as_ref().and_then(RequestTrailers::take);
        }
        // Whatever comes before the last chunk goes first, by itself.
        let is_due = is_last && ending.is_some() && rest.split_off_last().is_none();
        let Some(own_ending) = ending.as_mut().filter(|_| is_due) else {
            let written = ready!(poll_send(stream, cx, exchange.sent.respelled(first), rest))?;
            exchange.sent.advance(written);
            return Poll::Ready(Ok(written));
        };
        while !own_ending.is_empty() {
            match ready!(poll_send(stream, cx, own_ending, &[]))? {
                0 => return Poll::Ready(Ok(0)),
                written => own_ending.advance(written),
            }
        }
        *ending = None;
        Poll::Ready(Ok(LAST_CHUNK.len()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.line.lock().is_unflushed = false;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Dropping the socket follows at once, and closes it.
    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Another sidecar would take an early close for a half-close, and keep its app working.
        if self.line.lock().is_abandoned && self.reach != AddressSource::App {
            self.stream.reset_on_drop(true);
        }
        Poll::Ready(Ok(()))
    }
}
