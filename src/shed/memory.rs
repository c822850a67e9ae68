//! The stage that refuses new work when the container's memory limit is near.

use tower::service_fn;

use crate::http::{Direction, Outcome, Problem, Request, Stage};
use crate::memory::{BUDGET, Pressure};
use crate::telemetry::METRICS;

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    // The app's own calls finish requests that were let in, so they are refused last.
    let refused_from = match request.route().direction {
        Direction::Inbound => Pressure::High,
        Direction::Outbound => Pressure::Critical,
    };
    next.send_if(judge(refused_from), request)
}

pub fn judge(refused_from: Pressure) -> Result<(), Problem> {
    if BUDGET.is_under(refused_from) {
        METRICS.memory_refusals.inc();
        return Err(Problem::out_of_memory());
    }
    Ok(())
}
