//! A sidecar's counts. They are read off its metrics, so the two agree. `report.rs` makes rates of them.
//!
//! The command that reads them may be newer than the sidecar, so fields are only ever added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::{self, Mode};
use crate::limit::Offender;
use crate::upstream::EndpointState;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Figures {
    pub name: String,
    pub version: String,
    pub mode: Mode,
    pub is_draining: bool,
    #[serde(default)]
    pub is_drained: bool,
    /// Changes when the counts start again: at a restart, and with a new mode or name. The first
    /// release has none.
    #[serde(default)]
    pub period: String,
    /// Since then.
    pub seconds: f64,
    pub reload_error: Option<String>,
    /// What else in its config is not in force.
    #[serde(default)]
    pub notice: Option<String>,
    #[serde(default)]
    pub health: SidecarHealth,
    pub routes: Vec<RouteFigures>,
    /// Each has its name for a route. Its requests are the tries that were sent to it.
    #[serde(default)]
    pub backends: Vec<RouteFigures>,
    pub rules: Vec<RuleFigures>,
    pub most_limited: Vec<Offender>,
    /// Limited callers that are not among those.
    #[serde(default)]
    pub more_limited: usize,
    pub endpoints: BTreeMap<String, Vec<EndpointState>>,
    /// Of the calls to each service, where that is known beforehand.
    #[serde(default)]
    pub security: BTreeMap<String, LinkSecurity>,
}

