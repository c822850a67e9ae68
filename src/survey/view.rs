//! What one sidecar has seen, as its admin port gives it.
//!
//! The command that reads it may be older or newer than the sidecar, so fields are only ever added,
//! with a default.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub use super::latest::{Interval, Latest};
use crate::config::AdvisedPolicy;
use crate::telemetry::UncoveredCaller;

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
    /// Kept from older commands, which take whatever has hits for a plain GET.
    #[serde(default)]
    pub other_shapes: Vec<Shape>,
    /// The latest calls that were part of a trace.
    pub steps: Vec<Step>,
    pub has_dropped_steps: bool,
    /// It was too busy to watch every call.
    #[serde(default)]
    pub has_gaps: bool,
    /// How many CONNECTs each service got.
    #[serde(default)]
    pub tunnels: BTreeMap<String, u64>,
    /// By identity: the callers that an observed `allow` would have refused.
    #[serde(default)]
    pub uncovered: BTreeMap<String, UncoveredCaller>,
    pub advised_policy: Option<AdvisedPolicy>,
    /// Absent from a sidecar of the first release.
    pub present: Option<PresentCalls>,
    #[serde(default)]
    pub dry_runs: Vec<ObservedHits>,
    pub forwarding: Forwarding,
    pub traffic: Traffic,
}

/// Of an observed route: the hits that were compared with the real answer.
#[derive(Deserialize, Serialize)]
pub struct ObservedHits {
    pub service: String,
    pub route: String,
    pub compared: u64,
    pub wrong: u64,
}

/// What the sidecar's figures say of all its calls, watched or not, under the policies that it has.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PresentCalls {
    pub asked: u64,
    pub saved: u64,
    pub would_save: u64,
    pub without_policy: u64,
    /// With a change of mode, so they are of less time than the rest of the view.
    pub has_restarted: bool,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Shape {
    pub service: String,
    /// The label of the route in the config that its calls were on, or nothing.
    pub route: String,
    pub pattern: String,
    #[serde(default)]
    pub kind: CallKind,
    pub counts: Counts,
    /// A parameter stands for many words, which may as well be different endpoints.
    pub is_guessed: bool,
}

#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallKind {
    #[default]
    Http,
    Grpc,
    /// A query, with its name if it has one.
    Graphql(Option<String>),
}

/// What caches would have made of some lookups.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Replay {
    /// By `TTL_SECONDS`.
    pub hits: [u64; 4],
    /// Hits whose answer was no longer the service's.
    pub wrong: [u64; 4],
    /// Answers that differed from the last for their key, with no write to their path in between.
    pub changed: u64,
    /// And those with one.
    pub rewritten: u64,
    /// Answers that were the last for their key again, within an hour.
    pub unchanged: u64,
    /// Of those, the ones with no write to their service in between, as `until_changed` needs.
    pub lasting: u64,
    /// Answers that differed from the last, with no write to their service in between.
    pub unexplained: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Counts {
    pub calls: u64,
    /// Those that a cache could have looked up, and that got a whole answer.
    pub answered: u64,
    /// Of those, the ones whose answer was not to be reused, and the ones that said `no-store`.
    pub unshareable: u64,
    pub no_store: u64,
    #[serde(flatten)]
    pub exact: Replay,
    /// With these cookies left out of the key.
    pub lean: Replay,
    pub analytics: BTreeSet<String>,
    /// Misses that another caller had just got the same answer to, and the headers that differed.
    pub split: u64,
    pub split_by: BTreeMap<String, u64>,
    /// And those that it had got another answer to.
    pub split_rightly: u64,
    /// Lookups that joined a burst, so not its first.
    pub siblings: u64,
    /// For each TTL, those that would have missed, like an earlier one of their burst.
    pub siblings_beyond_cache: [u64; 4],
    pub bursts: u64,
    pub latest: Latest,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Step {
    pub trace: u64,
    pub service: String,
    pub pattern: String,
    /// Digests of its key and its answer, if that could travel.
    pub lookup: Option<(u64, u64)>,
    /// A digest of the key without its headers, and `name=digest` for each of those.
    pub resource: u64,
    pub parts: String,
    /// The size of the answer's body, and about what compression leaves of it.
    pub bytes: usize,
    pub packed_bytes: usize,
    /// By its method and route, though it may be a GraphQL query.
    pub is_write: bool,
    pub is_query: bool,
    pub follows_write: bool,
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

impl Shape {
    pub fn is_plain(&self) -> bool {
        self.kind == CallKind::Http && !self.is_post()
    }

    pub fn path(&self) -> &str {
        self.pattern.split_once(' ').unwrap_or_default().1
    }

    pub fn is_post(&self) -> bool {
        self.pattern.starts_with("POST ")
    }
}

impl AddAssign<&Self> for Replay {
    fn add_assign(&mut self, other: &Self) {
        for at in 0..TTL_SECONDS.len() {
            self.hits[at] += other.hits[at];
            self.wrong[at] += other.wrong[at];
        }
        self.changed += other.changed;
        self.rewritten += other.rewritten;
        self.unchanged += other.unchanged;
        self.lasting += other.lasting;
        self.unexplained += other.unexplained;
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        self.calls += other.calls;
        self.answered += other.answered;
        self.unshareable += other.unshareable;
        self.no_store += other.no_store;
        self.exact += &other.exact;
        self.lean += &other.lean;
        self.analytics.extend(other.analytics.iter().cloned());
        for at in 0..TTL_SECONDS.len() {
            self.siblings_beyond_cache[at] += other.siblings_beyond_cache[at];
        }
        self.split += other.split;
        self.split_rightly += other.split_rightly;
        for (name, count) in &other.split_by {
            *self.split_by.entry(name.clone()).or_default() += count;
        }
        self.siblings += other.siblings;
        self.bursts += other.bursts;
        self.latest.extend(&other.latest);
    }
}
