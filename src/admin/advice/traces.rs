//! Joins sidecars' views of each trace, to find the lookups that a fact would have answered, and
//! those that a write would have kept from the cache.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::confirmed::Effect;
use super::words::share;
use super::{Advice, name_of};
use crate::config::{Context, Size};
use crate::http::reuse::MAX_FACT_BYTES;
use crate::survey::view::Step;

const MAX_DEPTH: usize = 16;
/// The time that a suggested fact lasts, in microseconds.
const TTL: u64 = 10_000_000;
/// About what a fact takes besides its answer's body.
const FACT_OVERHEAD: usize = 400;
const MAX_WRITERS: usize = 3;

/// By service and pattern.
pub type TraceFindings = BTreeMap<(String, String), InTraces>;

/// Among the latest calls only.
#[derive(Default)]
pub struct InTraces {
    pub calls: u64,
    pub repeats: u64,
    pub wrong: u64,
    /// For each TTL, those that a cache would not have saved anyway.
    pub beyond_cache: [u64; 4],
    /// The services that facts must be sent to.
    pub send_context: BTreeSet<String>,
    /// Repeats of a POST that is not known to be a read.
    pub repeats_if_read: u64,
    /// Repeats whose answer cannot travel, and its most bytes, plain and compressed.
    pub too_large: u64,
    pub largest: (usize, usize),
    /// Repeats but for some headers.
    pub split: u64,
    pub split_by: BTreeMap<String, u64>,
    /// Calls that would skip the cache, and the writes that make them.
    pub after_write: u64,
    pub writers: BTreeSet<String>,
}

/// With the name of the sidecar that sent it, and which of that name it is.
type SentStep<'a> = ((&'a str, usize), &'a Step);

struct Trace<'a> {
    steps: Vec<SentStep<'a>>,
    /// The services and patterns of the POSTs that are known to be reads.
    reads: &'a HashSet<(&'a str, &'a str)>,
}

pub fn findings(advice: &Advice) -> TraceFindings {
    let confirmed = advice.shapes.iter().filter(|own| advice.effect(own) == Effect::ConfirmedRead);
    let reads = &confirmed.map(|own| (own.service.as_str(), own.pattern.as_str())).collect();
    // Before this, some sidecar has forgotten its part.
    let forgetful = advice.views.iter().filter(|view| view.has_dropped_steps);
    let since =
        forgetful.filter_map(|view| Some(view.steps.first()?.sent)).max().unwrap_or_default();
    let mut traces: HashMap<u64, Trace<'_>> = HashMap::new();
    for (at, view) in advice.views.iter().enumerate() {
        for step in view.steps.iter().filter(|step| step.sent >= since) {
            let trace = traces.entry(step.trace).or_insert(Trace { steps: Vec::new(), reads });
            trace.steps.push(((name_of(view), at), step));
        }
    }
    let (has_context, room) = (!advice.section("context").is_null(), advice.room_for_a_fact());
    let mut all = TraceFindings::new();
    for trace in traces.values() {
        for &(sender, step) in &trace.steps {
            let own = all.entry((step.service.clone(), step.pattern.clone())).or_default();
            own.calls += 1;
            own.note_repeat(trace, (sender, step), room);
            if has_context && step.follows_write {
                own.note_write_before(trace, step);
            }
        }
    }
    all
}

impl Advice {
    /// For an answer's body, in a header that is in base64.
    pub(super) fn room_for_a_fact(&self) -> usize {
        let own = self.section("context")["max_header"].as_str().and_then(|text| text.parse().ok());
        (Size::bytes(own.unwrap_or(Context::DEFAULT_MAX_HEADER)) * 3 / 4)
            .saturating_sub(FACT_OVERHEAD)
    }
}

