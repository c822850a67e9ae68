//! Counts and times the requests of one route.

use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, SystemTime};

use http::StatusCode;
use prometheus_client::metrics::exemplar::HistogramWithExemplars;
use tokio::time::Instant;

use super::log::Throttle;
use super::table::{Labels, MetricFamily, Series, SeriesSet, owned};
use super::{Counter, METRICS, Record};
use crate::http::grpc::Code;
use crate::http::{Direction, Outcome, Problem, ProxyError, Response, ResponseClass};

pub type Histogram = HistogramWithExemplars<[(&'static str, String); 1]>;

/// Other codes count under their class, such as `4xx`.
const CODES: [u16; 24] = [
    200, 429, 101, 201, 202, 204, 206, 301, 302, 304, 400, 401, 403, 404, 405, 408, 409, 413, 422,
    431, 500, 502, 503, 504,
];
const CLASSES: usize = 10;
/// The code of a request whose caller left before its answer began, as in nginx.
const ABANDONED: &str = "499";
const SECONDS: [f64; 14] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// A series appears with its first event, so routes that are never called cost a scrape nothing.
pub struct RouteMeter {
    labels: Labels,
    families: &'static MeterFamilies,
    duration: OnceLock<Arc<Histogram>>,
    by_code: SeriesSet<{ CODES.len() + CLASSES }>,
    abandoned: Series,
    by_error: SeriesSet<{ ProxyError::COUNT }>,
    by_failure: SeriesSet<{ FailureReason::NAMES.len() }>,
    by_grpc_code: SeriesSet<{ Code::ALL.len() }>,
}

/// The metrics that a meter's series belong to.
struct MeterFamilies {
    requests: MetricFamily<Counter>,
    duration: MetricFamily<Histogram>,
    grpc_responses: MetricFamily<Counter>,
    failures: MetricFamily<Counter>,
    errors: MetricFamily<Counter>,
}

static OF_ROUTES: LazyLock<MeterFamilies> = LazyLock::new(|| MeterFamilies {
    requests: METRICS.requests.clone(),
    duration: METRICS.request_duration_seconds.clone(),
    grpc_responses: METRICS.grpc_responses.clone(),
    failures: METRICS.failures.clone(),
    errors: METRICS.errors.clone(),
});

static OF_BACKENDS: LazyLock<MeterFamilies> = LazyLock::new(|| MeterFamilies {
    requests: METRICS.backend_requests.clone(),
    duration: METRICS.backend_request_duration_seconds.clone(),
    grpc_responses: METRICS.backend_grpc_responses.clone(),
    failures: METRICS.backend_failures.clone(),
    errors: METRICS.backend_errors.clone(),
});

impl MetricFamily<Histogram> {
    pub fn of_seconds(&self, labels: &[(&'static str, &str)]) -> Arc<Histogram> {
        self.series_or(owned(labels), || Histogram::new(SECONDS.into_iter()))
    }
}

/// Why a request counts as failed. It counts for one reason at most.
#[derive(Clone, Copy)]
enum FailureReason {
    HttpStatus,
    GrpcStatus,
    Abandoned,
}

impl FailureReason {
    const NAMES: [&str; 3] = ["http_status", "grpc_status", "abandoned"];
}

impl RouteMeter {
    /// The same labels give the same meter, so counts carry on across a reload.
    pub fn of(direction: Direction, service: &str, route: &str) -> Arc<Self> {
        let labels = [("direction", direction.name()), ("service", service), ("route", route)];
        Self::shared(owned(&labels), &OF_ROUTES)
    }

    pub(super) fn of_backend(labels: &[(&'static str, &str)]) -> Arc<Self> {
        Self::shared(owned(labels), &OF_BACKENDS)
    }

    fn shared(labels: Labels, families: &'static MeterFamilies) -> Arc<Self> {
        static METERS: LazyLock<MetricFamily<RouteMeter>> = LazyLock::new(MetricFamily::default);
        METERS.series_or(labels.clone(), || Self {
            labels,
            families,
            duration: OnceLock::new(),
            by_code: SeriesSet::default(),
            abandoned: OnceLock::new(),
            by_error: SeriesSet::default(),
            by_failure: SeriesSet::default(),
            by_grpc_code: SeriesSet::default(),
        })
    }

    /// Counts a request whose answer has begun.
    pub fn record(
        self: &Arc<Self>,
        outcome: &mut Outcome,
        is_grpc: bool,
        grpc_due: Option<Instant>,
        began: Instant,
        record: Option<&Record>,
    ) {
        let trace = trace_id(record);
        match outcome {
            Ok(response) => {
                self.count_code(response.status());
                if is_grpc {
                    self.count_grpc_response(response, grpc_due);
                }
            }
            Err(problem) => {
                self.count_problem(problem);
                if is_grpc {
                    self.count_grpc_code(problem.grpc_code());
                }
                if let Some(trace) = &trace {
                    self.point_to_trace(problem, trace);
                }
            }
        }
        self.time(began.elapsed(), trace);
    }

    /// Counts a request whose caller gave up after `waited`.
    pub fn record_abandoned(&self, is_grpc: bool, waited: Duration, record: Option<&Record>) {
        self.abandoned
            .get_or_init(|| self.series(&self.families.requests, "code", ABANDONED))
            .inc();
        self.count_failure(FailureReason::Abandoned);
        if is_grpc {
            self.count_grpc_code(Code::Cancelled);
        }
        self.time(waited, trace_id(record));
    }

    pub fn count_problem(&self, problem: &Problem) {
        self.count_code(problem.status());
        self.count_error(problem.error());
    }

    pub fn count_error(&self, error: ProxyError) {
        let create = || self.series(&self.families.errors, "error", error.name());
        self.by_error[error as usize].get_or_init(create).inc();
    }

    fn time(&self, took: Duration, trace_id: Option<String>) {
        let create = || {
            let histogram = || Histogram::new(SECONDS.into_iter());
            self.families.duration.series_or(self.labels.clone(), histogram)
        };
        let (at, exemplar) = trace_id.map(|id| (SystemTime::now(), [("trace_id", id)])).unzip();
        self.duration.get_or_init(create).observe(took.as_secs_f64(), exemplar, at);
    }

    fn point_to_trace(&self, problem: &Problem, trace_id: &str) {
        static THROTTLE: Throttle = Throttle::new();
        if ResponseClass::of_problem(problem).is_failure()
            && let [(_, direction), (_, service), (_, route)] = &self.labels[..]
            && let Some(left_out) = THROTTLE.admit(Instant::now())
        {
            let detail = problem.detail();
            tracing::warn!(
                direction,
                service,
                route,
                detail,
                trace_id,
                left_out,
                "a request failed"
            );
        }
    }

    fn count_code(&self, status: StatusCode) {
        let class = usize::from(status.as_u16() / 100);
        let listed = CODES.iter().position(|&code| code == status);
        let create = || {
            let code = listed.map_or_else(|| format!("{class}xx"), |_| status.as_str().to_owned());
            self.series(&self.families.requests, "code", &code)
        };
        self.by_code[listed.unwrap_or(CODES.len() + class)].get_or_init(create).inc();
        if ResponseClass::of_status(status).is_failure() {
            self.count_failure(FailureReason::HttpStatus);
        }
    }

    /// A gRPC status is in the response's head, or else comes at the end of its body.
    fn count_grpc_response(self: &Arc<Self>, response: &mut Response, due: Option<Instant>) {
        let is_told_by_grpc = ResponseClass::of_status(response.status()) == ResponseClass::Success;
        let this = Arc::clone(self);
        let count = move |code| {
            this.count_grpc_code(code);
            if is_told_by_grpc && ResponseClass::of_grpc(code).is_failure() {
                this.count_failure(FailureReason::GrpcStatus);
            }
        };
        match Code::of_head(response) {
            Some(code) => count(code),
            None => response.body_mut().on_end(move |end| count(Code::of_end_by(&end, due))),
        }
    }

    fn count_grpc_code(&self, code: Code) {
        let create = || self.series(&self.families.grpc_responses, "grpc_status", code.name());
        self.by_grpc_code[code as usize].get_or_init(create).inc();
    }

    fn count_failure(&self, reason: FailureReason) {
        let create = || {
            self.series(&self.families.failures, "reason", FailureReason::NAMES[reason as usize])
        };
        self.by_failure[reason as usize].get_or_init(create).inc();
    }

    fn series(
        &self,
        table: &MetricFamily<Counter>,
        label: &'static str,
        value: &str,
    ) -> Arc<Counter> {
        let labels = self.labels.iter().cloned().chain([(label, value.to_owned())]);
        table.series_or(labels.collect(), Counter::default)
    }
}

fn trace_id(record: Option<&Record>) -> Option<String> {
    record?.recorded_trace().map(|id| format!("{id:032x}"))
}
