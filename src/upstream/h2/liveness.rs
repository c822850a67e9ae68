//! Notices an HTTP/2 connection that has gone silent while calls wait on it.
//!
//! The probe is an empty SETTINGS frame, which every server must acknowledge (RFC 9113 section
//! 6.5.3). hyper's keep-alive uses PING, and a stock gRPC server ends the connection at the third
//! ping that comes within five minutes of another. hyper cannot send SETTINGS on demand, so the
//! socket slips the probe in between hyper's frames, and hides the acknowledgement from it.

#[cfg(any(test, fuzzing))]
pub mod properties;

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};

use crate::net::outbox::{self, Deferred};
use crate::net::{GatheredStream, PackedStreams, Stream};
use crate::route::Address;
use crate::telemetry::log::Throttle;

const TICK: Duration = Duration::from_secs(2);
const TICKS_BEFORE_PROBE: u32 = 3;
const TICKS_BEFORE_SILENCE: u32 = 6;
/// How long a new connection may take to show that the server is alive.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after that greeting the old connection may still speak.
pub const CATCH_UP: Duration = Duration::from_secs(1);
/// The most probes after a request that is not gRPC. Tomcat closes a connection after about ten.
const PROBES_FOR_A_REQUEST: u32 = 2;

const HEADER_BYTES: usize = 9;
const SETTINGS: u8 = 4;
const ACK: u8 = 1;
/// No frame has this type, and a frame of an unknown type is ignored.
const IGNORED: u8 = 0xff;
const PROBE: [u8; HEADER_BYTES] = [0, 0, 0, SETTINGS, 0, 0, 0, 0, 0];

/// hyper's handle on the connection.
pub struct ProbedSocket(Rc<RefCell<ProbeState>>);

#[derive(Clone)]
pub struct Watchdog(Rc<RefCell<ProbeState>>);

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct ProbeState {
    /// Absent once the connection has been closed.
    stream: Option<GatheredStream>,
    /// Whether the outbox is going to send what is gathered.
    is_deferred: bool,
    /// hyper's task, which must learn that the connection was closed.
    task: Waker,
    frames: FrameCursor,
    /// hyper flushes only between frames, so a probe may go out while this is set.
    is_between_frames: bool,
    unsent_probe: &'static [u8],
    is_probe_unanswered: bool,
    /// `None` for a server that accepts any number of probes.
    probes_left: Option<u32>,
    /// A request has been sent since the last bytes from the server.
    is_answer_expected: bool,
    silent_ticks: u32,
}

/// Tracks the boundaries of the frames that the server sends.
#[derive(Default)]
struct FrameCursor {
    header_bytes: usize,
    payload_left: usize,
}

impl ProbedSocket {
    pub fn new(stream: Stream, is_to_sidecar: bool) -> (Self, Watchdog) {
        let shared = Rc::new(RefCell::new(ProbeState {
            stream: Some(GatheredStream::to_server(stream)),
            is_deferred: false,
            task: Waker::noop().clone(),
            frames: FrameCursor::default(),
            is_between_frames: false,
            unsent_probe: &[],
            is_probe_unanswered: false,
            probes_left: (!is_to_sidecar).then_some(0),
            is_answer_expected: false,
            silent_ticks: 0,
        }));
        (Self(Rc::clone(&shared)), Watchdog(shared))
    }

    pub fn packed_streams(&self) -> PackedStreams {
        self.0.borrow().stream.as_ref().map(GatheredStream::packed_streams).unwrap_or_default()
    }
}

impl Drop for ProbedSocket {
    fn drop(&mut self) {
        self.0.borrow_mut().stream = None;
    }
}

impl Watchdog {
    pub fn expect_answer(&self, is_grpc: bool) {
        let shared = &mut *self.0.borrow_mut();
        shared.is_answer_expected = true;
        shared.probes_left = shared.probes_left.and((!is_grpc).then_some(PROBES_FOR_A_REQUEST));
    }