impl InTraces {
    fn note_repeat(&mut self, trace: &Trace<'_>, lookup: SentStep<'_>, room: usize) {
        let step = lookup.1;
        let Some((key, answer)) = step.lookup else { return };
        let Some((earlier, way)) =
            trace.fact_for(lookup, |other| other.lookup.is_some_and(|own| own.0 == key))
        else {
            let is_alike = |other: &Step| {
                other.resource == step.resource && other.lookup.is_some_and(|own| own.1 == answer)
            };
            if let Some((earlier, _)) =
                trace.fact_for(lookup, is_alike).filter(|_| step.resource != 0)
            {
                self.note_split(step, earlier);
            }
            return;
        };
        if trace.writes(step) {
            self.repeats_if_read += 1;
        } else if step.bytes > MAX_FACT_BYTES || (step.packed_bytes > room && !way.is_empty()) {
            self.too_large += 1;
            self.largest = self.largest.max((step.bytes, step.packed_bytes));
        } else {
            self.repeats += 1;
            self.wrong += u64::from(earlier.lookup != step.lookup);
            for (at, count) in self.beyond_cache.iter_mut().enumerate() {
                *count += u64::from(step.hits >> at & 1 == 0);
            }
            self.send_context.extend(way.into_iter().map(str::to_owned));
        }
    }

    fn note_split(&mut self, one: &Step, other: &Step) {
        let [one, other] = [one, other].map(|step| step.parts.split(' ').collect::<BTreeSet<_>>());
        let names =
            one.symmetric_difference(&other).filter_map(|part| Some(part.rsplit_once('=')?.0));
        self.split += 1;
        for name in names.collect::<BTreeSet<_>>() {
            *self.split_by.entry(name.to_owned()).or_default() += 1;
        }
    }

    /// For a call that its sidecar says followed a write. That may have been a read all along.
    fn note_write_before(&mut self, trace: &Trace<'_>, step: &Step) {
        let earlier =
            trace.steps.iter().map(|own| own.1).filter(|own| own.is_write && own.sent < step.sent);
        let (own, others): (Vec<_>, _) = earlier.partition(|own| own.service == step.service);
        let suspects = if own.is_empty() { others } else { own };
        let mut writes = suspects.iter().filter(|own| trace.writes(own)).peekable();
        self.after_write += u64::from(suspects.is_empty() || writes.peek().is_some());
        self.writers.extend(writes.map(|own| own.pattern.clone()));
    }

    pub fn describe_writes(&self) -> Vec<String> {
        if self.after_write == 0 {
            return Vec::new();
        }
        let writer = |pattern: &String| match pattern.strip_prefix("POST ") {
            Some(path) => format!(
                "If {pattern} only reads, it needs `read_only`: ask again with `--read-only '{path}'`."
            ),
            None => format!("One such write is {pattern}."),
        };
        let first = format!(
            "{} of the calls follow a write of their own request, and so skip the cache.",
            share(self.after_write, self.calls)
        );
        [first].into_iter().chain(self.writers.iter().take(MAX_WRITERS).map(writer)).collect()
    }
}

impl<'a> Trace<'a> {
    /// Once the advice is taken.
    fn writes(&self, step: &Step) -> bool {
        step.is_write
            && !step.is_query
            && !self.reads.contains(&(step.service.as_str(), step.pattern.as_str()))
    }

    /// A fact travels down, so it must have been learnt here, or by a caller before it made its call.
    /// Each comparison of times is within one sidecar, so their clocks need not agree.
    fn fact_for(
        &self,
        lookup: SentStep<'a>,
        fits: impl Fn(&Step) -> bool,
    ) -> Option<(&'a Step, Vec<&'a str>)> {
        let ((mut sender, mut step), mut way) = (lookup, Vec::new());
        while step.has_scope && way.len() < MAX_DEPTH {
            let before = self.steps.iter().filter(|(own, other)| {
                *own == sender && other.ended <= step.sent && !std::ptr::eq(*other, step)
            });
            let before = before
                .map(|(_, other)| *other)
                .filter(|other| other.has_scope && other.service == lookup.1.service);
            let is_telling = |other: &&Step| self.writes(other) || fits(other);
            if let Some(last) = before.filter(is_telling).max_by_key(|other| other.ended) {
                return (fits(last) && step.sent - last.ended < TTL).then_some((last, way));
            }
            let calls_here = self
                .steps
                .iter()
                .filter(|(own, other)| *own != sender && means(&other.service, sender.0));
            (sender, step) = *calls_here.min_by_key(|(_, other)| other.sent.abs_diff(step.sent))?;
            way.push(step.service.as_str());
        }
        None
    }
}

/// `deals` and `deals.prod.svc` are one service.
pub fn means(host: &str, name: &str) -> bool {
    let (short, long) = if host.len() < name.len() { (host, name) } else { (name, host) };
    long.strip_prefix(short).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
