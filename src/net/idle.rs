//! Idle connections, which can be evicted when file descriptors run short.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A newer connection is not evicted, since its request is probably on the way.
const DISMISSIBLE_AFTER: Duration = Duration::from_secs(1);

/// Shared by the whole process, like its file descriptors.
static IDLE: Mutex<BTreeMap<IdleKey, Waker>> = Mutex::new(BTreeMap::new());

type IdleKey = (Instant, u64);

pub struct IdleConnection(IdleKey);

impl IdleConnection {
    pub fn since(began: Instant, task: &Waker) -> Self {
        static NUMBER: AtomicU64 = AtomicU64::new(0);
        let key = (began, NUMBER.fetch_add(1, Ordering::Relaxed));
        IDLE.lock().insert(key, task.clone());
        Self(key)
    }

    pub fn is_dismissed(&self) -> bool {
        !IDLE.lock().contains_key(&self.0)
    }
}

impl Drop for IdleConnection {
    fn drop(&mut self) {
        IDLE.lock().remove(&self.0);
    }
}

/// Evicts the connections that have been idle longest, and returns whether there were any.
pub(super) fn dismiss(most: usize, now: Instant) -> bool {
    let mut idle = IDLE.lock();
    let oldest = || {
        let entry = idle.first_entry().filter(|entry| now > entry.key().0 + DISMISSIBLE_AFTER)?;
        entry.remove().wake();
        Some(())
    };
    std::iter::from_fn(oldest).take(most).count() > 0
}
