//! Spreads the closing of streams over a drain, so that clients do not all reconnect at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

#[derive(Default)]
pub struct Departures {
    schedule: watch::Sender<Option<DepartureSchedule>>,
    called: AtomicU32,
}

#[derive(Debug, Clone, Copy)]
struct DepartureSchedule {
    start: Instant,
    spread: Duration,
    streams: u32,
}

impl Departures {
    /// Only the first call counts.
    pub fn begin(&self, spread: Duration, now: Instant) {
        if self.schedule.borrow().is_none() {
            let streams = self.schedule.receiver_count().try_into().unwrap_or(u32::MAX);
            self.schedule.send_replace(Some(DepartureSchedule { start: now, spread, streams }));
        }
    }

    /// Registers a stream, and returns when it should close.
    pub fn turn(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (this, mut schedule) = (Arc::clone(self), self.schedule.subscribe());
        async move {
            let schedule = schedule.wait_for(Option::is_some).await.ok().and_then(|set| *set);
            if let Some(schedule) = schedule {
                sleep_until(schedule.moment(this.called.fetch_add(1, Ordering::Relaxed))).await;
            }
        }
    }
}

impl DepartureSchedule {
    /// A stream that opened after the start goes last.
    fn moment(self, position: u32) -> Instant {
        self.start + self.spread / self.streams.max(1) * position.min(self.streams)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn streams_leave_evenly_over_the_spread() {
        let (departures, start) = (Arc::new(Departures::default()), Instant::now());
        let turns = [(); 4].map(|()| departures.turn());
        departures.begin(Duration::from_secs(8), start);
        let left = turns.map(async |turn| {
            turn.await;
            start.elapsed().as_secs()
        });
        assert_eq!(futures_util::future::join_all(left).await, [0, 2, 4, 6]);
    }
}
