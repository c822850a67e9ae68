//! What is known of one endpoint from its answers.

use std::time::Duration;

use tokio::time::Instant;

const FAILURES_TO_EJECT: u32 = 5;
const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);
/// Longer than the usual drain delay, after which a draining endpoint refuses connections.
const DRAINING_FOR: Duration = Duration::from_secs(10);
/// An old latency fades over about this many seconds, so that a slow endpoint is tried again.
const LATENCY_FADING: f64 = 2.0;
const FAILURES_FADING: f64 = 10.0;
const NEGLIGIBLE_RATE: f64 = 0.01;
const COLDEST: f64 = 0.1;

/// How a request to an endpoint ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HealthSample {
    Answered,
    /// Its answer has begun well. How that ends is reported later.
    HeadOnly,
    /// It answered, and said that it is draining.
    Draining,
    /// It has begun to close every connection.
    SeemsDraining,
    Failed,
    Unreachable,
    /// The caller gave up, so the endpoint would have taken at least this long.
    Abandoned,
}

#[derive(Debug, Default)]
pub struct Health {
    /// In seconds, with when it was measured.
    latency: Option<(f64, Instant)>,
    /// The moving share of its calls that fail, with when that was measured.
    failure_rate: Option<(f64, Instant)>,
    /// Consecutive failures.
    failures: u32,
    ejections: u32,
    out_until: Option<Instant>,
    /// `None` for an endpoint that was there from the start.
    warming_since: Option<Instant>,
}

impl Health {
    pub fn new(warming_since: Option<Instant>) -> Self {
        Self { warming_since, ..Self::default() }
    }

    /// When the endpoint returns to use, if it is out now.
    pub fn out_until(&self, now: Instant) -> Option<Instant> {
        self.out_until.filter(|until| now < *until)
    }

    pub fn latency(&self, now: Instant) -> Option<f64> {
        self.latency.map(|measured| faded(measured, LATENCY_FADING, now))
    }

    /// The fraction of its normal traffic that the endpoint gets. It grows to 1 during warm-up.
    pub fn warmth(&self, warm_up: Duration, now: Instant) -> f64 {
        let age = self.warming_since.map(|since| now.saturating_duration_since(since));
        age.filter(|age| *age < warm_up)
            .map_or(1.0, |age| age.div_duration_f64(warm_up).max(COLDEST))
    }

    /// The chance that the endpoint is picked as the better of two. Lower while it is cold or
    /// failing.
    pub fn weight(&self, warm_up: Duration, now: Instant) -> f64 {
        (self.warmth(warm_up, now) * (1.0 - self.failure_rate(now)).powi(2)).max(COLDEST)
    }

    /// Returns whether the endpoint should be ejected. `took` is the time to the response's head.
    pub fn record(&mut self, sample: HealthSample, took: Option<Duration>, now: Instant) -> bool {
        if let Some(took) = took {
            self.record_latency(sample, took.as_secs_f64(), now);
        }
        let has_failed = matches!(sample, HealthSample::Failed | HealthSample::Unreachable);
        if has_failed || (sample == HealthSample::Answered && self.failure_rate.is_some()) {
            let rate = 0.8 * self.failure_rate(now) + if has_failed { 0.2 } else { 0.0 };
            self.failure_rate = (rate > NEGLIGIBLE_RATE).then_some((rate, now));
        }
        match sample {
            HealthSample::Answered if self.out_until(now).is_none() => {
                (self.failures, self.ejections) = (0, 0);
            }
            HealthSample::Draining => self.mark_draining(now),
            HealthSample::Failed => self.failures = self.failures.saturating_add(1),
            HealthSample::Unreachable => self.failures = FAILURES_TO_EJECT,
            HealthSample::Answered
            | HealthSample::HeadOnly
            | HealthSample::SeemsDraining
            | HealthSample::Abandoned => {}
        }
        has_failed && self.failures >= FAILURES_TO_EJECT && self.out_until(now).is_none()
    }

    /// The estimate rises fast and falls slowly, and a quick failure never lowers it.
    fn record_latency(&mut self, sample: HealthSample, took: f64, now: Instant) {
        let is_good = matches!(
            sample,
            HealthSample::Answered | HealthSample::HeadOnly | HealthSample::Draining
        );
        let latency = match self.latency(now) {
            Some(known) if took > known => Some(f64::midpoint(known, took)),
            Some(known) if is_good => Some(0.9 * known + 0.1 * took),
            None if is_good || sample == HealthSample::Abandoned => Some(took),
            known => known,
        };
        self.latency = latency.map(|seconds| (seconds, now));
    }

    fn failure_rate(&self, now: Instant) -> f64 {
        self.failure_rate.map_or(0.0, |measured| faded(measured, FAILURES_FADING, now))
    }

    /// Each ejection lasts twice as long as the last. The failure count is kept, so one more
    /// failure ejects the endpoint again.
    pub fn eject(&mut self, now: Instant) {
        self.take_out(now + (FIRST_EJECTION * (1 << self.ejections.min(8))).min(LONGEST_EJECTION));
        self.ejections = self.ejections.saturating_add(1);
    }

    pub fn mark_draining(&mut self, now: Instant) {
        self.take_out(now + DRAINING_FOR);
    }

    fn take_out(&mut self, until: Instant) {
        (self.out_until, self.warming_since) = (Some(until), Some(until));
    }
}

fn faded((value, at): (f64, Instant), over_seconds: f64, now: Instant) -> f64 {
    value * (-now.saturating_duration_since(at).as_secs_f64() / over_seconds).exp()
}
