//! Works out every rate, share and quantile that `top`, the status page and the dashboard show.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::figures::{Figures, LinkSecurity, RouteFigures};

/// One sidecar's figures, and those of a moment before.
#[derive(Clone, Copy)]
pub struct FigureSample<'a> {
    pub before: Option<&'a Figures>,
    pub now: &'a Figures,
}

/// Sidecars of one name are added up. In each list, what is failing comes first.
#[derive(Default, Serialize)]
pub struct Report {
    pub inbound: TrafficFigures,
    pub outbound: TrafficFigures,
    /// Each sidecar name's requests, and its calls to each service.
    pub services: Vec<TrafficRow>,
    pub routes: Vec<TrafficRow>,
    pub backends: Vec<BackendRow>,
    pub rules: Vec<RuleRow>,
}

/// All callers' tries at one backend.
#[derive(Serialize)]
pub struct BackendRow {
    pub service: String,
    pub backend: String,
    #[serde(flatten)]
    pub traffic: TrafficFigures,
    /// Of its service's calls lately, the saved ones too. Absent while there are none.
    pub share: Option<f64>,
    /// Of its tries, lately and in all.
    pub failing_share: Option<f64>,
    pub failed_share: Option<f64>,
}

#[derive(Clone, Serialize)]
pub struct TrafficRow {
    pub sidecar: String,
    pub is_inbound: bool,
    pub service: String,
    pub route: String,
    /// Absent where it is not known.
    pub security: Option<LinkSecurity>,
    #[serde(flatten)]
    pub traffic: TrafficFigures,
}

#[derive(Clone, Default, Serialize)]
pub struct TrafficFigures {
    /// Since each sidecar started, or last changed a mode or its name.
    pub in_all: TrafficWindow,
    /// Absent until a sidecar has been looked at twice.
    pub per_second: Option<TrafficWindow>,
}

