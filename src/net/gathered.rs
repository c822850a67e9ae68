//! A socket for HTTP/2, whose small writes are gathered, and whose small frames are packed.
//!
//! hyper writes each frame of data by itself. Here all the frames of one turn of the event loop cost
//! one system call and one packet.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::packing::{FramePacker, PackedStreams};
use super::pause::ReadPause;
use super::{MAX_JOINED_BYTES, Stream};

const MAX_GATHERED_BYTES: usize = 32 << 10;
const PREFACE_BYTES: usize = 24;

/// A flush does nothing: its owner calls `poll_send`.
pub struct GatheredStream {
    pub stream: Stream,
    gathered: Vec<u8>,
    packer: FramePacker,
}

impl GatheredStream {
    pub fn to_server(stream: Stream) -> Self {
        let packer = FramePacker::after_preface(0, ReadPause::of_upstream());
        Self { stream, gathered: Vec::new(), packer }
    }

    pub fn from_client(stream: Stream) -> Self {
        let packer = FramePacker::after_preface(PREFACE_BYTES, ReadPause::of_caller());
        Self { stream, gathered: Vec::new(), packer }
    }

    pub fn packed_streams(&self) -> PackedStreams {
        self.packer.streams().clone()
    }

    pub fn is_paused(&self) -> bool {
        self.packer.is_paused()
    }

    pub fn has_gathered(&self) -> bool {
        !self.gathered.is_empty()
    }

    pub fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.gathered.drain(..written)),
            }
        }
        // An idle connection keeps no buffer.
        self.gathered = Vec::new();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for GatheredStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, packer, .. } = self.get_mut();
        packer.poll_read(cx, stream, buffer)
    }
}

impl AsyncWrite for GatheredStream {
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
        let socket = self.get_mut();
        let size = slices.iter().map(|slice| slice.len()).sum();
        if size > MAX_JOINED_BYTES || socket.gathered.len() + size > MAX_GATHERED_BYTES {
            ready!(socket.poll_send(cx))?;
        }
        if size > MAX_JOINED_BYTES {
            return Pin::new(&mut socket.stream).poll_write_vectored(cx, slices);
        }
        if socket.gathered.is_empty() {
            socket.gathered.reserve_exact(MAX_GATHERED_BYTES);
        }
        for slice in slices {
            socket.gathered.extend_from_slice(slice);
        }
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_send(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    fn pair() -> (GatheredStream, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        (GatheredStream::to_server(Stream::unix(near)), far)
    }

    #[tokio::test]
    async fn small_writes_wait_for_the_owner_and_leave_together() {
        let (mut buffer, mut far) = pair();
        for frame in ["one ", "two"] {
            buffer.write_all(frame.as_bytes()).await.unwrap();
            buffer.flush().await.unwrap();
        }
        let mut heard = Vec::new();
        tokio::task::yield_now().await;
        assert!(far.read_buf(&mut heard).now_or_never().is_none());
        poll_fn(|cx| buffer.poll_send(cx)).await.unwrap();
        far.read_buf(&mut heard).await.unwrap();
        assert_eq!(heard, b"one two");
    }

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_through_a_full_socket() {
        let (mut buffer, mut far) = pair();
        let sizes = [1, MAX_JOINED_BYTES, 900, MAX_JOINED_BYTES + 1, 7000, 7000, 7000, 7000, 7000];
        let frames: Vec<_> =
            (0..=u8::MAX).zip(sizes.iter().cycle()).map(|(byte, &size)| vec![byte; size]).collect();
        let write = async {
            for frame in &frames {
                buffer.write_all(frame).await.unwrap();
                assert!(buffer.gathered.len() <= MAX_GATHERED_BYTES);
            }
            buffer.shutdown().await.unwrap();
            drop(buffer);
        };
        let mut heard = Vec::new();
        tokio::join!(write, far.read_to_end(&mut heard)).1.unwrap();
        assert!(heard == frames.concat());
    }
}
