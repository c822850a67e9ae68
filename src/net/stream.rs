//! One connection, of whichever kind.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::SocketAddresses;
use super::kernel_queues::KernelQueues;
use super::link::{Channel, LINK_PROTOCOL};
use super::tls_socket::TlsSocket;
use crate::memory;

/// Finds peers that vanished, without putting a limit on quiet streams.
pub(super) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_mins(1)).with_interval(Duration::from_secs(15));

/// Up to this size, copying slices together and one `send` cost less than a `writev`.
pub const MAX_JOINED_BYTES: usize = 8 << 10;

const MAX_COPIED_BYTES: usize = 64 << 10;

const LINGER_SILENCE: Duration = Duration::from_secs(2);
const LINGER_TOTAL: Duration = Duration::from_mins(1);
const CHECK_EVERY: Duration = Duration::from_millis(50);

pub struct Stream {
    socket: StreamKind,
    /// Bytes taken from the socket early, which the next read gives first.
    ahead: Bytes,
    resets_on_drop: bool,
    reader_limit_ms: Option<u32>,
    /// The limit is passed to the kernel when a write first blocks.
    is_reader_limit_set: bool,
    queues: KernelQueues,
}

enum StreamKind {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsSocket>),
    Channel(Channel),
}

macro_rules! on_socket {
    ($socket:expr, $name:ident => $action:expr) => {
        match $socket {
            StreamKind::Tcp($name) => $action,
            StreamKind::Unix($name) => $action,
            StreamKind::Tls($name) => $action,
            StreamKind::Channel($name) => $action,
        }
    };
}

impl Stream {
    pub fn tcp(socket: TcpStream) -> Self {
        // Fails only on a socket that is already dead, which the first read reports.
        let _ = socket.set_nodelay(true);
        Self::on(StreamKind::Tcp(socket))
    }

    pub fn unix(socket: UnixStream) -> Self {
        Self::on(StreamKind::Unix(socket))
    }

    pub(super) fn tls(tls: tokio_rustls::TlsStream<Self>) -> Self {
        Self::on(StreamKind::Tls(Box::new(TlsSocket::new(tls))))
    }

    pub(super) fn channel(channel: Channel) -> Self {
        Self::on(StreamKind::Channel(channel))
    }

    fn on(socket: StreamKind) -> Self {
        Self {
            socket,
            ahead: Bytes::new(),
            resets_on_drop: false,
            reader_limit_ms: None,
            is_reader_limit_set: false,
            queues: KernelQueues::default(),
        }
    }

    fn as_tcp(&self) -> Option<&TcpStream> {
        match &self.socket {
            StreamKind::Tcp(socket) => Some(socket),
            StreamKind::Unix(_) | StreamKind::Channel(_) => None,
            StreamKind::Tls(tls_stream) => tls_stream.inner().as_tcp(),
        }
    }

    pub fn ends(&self) -> Option<SocketAddresses> {
        SocketAddresses::of(self.as_tcp()?)
    }

    pub(super) fn peer_address(&self) -> Option<SocketAddr> {
        self.as_tcp()?.peer_addr().ok()
    }

    /// Whether its two ends have agreed to run a link on it.
    pub fn is_link(&self) -> bool {
        matches!(&self.socket, StreamKind::Tls(own) if own.protocol() == Some(LINK_PROTOCOL))
    }

    pub fn is_channel(&self) -> bool {
        matches!(self.socket, StreamKind::Channel(_))
    }

    /// Whether the server has said that it is draining, as it can on a link.
    pub fn is_leaving(&self) -> bool {
        matches!(&self.socket, StreamKind::Channel(channel) if channel.is_leaving())
    }

    pub fn ahead(&self) -> &[u8] {
        &self.ahead
    }

