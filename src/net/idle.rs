//! Idle connections, which can be evicted when file descriptors or memory run short.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A newer connection is not evicted, since its request is probably on the way.
const DISMISSIBLE_AFTER: Duration = Duration::from_secs(1);

/// Shared by the whole process, like its file descriptors.
static IDLE: Mutex<IdleList> =
    Mutex::new(IdleList { waiting: BTreeMap::new(), closing: 0, unclaimed: 0 });

struct IdleList {
    waiting: BTreeMap<IdleKey, Waker>,
    /// Dismissed, and not yet closed by their tasks.
    closing: usize,
    /// Of those, the ones whose place no newcomer has been given.
    unclaimed: usize,
}

type IdleKey = (Instant, u64);

pub struct IdleConnection(IdleKey);

impl IdleConnection {
    pub fn since(began: Instant, task: &Waker) -> Self {
        static NUMBER: AtomicU64 = AtomicU64::new(0);
        let key = (began, NUMBER.fetch_add(1, Ordering::Relaxed));
        IDLE.lock().waiting.insert(key, task.clone());
        Self(key)
    }

    pub fn is_dismissed(&self) -> bool {
        !IDLE.lock().waiting.contains_key(&self.0)
    }
}

impl Drop for IdleConnection {
    fn drop(&mut self) {
        let idle = &mut *IDLE.lock();
        if idle.waiting.remove(&self.0).is_none() {
            idle.closing -= 1;
            idle.unclaimed = idle.unclaimed.min(idle.closing);
        }
    }
}

/// Finds a place for one newcomer, and returns whether there was one. It evicts those that have been
/// idle longest, unless an earlier eviction has left a place: a burst must not evict them all.
pub(super) fn make_room(at_once: usize, now: Instant) -> bool {
    let idle = &mut *IDLE.lock();
    if idle.unclaimed == 0 {
        idle.unclaimed = idle.evict(at_once, now);
    }
    idle.unclaimed.checked_sub(1).map(|left| idle.unclaimed = left).is_some()
}

/// Evicts those that have been idle longest, to get their memory back.
pub fn evict_idle(most: usize, now: Instant) {
    IDLE.lock().evict(most, now);
}

impl IdleList {
    fn evict(&mut self, most: usize, now: Instant) -> usize {
        let oldest = || {
            let entry = self.waiting.first_entry();
            entry.filter(|entry| now > entry.key().0 + DISMISSIBLE_AFTER)?.remove().wake();
            Some(())
        };
        let count = std::iter::from_fn(oldest).take(most).count();
        self.closing += count;
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_newcomers_evicts_only_as_many_as_it_needs() {
        // Older than any other test's.
        let began = Instant::now() - 2 * DISMISSIBLE_AFTER;
        let idle: Vec<_> = (0..64).map(|_| IdleConnection::since(began, Waker::noop())).collect();
        assert!((0..20).all(|_| make_room(16, began + 3 * DISMISSIBLE_AFTER / 2)));
        assert_eq!(idle.iter().position(|one| !one.is_dismissed()), Some(32));
    }
}
