//! Relays bytes both ways, passing on half-closes and resets.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stream;

const SMALL_BUFFER: usize = 2 << 10;
const LARGE_BUFFER: usize = 64 << 10;

pub async fn join(mut left: Stream, mut right: Stream) {
    left.reset_on_drop(true);
    right.reset_on_drop(true);
    if relay(&mut left, &mut right).await.is_ok() {
        left.reset_on_drop(false);
        right.reset_on_drop(false);
    }
}

/// Ends when both sides have closed, or with an error when one has broken.
pub async fn relay(
    left: &mut (impl AsyncRead + AsyncWrite + Unpin),
    right: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    let (mut rightward, mut leftward) = (Pump::new(), Pump::new());
    poll_fn(|cx| {
        let rightward_done = rightward.poll(cx, left, right)?.is_ready();
        let leftward_done = leftward.poll(cx, right, left)?.is_ready();
        if !(rightward_done && leftward_done) {
            return Poll::Pending;
        }
        Poll::Ready(rightward.refusal.take().or(leftward.refusal.take()).map_or(Ok(()), Err))
    })
    .await
}

/// One direction.
pub struct Pump {
    buffer: Box<[u8]>,
    unsent: std::ops::Range<usize>,
    state: PumpState,
    /// A failed write ends only this direction: the peer may have answered before it closed.
    refusal: Option<io::Error>,
}

#[derive(PartialEq, Eq)]
enum PumpState {
    Open,
    InputEnded,
    Done,
}

impl Pump {
    pub fn new() -> Self {
        let buffer = vec![0; SMALL_BUFFER].into();
        Self { buffer, unsent: 0..0, state: PumpState::Open, refusal: None }
    }

    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        while self.state != PumpState::Done {
            if self.state == PumpState::InputEnded {
                // A peer that has already gone needs no notice.
                let _ = ready!(Pin::new(&mut *to).poll_shutdown(cx));
                self.state = PumpState::Done;
            } else if self.unsent.is_empty() {
                ready!(self.poll_fill(cx, from))?;
            } else {
                match ready!(Pin::new(&mut *to).poll_write(cx, &self.buffer[self.unsent.clone()])) {
                    Ok(written @ 1..) => self.unsent.start += written,
                    refused => {
                        self.refusal = refused.err().or(Some(io::ErrorKind::WriteZero.into()));
                        self.state = PumpState::Done;
                    }
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<()>> {
        // Only a connection that fills the small buffer pays for the large one.
        if self.unsent.end == self.buffer.len() && self.buffer.len() < LARGE_BUFFER {
            self.buffer = vec![0; LARGE_BUFFER].into();
        }
        let mut read = ReadBuf::new(&mut self.buffer);
        ready!(Pin::new(from).poll_read(cx, &mut read))?;
        self.unsent = 0..read.filled().len();
        if self.unsent.is_empty() {
            self.state = PumpState::InputEnded;
        }
        Poll::Ready(Ok(()))
    }
}