    /// Puts bytes back, to be read before all others.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.ahead = [bytes, &self.ahead].concat().into();
    }

    /// Adds to `ahead`, and says how many bytes: none at the end of the input.
    pub fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut space = [const { std::mem::MaybeUninit::uninit() }; 2048];
        let mut read = ReadBuf::uninit(&mut space);
        ready!(on_socket!(&mut self.socket, socket => Pin::new(socket).poll_read(cx, &mut read)))?;
        self.ahead = [&self.ahead, read.filled()].concat().into();
        Poll::Ready(Ok(read.filled().len()))
    }

    /// Reads as much as the budget allows, into memory that goes with the bytes. So a connection needs
    /// no buffer of its own. It gives no bytes at the end of the input.
    pub fn poll_read_piece(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        poll_read_piece(self, cx)
    }

    /// Writes `first` and then `rest`, in one system call.
    pub fn poll_write_after(
        &mut self,
        cx: &mut Context<'_>,
        first: &[u8],
        rest: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        thread_local!(static JOINED: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
        if rest.is_empty() {
            return Pin::new(self).poll_write(cx, first);
        }
        if rest.iter().fold(first.len(), |sum, slice| sum + slice.len()) <= MAX_JOINED_BYTES {
            // Taken, since TLS comes back here with its records for the socket below.
            let mut joined = JOINED.take();
            joined.clear();
            joined.extend_from_slice(first);
            for slice in rest {
                joined.extend_from_slice(slice);
            }
            let written = Pin::new(self).poll_write(cx, &joined);
            JOINED.set(joined);
            return written;
        }
        let slices = [&[IoSlice::new(first)], rest].concat();
        let written = on_socket!(&mut self.socket, socket => Pin::new(socket).poll_write_vectored(cx, &slices));
        self.noting_wait(written)
    }

    /// Sets how long the peer may read nothing of its pending data before the connection ends.
    pub fn wait_for_reader(&mut self, limit: Option<Duration>) {
        if let StreamKind::Channel(channel) = &mut self.socket {
            channel.reader_limit = limit;
            return;
        }
        // Linux takes no more than this.
        let limit = limit.map(|limit| i32::try_from(limit.as_millis()).unwrap_or(i32::MAX));
        let limit = limit.map(i32::unsigned_abs);
        if std::mem::replace(&mut self.reader_limit_ms, limit) != limit && self.is_reader_limit_set
        {
            self.set_reader_limit();
        }
    }

    /// Only the kernel sees a slow reader's progress. Set from the start, its limit would also
    /// end every quiet connection at the first lost keep-alive probe.
    fn noting_wait(&mut self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if let (Poll::Ready(Ok(count)), StreamKind::Tcp(socket)) = (&written, &self.socket) {
            self.queues.note_written(socket, *count);
        }
        if written.is_pending() && self.reader_limit_ms.is_some() && !self.is_reader_limit_set {
            self.set_reader_limit();
        }
        written
    }

    fn set_reader_limit(&mut self) {
        self.is_reader_limit_set = true;
        #[cfg(target_os = "linux")]
        if let Some(socket) = self.as_tcp() {
            let limit = self.reader_limit_ms.map(|limit| Duration::from_millis(limit.into()));
            let _ = SockRef::from(socket).set_tcp_user_timeout(limit);
        }
    }

    /// Whether the peer is known to be gone. After its half-close, reads no longer tell.
    pub fn is_broken(&self) -> bool {
        match &self.socket {
            StreamKind::Tcp(socket) => !matches!(socket.take_error(), Ok(None)),
            StreamKind::Unix(socket) => !matches!(socket.take_error(), Ok(None)),
            StreamKind::Tls(tls_stream) => tls_stream.inner().is_broken(),
            StreamKind::Channel(channel) => channel.is_broken(),
        }
    }

    /// While set, dropping the stream resets it, so that a truncated message does not look
    /// complete.
    pub fn reset_on_drop(&mut self, resets: bool) {
        self.resets_on_drop = resets;
    }

    /// Keeps the kernel's send queue short, since data there can no longer be overtaken or dropped.
    pub fn keep_little_unsent(&mut self) {
        match &mut self.socket {
            StreamKind::Tcp(socket) => self.queues.keep_little_unsent(socket),
            StreamKind::Tls(tls_stream) => tls_stream.inner_mut().keep_little_unsent(),
            StreamKind::Unix(_) | StreamKind::Channel(_) => {}
        }
    }

    /// Closing with input unread sends a reset, which can destroy the answer on its way.
    pub async fn close_gently(mut self) {
        let mut discarded = Vec::with_capacity(4 << 10);
        let _ = timeout(LINGER_TOTAL, async {
            // After a shutdown, the kernel would no longer say what it has yet to send.
            while self.has_unsent_bytes() {
                discarded.clear();
                if let Ok(Ok(0) | Err(_)) =
                    timeout(CHECK_EVERY, self.read_buf(&mut discarded)).await
                {
                    sleep(CHECK_EVERY).await;
                }
            }
            let _ = self.shutdown().await;
            discarded.clear();
            while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, self.read_buf(&mut discarded)).await {
                discarded.clear();
            }
        })
        .await;
    }

    /// Closes a connection on which the peer has nothing more to say.
    pub async fn close_idle(self) {
        if self.has_unsent_bytes() {
            self.close_gently().await;
        }
    }

    /// Whether no input is waiting. Asks the kernel, since a read sees only what the runtime has
    /// polled.
    pub fn is_silent(&self) -> bool {
        let socket = match &self.socket {
            StreamKind::Tcp(socket) => PollFd::new(socket, PollFlags::IN),
            StreamKind::Unix(socket) => PollFd::new(socket, PollFlags::IN),
            StreamKind::Tls(tls_stream) => return tls_stream.inner().is_silent(),
            StreamKind::Channel(channel) => return channel.is_silent(),
        };
        rustix::event::poll(&mut [socket], Some(&Timespec::default())) != Ok(1)
    }

    /// A slow reader's answer can sit in the kernel for seconds, and dies there with the pod.
    fn has_unsent_bytes(&self) -> bool {
        let Some(socket) = self.as_tcp() else { return false };
        // With this mark, a socket counts as writable only when nothing is waiting to be sent.
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(socket).set_tcp_notsent_lowat(1);
        let mut writable = [PollFd::new(socket, PollFlags::OUT)];
        rustix::event::poll(&mut writable, Some(&Timespec::default())) == Ok(0)
    }
}

