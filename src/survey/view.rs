//! What one sidecar has seen, as its admin port gives it.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub const TTL_SECONDS: [u64; 4] = [1, 10, 60, 300];
/// One caller's requests for one path, from which they may be a loop.
pub const LOOP_PER_MINUTE: u64 = 120;

#[derive(Deserialize, Serialize)]
pub struct View {
    pub version: u32,
    pub seconds: u64,
    pub config: Json,
    /// In Kubernetes: the spec of each known Service's policy, or null.
    pub policies: BTreeMap<String, Json>,
    pub shapes: Vec<Shape>,
    /// The latest calls that were part of a trace.
    pub steps: Vec<Step>,
    pub has_dropped_steps: bool,
    pub forwarding: Forwarding,
    pub traffic: Traffic,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Shape {
    pub service: String,
    /// The label of the route in the config that its calls were on, or nothing.
    pub route: String,
    pub pattern: String,
    pub counts: Counts,
    /// A parameter stands for many words, which may as well be different endpoints.
    pub is_guessed: bool,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Counts {
    pub calls: u64,
    /// By `TTL_SECONDS`.
    pub hits: [u64; 4],
    /// Hits whose answer was no longer the service's.
    pub wrong: [u64; 4],
    /// Misses that another caller had just got the same answer to, and the headers that differed.
    pub split: u64,
    pub split_by: BTreeMap<String, u64>,
    /// And those that it had got another answer to.
    pub split_rightly: u64,
    /// Lookups that joined a burst, so not its first.
    pub siblings: u64,
    pub bursts: u64,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Step {
    pub trace: u64,
    pub service: String,
    pub pattern: String,
    /// Digests of its key and its answer, if that could travel.
    pub lookup: Option<(u64, u64)>,
    pub is_write: bool,
    pub has_scope: bool,
    /// A bit for each TTL at which a cache would have had it.
    pub hits: u8,
    /// In microseconds since 1970.
    pub sent: u64,
    pub ended: u64,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Forwarding {
    pub calls: u64,
    pub with_trace: u64,
    pub with_state: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Traffic {
    pub requests: u64,
    /// Requests in the busiest second.
    pub peak: u64,
    pub peak_of_customer: u64,
    pub peak_of_user: u64,
    /// Requests that named a caller, and how many pairs of a caller and a path their minutes had.
    pub named: u64,
    pub pairs: u64,
    pub loops: Vec<Loop>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Loop {
    pub who: String,
    pub is_user: bool,
    pub path: String,
    pub per_minute: u64,
    pub requests: u64,
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        self.calls += other.calls;
        for at in 0..TTL_SECONDS.len() {
            self.hits[at] += other.hits[at];
            self.wrong[at] += other.wrong[at];
        }
        self.split += other.split;
        self.split_rightly += other.split_rightly;
        for (name, count) in &other.split_by {
            *self.split_by.entry(name.clone()).or_default() += count;
        }
        self.siblings += other.siblings;
        self.bursts += other.bursts;
    }
}
