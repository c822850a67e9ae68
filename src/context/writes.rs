//! The outbound stage that marks a service as written to, so that a request reads its own writes.

use tower::service_fn;

use super::CallScope;
use super::marks::ServiceId;
use crate::http::{Outcome, Request, RequestClass, ResponseClass, Stage, detour};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let is_marked =
        request.class() == RequestClass::Write && request.route().is_of_listed_service();
    match is_marked.then(|| CallScope::of(&request)).flatten() {
        Some(call) => detour(write(call, request, next)),
        None => next.pass_on(request),
    }
}

/// Marks the service when the write is sent, when its answer begins and when that ends, since a
/// fact that was fetched in between may predate it.
async fn write(call: CallScope, request: Request, next: impl Stage) -> Outcome {
    let (route, service) = (request.route(), call.policy.service);
    let is_shown = !route.is_observed() && (call.policy.has_facts || route.sends_context);
    // Without a good answer to say what was written further down, anything may have been.
    let after_failure = if route.sends_context { ServiceId::ANY } else { service };

    call.mark_written(service);
    let mut at_head = MarkOnDrop { call: &call, service: after_failure };
    let mut response = next.send(request).await?;
    if !ResponseClass::of_response(&response).is_failure() {
        at_head.service = service;
    }
    drop(at_head);

    if is_shown {
        call.show(response.headers_mut());
    }
    if ResponseClass::is_pending(&response) {
        ResponseClass::on_end(&mut response, move |class| {
            let written = if class.is_failure() { after_failure } else { service };
            call.mark_written(written);
        });
    }
    Ok(response)
}

/// Marks the service however the wait ends, a hang-up included.
struct MarkOnDrop<'a> {
    call: &'a CallScope,
    service: ServiceId,
}

impl Drop for MarkOnDrop<'_> {
    fn drop(&mut self) {
        self.call.mark_written(self.service);
    }
}
