//! What `until_changed` would do for a shape, by the writes that all the sidecars have seen.

use std::collections::BTreeSet;

use serde_json::json;

use super::caching::best_replay;
use super::confirmed::Effect;
use super::lookups::Lookups;
use super::traces::means;
use super::words::{share, times};
use super::{Advice, ConfigChange, Suggestion, is_worth_it, name_of, shapes_of};
use crate::route::Wildcard;
use crate::survey::view::{Interval, Replay, Shape};

pub const UNTIL_CHANGED: &str = "1h";

pub struct UntilChangedEstimate {
    pub hits: u64,
    /// Changes that followed no write.
    pub unexplained: u64,
}

impl Advice {
    pub(super) fn estimate_until_changed(&self, shape: &Shape) -> UntilChangedEstimate {
        let Replay { unchanged, lasting, unexplained, .. } = *best_replay(&shape.counts);
        let latest = &shape.counts.latest;
        if latest.changed.is_empty() {
            return UntilChangedEstimate { hits: lasting, unexplained };
        }
        let behind = self.services_behind(&shape.service);
        let writes = self.shapes.iter().filter(|own| {
            behind.contains(&*own.service)
                && matches!(self.effect(own), Effect::Write | Effect::Unknown)
        });
        let writes: Vec<_> = writes.flat_map(|own| &own.counts.latest.writes).collect();
        let without_write = |all: &[Interval]| {
            let is_clear = |[from, until]: &&Interval| {
                writes.iter().all(|[began, ended]| ended < from || until < began)
            };
            all.iter().filter(is_clear).count() as u64
        };
        UntilChangedEstimate {
            hits: unchanged * without_write(&latest.unchanged)
                / latest.unchanged.len().max(1) as u64,
            unexplained: without_write(&latest.changed),
        }
    }

    /// With itself: those that it calls, however indirectly.
    fn services_behind<'a>(&'a self, service: &'a str) -> BTreeSet<&'a str> {
        let (mut all, mut open) = (BTreeSet::from([service]), vec![service]);
        while let Some(caller) = open.pop() {
            let own = self.views.iter().filter(|view| means(caller, name_of(view)));
            let called = own.flat_map(shapes_of).map(|shape| shape.service.as_str());
            open.extend(called.filter(|name| all.insert(name)));
        }
        all
    }

    pub(super) fn describe_until_changed(&self, shape: &Shape) -> Vec<String> {
        let (calls, unchanged) = (shape.counts.calls, best_replay(&shape.counts).unchanged);
        if !is_worth_it(unchanged, calls) {
            return Vec::new();
        }
        let UntilChangedEstimate { hits, unexplained } = self.estimate_until_changed(shape);
        let narrowed = if unchanged.saturating_sub(hits) * 100 > calls {
            format!(", and up to {} with `writes_affect` or `invalidates`", share(unchanged, calls))
        } else {
            String::new()
        };
        let warning = (unexplained > 0).then(|| format!(
            "But lately it changed {} with no write seen, to {} or to a service behind it. Unless the writes of a sidecar that was not asked explain that, do not use `until_changed`.",
            times(unexplained),
            shape.service
        ));
        let hits = format!("until_changed: about {} would hit{narrowed}.", share(hits, calls));
        [hits].into_iter().chain(warning).collect()
    }

    /// Whether the advice may put `until_changed` on this service's routes.
    pub(super) fn may_use_until_changed(&self, service: &str) -> bool {
        self.is_vouched_for(service) && self.missing_settings().is_empty()
    }

    /// There `invalidates` narrows what a write outdates, so only the owners can choose it.
    pub(super) fn has_until_changed_route(&self, service: &str) -> bool {
        let mut routes = self.routes_of(self.service(service)).iter();
        routes.any(|route| route["cache"]["until_changed"].is_string())
    }

    fn is_vouched_for(&self, service: &str) -> bool {
        let mut patterns = self.confirmed.until_changed.iter();
        patterns.any(|one| Wildcard::matches_in_case(one, service.as_bytes()))
    }

    fn missing_settings(&self) -> Vec<&'static str> {
        let needs = [
            ("cluster", "`cluster: { redis: URL }`"),
            ("context", "`context: { keys: [{ file: mesh.key }] }`"),
        ];
        let is_lacking = |key| self.views.iter().any(|view| view.config[key].is_null());
        needs.into_iter().filter(|(key, _)| is_lacking(*key)).map(|(_, text)| text).collect()
    }
}

impl Lookups<'_> {
    /// For answers that change, if writes explain that. `table` shows what a TTL alone would do.
    pub fn until_changed(&self, table: &[String]) -> Option<Suggestion> {
        let (advice, service) = (self.advice, &self.shape.service);
        let UntilChangedEstimate { hits, unexplained } = advice.estimate_until_changed(self.shape);
        if unexplained > 0 || !is_worth_it(hits, self.counts.calls) {
            return None;
        }
        let mut evidence = vec![format!(
            "Its answers change, so a TTL alone would serve stale ones. But each of the latest changes followed a write to {service}, or to a service behind it."
        )];
        evidence.extend_from_slice(table);
        // A response lasts no longer than those that it is built from.
        let behind = advice.services_behind(service).into_iter();
        let flags = behind.filter(|own| !advice.is_vouched_for(own));
        let flags: Vec<_> = flags.map(|own| format!("--until-changed {own}")).collect();
        if !flags.is_empty() {
            evidence.push(format!(
                "If no cron job, queue consumer or SQL changes the data past the mesh, ask again with `{}`.",
                flags.join(" ")
            ));
        }
        let lacking = advice.missing_settings().join(" and ");
        if !lacking.is_empty() {
            evidence
                .push(format!("Before it can be in the config, every sidecar needs {lacking}."));
        }
        let change = if advice.may_use_until_changed(service) {
            evidence.push(format!(
                "Give it to every sidecar, that of {service} too. The apps must forward `traceparent` and `tracestate`."
            ));
            let cache = json!({ "ttl": "0s", "until_changed": UNTIL_CHANGED });
            ConfigChange::Route(self.sharing("cache", cache, hits))
        } else {
            ConfigChange::None
        };
        let title = format!("Cache {} until it changes", self.what);
        Some(Suggestion { saves: hits, title, evidence, change })
    }
}
