//! The outbound stage that finds the scope a call was made in, and what the call inherits from it.

use std::sync::Arc;

use tower::service_fn;

use super::{ContextPolicy, message, remove_mesh_headers, trace};
use crate::config::Mode;
use crate::http::{Outcome, Problem, ProxyError, Request, Stage};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let verdict = if let Some(policy) = request.policy::<ContextPolicy>() {
        join(&policy, &mut request)
    } else {
        remove_mesh_headers(request.headers_mut());
        Ok(())
    };
    next.send_if(verdict, request)
}

fn join(policy: &ContextPolicy, request: &mut Request) -> Result<(), Problem> {
    let (route, now) = (Arc::clone(request.route()), request.now());
    let found =
        trace::leave(request.headers_mut()).and_then(|token| policy.context.scopes.find(token));
    request.hints_mut().has_scope_token = found.is_some();
    let scope = match found {
        Some(scope) => {
            policy.context.codec.read_into(&mut scope.state(), request.headers());
            scope
        }
        None => Arc::new(message::scope_of(&policy.context, request)),
    };
    remove_mesh_headers(request.headers_mut());

    let deadline = scope.deadline().filter(|_| !route.is_stream && route.mode == Mode::Enforce);
    if deadline.is_some_and(|deadline| deadline <= now) {
        let detail = "the deadline of the request being served has passed; the call was not sent";
        return Err(Problem::new(ProxyError::ResponseTimeout, detail).by("limit", "deadline"));
    }
    let caller = scope.carried.complete(std::mem::take(request.caller_mut()));
    if route.sends_context && route.sidecar_mode == Mode::Enforce {
        scope.carried.add_to(request.headers_mut(), &caller, &policy.context.carried);
    }
    *request.caller_mut() = caller;
    let hints = request.hints_mut();
    hints.deadline = deadline;
    hints.follows_write = scope.state().marks.stamp(policy.service, route.reads_others()).is_some();
    request.set_scope(scope);
    Ok(())
}
