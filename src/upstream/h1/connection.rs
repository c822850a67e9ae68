//! One connection to an HTTP/1 server, which a request's upload and its response share.

use std::cell::{RefCell, RefMut};
use std::io::{self, IoSlice};
use std::ops::Deref;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use crate::http::{Downstream, Problem};
use crate::net::outbox::{self, Deferred};
use crate::net::tls::Alpn;
use crate::net::{AddressSource, Stream};
use crate::upstream::pool::{Permit, Pool};

/// An idle connection keeps room for a head of this size.
const KEPT_BYTES: usize = 2 << 10;

pub struct Http1Connection {
    pool: Weak<Pool>,
    source: AddressSource,
    state: RefCell<ConnectionState>,
}

struct ConnectionState {
    /// Absent once it is closed.
    socket: Option<(Stream, Permit)>,
    /// A head, or a chunk's framing, which goes out before any more of the body.
    unsent: Vec<u8>,
    is_deferred: bool,
    output: OutputState,
    is_answered: bool,
    reader: Waker,
    /// Set while an upload has a task of its own.
    uploader: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OutputState {
    Uploading,
    /// The whole request is written, or in `unsent`.
    Sent,
    /// The server stopped taking it, and may have answered first.
    Refused,
    /// The caller's end of input has been passed on.
    ShutDown,
}

/// The right to read one response. Dropping it before the response's end closes the connection.
pub struct Lease {
    connection: Rc<Http1Connection>,
    caller: Option<Rc<Downstream>>,
    is_finished: bool,
}

impl Http1Connection {
    pub async fn open(pool: &Rc<Pool>) -> Result<Rc<Self>, Problem> {
        let state = ConnectionState {
            socket: Some(pool.dial(Alpn::Http1).await?),
            unsent: Vec::new(),
            is_deferred: false,
            output: OutputState::Sent,
            is_answered: false,
            reader: Waker::noop().clone(),
            uploader: None,
        };
        Ok(Rc::new(Self { pool: Rc::downgrade(pool), source: pool.source, state: state.into() }))
    }

    /// Whether the server has neither closed nor said anything, as far as the runtime has heard.
    pub fn is_quiet(&self, cx: &mut Context<'_>) -> bool {
        self.state.borrow_mut().stream().is_ok_and(|own| own.poll_read_ahead(cx).is_pending())
    }

    /// The same, as far as the kernel has.
    pub fn is_silent(&self) -> bool {
        self.state.borrow_mut().stream().is_ok_and(|own| own.is_silent())
    }

    pub fn is_leaving(&self) -> bool {
        self.state.borrow_mut().stream().is_ok_and(|own| own.is_leaving())
    }

    pub fn unsent(&self) -> RefMut<'_, Vec<u8>> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.unsent)
    }

    /// Writes what is unsent and then `data`. Says whether the server took it.
    pub fn poll_send(&self, cx: &mut Context<'_>, data: &mut impl Buf) -> Poll<bool> {
        self.state.borrow_mut().poll_send(cx, data)
    }

    pub fn begin_upload(&self) {
        self.state.borrow_mut().output = OutputState::Uploading;
    }

    /// For an upload that goes on after the response has begun. Says whether it is still wanted.
    pub fn wants_upload(&self, cx: &mut Context<'_>) -> bool {
        let mut state = self.state.borrow_mut();
        state.uploader = Some(cx.waker().clone());
        let (is_open, is_answered) = (state.socket.is_some(), state.is_answered);
        drop(state);
        is_open && (!is_answered || self.is_quiet(cx))
    }

    pub fn end_upload(self: &Rc<Self>) {
        let mut state = self.state.borrow_mut();
        if state.output == OutputState::Uploading {
            state.output = OutputState::Sent;
        }
        // It may be waiting to pass on the caller's end of input.
        if state.uploader.take().is_some() {
            state.reader.wake_by_ref();
        }
        drop(state);
        self.release_if_free();
    }

    /// Tells the server that the exchange is given up.
    pub fn abandon(&self) {
        // Another sidecar would take a close for a half-close.
        self.close(self.source != AddressSource::App);
    }

    fn close(&self, resets: bool) {
        let state = &mut *self.state.borrow_mut();
        if let Some((mut stream, _)) = state.socket.take() {
            // Behind an upload that the server is not reading, a close would never arrive.
            stream.reset_on_drop(resets || state.output == OutputState::Uploading);
        }
        if let Some(uploader) = state.uploader.take() {
            uploader.wake();
            state.reader.wake_by_ref();
        }
    }

