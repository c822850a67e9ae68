//! Counts the bytes that are held, and says how many more a request may take.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use super::Pressure;

/// A body of this size costs no more to keep than to pass on, so nothing is skipped for it.
pub const SMALL_BYTES: usize = 16 << 10;
const DEFAULT_MAX_BYTES: usize = 64 << 20;

/// Shared by the whole process, like its memory.
pub static BUDGET: BufferBudget = BufferBudget::new();

pub struct BufferBudget {
    max: AtomicUsize,
    held: AtomicUsize,
    promised: AtomicUsize,
    pressure: AtomicU8,
    skipped: [AtomicU64; OptionalWork::ALL.len()],
}

/// What a request can do without. The names are a public interface.
#[derive(Debug, Clone, Copy)]
pub enum OptionalWork {
    /// Keeping an answer, for the cache or as a fact.
    Store,
    /// Reading a body for its key or its status.
    Inspect,
    Batch,
    /// Holding an upload back until its size is known.
    Hold,
}

/// Bytes that are held, until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

/// A window: bytes that a peer may send unasked, until this is dropped.
#[derive(Debug, Default)]
pub struct Promise(usize);

impl OptionalWork {
    pub const ALL: [Self; 4] = [Self::Store, Self::Inspect, Self::Batch, Self::Hold];

    pub fn name(self) -> &'static str {
        ["store", "inspect", "batch", "hold"][self as usize]
    }
}

impl BufferBudget {
    const fn new() -> Self {
        Self {
            max: AtomicUsize::new(DEFAULT_MAX_BYTES),
            held: AtomicUsize::new(0),
            promised: AtomicUsize::new(0),
            pressure: AtomicU8::new(Pressure::Low as u8),
            skipped: [const { AtomicU64::new(0) }; OptionalWork::ALL.len()],
        }
    }

    pub fn set_max(&self, stated: Option<usize>, container_limit: Option<usize>) {
        let default = DEFAULT_MAX_BYTES.max(container_limit.unwrap_or(0) / 4);
        self.max.store(stated.unwrap_or(default), Relaxed);
    }

    pub fn max(&self) -> usize {
        self.max.load(Relaxed)
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub fn promised(&self) -> usize {
        self.promised.load(Relaxed)
    }

    pub fn set_pressure(&self, pressure: Pressure) {
        self.pressure.store(pressure as u8, Relaxed);
    }

    pub fn is_under(&self, pressure: Pressure) -> bool {
        self.pressure.load(Relaxed) >= pressure as u8
    }

    /// How often the work was skipped since the last call.
    pub fn take_skipped(&self, work: OptionalWork) -> u64 {
        self.skipped[work as usize].swap(0, Relaxed)
    }

    /// How many sixteenths of the budget `bytes` are. Under pressure it is full, whatever is held.
    fn sixteenths(&self, bytes: usize) -> usize {
        if self.is_under(Pressure::High) { 16 } else { bytes / (self.max() / 16).max(1) }
    }

    /// What the asker holds does not count, so that one answer may be as large as its config allows.
    fn has_room_for(&self, work: OptionalWork, own: usize) -> bool {
        let has_room = self.sixteenths(self.held().saturating_sub(own)) < 6;
        if !has_room {
            self.skipped[work as usize].fetch_add(1, Relaxed);
        }
        has_room
    }

    fn read_size(&self) -> usize {
        match self.sixteenths(self.held()) {
            0 => 256 << 10,
            1..3 => 64 << 10,
            3..16 => SMALL_BYTES,
            _ => 4 << 10,
        }
    }

    fn window_size(&self) -> usize {
        match self.sixteenths(self.held().max(self.promised())) {
            ..5 => 256 << 10,
            5..8 => 64 << 10,
            _ => SMALL_BYTES,
        }
    }
}

/// Counts the work as skipped if there is none.
pub fn has_room_for(work: OptionalWork) -> bool {
    BUDGET.has_room_for(work, 0)
}

/// The most to take from a socket at once, since that much may then wait for a slow reader.
pub fn read_size() -> usize {
    BUDGET.read_size()
}

/// The window to give a new stream.
pub fn window_size() -> usize {
    BUDGET.window_size()
}

impl Reservation {
    pub fn of(bytes: usize) -> Self {
        let mut reservation = Self(0);
        reservation.resize(bytes);
        reservation
    }

    pub fn bytes(&self) -> usize {
        self.0
    }

    pub fn resize(&mut self, bytes: usize) {
        adjust(&BUDGET.held, &mut self.0, bytes);
    }

    /// By others, so that one body may be as large as its config allows.
    pub fn is_budget_spent(&self) -> bool {
        BUDGET.held().saturating_sub(self.0) >= BUDGET.max() || BUDGET.is_under(Pressure::Critical)
    }

    /// Counts the work as skipped if it may not.
    pub fn may_grow(&self, work: OptionalWork) -> bool {
        BUDGET.has_room_for(work, self.0)
    }
}

impl Promise {
    pub fn of(bytes: usize) -> Self {
        let mut promise = Self(0);
        promise.resize(bytes);
        promise
    }

    pub fn resize(&mut self, bytes: usize) {
        adjust(&BUDGET.promised, &mut self.0, bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.resize(0);
    }
}

fn adjust(total: &AtomicUsize, own: &mut usize, bytes: usize) {
    if *own != bytes {
        total.fetch_add(bytes.wrapping_sub(std::mem::replace(own, bytes)), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn holding(bytes: usize) -> BufferBudget {
        BufferBudget { held: bytes.into(), ..BufferBudget::new() }
    }

    #[test]
    fn reads_and_windows_shrink_as_it_fills() {
        let sizes = [0, 4, 12, 20, 32, 64].map(|held| holding(held * MIB));
        assert_eq!(sizes.each_ref().map(|own| own.read_size() >> 10), [256, 64, 16, 16, 16, 4]);
        assert_eq!(sizes.map(|own| own.window_size() >> 10), [256, 256, 256, 64, 16, 16]);
    }

    #[test]
    fn optional_work_is_skipped_when_others_hold_too_much_or_the_container_is_nearly_full() {
        let budget = holding(32 * MIB);
        assert!(budget.has_room_for(OptionalWork::Store, 9 * MIB));
        assert!(!budget.has_room_for(OptionalWork::Store, 8 * MIB));
        budget.set_pressure(Pressure::High);
        assert!(!budget.has_room_for(OptionalWork::Store, 32 * MIB));
        assert_eq!(OptionalWork::ALL.map(|work| budget.take_skipped(work)), [2, 0, 0, 0]);
    }

    #[test]
    fn the_default_is_a_quarter_of_a_large_container() {
        let max = |stated, limit| {
            let budget = BufferBudget::new();
            budget.set_max(stated, limit);
            budget.max() / MIB
        };
        assert_eq!(
            [None, Some(128 * MIB), Some(1024 * MIB)].map(|of| max(None, of)),
            [64, 64, 256]
        );
        assert_eq!(max(Some(8 * MIB), Some(1024 * MIB)), 8);
    }
}
