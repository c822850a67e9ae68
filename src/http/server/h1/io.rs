//! An HTTP/1 caller's socket, shared between hyper and the code that does what hyper cannot.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::HeaderMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::framing::{Framing, Position};
use super::upload::Uploads;
use crate::http::Tunnel;
use crate::http::fields::{self, LAST_CHUNK};
use crate::http::header_case::HeaderCase;
use crate::http::server::timeouts::Activity;
use crate::memory;
use crate::net::outbox::{self, Deferred};
use crate::net::{MAX_JOINED_BYTES, Stream};

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
const MAX_OWN_BYTES: usize = 64 << 10;
const HYPERS_FIRST_BUFFER: usize = 8 << 10;

pub struct Http1Io {
    /// Taken when hyper is done.
    pub stream: Option<Stream>,
    /// The connection's own task.
    task: Waker,
    pub framing: Framing,
    pub requests: u64,
    pub phase: ExchangePhase,
    /// When the caller last sent data or, between requests, when the last response ended.
    pub since: Instant,
    pub upload: ContinueState,
    pub uploads: Uploads,
    pub output: Output,
    /// The far end to join the caller to, once the response is out.
    pub tunnel: Option<Box<Tunnel>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExchangePhase {
    Idle,
    Answering,
    /// hyper has the whole response, and has yet to write all of it.
    Flushing,
}

/// Whether a request's body may be asked for, which makes hyper send `100 Continue`.
pub enum ContinueState {
    Granted,
    Awaited(Option<Waker>),
    Withheld,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Output {
    /// The sidecar's own bytes, which go out before hyper's next ones.
    pub own: Vec<u8>,
    /// Whether the outbox is going to send `own`.
    is_deferred: bool,
    /// Set when hyper is about to write a response's head.
    pub next_head: Option<PendingHead>,
    /// The last chunk with trailers, which replaces hyper's.
    last_chunk: Option<Vec<u8>>,
    /// Whether hyper may be partway through writing.
    pub is_unflushed: bool,
    /// Whether it is too late for a 1xx response.
    pub has_final_head: bool,
    pub writes: u64,
    /// Counts the moments at which hyper had nothing left to write.
    pub flushes: u64,
    pub wake_on_flush: bool,
    /// Whether hyper's empty response to an unparsable request was withheld, to be replaced.
    pub owes_refusal: bool,
    /// Whether the end of the response is the end of the connection.
    pub ends_by_closing: bool,
}

/// What goes out in place of the head that hyper writes.
pub enum PendingHead {
    Respelled(HeaderCase),
    /// The head is already at the end of `Output::own`, and perhaps the body too.
    Ready,
}

impl Http1Io {
    pub fn new(stream: Stream, task: Waker) -> Self {
        Self {
            task,
            stream: Some(stream),
            framing: Framing::default(),
            requests: 0,
            phase: ExchangePhase::Idle,
            since: Instant::now(),
            upload: ContinueState::Granted,
            uploads: Uploads::default(),
            output: Output::default(),
            tunnel: None,
        }
    }

    pub fn activity(&self, for_head: Option<Duration>) -> Activity {
        match (self.phase, self.framing.position()) {
            _ if !self.output.own.is_empty() && !self.output.is_deferred => Activity::Busy,
            (ExchangePhase::Idle, Position::Between) => Activity::Idle { since: self.since },
            (ExchangePhase::Idle, Position::InHead) => {
                Activity::ReceivingHead { until: for_head.map(|limit| self.since + limit) }
            }
            _ => Activity::Busy,
        }
    }

    pub fn awaits_permission(&self) -> bool {
        matches!(self.upload, ContinueState::Awaited(_))
    }

    pub fn decide_upload(&mut self, decision: ContinueState) {
        if let ContinueState::Awaited(reader) = &mut self.upload {
            reader.take().into_iter().for_each(Waker::wake);
            self.upload = decision;
        }
    }

