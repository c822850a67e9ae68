//! The outbound stage that sends a call with its scope's facts, writes and deadline, and learns
//! from the answer what was written further down.

use tokio::time::Instant;
use tower::service_fn;

use super::CallScope;
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::http::{BodyEnd, Outcome, Request, ResponseClass, Stage, detour, timeouts};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.route().sends_context.then(|| CallScope::of(&request)).flatten() {
        Some(call) => detour(attach(call, request, next)),
        None => next.pass_on(request),
    }
}

async fn attach(call: CallScope, mut request: Request, next: impl Stage) -> Outcome {
    let header = call.codec().write(&call.scope.state(), true);
    fields::set(request.headers_mut(), NEARSIDE_CONTEXT, header);
    if let Some(deadline) = request.hints().deadline {
        timeouts::pass_on(
            request.headers_mut(),
            deadline.saturating_duration_since(Instant::now()),
        );
    }
    let mut response = next.send(request).await?;
    call.absorb(response.headers_mut());
    if ResponseClass::is_pending(&response) {
        response.body_mut().on_end(move |end| {
            if let BodyEnd::Complete(trailers) = end {
                call.absorb(trailers);
            }
        });
    }
    Ok(response)
}
