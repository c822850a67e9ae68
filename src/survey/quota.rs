//! Caps what the survey may cost a sidecar that enforces.
//!
//! It watches the first calls of each minute. A run of calls shows what repeats, where a sample of
//! the same size would not.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const CALLS: u64 = 10_000;
/// So many bytes of a body count as one more call.
const BYTES_A_CALL: usize = 1024;
/// In microseconds, as all times here.
const PERIOD: u64 = 60_000_000;

#[derive(Default)]
pub struct WatchQuota {
    calls: AtomicU64,
    period_ends: AtomicU64,
    resumed: AtomicU64,
}

impl WatchQuota {
    /// Once the quota is spent this only reads, so workers do not contend.
    pub fn admit(&self, now: u64) -> bool {
        if now >= self.period_ends.load(Relaxed) {
            self.period_ends.store(now + PERIOD, Relaxed);
            if self.calls.swap(0, Relaxed) >= CALLS {
                self.resumed.store(now, Relaxed);
            }
        }
        self.calls.load(Relaxed) < CALLS && self.calls.fetch_add(1, Relaxed) < CALLS
    }

    pub fn charge(&self, bytes: usize) {
        self.calls.fetch_add((bytes / BYTES_A_CALL) as u64, Relaxed);
    }

    /// When the last gap ended, or 0.
    pub fn resumed(&self) -> u64 {
        self.resumed.load(Relaxed)
    }

    pub fn was_spent(&self) -> bool {
        self.resumed() > 0 || self.calls.load(Relaxed) >= CALLS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_minute_only_the_first_calls_are_watched() {
        let quota = WatchQuota::default();
        let admitted = |now| (0..CALLS + 5).map(|_| u64::from(quota.admit(now))).sum::<u64>();
        assert!(!quota.was_spent());
        assert_eq!([1, PERIOD, PERIOD + 1].map(admitted), [CALLS, 0, CALLS]);
        assert_eq!(quota.resumed(), PERIOD + 1);
    }

    #[test]
    fn large_bodies_spend_it_sooner() {
        let quota = WatchQuota::default();
        let admitted = (0..100).filter(|_| quota.admit(1)).inspect(|_| quota.charge(1 << 20));
        assert_eq!(admitted.count(), 10);
    }
}