    /// Returns when a probe has gone unanswered.
    pub async fn silence(&self, has_open_streams: impl Fn() -> bool) {
        loop {
            sleep(TICK).await;
            if self.0.borrow_mut().tick(has_open_streams()) {
                return;
            }
        }
    }

    /// Fails every stream on the connection, unless the server has sent data since `silence`
    /// returned.
    pub fn close_if_still_silent(&self, address: &Address) {
        static THROTTLE: Throttle = Throttle::new();
        let shared = &mut *self.0.borrow_mut();
        let is_silent = shared.silent_ticks >= TICKS_BEFORE_SILENCE;
        let Some(mut own) = shared.stream.take_if(|_| is_silent) else { return };
        own.stream.reset_on_drop(true);
        shared.task.wake_by_ref();
        if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            tracing::warn!(%address, left_out, "closed an HTTP/2 connection that had gone silent");
        }
    }
}

impl ProbeState {
    /// Says whether the connection counts as silent.
    fn tick(&mut self, has_open_streams: bool) -> bool {
        let may_probe = self.is_probe_unanswered || self.probes_left != Some(0);
        let is_paused = self.stream.as_ref().is_some_and(GatheredStream::is_paused);
        if is_paused || !(may_probe && (has_open_streams || self.is_answer_expected)) {
            return false;
        }
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        if self.silent_ticks >= TICKS_BEFORE_PROBE && self.is_between_frames {
            if !std::mem::replace(&mut self.is_probe_unanswered, true) {
                self.unsent_probe = &PROBE;
                self.probes_left = self.probes_left.map(|left| left - 1);
            }
            // What the socket does not take now goes at the next tick, or before hyper's next frame.
            let task = self.task.clone();
            let cx = &mut Context::from_waker(&task);
            let _ = self.poll_send_probe(cx);
            let _ = self.stream().map(|own| own.get_mut().poll_send(cx));
        }
        self.silent_ticks >= TICKS_BEFORE_SILENCE
    }