/// As `Stream::poll_read_piece`, for any reader.
pub fn poll_read_piece(
    from: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
) -> Poll<io::Result<Bytes>> {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let (mut scratch, size) = (SCRATCH.take(), memory::read_size());
    scratch.reserve_exact(size);
    let read = tokio_util::io::poll_read_buf(Pin::new(from), cx, &mut (&mut scratch).limit(size));
    let piece = read.map_ok(|count| match count {
        0 => Bytes::new(),
        // Copies of many large sizes would each take pages of their own from the allocator.
        _ if count > MAX_COPIED_BYTES => memory::reserved(std::mem::take(&mut scratch)),
        _ => memory::reserved(scratch.clone()),
    });
    scratch.clear();
    SCRATCH.set(scratch);
    piece
}

impl Drop for Stream {
    fn drop(&mut self) {
        match &mut self.socket {
            StreamKind::Channel(channel) => channel.resets_on_drop = self.resets_on_drop,
            StreamKind::Tls(tls_stream) if !self.resets_on_drop => tls_stream.send_close_notify(),
            _ => {
                if let Some(socket) = self.as_tcp().filter(|_| self.resets_on_drop) {
                    let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
                }
            }
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            let (this, before) = (&mut *self, buffer.filled().len());
            ready!(on_socket!(&mut this.socket, socket => Pin::new(socket).poll_read(cx, buffer)))?;
            if let StreamKind::Tcp(socket) = &this.socket {
                this.queues.note_read(socket, buffer.filled().len() - before);
            }
            return Poll::Ready(Ok(()));
        }
        let count = self.ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.ahead[..count]);
        self.ahead.advance(count);
        if self.ahead.is_empty() {
            self.ahead = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written =
            on_socket!(&mut self.socket, socket => Pin::new(socket).poll_write(cx, bytes));
        self.noting_wait(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            [] => Poll::Ready(Ok(0)),
            [first, rest @ ..] => self.poll_write_after(cx, first, rest),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_socket!(&mut self.socket, socket => Pin::new(socket).poll_shutdown(cx))
    }
}