#[derive(Clone, Default, Serialize)]
pub struct TrafficWindow {
    pub requests: f64,
    pub failed: f64,
    pub abandoned: f64,
    /// With 429, or by a rule.
    pub refused: f64,
    pub asked: f64,
    pub sent: f64,
    pub saved: f64,
    pub would_save: f64,
    pub not_saved: BTreeMap<String, f64>,
    /// Of the calls that were asked for. Absent where there are none to speak of.
    pub saved_share: Option<f64>,
    pub would_save_share: Option<f64>,
    /// Of the observed answers that were compared.
    pub wrong_share: Option<f64>,
    pub p50: Option<Quantile>,
    pub p99: Option<Quantile>,
    #[serde(skip)]
    compared: f64,
    #[serde(skip)]
    wrong: f64,
    #[serde(skip)]
    timed: f64,
    #[serde(skip)]
    within: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Quantile {
    pub seconds: f64,
    /// It is past the histogram's last bound, which `seconds` then is.
    pub is_over: bool,
}

#[derive(Serialize)]
pub struct RuleRow {
    pub sidecar: String,
    pub kind: String,
    pub name: String,
    pub is_observed: bool,
    pub in_all: u64,
    pub per_second: Option<f64>,
    pub most_limited: Option<String>,
    #[serde(skip)]
    by_caller: BTreeMap<String, u64>,
}

impl Report {
    pub fn of(samples: &[FigureSample<'_>]) -> Self {
        let mut report = Self::default();
        let (mut services, mut routes, mut rules) =
            (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for sample in samples {
            let (now, earlier) = (sample.now, sample.earlier());
            let known: HashMap<_, _> = earlier
                .iter()
                .flat_map(|(before, _)| &before.routes)
                .map(|own| (own.key(), own))
                .collect();
            report.inbound.begin(earlier.is_some());
            report.outbound.begin(earlier.is_some());
            for route in &now.routes {
                let recent = earlier
                    .map(|(_, seconds)| (route.since(known.get(&route.key()).copied()), seconds));
                let (service, security) =
                    (route.service.as_str(), now.security.get(&route.service).copied());
                for (rows, label) in [(&mut services, ""), (&mut routes, route.route.as_str())] {
                    let row = rows
                        .entry((&now.name, !route.is_inbound, service, label))
                        .or_insert_with(|| TrafficRow {
                            sidecar: now.name.clone(),
                            is_inbound: route.is_inbound,
                            service: service.to_owned(),
                            route: label.to_owned(),
                            security: security.filter(|_| !route.is_inbound),
                            traffic: TrafficFigures::default(),
                        });
                    row.security = row.security.zip(security).map(|(own, other)| own.with(other));
                    row.traffic.add(route, recent.as_ref());
                }
                let side =
                    if route.is_inbound { &mut report.inbound } else { &mut report.outbound };
                side.add(route, recent.as_ref());
            }
            sample.add_rules(&mut rules);
        }
        report.inbound.finish();
        report.outbound.finish();
        (report.services, report.routes) =
            (ranked(services.into_values()), ranked(routes.into_values()));
        report.backends = BackendRow::all_of(samples);
        report.rules = rules.into_values().collect();
        report.rules.sort_by_key(|rule| Reverse(rule.in_all));
        report
    }
}

impl BackendRow {
    /// By name, so that a service's backends stand together.
    fn all_of(samples: &[FigureSample<'_>]) -> Vec<Self> {
        let mut all = BTreeMap::<_, TrafficFigures>::new();
        for sample in samples {
            for own in &sample.now.backends {
                let recent = sample.earlier().map(|(before, seconds)| {
                    (own.since(before.backends.iter().find(|old| old.key() == own.key())), seconds)
                });
                all.entry((&own.service, &own.route)).or_default().add(own, recent.as_ref());
            }
        }
        let asked = |own: &TrafficFigures| own.per_second.as_ref().map_or(0.0, |own| own.asked);
        let mut totals = HashMap::<_, f64>::new();
        for ((service, _), own) in &all {
            *totals.entry(*service).or_default() += asked(own);
        }
        let part = |part: f64, whole: f64| (whole > 0.0).then(|| (part / whole).min(1.0));
        let failed = |own: &TrafficWindow| part(own.failed, own.requests);
        let row = |((service, backend), mut traffic): ((&String, &String), TrafficFigures)| {
            traffic.finish();
            Self {
                service: service.clone(),
                backend: backend.clone(),
                share: part(asked(&traffic), totals[service]),
                failing_share: traffic.per_second.as_ref().and_then(failed),
                failed_share: failed(&traffic.in_all),
                traffic,
            }
        };
        all.into_iter().map(row).collect()
    }
}

impl<'a> FigureSample<'a> {
    /// With the seconds in between. Counts from before a restart or a change of mode give no rate.
    fn earlier(self) -> Option<(&'a Figures, f64)> {
        let before = self.before.filter(|own| own.period == self.now.period)?;
        Some((before, self.now.seconds - before.seconds)).filter(|(_, seconds)| *seconds > 0.0)
    }

    fn add_rules(self, rules: &mut BTreeMap<(&'a str, &'a str, &'a str, bool), RuleRow>) {
        for rule in &self.now.rules {
            let key =
                (self.now.name.as_str(), rule.kind.as_str(), rule.name.as_str(), rule.is_observed);
            let row = rules.entry(key).or_insert_with(|| RuleRow {
                sidecar: self.now.name.clone(),
                kind: rule.kind.clone(),
                name: rule.name.clone(),
                is_observed: rule.is_observed,
                in_all: 0,
                per_second: None,
                most_limited: None,
                by_caller: BTreeMap::new(),
            });
            row.in_all += rule.refusals;
            if let Some((before, seconds)) = self.earlier() {
                *row.per_second.get_or_insert(0.0) +=
                    number(rule.since(&before.rules).refusals) / seconds;
            }
            let limited = self.now.most_limited.iter().filter(|_| rule.kind == "limit");
            for own in
                limited.filter(|own| own.limit == rule.name && own.is_observed == rule.is_observed)
            {
                *row.by_caller.entry(own.name.clone()).or_default() += own.refusals;
            }
            row.most_limited =
                row.by_caller.iter().max_by_key(|own| own.1).map(|own| own.0.clone());
        }
    }
}

fn ranked(rows: impl Iterator<Item = TrafficRow>) -> Vec<TrafficRow> {
    let mut rows: Vec<_> = rows.collect();
    for row in &mut rows {
        row.traffic.finish();
    }
    // By counts and not by rates, so that rows hold still for a reader.
    let rank = |TrafficRow { traffic, is_inbound, .. }: &TrafficRow| {
        let is_failing = traffic.per_second.as_ref().is_some_and(|own| own.failed > 0.0);
        (!is_failing, traffic.in_all.failed == 0.0, !is_inbound)
    };
    let requests = |row: &TrafficRow| row.traffic.in_all.requests;
    rows.sort_by(|a, b| rank(a).cmp(&rank(b)).then(requests(b).total_cmp(&requests(a))));
    rows
}

impl TrafficFigures {
    /// A sidecar that has no such traffic has a rate all the same.
    fn begin(&mut self, has_rate: bool) {
        if has_rate {
            self.per_second.get_or_insert_default();
        }
    }

    fn add(&mut self, route: &RouteFigures, recent: Option<&(RouteFigures, f64)>) {
        self.in_all.add(route, 1.0);
        if let Some((recent, seconds)) = recent {
            self.per_second.get_or_insert_default().add(recent, *seconds);
        }
    }

    fn finish(&mut self) {
        self.per_second.iter_mut().chain([&mut self.in_all]).for_each(TrafficWindow::finish);
    }
}

impl TrafficWindow {
    fn add(&mut self, route: &RouteFigures, seconds: f64) {
        let rate = |count| number(count) / seconds;
        for (sum, count) in [
            (&mut self.requests, route.requests),
            (&mut self.failed, route.failed),
            (&mut self.abandoned, route.abandoned),
            (&mut self.refused, route.refused + route.denied),
            (&mut self.asked, route.asked),
            (&mut self.sent, route.sent),
            (&mut self.saved, route.saved),
            (&mut self.would_save, route.would_save),
            (&mut self.compared, route.compared),
            (&mut self.wrong, route.would_be_wrong),
            (&mut self.timed, route.timed.unwrap_or(route.requests)),
        ] {
            *sum += rate(count);
        }
        for (reason, count) in route.not_saved.iter().filter(|(_, count)| **count > 0) {
            *self.not_saved.entry(reason.clone()).or_default() += rate(*count);
        }
        self.within.resize(self.within.len().max(route.latency.len()), (0.0, 0.0));
        for (sum, &(bound, count)) in self.within.iter_mut().zip(&route.latency) {
            *sum = (bound, sum.1 + rate(count));
        }
    }

    fn finish(&mut self) {
        // A call may be asked for in one second and saved in the next.
        let of_asked = |part: f64| (part > 0.0).then(|| (part / self.asked).min(1.0));
        (self.saved_share, self.would_save_share) =
            (of_asked(self.saved), of_asked(self.would_save));
        self.wrong_share = (self.compared > 0.0).then(|| self.wrong / self.compared);
        (self.p50, self.p99) = (self.quantile(0.5), self.quantile(0.99));
    }

    /// Within its bucket, it is placed as Prometheus places it.
    fn quantile(&self, quantile: f64) -> Option<Quantile> {
        let rank =
            Some(quantile * self.timed).filter(|rank| *rank > 0.0 && !self.within.is_empty())?;
        let mut below = (0.0, 0.0);
        for &(bound, count) in &self.within {
            if count >= rank {
                let seconds = below.0 + (bound - below.0) * (rank - below.1) / (count - below.1);
                return Some(Quantile { seconds, is_over: false });
            }
            below = (bound, count);
        }
        Some(Quantile { seconds: below.0, is_over: true })
    }
}

#[expect(clippy::cast_precision_loss, reason = "it is only shown")]
pub fn number(count: u64) -> f64 {
    count as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(period: &str, seconds: f64, requests: u64, quick: u64) -> Figures {
        let latency = vec![(0.001, quick), (10.0, quick)];
        let routes = vec![RouteFigures {
            requests,
            timed: Some(requests),
            latency,
            ..RouteFigures::default()
        }];
        Figures { period: period.into(), seconds, routes, ..Figures::default() }
    }

    fn recent(pairs: &[(Option<Figures>, Figures)]) -> Option<TrafficWindow> {
        let samples: Vec<_> = pairs
            .iter()
            .map(|(before, now)| FigureSample { before: before.as_ref(), now })
            .collect();
        Report::of(&samples).routes.remove(0).traffic.per_second
    }

    #[test]
    fn a_rate_needs_two_looks_at_one_process_and_replicas_add_up() {
        assert!(recent(&[(None, figures("a", 9.0, 900, 900))]).is_none());
        assert!(recent(&[(Some(figures("a", 5.0, 900, 900)), figures("b", 30.0, 7, 7))]).is_none());

        let replica = |seconds| (Some(figures("a", 1.0, 0, 0)), figures("a", seconds, 100, 100));
        assert_eq!(recent(&[replica(2.0), replica(5.0)]).map(|own| own.requests), Some(125.0));
    }

    #[test]
    fn an_idle_route_has_no_latency_and_a_very_slow_one_is_over_the_last_bound() {
        let p99 = |requests| {
            let window = recent(&[(Some(figures("a", 1.0, 5, 5)), figures("a", 2.0, requests, 5))]);
            window.unwrap().p99.map(|own| (own.seconds, own.is_over))
        };
        assert_eq!([p99(5), p99(6)], [None, Some((10.0, true))]);
    }
}
