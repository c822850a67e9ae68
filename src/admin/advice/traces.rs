//! Finds lookups that a fact would have answered, by joining sidecars' views of each trace.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::name_of;
use crate::survey::view::{Step, View};

const MAX_DEPTH: usize = 16;
/// The time that a suggested fact lasts, in microseconds.
const TTL: u64 = 10_000_000;

/// By service and pattern.
pub type TraceRepeats = BTreeMap<(String, String), Repeated>;

/// Among the latest calls only.
#[derive(Default)]
pub struct Repeated {
    pub calls: u64,
    pub repeats: u64,
    pub wrong: u64,
    /// For each TTL, those that a cache would not have saved anyway.
    pub beyond_cache: [u64; 4],
    /// The services that facts must be sent to.
    pub send_context: BTreeSet<String>,
}

/// With the name of the sidecar that sent it, and which of that name it is.
type SentStep<'a> = ((&'a str, usize), &'a Step);

pub fn repeats(views: &[View]) -> TraceRepeats {
    // Before this, some sidecar has forgotten its part.
    let forgetful = views.iter().filter(|view| view.has_dropped_steps);
    let since =
        forgetful.filter_map(|view| Some(view.steps.first()?.sent)).max().unwrap_or_default();
    let mut traces: HashMap<u64, Vec<SentStep<'_>>> = HashMap::new();
    for (at, view) in views.iter().enumerate() {
        for step in view.steps.iter().filter(|step| step.sent >= since) {
            traces.entry(step.trace).or_default().push(((name_of(view), at), step));
        }
    }
    let mut all = TraceRepeats::new();
    for trace in traces.values() {
        for &(sender, step) in trace {
            let own = all.entry((step.service.clone(), step.pattern.clone())).or_default();
            own.calls += 1;
            let Some((earlier, way)) = fact_for((sender, step), trace) else { continue };
            own.repeats += 1;
            own.wrong += u64::from(earlier.lookup != step.lookup);
            for (at, count) in own.beyond_cache.iter_mut().enumerate() {
                *count += u64::from(step.hits >> at & 1 == 0);
            }
            own.send_context.extend(way.into_iter().map(str::to_owned));
        }
    }
    all
}

/// A fact travels down, so it must have been learnt here, or by a caller before it made its call.
/// Each comparison of times is within one sidecar, so their clocks need not agree.
fn fact_for<'a>(lookup: SentStep<'a>, trace: &[SentStep<'a>]) -> Option<(&'a Step, Vec<&'a str>)> {
    let (key, _) = lookup.1.lookup?;
    let ((mut sender, mut step), mut way) = (lookup, Vec::new());
    while step.has_scope && way.len() < MAX_DEPTH {
        let before = trace.iter().filter(|(own, other)| {
            *own == sender && other.ended <= step.sent && !std::ptr::eq(*other, step)
        });
        let before = before
            .map(|(_, other)| *other)
            .filter(|other| other.has_scope && other.service == lookup.1.service);
        let is_telling =
            |other: &&Step| other.is_write || other.lookup.is_some_and(|own| own.0 == key);
        if let Some(last) = before.filter(is_telling).max_by_key(|other| other.ended) {
            return (!last.is_write && step.sent - last.ended < TTL).then_some((last, way));
        }
        let calls_here =
            trace.iter().filter(|(own, other)| *own != sender && means(&other.service, sender.0));
        (sender, step) = *calls_here.min_by_key(|(_, other)| other.sent.abs_diff(step.sent))?;
        way.push(step.service.as_str());
    }
    None
}

/// `deals` and `deals.prod.svc` are one service.
fn means(host: &str, name: &str) -> bool {
    let (short, long) = if host.len() < name.len() { (host, name) } else { (name, host) };
    long.strip_prefix(short).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
