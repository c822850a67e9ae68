//! What `until_changed` would do for a shape, by the writes that all the sidecars have seen.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::caching::{ONE_WRONG_IN, best_replay};
use super::confirmed::Effect;
use super::lookups::Lookups;
use super::routes::{is_only_for, label};
use super::traces::means;
use super::words::{count, share, times};
use super::{Advice, ConfigChange, ENOUGH, Suggestion, is_worth_it, name_of, shapes_of};
use crate::route::Wildcard;
use crate::survey::view::{Interval, Replay, Shape};

const UNTIL_CHANGED: &str = "1h";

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
        // Also those from before a reload gave them another route.
        let writes = self.views.iter().flat_map(shapes_of).filter(|own| {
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
        self.is_vouched_for(service) && self.hindrances(service).is_empty()
    }

    /// There `invalidates` narrows what a write outdates, so only the owners can choose it.
    pub(super) fn has_until_changed_route(&self, service: &str) -> bool {
        let mut routes = self.routes_of(self.service(service)).iter();
        routes.any(|route| route["cache"]["until_changed"].is_string())
    }

    pub(super) fn is_vouched_for(&self, service: &str) -> bool {
        let mut patterns = self.confirmed.until_changed.iter();
        patterns.any(|one| Wildcard::matches_in_case(one, service.as_bytes()))
    }

    fn has_writes_by_caller(&self, service: &str) -> bool {
        let entries =
            self.configs().flat_map(|own| [&own["services"][service], &own["service_defaults"]]);
        let mut places = entries.flat_map(|own| self.routes_of(own).iter().chain([own]));
        places.any(|own| own["writes_affect"].as_str().is_some_and(|whom| whom != "service"))
    }

    fn configs(&self) -> impl Iterator<Item = &Json> {
        self.views.iter().map(|view| &view.config).chain(&self.idle_configs)
    }

    /// What keeps `until_changed` out of the config, whatever the user has confirmed.
    pub(super) fn hindrances(&self, service: &str) -> Vec<String> {
        let mut found = Vec::new();
        let needs = [
            ("cluster", "`cluster: { redis: URL }`"),
            ("context", "`context: { keys: [{ file: mesh.key }] }`"),
        ];
        let lacking =
            needs.into_iter().filter(|(key, _)| self.configs().any(|own| own[key].is_null()));
        let lacking = lacking.map(|(_, text)| text).collect::<Vec<_>>().join(" and ");
        if !lacking.is_empty() {
            found.push(format!(
                "Before `until_changed` can be in the config, every sidecar needs {lacking}."
            ));
        }
        let is_provider = |own: &Json| own["name"].as_str().is_some_and(|own| means(service, own));
        if self.is_vouched_for(service) && !self.configs().any(is_provider) {
            found.push(format!(
                "`until_changed` needs a sidecar on {service} itself, and none of those that were asked has that `name`."
            ));
        }
        let mut routes = self.configs().flat_map(|own| self.routes_of(&own["services"][service]));
        if let Some(route) = routes.find(|route| route["invalidates"][0].is_string()) {
            found.push(format!(
                "`until_changed` is not in the config, since a write on `{}` outdates only what its `invalidates` lists. Remove that key and ask again, or list there every path that the write can change, and add `until_changed` yourself.",
                label(route)
            ));
        }
        found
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
        evidence.extend(self.unchecked_changes());
        evidence.extend_from_slice(table);
        let mut hindrances = advice.hindrances(service);
        // Under it, two callers' different answers look like one answer that changes.
        hindrances.extend(self.inherited_share().map(|share| format!(
            "It is not in the config, since it would take {share}, and its answers may differ by caller. Give it a route with a `share` of its own, and ask again."
        )));
        if hindrances.is_empty() && advice.is_vouched_for(service) {
            return Some(self.lasting("0s", hits, evidence));
        }
        evidence.extend(self.missing_flags().into_iter().chain(hindrances));
        Some(Suggestion::remark(hits, self.lasting_title(), evidence))
    }

    pub fn lasting(&self, ttl: &str, hits: u64, mut evidence: Vec<String>) -> Suggestion {
        let (advice, service) = (self.advice, &self.shape.service);
        let mut behind = advice.services_behind(service).into_iter();
        let saves = if behind.all(|own| advice.may_use_until_changed(own)) { hits } else { 0 };
        if saves == 0 {
            let caveat = "It does not last if it is built from answers that do not, so the predicted saving leaves it out.";
            evidence.extend([caveat.to_owned()].into_iter().chain(self.missing_flags()));
        }
        if ttl != "0s" {
            evidence.push(format!("While a sidecar cannot be sure that nothing has changed, an answer may be outdated by {ttl}."));
        }
        if advice.has_writes_by_caller(service) {
            evidence.push(format!("By the `writes_affect` of {service}, a write outdates only some callers' answers. Leave this route out if one caller's write can change another's answer."));
        }
        evidence.push(format!(
            "An answer is kept for up to {UNTIL_CHANGED}. Give the route to every sidecar, that of {} too. The apps must forward `traceparent` and `tracestate`.",
            self.shape.service
        ));
        let cache = json!({ "ttl": ttl, "until_changed": UNTIL_CHANGED });
        let change = ConfigChange::Route(self.sharing("cache", cache, saves));
        Suggestion { saves: hits, title: self.lasting_title(), evidence, change }
    }

    /// For a route that has `until_changed`, in observe mode. Only the sidecars' own counts can tell.
    pub fn review_lasting(&self, mut evidence: Vec<String>) -> Suggestion {
        let (shape, what) = (self.shape, &self.what);
        let all = self.advice.views.iter().flat_map(|view| &view.dry_runs);
        let (hits, wrong) = all
            .filter(|own| (&own.service, &own.route) == (&shape.service, &shape.route))
            .fold((0, 0), |(hits, wrong), own| (hits + own.compared, wrong + own.wrong));
        let counted = format!(
            "In the dry run, {} of {} hits would have been wrong.",
            count(wrong),
            count(hits)
        );
        if wrong * ONE_WRONG_IN > hits {
            let why = "A read within 100 ms of a write may be. For any other, look for a change past the mesh, and for an `invalidates` or `writes_affect` that is too narrow.";
            let title = format!("Do not enforce `until_changed` for {what} yet");
            return Suggestion::remark(0, title, vec![counted, why.to_owned()]);
        }
        evidence.insert(0, counted);
        let route = self.advice.route(shape);
        let has_ttl = route["cache"]["ttl"] != "0s";
        if has_ttl {
            evidence.insert(1, "Its `ttl` alone may have given those. With `ttl: 0s`, every hit tests `until_changed`.".to_owned());
        }
        let title = if hits >= ENOUGH && route["mode"] == "observe" && !has_ttl {
            format!("The cache of {what} has held up, so its `mode: observe` can go")
        } else {
            format!("What `until_changed` would do for {what}")
        };
        Suggestion::remark(best_replay(self.counts).lasting, title, evidence)
    }

    fn lasting_title(&self) -> String {
        format!("Cache {} until it changes", self.what)
    }

    fn missing_flags(&self) -> Option<String> {
        let behind = self.advice.services_behind(&self.shape.service).into_iter();
        let flags = behind.filter(|own| !self.advice.is_vouched_for(own));
        let flags: Vec<_> = flags.map(|own| format!("--until-changed {own}")).collect();
        (!flags.is_empty()).then(|| format!(
            "If no cron job, queue consumer or SQL changes the data past the mesh, and no answer depends on the time or on the app's own cache, ask again with `{}`.",
            flags.join(" ")
        ))
    }

    fn unchecked_changes(&self) -> Option<String> {
        let Replay { changed, rewritten, unexplained, .. } = *best_replay(self.counts);
        let checked = self.counts.latest.changed.len() as u64;
        (unexplained > 0 && changed + rewritten > checked).then(|| format!(
            "That is of {checked} changes. In all, it changed {} with no write to {} from the same sidecar, which may have been past the mesh.",
            times(unexplained),
            self.shape.service
        ))
    }

    pub fn inherited_share(&self) -> Option<String> {
        let route = self.advice.route(self.shape);
        let share = route["share"].as_str().filter(|share| *share != "exact")?;
        (!is_only_for(route, &self.shape.pattern))
            .then(|| format!("`share: {share}` from `{}`", label(route)))
    }
}