    fn poll_send_probe(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let unsent @ [_, ..] = self.unsent_probe {
            match ready!(self.stream()?.poll_write(cx, unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent_probe = &unsent[written..],
            }
        }
        Poll::Ready(Ok(()))
    }

    fn stream(&mut self) -> io::Result<Pin<&mut GatheredStream>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl Deferred for RefCell<ProbeState> {
    /// If the socket is full, it wakes hyper's task, which flushes again. A read reports any error.
    fn send_now(&self) {
        let ProbeState { stream, task, is_deferred, .. } = &mut *self.borrow_mut();
        *is_deferred = false;
        let _ = stream.as_mut().map(|own| own.poll_send(&mut Context::from_waker(task)));
    }
}

impl FrameCursor {
    /// Gives the acknowledgement of a probe a type that hyper ignores, if one `is_due`.
    fn advance(&mut self, mut bytes: &mut [u8], is_due: &mut bool) {
        while let [byte, rest @ ..] = bytes {
            match self.header_bytes {
                0..3 => self.payload_left = self.payload_left << 8 | usize::from(*byte),
                // The flags may not have come yet. A server has no other use for empty settings.
                3 if *is_due
                    && (*byte, self.payload_left) == (SETTINGS, 0)
                    && rest.first().is_none_or(|flags| flags & ACK != 0) =>
                {
                    (*byte, *is_due) = (IGNORED, false);
                }
                HEADER_BYTES => {
                    let skipped = self.payload_left.min(1 + rest.len());
                    self.payload_left -= skipped;
                    self.header_bytes = if self.payload_left == 0 { 0 } else { HEADER_BYTES };
                    bytes = &mut rest[skipped - 1..];
                    continue;
                }
                _ => {}
            }
            self.header_bytes += 1;
            if (self.header_bytes, self.payload_left) == (HEADER_BYTES, 0) {
                self.header_bytes = 0;
            }
            bytes = rest;
        }
    }
}

impl AsyncRead for ProbedSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (shared, start) = (&mut *self.0.borrow_mut(), buffer.filled().len());
        shared.task.clone_from(cx.waker());
        ready!(shared.stream()?.poll_read(cx, buffer))?;
        shared.frames.advance(&mut buffer.filled_mut()[start..], &mut shared.is_probe_unanswered);
        (shared.silent_ticks, shared.is_answer_expected) = (0, false);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ProbedSocket {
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
        let shared = &mut *self.0.borrow_mut();
        shared.is_between_frames = false;
        ready!(shared.poll_send_probe(cx))?;
        shared.stream()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shared = &mut *self.0.borrow_mut();
        shared.is_between_frames = true;
        if shared.stream()?.has_gathered() && !std::mem::replace(&mut shared.is_deferred, true) {
            outbox::defer(self.0.clone());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shared = &mut *self.0.borrow_mut();
        shared.is_between_frames = false;
        shared.stream()?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;
    use tokio::time::timeout;

    use super::*;

    const ACKNOWLEDGEMENT: [u8; HEADER_BYTES] = [0, 0, 0, SETTINGS, ACK, 0, 0, 0, 0];

    #[test]
    fn only_the_acknowledgement_of_a_probe_is_hidden_however_the_bytes_are_split() {
        // A DATA frame that holds what looks like one, then a real one, and then another.
        let data = [0, 0, 9, 0, 0, 0, 0, 0, 1];
        let sent = [data, ACKNOWLEDGEMENT, ACKNOWLEDGEMENT, ACKNOWLEDGEMENT].concat();
        let mut expected = sent.clone();
        expected[2 * HEADER_BYTES + 3] = IGNORED;
        for size in 1..=sent.len() {
            let (mut cursor, mut is_due, mut read) = (FrameCursor::default(), true, sent.clone());
            read.chunks_mut(size).for_each(|piece| cursor.advance(piece, &mut is_due));
            assert_eq!((&read, is_due), (&expected, false), "in pieces of {size}");
        }
    }

    /// The probes that a server gets in ten quiet minutes, if it answers them.
    async fn probes_in_a_quiet_call(is_grpc: bool) -> usize {
        let (near, mut server) = UnixStream::pair().unwrap();
        let (mut socket, watchdog) = ProbedSocket::new(Stream::unix(near), false);
        socket.flush().await.unwrap();
        watchdog.expect_answer(is_grpc);
        let mut probes = 0;
        let answering = async {
            loop {
                let mut frame = [0; HEADER_BYTES];
                server.read_exact(&mut frame).await.unwrap();
                assert_eq!(frame, PROBE);
                probes += 1;
                server.write_all(&ACKNOWLEDGEMENT).await.unwrap();
                socket.read_exact(&mut frame).await.unwrap();
            }
        };
        let watching = async {
            tokio::select! {
                () = answering => {}
                () = watchdog.silence(|| true) => panic!("a live connection was taken for silent"),
            }
        };
        timeout(Duration::from_mins(10), watching).await.unwrap_err();
        probes
    }

    #[tokio::test(start_paused = true)]
    async fn a_grpc_stream_is_probed_for_as_long_as_it_is_quiet_and_another_only_at_first() {
        assert!(probes_in_a_quiet_call(true).await > 50);
        assert_eq!(probes_in_a_quiet_call(false).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn silence_is_noticed_in_time_and_only_when_something_is_expected() {
        let (near, _server) = UnixStream::pair().unwrap();
        let (mut socket, watchdog) = ProbedSocket::new(Stream::unix(near), false);
        socket.flush().await.unwrap();
        timeout(Duration::from_hours(1), watchdog.silence(|| false)).await.unwrap_err();

        watchdog.expect_answer(false);
        timeout(Duration::from_secs(13), watchdog.silence(|| false)).await.unwrap();
    }
}
