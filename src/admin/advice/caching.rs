//! Whether to cache a shape's answers, and for how long.

use std::time::Duration;

use serde_json::json;

use super::confirmed::Effect;
use super::lookups::Lookups;
use super::words::{count, quoted, share, times};
use super::{Advice, ConfigChange, ENOUGH, Suggestion, is_worth_it};
use crate::config::HumanDuration;
use crate::survey::view::{Counts, Replay, Shape, TTL_SECONDS};

/// A `ttl` that a route has already is only questioned if it is wrong more often than this.
pub const ONE_WRONG_IN: u64 = 1000;
const OUTDATES: &str = "Only the sidecar that sends a write notices it, so without `cluster` give this route to no other sidecar.";

impl Lookups<'_> {
    /// Also gives the place of the suggested TTL, if there is one.
    pub fn cache(&self) -> (Option<Suggestion>, Option<usize>) {
        let (counts, replay) = (self.counts, best_replay(self.counts));
        let own = self.advice.policy(self.shape, "cache");
        if own["until_changed"].is_string() {
            return (Some(self.review_lasting(ttl_table(self.advice, self.shape))), None);
        }
        if !own.is_null() {
            return (self.review(own["ttl"].as_str()), None);
        }
        if changes(replay) > 0 {
            if let Some(lasting) = self.until_changed(&ttl_table(self.advice, self.shape)) {
                let ttl = matches!(lasting.change, ConfigChange::Route(_))
                    .then_some(TTL_SECONDS.len() - 1);
                return (Some(lasting), ttl);
            }
            let warning = || against(&self.what, self.advice, self.shape);
            return ((counts.calls >= ENOUGH).then(warning), None);
        }
        let Some(ttl) = best_ttl(replay, counts.calls) else { return (None, None) };
        let writes: u64 = self.advice.writes_below(self.shape).map(|own| own.counts.calls).sum();
        let saves = self.beyond_writes(replay.hits[ttl]).saturating_sub(writes);
        let mut evidence = ttl_table(self.advice, self.shape);
        evidence.extend(self.traced.describe_writes());
        if !is_worth_it(saves, counts.calls) {
            let why = if writes > 0 {
                "the writes below its path would outdate it"
            } else {
                "its requests write first"
            };
            let title = format!("{} repeats, but {why}", self.what);
            return (Some(Suggestion::remark(replay.hits[ttl], title, evidence)), None);
        }
        evidence.extend(self.inherited_share().map(|share| {
            format!(
                "It takes {share}. Narrow that if its answers can differ between those callers."
            )
        }));
        let service = &self.shape.service;
        let mut suggestion = if self.advice.may_use_until_changed(service) {
            // Any write to the service then outdates it, but not while it falls back on its `ttl`.
            let saves = saves.min(self.advice.estimate_until_changed(self.shape).hits);
            self.lasting(&if writes > 0 { "0s".to_owned() } else { span(ttl) }, saves, evidence)
        } else {
            evidence.extend(self.describe_risk(replay));
            if self.advice.is_vouched_for(service) {
                evidence.extend(self.advice.hindrances(service));
            }
            let change = self.sharing("cache", json!({ "ttl": span(ttl) }), saves);
            let title = format!("Cache {} for {}", self.what, span(ttl));
            Suggestion { saves, title, evidence, change: ConfigChange::Route(change) }
        };
        self.narrow(&mut suggestion);
        (Some(suggestion), Some(ttl))
    }

    /// Leaves analytics cookies out of its key, and the queries that change out of its route.
    fn narrow(&self, Suggestion { evidence, change, .. }: &mut Suggestion) {
        let analytics = &self.counts.analytics;
        if let ConfigChange::Route(change) = change
            && is_leaner(self.counts)
        {
            evidence.extend([
                format!("Analytics cookies split its key, and changed no answer, so `ignore_cookies` leaves out {}.", quoted(analytics, ", ")),
                "Take out any that the service reads: its visitors would get each other's answers.".to_owned(),
            ]);
            let ignored = self.ignored("ignore_cookies", analytics.iter().map(String::as_str));
            change.keys.push(("ignore_cookies", ignored.into()));
        }
        if let Some(names) = self.advice.operations.get(&self.at) {
            evidence.push(format!(
                "That is for the queries that repeated and never changed: {}.",
                names.join(", ")
            ));
        }
    }

    /// A list of the route's, with more names.
    pub fn ignored<'a>(&'a self, key: &str, more: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let listed = self.advice.route(self.shape)[key].as_array().into_iter().flatten();
        listed.filter_map(serde_json::Value::as_str).chain(more).collect()
    }

    /// What is left of some hits, once the calls that follow a write have skipped the cache.
    fn beyond_writes(&self, hits: u64) -> u64 {
        let (traced, blocked) = (self.traced.calls, self.traced.after_write);
        // Calls in no trace have no steps. Of the others, only the latest do.
        let has_all = self.advice.views.iter().all(|view| !view.has_dropped_steps);
        hits - hits * blocked / if has_all { traced.max(self.counts.calls) } else { traced }.max(1)
    }

    fn describe_risk(&self, replay: &Replay) -> Option<String> {
        if replay.rewritten > 0 {
            return Some(format!(
                "The answer changed {} after a write to its path. {OUTDATES}",
                times(replay.rewritten)
            ));
        }
        let others = self.advice.shapes.iter().filter(|own| own.service == self.shape.service);
        let writes = others
            .filter(|own| matches!(self.advice.effect(own), Effect::Write | Effect::Unknown))
            .filter(|own| {
                own.path() != self.shape.path() && !self.advice.is_write_below(own, self.shape)
            });
        let writes: Vec<_> = writes.map(|own| own.pattern.as_str()).take(3).collect();
        (!writes.is_empty() && !self.advice.has_until_changed_route(&self.shape.service)).then(
            || {
                format!(
                    "If {} can change this answer, give that route `invalidates`.",
                    writes.join(" or ")
                )
            },
        )
    }

    /// For a route that has a cache, in observe mode.
    fn review(&self, ttl: Option<&str>) -> Option<Suggestion> {
        let ttl = ttl.and_then(|text| text.parse::<HumanDuration>().ok()).unwrap_or_default();
        let at =
            TTL_SECONDS.iter().rposition(|seconds| *seconds <= ttl.0.as_secs()).unwrap_or_default();
        let Replay { hits, wrong, .. } = self.counts.exact;
        if !is_worth_it(hits[at], self.counts.calls) {
            return None;
        }
        if wrong[at] * ONE_WRONG_IN > hits[at] {
            let what = format!("{} for {}", self.what, span(at));
            return Some(against(&what, self.advice, self.shape));
        }
        (self.advice.route(self.shape)["mode"] == "observe").then(|| {
            let title =
                format!("The cache of {} has held up, so its `mode: observe` can go", self.what);
            Suggestion::remark(hits[at], title, ttl_table(self.advice, self.shape))
        })
    }
}

