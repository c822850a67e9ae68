//! Stops reading a multiplexed connection whose readers are behind, when memory has all but run out.
//!
//! Its streams were let in while they held nothing, and a window that was given cannot be taken
//! back. A connection whose readers keep up takes no more memory, and goes on.

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{LazyTimer, Stream};
use crate::memory::{BUDGET, Pressure};

const RECHECK: Duration = Duration::from_millis(20);
/// While a caller is not read, nor is its hang-up, or the credit that would let its streams move.
const LONGEST_FOR_A_CALLER: Duration = Duration::from_secs(10);

pub struct ReadPause {
    /// An upstream has no limit: what it has sent stays held even if it is cut off.
    limit: Option<Duration>,
    since: Option<Instant>,
    /// The readers have not run since the last read, so it is not known whether they keep up.
    has_just_read: bool,
    timer: LazyTimer,
}

impl ReadPause {
    pub fn of_upstream() -> Self {
        Self { limit: None, since: None, has_just_read: false, timer: LazyTimer::new() }
    }

    pub fn of_caller() -> Self {
        Self { limit: Some(LONGEST_FOR_A_CALLER), ..Self::of_upstream() }
    }

    pub fn is_paused(&self) -> bool {
        self.since.is_some()
    }

    pub fn poll_read_piece(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        is_a_reader_behind: impl FnOnce() -> bool,
    ) -> Poll<io::Result<Bytes>> {
        if BUDGET.is_under(Pressure::Critical) {
            ready!(self.poll_turn(cx, is_a_reader_behind()))?;
        }
        self.since = None;
        let read = from.poll_read_piece(cx);
        self.has_just_read = read.is_ready();
        read
    }

    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        is_a_reader_behind: bool,
    ) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.has_just_read) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if !is_a_reader_behind {
            return Poll::Ready(Ok(()));
        }
        let now = Instant::now();
        let since = *self.since.get_or_insert(now);
        if self.limit.is_some_and(|limit| now - since >= limit) {
            let cause = "the container's memory limit is near, and a stream is not being read";
            return Poll::Ready(Err(io::Error::new(ErrorKind::OutOfMemory, cause)));
        }
        let _ = self.timer.poll(cx, Some(now + RECHECK));
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::time::timeout;

    use super::*;

    /// How long a read is held up, and whether it then goes ahead.
    async fn held_up(mut pause: ReadPause, behind_for: Duration) -> (u64, bool) {
        let began = Instant::now();
        let turn = poll_fn(|cx| pause.poll_turn(cx, began.elapsed() < behind_for));
        let outcome = timeout(Duration::from_hours(1), turn).await.unwrap();
        (began.elapsed().as_secs(), outcome.is_ok())
    }

    #[tokio::test(start_paused = true)]
    async fn it_lasts_until_the_readers_catch_up_and_only_a_caller_is_ever_cut_off() {
        let seconds = Duration::from_secs;
        assert_eq!(held_up(ReadPause::of_caller(), seconds(0)).await, (0, true));
        assert_eq!(held_up(ReadPause::of_caller(), seconds(9)).await, (9, true));
        assert_eq!(held_up(ReadPause::of_caller(), seconds(60)).await, (10, false));
        assert_eq!(held_up(ReadPause::of_upstream(), seconds(60)).await, (60, true));
    }
}
