//! The stage that counts each call that no stage above has saved, by its reason.

use tower::service_fn;

use super::request::TelemetryPolicy;
use crate::http::{Outcome, Request, Stage};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    if !request.hints().is_own_work
        && let Some(calls) =
            request.route().policy::<TelemetryPolicy>().and_then(|own| own.calls.as_ref())
    {
        calls.count_unsaved(&request);
    }
    next.send(request)
}
