//! Spends CPU, and counts what the services and their sidecars have spent.

use std::hint::black_box;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::child::Sidecar;
use super::client::DemoClient;
use super::load::{fetch, request};

/// Computes until this thread has had that much of a core, however busy the machine is.
pub fn spend(cost: Duration) {
    let end = read(ClockId::ThreadCPUTime) + cost;
    while read(ClockId::ThreadCPUTime) < end {
        black_box(blake3::hash(black_box(&[0; 1024])));
    }
}

/// In seconds, so far. The services are this process's other threads: this one is the load.
pub async fn of_system(sidecars: &[Sidecar]) -> Option<f64> {
    let services = read(ClockId::ProcessCPUTime).saturating_sub(read(ClockId::ThreadCPUTime));
    let (client, mut seconds) = (DemoClient::default(), services.as_secs_f64());
    for sidecar in sidecars {
        let page =
            fetch(&client, sidecar.admin, request("/metrics", "")).await.ok()?.into_ok().ok()?;
        let own = page.lines().find_map(|line| line.strip_prefix("process_cpu_seconds_total "))?;
        seconds += own.parse::<f64>().ok()?;
    }
    Some(seconds)
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}
