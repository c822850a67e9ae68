//! Keeps all queues together within `events.max_size`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::memory::{BUDGET, Pressure, Reservation, SMALL_BYTES};
use crate::telemetry::METRICS;

#[derive(Default)]
pub struct Memory {
    max: AtomicUsize,
    used: AtomicUsize,
    holders: AtomicUsize,
}

/// One stream's part of it.
pub struct MemoryShare {
    memory: Arc<Memory>,
    reservation: Reservation,
}

impl Memory {
    pub fn set_max(&self, bytes: usize) {
        self.max.store(bytes, Relaxed);
    }

    pub fn tidy(&self) {
        METRICS.event_queue_bytes.set(self.used.load(Relaxed).try_into().unwrap_or(i64::MAX));
    }
}

impl MemoryShare {
    pub fn of(memory: &Arc<Memory>) -> Self {
        Self { memory: Arc::clone(memory), reservation: Reservation::default() }
    }

    pub fn set(&mut self, bytes: usize) {
        let before = self.reservation.bytes();
        self.reservation.resize(bytes);
        if before != bytes {
            self.memory.used.fetch_add(bytes.wrapping_sub(before), Relaxed);
            let change = usize::from(bytes > 0).wrapping_sub(usize::from(before > 0));
            self.memory.holders.fetch_add(change, Relaxed);
        }
    }

    /// What is left under the cap for this stream.
    pub fn most(&self) -> usize {
        self.memory.max.load(Relaxed).saturating_sub(self.of_others())
    }

    /// The most that this stream's ordinary events may take. The last quarter is reserved for
    /// streams within an equal share, so that floods leave room for quiet streams.
    pub fn fair(&self) -> usize {
        if BUDGET.is_under(Pressure::High) {
            return SMALL_BYTES.min(self.most());
        }
        let usual = self.memory.max.load(Relaxed) / 4 * 3;
        let equal_part = usual / self.memory.holders.load(Relaxed).max(1);
        usual.saturating_sub(self.of_others()).max(equal_part).min(self.most())
    }

    fn of_others(&self) -> usize {
        self.memory.used.load(Relaxed).saturating_sub(self.reservation.bytes())
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
