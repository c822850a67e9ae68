//! What really happened: every write and every fault. Answers and failures are judged by it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::disturb::{POD_FAULTS, REDIS_FAULTS};
use super::server::BAD_ANSWERS;

pub const LASTED: &str = "seen: an answer that outlasted its ttl";
/// A request may still join a shared fetch whose failure has not reached the sidecar yet.
const AFTERMATH: Duration = Duration::from_secs(1);
/// A system that refused everything, or saved nothing, would break no promise either.
const MUST_BE_SEEN: [&str; 16] = [
    LASTED,
    "seen: a bulk call",
    "seen: a shared answer of users",
    "seen: a shared answer of customers",
    "seen: a shared answer of deals",
    "seen: a shared answer of catalog",
    "seen: a shared answer of graph",
    "seen: a canary's answer",
    "seen: a request that read its own write",
    "seen: a whole gRPC stream",
    "seen: a whole SSE stream",
    "seen: a whole WebSocket",
    "seen: a forged token refused",
    "seen: an attack refused",
    "seen: a silent connection closed",
    "outside requests: failed in a fault",
];

pub struct Ledger {
    began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    counts: BTreeMap<String, u64>,
    violations: Vec<String>,
    arrived: HashSet<(&'static str, u64)>,
    /// For a service and a customer: when each write was answered. Their number is its version.
    writes: HashMap<(String, u8), Vec<Option<Duration>>>,
    outages: Vec<Outage>,
    /// The latest faults of any kind, for the message of a violation.
    history: Vec<String>,
    stalest: Duration,
}

/// A time in which requests that depend on `subject` may fail.
struct Outage {
    subject: String,
    began: Duration,
    ended: Option<Duration>,
}

/// Notes the time of its drop.
pub struct Ending(Arc<Ledger>, Box<Note>);

type Note = dyn Fn(&mut State, Duration) + Send + Sync;

impl Drop for Ending {
    fn drop(&mut self) {
        (self.1)(&mut self.0.state.lock(), self.0.now());
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self { began: Instant::now(), state: Mutex::default() }
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn count(&self, what: &str) {
        *self.state.lock().counts.entry(what.to_owned()).or_default() += 1;
    }

    pub fn count_of(&self, what: &str) -> u64 {
        self.state.lock().counts.get(what).copied().unwrap_or_default()
    }

    pub fn note_fault(&self, fault: &str, place: &str) {
        self.count(&format!("fault: {fault}"));
        self.state.lock().history.push(format!("{:.1?} {fault} ({place})", self.now()));
    }

    pub fn demand(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds && self.state.lock().violations.len() < 10 {
            let (what, mut state) = (otherwise(), self.state.lock());
            let lately = &state.history[state.history.len().saturating_sub(5)..];
            let violation = format!("{:.1?} {what}, after {lately:?}", self.now());
            state.violations.push(violation);
        }
    }

    pub fn has_violations(&self) -> bool {
        !self.state.lock().violations.is_empty()
    }

    pub fn violations(&self) -> Vec<String> {
        self.state.lock().violations.clone()
    }

    pub fn note_write(&self, service: &'static str, request: u64) {
        let is_first = self.state.lock().arrived.insert((service, request));
        self.demand(is_first, || format!("{service} got the write {request} twice"));
        self.count("writes that arrived");
    }

    /// The write counts as answered once the result is dropped.
    pub fn commit(self: &Arc<Self>, service: &str, customer: u8) -> Ending {
        let key = (service.to_owned(), customer);
        let mut state = self.state.lock();
        let writes = state.writes.entry(key.clone()).or_default();
        let at = writes.len();
        writes.push(None);
        let end = move |state: &mut State, now| state.writes.get_mut(&key).unwrap()[at] = Some(now);
        Ending(Arc::clone(self), Box::new(end))
    }

    pub fn version(&self, service: &str, customer: u8) -> usize {
        self.state.lock().writes.get(&(service.to_owned(), customer)).map_or(0, Vec::len)
    }

    /// For how long `version` had been outdated when it was `asked` for.
    pub fn staleness(&self, key: &(String, u8), version: usize, asked: Duration) -> Duration {
        let mut state = self.state.lock();
        let missed = state.writes.get(key).and_then(|all| all[version..].iter().flatten().min());
        let staleness = missed.map_or(Duration::ZERO, |answered| asked.saturating_sub(*answered));
        state.stalest = state.stalest.max(staleness);
        staleness
    }

    /// Until the result is dropped, requests that depend on `subject` may fail.
    pub fn outage(self: &Arc<Self>, subject: &str) -> Ending {
        let mut state = self.state.lock();
        let at = state.outages.len();
        state.outages.push(Outage { subject: subject.to_owned(), began: self.now(), ended: None });
        Ending(Arc::clone(self), Box::new(move |state, now| state.outages[at].ended = Some(now)))
    }

    /// An outside request that began at `asked` has just ended.
    pub fn note_outcome(&self, asked: Duration, needs: &[&str], outcome: Result<(), String>) {
        let is_excused = self.state.lock().outages.iter().rev().take(64).any(|outage| {
            needs.contains(&&*outage.subject)
                && outage.ended.is_none_or(|at| at + AFTERMATH > asked)
        });
        self.count(match (&outcome, is_excused) {
            (Ok(()), false) => "outside requests: answered, with no fault to excuse a failure",
            (Ok(()), true) => "outside requests: answered in a fault",
            (Err(_), true) => "outside requests: failed in a fault",
            (Err(_), false) => "outside requests: failed with no fault to excuse it",
        });
        if let Err(cause) = outcome {
            self.demand(is_excused, || format!("no fault excuses this, from {asked:.1?}: {cause}"));
        }
    }

    pub fn unseen(&self) -> Vec<String> {
        let faults = POD_FAULTS.iter().map(|fault| format!("fault: {fault:?}"));
        let others = REDIS_FAULTS.iter().chain(&BAD_ANSWERS).map(|name| format!("fault: {name}"));
        let all = faults.chain(others).chain(MUST_BE_SEEN.map(str::to_owned));
        all.filter(|what| self.count_of(what) == 0).collect()
    }

    pub fn summary(&self) -> String {
        let (state, now) = (self.state.lock(), self.now());
        let lengths = state.outages.iter().map(|own| own.ended.unwrap_or(now).abs_diff(own.began));
        let mut text = format!(
            "{now:.0?}, with outages of {:.0?} in all; the stalest answer was outdated for {:.2?}\n",
            lengths.sum::<Duration>(),
            state.stalest,
        );
        state.counts.iter().for_each(|(what, count)| writeln!(text, "{count:>10} {what}").unwrap());
        text
    }
}
