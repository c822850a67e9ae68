//! Counts the calls that the app asked for on one route, those that were sent, and those saved.

use std::sync::{Arc, LazyLock, OnceLock};

use super::table::{Labels, MetricFamily};
use super::{Counter, METRICS};
use crate::http::{Fingerprint, Outcome, Remedy, Request};

/// As with a `RouteMeter`, a series appears with its first event.
pub struct CallMeter {
    labels: Labels,
    asked: OnceLock<Arc<Counter>>,
    sent: OnceLock<Arc<Counter>>,
    saved: [OnceLock<Arc<Counter>>; Remedy::NAMES.len()],
    observed: [[OnceLock<Arc<Counter>>; 3]; Remedy::NAMES.len()],
}

impl CallMeter {
    pub fn of(caller: &str, service: &str, route: &str) -> Arc<Self> {
        static METERS: LazyLock<MetricFamily<CallMeter>> = LazyLock::new(MetricFamily::default);
        let labels = [("caller", caller), ("service", service), ("route", route)];
        let labels: Labels = labels.map(|(name, value)| (name, value.to_owned())).into();
        METERS.series_or(labels.clone(), || Self {
            labels,
            asked: OnceLock::new(),
            sent: OnceLock::new(),
            saved: [const { OnceLock::new() }; _],
            observed: Default::default(),
        })
    }

    pub fn count_asked(&self) {
        self.asked.get_or_init(|| self.series(&METRICS.calls_asked, None)).inc();
    }

    pub fn count_sent(&self) {
        self.sent.get_or_init(|| self.series(&METRICS.calls_sent, None)).inc();
    }

    /// Also says so in the request's span.
    pub fn count_saved(&self, remedy: Remedy, request: &Request) {
        request.note(remedy);
        self.saved[remedy as usize]
            .get_or_init(|| self.series(&METRICS.calls_saved, Some(remedy)))
            .inc();
    }

    /// Counts a call that `enforce` would have answered with `expected`, once the real answer is in.
    pub fn compare(
        self: &Arc<Self>,
        remedy: Remedy,
        expected: Option<Fingerprint>,
        outcome: &mut Outcome,
    ) {
        let this = Arc::clone(self);
        Fingerprint::of_outcome(outcome, move |real| {
            this.count_observed(
                remedy,
                expected.zip(real).map(|(expected, real)| expected == real),
            );
        });
    }

    pub fn count_observed(&self, remedy: Remedy, is_same: Option<bool>) {
        let at = is_same.map_or(2, usize::from);
        let create = || {
            let more =
                [("remedy", remedy.name()), ("answer", ["different", "same", "unknown"][at])];
            let labels = self
                .labels
                .iter()
                .cloned()
                .chain(more.map(|(name, value)| (name, value.to_owned())));
            METRICS.observed_calls.series_or(labels.collect(), Counter::default)
        };
        self.observed[remedy as usize][at].get_or_init(create).inc();
    }

    fn series(&self, table: &MetricFamily<Counter>, remedy: Option<Remedy>) -> Arc<Counter> {
        let remedy = remedy.map(|remedy| ("remedy", remedy.name().to_owned()));
        table.series_or(self.labels.iter().cloned().chain(remedy).collect(), Counter::default)
    }
}
