//! Logs go to standard error: readable on a terminal, JSON elsewhere.

use std::io::{self, IsTerminal};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::malformed::{self, MalformedRequests};
use super::spool;
pub use super::spool::flush;

pub fn init() -> io::Result<()> {
    spool::start()?;
    let levels =
        Targets::new().with_default(Level::INFO).with_target(malformed::TARGET, Level::DEBUG);
    let logger = tracing_subscriber::registry().with(levels).with(MalformedRequests);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| spool::SpoolWriter)
        .with_target(false)
        .log_internal_errors(false);
    // Fails only when a logger is already set, and then that one serves.
    let _ = if io::stderr().is_terminal() {
        logger.with(lines.with_ansi(wants_colour())).try_init()
    } else {
        let lines = lines.json().flatten_event(true).with_current_span(false).with_span_list(false);
        logger.with(lines).try_init()
    };
    Ok(())
}

pub fn wants_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Keeps an event that comes with every request from flooding the log.
pub struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(5);

    pub const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// If the event is to be logged, how many like it were left out since the last.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let (last, left_out) = &mut *self.0.lock();
        if last.is_some_and(|last| now < last + Self::INTERVAL) {
            *left_out += 1;
            return None;
        }
        *last = Some(now);
        Some(std::mem::take(left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeating_event_is_counted_between_lines() {
        let (throttle, start) = (Throttle::new(), Instant::now());
        let at = |seconds| throttle.admit(start + Duration::from_secs(seconds));
        assert_eq!([at(0), at(1), at(4), at(5), at(10)], [Some(0), None, None, Some(2), Some(0)]);
    }
}
