//! Whether a shape's answers should travel with their request.

use serde_json::json;

use super::caching::{ONE_WRONG_IN, best_replay, changes};
use super::lookups::Lookups;
use super::words::{count, share};
use super::{ConfigChange, RouteChange, Suggestion, is_worth_it};
use crate::http::reuse::MAX_FACT_BYTES;

impl Lookups<'_> {
    /// `ttl` is the place of the one that is suggested for a cache.
    pub fn propagate(&self, ttl: Option<usize>) -> Option<Suggestion> {
        let traced = self.traced;
        // Steps do not tell one query from another.
        let holds = is_worth_it(traced.repeats, traced.calls)
            && traced.wrong * ONE_WRONG_IN <= traced.repeats
            && (traced.wrong == 0 || changes(best_replay(self.counts)) == 0)
            && !self.advice.operations.contains_key(&self.at);
        if !holds || !self.advice.policy(self.shape, "propagate").is_null() {
            return None;
        }
        let mut evidence = vec![format!(
            "{} of the last {} calls repeated a lookup made earlier in their trace, and {} of those got another answer.",
            share(traced.repeats, traced.calls),
            count(traced.calls),
            share(traced.wrong, traced.repeats),
        )];
        if !traced.send_context.is_empty() {
            let services: Vec<_> = traced.send_context.iter().cloned().collect();
            evidence.push(format!("It needs `send_context` on: {}", services.join(", ")));
        }
        let more = self.of_all(ttl.map_or(traced.repeats, |ttl| traced.beyond_cache[ttl]));
        evidence.extend(ttl.map(|_| format!("Beside the cache it saves {} more.", count(more))));
        let change = if self.advice.section("context").is_null() {
            evidence.extend([
                "Not in the config below, since it needs a key that all sidecars share. Make one with".to_owned(),
                "`openssl rand -hex 32 > mesh.key` beside the config, add `context: { keys: [{ file: mesh.key }] }`, and ask again.".to_owned(),
            ]);
            ConfigChange::None
        } else {
            let change = self.sharing("propagate", json!({ "ttl": "10s" }), more);
            ConfigChange::Route(RouteChange { send_context: traced.send_context.clone(), ..change })
        };
        let title = format!("Pass {} on with the request", self.what);
        Some(Suggestion { saves: self.of_all(traced.repeats), title, evidence, change })
    }

    pub fn too_large_to_travel(&self) -> Option<Suggestion> {
        let traced = self.traced;
        let (bytes, packed) = traced.largest;
        let evidence = if bytes > MAX_FACT_BYTES {
            format!(
                "Its answers have up to {} bytes, and a fact at most {}.",
                count(bytes as u64),
                count(MAX_FACT_BYTES as u64)
            )
        } else {
            format!(
                "Compression leaves up to {} bytes of its answers, and `context.max_header` has room for {}. Raise that only if all servers on the way take such a header.",
                count(packed as u64),
                count(self.advice.room_for_a_fact() as u64)
            )
        };
        let title = format!("{} repeats within a trace, but is too large to travel", self.what);
        is_worth_it(traced.too_large, traced.calls)
            .then(|| Suggestion::remark(self.of_all(traced.too_large), title, vec![evidence]))
    }

    /// From a count among the latest calls, one among them all.
    pub fn of_all(&self, part: u64) -> u64 {
        part * self.counts.calls / self.traced.calls.max(1)
    }
}
