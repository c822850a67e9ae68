//! Makes the run a long one, and watches its memory.

use std::time::Duration;

use super::apps::Ledger;
use super::system::System;

pub const CALLERS: u64 = 96;
const TIME: Duration = Duration::from_mins(30);
/// Answers that were checked against their tags, by a caller or by an app.
const ANSWERS: u64 = 20_000_000;
const SAMPLE_EVERY: usize = 10;

/// A sample holds each lasting sidecar's memory.
#[derive(Default)]
pub struct Soak(Vec<Vec<u64>>);

impl Soak {
    /// Says whether it has been long enough.
    pub async fn observe(&mut self, elapsed: Duration, system: &System, ledger: &Ledger) -> bool {
        let answers = ledger.count_of("checked");
        if elapsed.as_secs() >= (self.0.len() * SAMPLE_EVERY) as u64 {
            let memory = system.memory().await;
            println!("{} s: {answers} answers, {memory:?} KiB", elapsed.as_secs());
            self.0.push(memory);
        }
        elapsed > TIME && answers > ANSWERS
    }

    /// The first third is for warming up.
    pub fn assert_flat(&self) {
        let thirds: Vec<_> = self.0.rchunks(self.0.len() / 3).collect();
        for sidecar in 0..self.0[0].len() {
            let [last, middle] = [thirds[0], thirds[1]].map(|third| {
                let mut samples: Vec<_> = third.iter().map(|sample| sample[sidecar]).collect();
                samples.sort_unstable();
                samples[samples.len() / 2]
            });
            println!("sidecar {sidecar}: a median of {middle} KiB, and then {last} KiB");
            assert!(last < middle + middle / 20);
        }
    }
}
