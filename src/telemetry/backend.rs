//! Counts and times the calls of one backend, so that a canary can be judged against the rest.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Counter, METRICS, RouteMeter};
use crate::http::{Outcome, Problem, ProxyError, Request, Stage, grpc};

pub struct BackendMeter {
    asked: Arc<Counter>,
    /// Each try that is sent, since hits and retries would hide a backend's faults.
    tries: Arc<RouteMeter>,
}

/// A try whose answer has not begun.
struct PendingTry {
    /// Absent once it has been counted.
    meter: Option<Arc<RouteMeter>>,
    began: Instant,
    is_grpc: bool,
    times_out_at: Option<Instant>,
}

impl BackendMeter {
    pub fn new(service: &str, backend: &str) -> Self {
        let labels = [("service", service), ("backend", backend)];
        Self {
            asked: METRICS.backend_calls_asked.series(&labels),
            tries: RouteMeter::of_backend(&labels),
        }
    }

    pub fn count_asked(&self) {
        self.asked.inc();
    }

    pub(super) async fn send(self: Arc<Self>, request: Request, next: impl Stage) -> Outcome {
        let mut pending = PendingTry {
            meter: Some(Arc::clone(&self.tries)),
            began: Instant::now(),
            is_grpc: request.is_grpc(),
            times_out_at: request.hints().times_out_at,
        };
        let grpc_due = grpc::due(&request);
        let mut outcome = next.send(request).await;
        pending.meter = None;
        self.tries.record(&mut outcome, pending.is_grpc, grpc_due, pending.began, None);
        outcome
    }
}

impl Drop for PendingTry {
    fn drop(&mut self) {
        let Some(meter) = self.meter.take() else { return };
        if self.times_out_at.is_some_and(|end| end <= Instant::now()) {
            let mut late = Err(Problem::new(ProxyError::ResponseTimeout, ""));
            meter.record(&mut late, self.is_grpc, None, self.began, None);
        } else {
            meter.record_abandoned(self.is_grpc, self.began.elapsed(), None);
        }
    }
}