    /// Ready when hyper has nothing left to write, so that a head would start its next write.
    pub fn poll_flushed(&mut self) -> Poll<()> {
        self.output.wake_on_flush = self.output.is_unflushed;
        if self.output.is_unflushed { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Sends a 1xx response, unless it would be written in the middle of other output.
    pub fn send_interim(&mut self, head: &[u8]) {
        if !(self.output.has_final_head || self.output.is_unflushed)
            && self.output.own.len() < MAX_OWN_BYTES
        {
            self.output.own.extend_from_slice(head);
            self.task.wake_by_ref();
        }
    }

    /// hyper would send trailers only if the request had `TE: trailers` and the response had
    /// announced them. Call this when hyper has nothing left to write but the last chunk.
    pub fn end_with(&mut self, trailers: HeaderMap) {
        self.output.last_chunk = Some(fields::last_chunk_with(trailers));
    }

    fn stream(&mut self) -> io::Result<Pin<&mut Stream>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Takes over hyper's head, so that it goes in one write with the start of the body.
    fn write_head(
        &mut self,
        cx: &mut Context<'_>,
        head: PendingHead,
        slices: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let Some((hypers, body)) = slices.split_first() else { return Ok(0) };
        let own = &mut self.output.own;
        if let PendingHead::Respelled(header_case) = head {
            // hyper may have put its `100 Continue` in front at the last moment.
            let start = own.len() + if hypers.starts_with(CONTINUE) { CONTINUE.len() } else { 0 };
            own.extend_from_slice(hypers);
            header_case.apply_to_head(&mut own[start..]);
        }
        let body_bytes: usize = body.iter().map(|slice| slice.len()).sum();
        if own.len() + body_bytes <= MAX_JOINED_BYTES {
            for slice in body {
                own.extend_from_slice(slice);
            }
            self.output.is_deferred = true;
            return Ok(hypers.len() + body_bytes);
        }
        let stream = self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let written = match stream.poll_write_after(cx, own, body)? {
            Poll::Ready(written) => written,
            Poll::Pending => 0,
        };
        let of_own = written.min(own.len());
        own.drain(..of_own);
        Ok(hypers.len() + written - of_own)
    }

    fn poll_write_own(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.own.is_empty() {
            let stream = self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
            match ready!(Pin::new(stream).poll_write(cx, &self.output.own))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.output.own.drain(..written)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Deferred for RefCell<Http1Io> {
    fn send_now(&self) {
        let io = &mut *self.borrow_mut();
        io.output.is_deferred = false;
        let task = std::mem::replace(&mut io.task, Waker::noop().clone());
        if !matches!(io.poll_write_own(&mut Context::from_waker(&task)), Poll::Ready(Ok(()))) {
            task.wake_by_ref();
        }
        io.task = task;
    }
}

/// hyper's handle on the socket.
pub struct HyperIo(pub Rc<RefCell<Http1Io>>);

impl AsyncRead for HyperIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let io = &mut *self.0.borrow_mut();
        let start = buffer.filled().len();
        // hyper doubles its buffer after each read that fills it, so this stops one byte short.
        let most = memory::read_size().max(HYPERS_FIRST_BUFFER) - 1;
        ready!(Pin::new(&mut io.stream()?.take(most as u64)).poll_read(cx, buffer))?;
        let before = io.framing.position();
        io.framing.feed(&buffer.filled()[start..]);
        // The head timeout starts at the first byte. For a complete request, `admit` sets the time.
        match (before, io.framing.position()) {
            (Position::InHead, _) | (Position::Between, Position::Between) => {}
            _ => io.since = Instant::now(),
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HyperIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let io = &mut *self.0.borrow_mut();
        io.output.is_unflushed = true;
        io.output.writes += 1;
        if let Some(head) = io.output.next_head.take() {
            let was_deferred = io.output.is_deferred;
            let taken = io.write_head(cx, head, slices);
            if io.output.is_deferred && !was_deferred {
                outbox::defer(self.0.clone());
            }
            return Poll::Ready(taken);
        }
        if let [only] = slices {
            if io.phase == ExchangePhase::Idle && only.starts_with(b"HTTP/1.1 4") {
                io.output.owes_refusal = true;
                return Poll::Ready(Ok(only.len()));
            }
            if let Some(last_chunk) = io.output.last_chunk.take_if(|_| **only == *LAST_CHUNK) {
                io.output.own.extend(last_chunk);
                return Poll::Ready(Ok(only.len()));
            }
        }
        ready!(io.poll_write_own(cx))?;
        io.stream()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this at each turn of its loop, once its own buffer is empty.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let io = &mut *self.0.borrow_mut();
        if !io.output.is_deferred {
            ready!(io.poll_write_own(cx))?;
        }
        io.output.is_unflushed = false;
        io.output.flushes += 1;
        if std::mem::take(&mut io.output.wake_on_flush) {
            cx.waker().wake_by_ref();
        }
        if io.phase == ExchangePhase::Flushing {
            io.phase = ExchangePhase::Idle;
            io.since = Instant::now();
        }
        Poll::Ready(Ok(()))
    }

    /// The server closes the socket itself, after hyper is done.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