pub fn against(what: &str, advice: &Advice, shape: &Shape) -> Suggestion {
    let replay = best_replay(&shape.counts);
    let mut evidence = vec![format!(
        "The answer to the same call changed {}.",
        times(changes(replay) + replay.rewritten)
    )];
    if changes(replay) == 0 {
        evidence.push(format!("Each change followed a write to its path. {OUTDATES}"));
    }
    evidence.extend(ttl_table(advice, shape));
    Suggestion::remark(
        0,
        format!("Do not cache {what}: it repeats, but its answers change"),
        evidence,
    )
}

/// An older sidecar counts only wrong hits.
pub fn changes(replay: &Replay) -> u64 {
    if replay.changed + replay.rewritten > 0 { replay.changed } else { replay.wrong[3] }
}

pub fn best_replay(counts: &Counts) -> &Replay {
    if is_leaner(counts) { &counts.lean } else { &counts.exact }
}

/// Whether to leave analytics cookies out of the key.
fn is_leaner(Counts { exact, lean, .. }: &Counts) -> bool {
    changes(lean) == 0 && changes(exact) == 0 && lean.hits[3] * 100 > exact.hits[3] * 102
}

/// The shortest that gets nearly all that can be had.
fn best_ttl(replay: &Replay, calls: u64) -> Option<usize> {
    let most = replay.hits.into_iter().max().filter(|&most| is_worth_it(most, calls))?;
    replay.hits.iter().position(|hits| hits * 100 >= most * 98)
}

fn span(at: usize) -> String {
    HumanDuration(Duration::from_secs(TTL_SECONDS[at])).to_string()
}

fn ttl_table(advice: &Advice, shape: &Shape) -> Vec<String> {
    let (counts, watched) = (&shape.counts, advice.seconds());
    let Replay { hits, wrong, .. } = best_replay(counts);
    let row = |at: usize| {
        let doubt = if TTL_SECONDS[at] > watched { " (so far)" } else { "" };
        let (hits, wrong) = (share(hits[at], counts.calls), share(wrong[at], hits[at]));
        format!(
            "ttl {:>3}: {hits:>6} of {} calls would hit, and {wrong} of those hits would be stale{doubt}",
            span(at),
            count(counts.calls)
        )
    };
    (0..TTL_SECONDS.len()).map(row).chain(advice.describe_until_changed(shape)).collect()
}
