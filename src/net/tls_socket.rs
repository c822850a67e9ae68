//! A TLS connection that behaves like a plain one: bytes reported as written have reached the
//! socket.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

use super::Stream;

pub struct TlsSocket {
    tls: TlsStream<Stream>,
    /// Bytes that are encrypted and not yet reported. The writer offers them again.
    taken: usize,
}

impl TlsSocket {
    pub fn new(tls: TlsStream<Stream>) -> Self {
        Self { tls, taken: 0 }
    }

    pub fn inner(&self) -> &Stream {
        self.tls.get_ref().0
    }

    pub fn inner_mut(&mut self) -> &mut Stream {
        self.tls.get_mut().0
    }

    pub fn protocol(&self) -> Option<&[u8]> {
        self.tls.get_ref().1.alpn_protocol()
    }

    /// Sends `close_notify`, without which the peer could not tell an orderly close from
    /// truncation.
    pub fn send_close_notify(&mut self) {
        let _ = Pin::new(&mut self.tls).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}

impl AsyncRead for TlsSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_read(cx, buffer)
    }
}

impl AsyncWrite for TlsSocket {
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
        if self.taken == 0 {
            self.taken = ready!(Pin::new(&mut self.tls).poll_write_vectored(cx, slices))?;
        }
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        let written = self.taken.min(slices.iter().map(|slice| slice.len()).sum());
        self.taken -= written;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
