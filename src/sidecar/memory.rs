//! Measures how near the container's memory limit is, and reports on the budget.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::time::Instant;

use crate::memory::{BUDGET, Cgroup, OptionalWork, Pressure};
use crate::net::{Connections, evict_idle};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

/// A flood takes memory about this fast, in bytes a millisecond, mostly as the kernel's queues.
const FASTEST_GROWTH: usize = 4 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// What a connection takes before it holds any body, the kernel's part included.
const BYTES_OF_A_CONNECTION: usize = 16 << 10;
const EVICTED_AT_ONCE: usize = 64;

pub struct MemoryWatch {
    cgroup: Arc<Cgroup>,
    /// 0 for none. It is read again and again, since a pod can be resized in place.
    limit: Arc<AtomicUsize>,
    stated_max: Option<usize>,
    /// A thread of its own, so that nothing else that the sidecar does can delay a measurement.
    measuring: Thread,
    skips: [(OptionalWork, Arc<Counter>); OptionalWork::ALL.len()],
}

impl MemoryWatch {
    pub fn start() -> io::Result<Self> {
        let (cgroup, limit) = (Arc::new(Cgroup::of_this_process()), Arc::default());
        let shared = (Arc::clone(&cgroup), Arc::clone(&limit));
        let measuring = thread::Builder::new()
            .name("memory".into())
            .spawn(move || watch(&shared.0, &shared.1))?;
        let skips = OptionalWork::ALL
            .map(|work| (work, METRICS.buffer_skips.series(&[("work", work.name())])));
        Ok(Self { cgroup, limit, stated_max: None, measuring: measuring.thread().clone(), skips })
    }

    pub fn set_max(&mut self, stated: Option<usize>) {
        self.stated_max = stated;
        self.tidy();
    }

    pub fn tidy(&self) {
        let limit = self.cgroup.limit();
        if self.limit.swap(limit.unwrap_or(0), Relaxed) != limit.unwrap_or(0) {
            self.measuring.unpark();
        }
        BUDGET.set_max(self.stated_max, limit);
        for (gauge, bytes) in [
            (&METRICS.buffer_bytes, BUDGET.held()),
            (&METRICS.buffer_max_bytes, BUDGET.max()),
            (&METRICS.memory_limit_bytes, limit.unwrap_or(0)),
        ] {
            gauge.set(bytes.try_into().unwrap_or(i64::MAX));
        }
        for (work, skips) in &self.skips {
            skips.inc_by(BUDGET.take_skipped(*work));
        }
    }
}

fn watch(cgroup: &Cgroup, limit: &AtomicUsize) {
    loop {
        match limit.load(Relaxed) {
            0 => {
                BUDGET.set_pressure(Pressure::Low);
                thread::park();
            }
            limit => thread::park_timeout(measure(cgroup, limit)),
        }
    }
}

/// Says how long to wait before the next measurement.
fn measure(cgroup: &Cgroup, limit: usize) -> Duration {
    static THROTTLE: Throttle = Throttle::new();
    let (in_sockets, in_kernel) = cgroup.in_kernel();
    let used = Cgroup::allocated() + in_sockets + in_kernel;
    let connections = Connections::count_in_process();
    let in_flight =
        BUDGET.held().max(BUDGET.promised()) + in_sockets + connections * BYTES_OF_A_CONNECTION;
    let pressure = Pressure::of(used, in_flight, limit);
    BUDGET.set_pressure(pressure);
    if pressure >= Pressure::High {
        let now = Instant::now();
        evict_idle(EVICTED_AT_ONCE, now);
        if let Some(left_out) = THROTTLE.admit(now) {
            let message = "the container's memory limit is near, so new requests get 503";
            tracing::warn!(used, limit, connections, left_out, "{message}");
        }
    }
    let spare = (limit / 4 * 3).saturating_sub(used);
    Duration::from_millis((spare / FASTEST_GROWTH) as u64).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}
