//! Suggestions for the calls of one shape.

use super::caching::{best_replay, changes};
use super::confirmed::Effect;
use super::traces::{InTraces, TraceFindings};
use super::words::{count, share, times};
use super::{Advice, ConfigChange, RouteChange, Suggestion, splits};
use crate::route::Address;
use crate::survey::view::{CallKind, Counts, Shape};

/// One shape, with all that is known of it.
pub struct Lookups<'a> {
    pub advice: &'a Advice,
    pub at: usize,
    pub shape: &'a Shape,
    pub counts: &'a Counts,
    pub traced: &'a InTraces,
    /// How the advice names it.
    pub what: String,
}

pub fn suggest(advice: &Advice, at: usize, traces: &TraceFindings) -> Vec<Suggestion> {
    let (shape, untraced) = (&advice.shapes[at], InTraces::default());
    let lookups = Lookups {
        advice,
        at,
        shape,
        counts: &shape.counts,
        traced: traces.get(&(shape.service.clone(), shape.pattern.clone())).unwrap_or(&untraced),
        what: format!("{} of {}", shape.pattern, shape.service),
    };
    let is_listable =
        matches!(Address::from_host(&shape.service, 80), Some(Address::Name(..) | Address::Ip(_)));
    match advice.effect(shape) {
        Effect::Read | Effect::ConfirmedRead if is_listable => lookups.of_read(),
        Effect::Unknown if is_listable => lookups.candidate().into_iter().collect(),
        _ => Vec::new(),
    }
}

impl Lookups<'_> {
    fn of_read(&self) -> Vec<Suggestion> {
        let (cache, ttl) = self.cache();
        let mut all: Vec<_> =
            [cache, self.propagate(ttl), self.batch(ttl)].into_iter().flatten().collect();
        if let Some(why) = self.obstacle() {
            for one in all.iter_mut().filter(|one| !matches!(one.change, ConfigChange::None)) {
                one.change = ConfigChange::None;
                one.evidence.push(format!("Not in the config below, since {why}."));
            }
        }
        if all.iter().all(|one| matches!(one.change, ConfigChange::None)) {
            all.extend(self.declaration());
        }
        all.extend(splits::across_requests(self).or_else(|| splits::within_traces(self)));
        all.extend(self.too_large_to_travel());
        all
    }

    fn obstacle(&self) -> Option<&'static str> {
        let is_allowed = self.advice.confirmed.ignores_no_store
            || self.advice.route(self.shape)["graphql"]["ignore_no_store"] == true;
        let is_forbidden = self.is_graphql() && self.counts.no_store > 0 && !is_allowed;
        let service = &self.shape.service;
        let is_loose = !self.advice.may_use_until_changed(service)
            && self.advice.writes_below(self.shape).any(|own| {
                self.advice.obstacle(own).is_some() || self.advice.has_until_changed_route(service)
            });
        let loose = is_loose
            .then_some("a write below its path needs a route with `invalidates`, written by hand");
        self.advice.obstacle(self.shape).or(loose).or(is_forbidden.then_some(
            "its answers say `no-store`. If that is only Apollo Server's default, ask again with `--ignore-no-store`",
        ))
    }

    pub fn is_graphql(&self) -> bool {
        matches!(self.shape.kind, CallKind::Graphql(_))
    }

    /// A change that makes the route share answers, with what that needs besides.
    pub fn sharing(&self, key: &'static str, value: serde_json::Value, saves: u64) -> RouteChange {
        let declared = match self.advice.effect(self.shape) {
            _ if self.is_graphql() => Some(("graphql", self.advice.graphql_key(self.at))),
            Effect::ConfirmedRead => Some(("read_only", true.into())),
            _ => None,
        };
        let keys = declared.into_iter().chain([(key, value)]).collect();
        RouteChange { shape: self.at, keys, saves, ..RouteChange::default() }
    }

    /// With `context`, a read that passes for a write keeps later reads from the cache.
    fn declaration(&self) -> Option<Suggestion> {
        let (advice, route) = (self.advice, self.advice.route(self.shape));
        let is_needed = self.shape.is_post()
            && !advice.section("context").is_null()
            && route["read_only"] != true
            && route["graphql"].is_null()
            && advice.obstacle(self.shape).is_none();
        let key = if self.is_graphql() {
            ("graphql", serde_json::json!({}))
        } else {
            ("read_only", true.into())
        };
        is_needed.then(|| Suggestion {
            saves: 0,
            title: format!("Give {} `{}`", self.what, key.0),
            evidence: vec![
                "As a write, it makes the later calls of its request skip the cache.".to_owned(),
            ],
            change: ConfigChange::Route(RouteChange {
                shape: self.at,
                keys: vec![key],
                ..RouteChange::default()
            }),
        })
    }

    /// A POST that repeats, and so may be a read.
    fn candidate(&self) -> Option<Suggestion> {
        let (counts, replay) = (self.counts, best_replay(self.counts));
        let repeats = (replay.hits[3] + counts.split).max(self.traced.repeats_if_read);
        let (verdict, saves) = match changes(replay) {
            0 => ("and the answer never changed".to_owned(), repeats),
            changes => {
                (format!("but the answer changed {}, so it would not be cached", times(changes)), 0)
            }
        };
        let path = self.shape.pattern.trim_start_matches("POST ");
        let mut evidence = vec![format!(
            "{} of its {} calls repeated an earlier one, {verdict}.",
            share(repeats, counts.calls),
            count(counts.calls)
        )];
        if saves == 0 && repeats == 0 {
            evidence[0] =
                format!("{} of its calls came in bursts.", share(counts.siblings, counts.calls));
        }
        evidence.push(format!(
            "A write can look the same. If you know that it only reads, ask again with `--read-only '{path}'`."
        ));
        let title = format!("Does {} only read?", self.what);
        (saves > 0 || super::is_worth_it(repeats.max(counts.siblings), counts.calls))
            .then(|| Suggestion::remark(saves, title, evidence))
    }
}
