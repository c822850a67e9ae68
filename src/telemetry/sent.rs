//! The stage that counts the calls that leave the pod: each try, shared fetch and bulk call.

use tower::service_fn;

use super::request::TelemetryPolicy;
use crate::http::{Outcome, Request, Stage};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    if let Some(calls) =
        request.route().policy::<TelemetryPolicy>().and_then(|own| own.calls.as_ref())
    {
        calls.count_sent();
    }
    next.send(request)
}