/// Each is absent where it does not apply.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct SidecarHealth {
    pub reaches_control_plane: Option<bool>,
    pub reaches_redis: Option<bool>,
    /// In Unix time.
    pub certificate_renewal: Option<u64>,
    pub certificate_expiry: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkSecurity {
    MutualTls,
    Tls,
    Plain,
    Mixed,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct RouteFigures {
    pub is_inbound: bool,
    pub service: String,
    pub route: String,
    pub requests: u64,
    /// With a 5xx, or with a gRPC status that is the server's fault.
    pub failed: u64,
    #[serde(default)]
    pub abandoned: u64,
    /// With 429.
    pub refused: u64,
    /// With the sidecar's own 403.
    #[serde(default)]
    pub denied: u64,
    /// The requests that `latency` is of, with those past its last bound.
    #[serde(default)]
    pub timed: Option<u64>,
    /// Bounds in seconds, each with the requests that took no longer.
    pub latency: Vec<(f64, u64)>,
    pub asked: u64,
    pub sent: u64,
    pub saved: u64,
    /// The calls that were not saved, by their reason and the header that it names.
    #[serde(default)]
    pub not_saved: BTreeMap<String, u64>,
    pub would_save: u64,
    /// Of those, the ones whose answer was compared, and the ones that differed.
    pub compared: u64,
    pub would_be_wrong: u64,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct RuleFigures {
    pub kind: String,
    pub name: String,
    pub refusals: u64,
    pub is_observed: bool,
}

impl Figures {
    /// For beside a report, which has the counts.
    pub fn without_counts(&self) -> Self {
        Self { routes: Vec::new(), backends: Vec::new(), rules: Vec::new(), ..self.clone() }
    }

    pub fn of_metrics(page: &str) -> Self {
        let (mut routes, mut backends) = (BTreeMap::new(), BTreeMap::new());
        let (mut rules, mut health) = (Vec::new(), SidecarHealth::default());
        for (name, labels, value) in page.lines().filter_map(sample) {
            let label = |name| labels.get(name).map_or("", String::as_str);
            let mut rule = |kind: &str, name: &str, is_observed| {
                rules.push(RuleFigures {
                    kind: kind.into(),
                    name: name.into(),
                    refusals: value,
                    is_observed,
                });
            };
            match name {
                "control_up" => health.reaches_control_plane = Some(value == 1),
                "redis_up" => health.reaches_redis = Some(value == 1),
                "certificate_renewal_timestamp_seconds" => health.certificate_renewal = Some(value),
                "certificate_expiry_timestamp_seconds" => health.certificate_expiry = Some(value),
                "limit_refusals_total" => rule("limit", label("limit"), false),
                "allow_refusals_total" => rule("allow", label("policy"), false),
                "deny_refusals_total" => rule("deny", label("rule"), false),
                "authorize_refusals_total" => rule("authorize", label("rule"), false),
                "shed_refusals_total" => rule("shed", "", false),
                "observed_refusals_total" => rule(label("kind"), label("rule"), true),
                _ if let Some(name) = name.strip_prefix("backend_") => {
                    RouteFigures::among(&mut backends, (false, label("service"), label("backend")))
                        .add(name, &label, value);
                }
                _ if name.starts_with("request")
                    || matches!(name, "failures_total" | "errors_total")
                    || name.contains("calls_") && !name.starts_with("batch") =>
                {
                    let key = (label("direction") == "inbound", label("service"), label("route"));
                    RouteFigures::among(&mut routes, key).add(name, &label, value);
                }
                _ => {}
            }
        }
        let [routes, backends] = [routes, backends].map(|all| all.into_values().collect());
        Self { health, routes, backends, rules, ..Self::default() }
    }
}

impl LinkSecurity {
    /// `None` for a headless Service, where it depends on the pod that is called.
    pub fn of(service: &config::Service) -> Option<Self> {
        if service.backends.is_some() {
            return service
                .active_backends()
                .filter_map(|(_, own)| Self::of(&own))
                .reduce(Self::with);
        }
        let has_unmeshed = service.discovered.as_ref().is_some_and(|own| !own.unmeshed.is_empty());
        Some(match (&service.identity, &service.tls) {
            _ if service.discovered.is_some()
                && service.endpoints.as_ref().is_none_or(|own| own.is_empty()) =>
            {
                return None;
            }
            (Some(_), _) if has_unmeshed => Self::Mixed,
            (Some(_), _) => Self::MutualTls,
            (None, Some(_)) => Self::Tls,
            (None, None) => Self::Plain,
        })
    }

    pub fn with(self, other: Self) -> Self {
        if self == other { self } else { Self::Mixed }
    }
}

impl RuleFigures {
    pub fn since(&self, before: &[Self]) -> Self {
        let is_same = |own: &&Self| {
            (&own.kind, &own.name, own.is_observed) == (&self.kind, &self.name, self.is_observed)
        };
        let earlier = before.iter().find(is_same).map_or(0, |own| own.refusals);
        Self {
            refusals: self.refusals.checked_sub(earlier).unwrap_or(self.refusals),
            ..self.clone()
        }
    }
}

impl RouteFigures {
    fn among<'a>(
        all: &'a mut BTreeMap<(bool, String, String), Self>,
        (is_inbound, service, route): (bool, &str, &str),
    ) -> &'a mut Self {
        let new =
            || Self { is_inbound, service: service.into(), route: route.into(), ..Self::default() };
        all.entry((!is_inbound, service.to_owned(), route.to_owned())).or_insert_with(new)
    }

    pub fn key(&self) -> (bool, &str, &str) {
        (self.is_inbound, &self.service, &self.route)
    }

    pub fn since(&self, before: Option<&Self>) -> Self {
        let Some(before) = before else { return self.clone() };
        let more = |count: fn(&Self) -> u64| count(self).saturating_sub(count(before));
        let within = |(at, &(bound, count)): (usize, &(f64, u64))| {
            (bound, count.saturating_sub(before.latency.get(at).map_or(0, |own| own.1)))
        };
        let unsaved = |(reason, count): (&String, &u64)| {
            (
                reason.clone(),
                count.saturating_sub(before.not_saved.get(reason).copied().unwrap_or(0)),
            )
        };
        Self {
            is_inbound: self.is_inbound,
            service: self.service.clone(),
            route: self.route.clone(),
            requests: more(|own| own.requests),
            failed: more(|own| own.failed),
            abandoned: more(|own| own.abandoned),
            refused: more(|own| own.refused),
            denied: more(|own| own.denied),
            timed: self.timed.map(|_| more(|own| own.timed.unwrap_or_default())),
            latency: self.latency.iter().enumerate().map(within).collect(),
            asked: more(|own| own.asked),
            sent: more(|own| own.sent),
            saved: more(|own| own.saved),
            not_saved: self.not_saved.iter().map(unsaved).collect(),
            would_save: more(|own| own.would_save),
            compared: more(|own| own.compared),
            would_be_wrong: more(|own| own.would_be_wrong),
        }
    }

    fn add<'a>(&mut self, name: &str, label: &impl Fn(&'a str) -> &'a str, value: u64) {
        let only_if = |holds| if holds { value } else { 0 };
        match name {
            "requests_total" => {
                self.requests += value;
                self.refused += only_if(label("code") == "429");
            }
            "failures_total" if label("reason") == "abandoned" => self.abandoned += value,
            "failures_total" => self.failed += value,
            "errors_total" => self.denied += only_if(label("error") == "http_request_denied"),
            "request_duration_seconds_count" => self.timed = Some(value),
            "request_duration_seconds_bucket" => {
                self.latency.extend(
                    label("le")
                        .parse()
                        .ok()
                        .filter(|bound: &f64| bound.is_finite())
                        .map(|bound| (bound, value)),
                );
            }
            "calls_asked_total" => self.asked += value,
            "calls_sent_total" => self.sent += value,
            "calls_saved_total" => self.saved += value,
            "calls_not_saved_total" => {
                let reason = [label("reason"), label("header")].join(" ");
                *self.not_saved.entry(reason.trim_end().to_owned()).or_default() += value;
            }
            "observed_calls_total" => {
                self.would_save += value;
                self.compared += only_if(label("answer") != "unknown");
                self.would_be_wrong += only_if(label("answer") == "different");
            }
            _ => {}
        }
    }
}

/// A line's name without `nearside_`, its labels and its value, if that is a count.
pub fn sample(line: &str) -> Option<(&str, BTreeMap<&str, String>, u64)> {
    let (series, value) = line.strip_prefix("nearside_")?.rsplit_once(' ')?;
    let (name, mut rest) = series.split_once('{').unwrap_or((series, ""));
    let mut labels = BTreeMap::new();
    while let Some((label, quoted)) = rest.split_once("=\"") {
        let (mut text, mut signs) = (String::new(), quoted.chars());
        loop {
            match signs.next()? {
                '"' => break,
                '\\' => text.push(signs.next().map(|sign| if sign == 'n' { '\n' } else { sign })?),
                sign => text.push(sign),
            }
        }
        labels.insert(label.trim_start_matches(','), text);
        rest = signs.as_str();
    }
    Some((name, labels, value.parse().ok()?))
}
