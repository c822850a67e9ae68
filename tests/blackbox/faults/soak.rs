//! Makes the run a long one, and watches its memory.

use std::time::Duration;

use super::ledger::Ledger;
use super::system::{PODS, System};

pub const CALLERS: (u64, Duration) = (24, Duration::from_millis(150));
const SAMPLE_EVERY: usize = 10;

pub struct Soak {
    time: Duration,
    /// A sample holds each lasting sidecar's memory.
    samples: Vec<Vec<u64>>,
}

impl Soak {
    pub fn of_minutes(minutes: u64) -> Self {
        Self { time: Duration::from_mins(minutes), samples: Vec::new() }
    }

    /// Says whether it has been long enough.
    pub async fn observe(&mut self, elapsed: Duration, system: &System, ledger: &Ledger) -> bool {
        if elapsed.as_secs() >= (self.samples.len() * SAMPLE_EVERY) as u64 {
            let (calls, memory) = (ledger.count_of("inside calls: made"), system.memory().await);
            println!("{} s: {calls} inside calls, {memory:?} KiB", elapsed.as_secs());
            self.samples.push(memory);
        }
        elapsed > self.time
    }

    /// The first third is for warming up.
    pub fn assert_flat(&self, system: &System) {
        let peaks = system.around.cgroups.iter().map(|cgroup| cgroup.peak() >> 20);
        println!("the cgroups' peaks in MiB: {:?}", PODS.iter().zip(peaks).collect::<Vec<_>>());
        let thirds: Vec<_> = self.samples.rchunks(self.samples.len() / 3).collect();
        let medians = |sidecar| {
            [thirds[1], thirds[0]].map(|third| {
                let mut samples: Vec<u64> =
                    third.iter().map(|sample: &Vec<u64>| sample[sidecar]).collect();
                samples.sort_unstable();
                samples[samples.len() / 2]
            })
        };
        let all: Vec<_> = (0..system.lasting).map(medians).collect();
        println!("medians in KiB, of the second third and the last: {all:?}");
        assert!(all.iter().all(|[middle, last]| *last < middle + middle / 20));
    }
}
