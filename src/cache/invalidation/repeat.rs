//! Outdates a write's answers again later, since it may take effect late.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::{Invalidation, ServiceWrites};
use crate::http::Change;
use crate::route::Extent;

/// What all waiting repeats may take.
pub const MAX_BYTES: usize = 4 << 20;
const TASK_BYTES: usize = 640;
/// For a write of unknown fate, from when that became so.
const AFTER_UNKNOWN: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(5), Duration::from_secs(30)];
const SWEEP_EVERY: Duration = Duration::from_secs(1);

impl Invalidation {
    pub(super) fn repeat(self, is_fate_known: bool) {
        let (now, settle) = (Instant::now(), self.service.settle);
        let mut delays = if is_fate_known { Vec::new() } else { AFTER_UNKNOWN.to_vec() };
        if !settle.is_zero() {
            delays.extend([settle].into_iter().chain(delays.last().map(|last| *last + settle)));
            delays.sort();
        }
        let Some(last) = delays.last() else { return };
        let paths = self.extents.iter().map(|(Extent::Path(own) | Extent::Tree(own))| own.len());
        let named =
            if let Some(Change::Of(named)) = &self.change { size_of_val(&**named) } else { 0 };
        let bytes = (TASK_BYTES + named + paths.sum::<usize>()).try_into().unwrap_or(u32::MAX);
        let Ok(room) =
            Arc::clone(&self.service.cache.room_for_repeats).try_acquire_many_owned(bytes)
        else {
            return self.service.sweep_until(now + *last);
        };
        tokio::spawn(async move {
            for delay in delays {
                sleep_until(now + delay).await;
                self.apply(None);
            }
            drop(room);
        });
    }
}

impl ServiceWrites {
    /// With no room to remember a write, all of its service is outdated until it cannot matter.
    fn sweep_until(self: Arc<Self>, end: Instant) {
        let mut sweeps_until = self.sweeps_until.lock();
        let running = *sweeps_until;
        *sweeps_until = running.max(Some(end));
        drop(sweeps_until);
        if running.is_some() {
            return;
        }
        let (extents, change) = (vec![Extent::Tree(String::new())], Some(Change::Everything));
        let all = Invalidation { service: self, extents, change };
        tokio::spawn(async move {
            loop {
                sleep(SWEEP_EVERY).await;
                let ended = all.service.sweeps_until.lock().take_if(|end| *end <= Instant::now());
                all.apply(None);
                if ended.is_some() {
                    return;
                }
            }
        });
    }
}
