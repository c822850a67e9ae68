//! How long the server waits for a caller.

use std::time::Duration;

use tokio::time::Instant;

use crate::net::DrainPhase;

/// Longer than load balancers keep a connection, so that they close first and nothing is lost.
pub const IDLE: Duration = Duration::from_mins(65);
/// In a drain, a caller that sent data this recently may be about to send again.
pub const IDLE_WHEN_CLOSING: Duration = Duration::from_millis(500);
/// After this long, an idle connection frees its buffers and may be evicted.
pub const PARK_AFTER: Duration = Duration::from_secs(2);
/// For the few bytes that show a caller's protocol.
pub const FIRST_BYTES: Duration = Duration::from_secs(1);
/// For a refusal to be written.
pub const WRITE_REFUSAL: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle {
        since: Instant,
    },
    ReceivingHead {
        until: Option<Instant>,
    },
    /// A request is being served, for as long as that takes.
    Busy,
}

impl Activity {
    pub fn deadline(self, phase: DrainPhase) -> Option<Instant> {
        match self {
            Self::Idle { since } if phase >= DrainPhase::Closing => Some(since + IDLE_WHEN_CLOSING),
            Self::Idle { since } => Some(since + IDLE),
            Self::ReceivingHead { until } => until,
            Self::Busy => None,
        }
    }
}