    fn release_if_free(self: &Rc<Self>) {
        let mut state = self.state.borrow_mut();
        if !state.is_answered || state.output == OutputState::Uploading {
            return state.uploader.iter().for_each(Waker::wake_by_ref);
        }
        let is_clean = state.output == OutputState::Sent && state.unsent.is_empty();
        state.is_answered = false;
        state.unsent.shrink_to(KEPT_BYTES);
        drop(state);
        match self.pool.upgrade().filter(|_| is_clean) {
            Some(pool) => pool.idle.put(&pool, Rc::clone(self)),
            None => self.close(false),
        }
    }
}

impl ConnectionState {
    fn stream(&mut self) -> io::Result<&mut Stream> {
        self.socket.as_mut().map(|own| &mut own.0).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, data: &mut impl Buf) -> Poll<bool> {
        while !self.unsent.is_empty() || data.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 2];
            let count = data.chunks_vectored(&mut slices);
            let written = match &mut self.socket {
                Some((own, _)) => ready!(own.poll_write_after(cx, &self.unsent, &slices[..count])),
                None => Ok(0),
            };
            let Ok(written @ 1..) = written else {
                self.unsent.clear();
                self.output = OutputState::Refused;
                return Poll::Ready(false);
            };
            let of_unsent = written.min(self.unsent.len());
            self.unsent.drain(..of_unsent);
            data.advance(written - of_unsent);
        }
        Poll::Ready(true)
    }
}

impl Deferred for Http1Connection {
    fn send_now(&self) {
        let state = &mut *self.state.borrow_mut();
        state.is_deferred = false;
        let reader = std::mem::replace(&mut state.reader, Waker::noop().clone());
        // If the socket is full, it wakes the reader, which writes the rest.
        let _ = state.poll_send(&mut Context::from_waker(&reader), &mut &[][..]);
        state.reader = reader;
    }
}

impl Lease {
    /// `caller` is the connection that alone waits for the response.
    pub fn new(connection: Rc<Http1Connection>, caller: Option<Rc<Downstream>>) -> Self {
        Self { connection, caller, is_finished: false }
    }

    pub fn defer_write(&self) {
        self.state.borrow_mut().is_deferred = true;
        outbox::defer(self.connection.clone());
    }

    /// Gives no bytes at the end of the input. Meanwhile it sends what is left of a request's head.
    pub fn poll_read(&self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let state = &mut *self.state.borrow_mut();
        let is_sent = state.output == OutputState::Sent
            && !state.is_deferred
            && state.poll_send(cx, &mut &[][..]) == Poll::Ready(true);
        let read = state.stream()?.poll_read_piece(cx);
        if read.is_pending() {
            state.reader.clone_from(cx.waker());
            // Only the app can tell whether its caller has half-closed or hung up.
            if self.caller.as_ref().is_some_and(|caller| caller.input_end.is_passed_on(cx))
                && is_sent
                && Pin::new(state.stream()?).poll_shutdown(cx).is_ready()
            {
                state.output = OutputState::ShutDown;
            }
        }
        read
    }

    pub fn has_passed_on_end(&self) -> bool {
        self.state.borrow().output == OutputState::ShutDown
    }

    /// From now on, the server is not told of the caller's end of input.
    pub fn forget_caller(&mut self) {
        self.caller = None;
    }

    /// Call this when the server closes without a response. If it took the caller's end of input for
    /// a hang-up, that is no failure, and the caller's connection is closed in turn.
    pub fn ends_with_caller(&self, cx: &Context<'_>) -> bool {
        let caller = self.caller.as_ref().filter(|_| self.has_passed_on_end());
        caller.inspect(|caller| caller.input_end.confirm_hang_up(cx)).is_some()
    }

    /// Call this at the response's end.
    pub fn finish(&mut self, keeps_alive: bool) {
        self.is_finished = true;
        if keeps_alive {
            self.state.borrow_mut().is_answered = true;
            self.release_if_free();
        } else {
            self.close(false);
        }
    }

    pub fn into_stream(self) -> Option<Stream> {
        self.state.borrow_mut().socket.take().map(|(stream, _)| stream)
    }
}

impl Deref for Lease {
    type Target = Rc<Http1Connection>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.is_finished {
            self.abandon();
        }
    }
}
