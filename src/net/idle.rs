//! The connections that wait for a request, and so can make way when files run short.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Until then, a caller that has just connected is about to speak.
const DISMISSIBLE_AFTER: Duration = Duration::from_secs(1);

/// Of the whole process, as its files are.
static RESTING: Mutex<BTreeMap<IdleKey, Waker>> = Mutex::new(BTreeMap::new());

type IdleKey = (Instant, u64);

pub struct IdleConnection(IdleKey);

impl IdleConnection {
    pub fn since(began: Instant, task: &Waker) -> Self {
        static NUMBER: AtomicU64 = AtomicU64::new(0);
        let key = (began, NUMBER.fetch_add(1, Ordering::Relaxed));
        RESTING.lock().insert(key, task.clone());
        Self(key)
    }

    pub fn is_dismissed(&self) -> bool {
        !RESTING.lock().contains_key(&self.0)
    }
}

impl Drop for IdleConnection {
    fn drop(&mut self) {
        RESTING.lock().remove(&self.0);
    }
}

/// Ends those that have been silent for longest, and says whether there was one.
pub(super) fn dismiss(most: usize, now: Instant) -> bool {
    let mut resting = RESTING.lock();
    let oldest = || {
        let entry =
            resting.first_entry().filter(|entry| now > entry.key().0 + DISMISSIBLE_AFTER)?;
        entry.remove().wake();
        Some(())
    };
    std::iter::from_fn(oldest).take(most).count() > 0
}
