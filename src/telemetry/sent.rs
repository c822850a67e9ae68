//! The stage that counts the calls that leave the pod: each try, shared fetch and bulk call.

use std::sync::Arc;

use tower::service_fn;

use super::backend::BackendMeter;
use super::request::TelemetryPolicy;
use crate::http::{Outcome, Request, Stage, detour};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    if let Some(calls) =
        request.route().policy::<TelemetryPolicy>().and_then(|own| own.calls.as_ref())
    {
        calls.count_sent();
    }
    match request.destination().backend().and_then(|own| own.policies.get::<BackendMeter>()) {
        Some(meter) => detour(Arc::clone(meter).send(request, next)),
        None => next.pass_on(request),
    }
}
