//! When a batch is sent, and when a lookup need not wait for one at all.

use std::time::Duration;

use tokio::time::Instant;

use crate::http::Digest;

/// tokio rounds a timer up by as much as this, and a wait must not exceed what was configured.
const TIMER_TICK: Duration = Duration::from_millis(1);
/// After this many windows in a row with nobody else in them, a caller stops waiting.
const SEQUENTIAL_AFTER: u8 = 3;

#[derive(Debug, Clone, Copy)]
pub struct BatchLimits {
    pub ids: usize,
    /// The room for ids in the bulk call, of which each takes its length and `overhead`.
    pub bytes: usize,
    pub overhead: usize,
    pub window: Duration,
    pub max_wait: Duration,
}

pub struct BatchWindow {
    limits: BatchLimits,
    ids: Vec<String>,
    bytes: usize,
    lookups: usize,
    opened: Instant,
    last_joined: Instant,
}

impl BatchWindow {
    pub fn new(limits: BatchLimits, now: Instant) -> Self {
        Self { limits, ids: Vec::new(), bytes: 0, lookups: 0, opened: now, last_joined: now }
    }

    pub fn has_room(&self, id: &str) -> bool {
        self.bytes + id.len() + self.limits.overhead <= self.limits.bytes || self.has(id)
    }

    /// Says whether the id was already asked for.
    pub fn add(&mut self, id: &str, now: Instant) -> bool {
        self.lookups += 1;
        self.last_joined = now;
        let is_repeat = self.has(id);
        if !is_repeat {
            self.bytes += id.len() + self.limits.overhead;
            self.ids.push(id.to_owned());
        }
        is_repeat
    }

    pub fn is_full(&self) -> bool {
        self.ids.len() >= self.limits.ids
    }

    /// An app issues a burst over some time, so the batch stays open while lookups keep coming.
    pub fn closes_at(&self) -> Instant {
        let early = |wait: Duration| wait.saturating_sub(TIMER_TICK).max(wait / 2);
        let quiet = if self.lookups > 1 { self.limits.window } else { early(self.limits.window) };
        (self.last_joined + quiet).min(self.opened + early(self.limits.max_wait))
    }

    /// The ids, and how many lookups asked for them.
    pub fn take(&mut self) -> (Vec<String>, usize) {
        (std::mem::take(&mut self.ids), self.lookups)
    }

    fn has(&self, id: &str) -> bool {
        self.ids.iter().any(|own| own == id)
    }
}

/// Which audiences ask one at a time. They share slots, which costs a wait or a call at worst.
pub struct SequentialCallers(Box<[u8; 1024]>);

impl Default for SequentialCallers {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl SequentialCallers {
    pub fn is_sequential(&mut self, group: Digest) -> bool {
        *self.streak(group) >= SEQUENTIAL_AFTER
    }

    pub fn saw_alone(&mut self, group: Digest) {
        let streak = self.streak(group);
        *streak = streak.saturating_add(1);
    }

    pub fn saw_concurrent(&mut self, group: Digest) {
        *self.streak(group) = 0;
    }

    fn streak(&mut self, group: Digest) -> &mut u8 {
        let slot = usize::from(u16::from_le_bytes([group.0[0], group.0[1]])) % self.0.len();
        &mut self.0[slot]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);
    const LIMITS: BatchLimits = BatchLimits {
        ids: 3,
        bytes: 12,
        overhead: 1,
        window: Duration::from_millis(5),
        max_wait: Duration::from_millis(20),
    };

    #[test]
    fn a_lone_lookup_leaves_within_the_window_even_after_the_timer_rounds_up() {
        let now = Instant::now();
        let mut window = BatchWindow::new(LIMITS, now);
        window.add("a", now);
        assert_eq!(window.closes_at() + TIMER_TICK, now + LIMITS.window);
    }

    #[test]
    fn a_burst_holds_the_batch_but_never_past_max_wait() {
        let start = Instant::now();
        let mut window = BatchWindow::new(LIMITS, start);
        window.add("a", start);
        window.add("a", start + 3 * MILLI);
        assert_eq!(window.closes_at(), start + 8 * MILLI);
        window.add("a", start + 18 * MILLI);
        assert_eq!(window.closes_at() + TIMER_TICK, start + LIMITS.max_wait);
    }

    #[test]
    fn repeated_ids_take_no_room() {
        let now = Instant::now();
        let mut window = BatchWindow::new(LIMITS, now);
        assert_eq!(["aaaa", "bbbb", "aaaa"].map(|id| window.add(id, now)), [false, false, true]);
        assert_eq!(["cc", "c", "bbbb"].map(|id| window.has_room(id)), [false, true, true]);
        assert!(!window.is_full());
        window.add("c", now);
        assert!(window.is_full());
    }
}
