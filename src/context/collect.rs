//! The outbound stage that notes what each call has read, while a caller's cache wants to know
//! what the request being served is built from.

use std::sync::Arc;

use http::Method;
use tower::service_fn;

use super::scope::{Scope, Scopes};
use super::{ContextPolicy, trace};
use crate::http::{Outcome, ReadSet, ReadsQuery, Request, Route, Stage, detour, target};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let Some(scopes) = asked_scopes(&request) else { return next.pass_on(request) };
    let Some(scope) = trace::token(request.headers()).and_then(|token| scopes.find(token)) else {
        request.hints_mut().is_collected = true;
        return detour(collect_stray(scopes, request, next));
    };
    match scope.query {
        Some(ReadsQuery::Read { is_observed, .. }) => {
            let hints = request.hints_mut();
            (hints.is_collected, hints.is_collected_to_observe) = (true, is_observed);
            detour(collect(scope, request, next))
        }
        Some(ReadsQuery::Verify) => {
            request.hints_mut().query = scope.query;
            next.pass_on(request)
        }
        Some(ReadsQuery::Write) | None => next.pass_on(request),
    }
}

/// For a tunnel that may carry HTTP. The app can make any call inside it, at any time.
pub fn note_tunnel(route: &Route) {
    if let Some(policy) = route.policy::<ContextPolicy>().filter(|_| route.is_of_listed_service()) {
        policy.context.scopes.note_tunnel(&route.service);
    }
}

/// `None` while no caller has a query about any request's calls.
fn asked_scopes(request: &Request) -> Option<Arc<Scopes>> {
    let scopes = &request.route().policy::<ContextPolicy>()?.context.scopes;
    if request.method() == Method::CONNECT {
        // What goes to port 443 is an outside service's, and could not be seen anyway.
        if target::host_and_port(request).is_some_and(|(_, port)| port != 443) {
            note_tunnel(request.route());
        }
        return None;
    }
    scopes.are_asked().then(|| Arc::clone(scopes))
}

async fn collect(scope: Arc<Scope>, request: Request, next: impl Stage) -> Outcome {
    scope.state().reads.iter_mut().for_each(|reads| reads.begin_call());
    let mut outcome = next.send(request).await;
    let set = take_set(&mut outcome);
    scope.state().reads.iter_mut().for_each(|reads| reads.end_call(set.as_ref()));
    outcome
}

async fn collect_stray(scopes: Arc<Scopes>, request: Request, next: impl Stage) -> Outcome {
    scopes.stray_calls.lock().begin_call();
    let mut outcome = next.send(request).await;
    scopes.stray_calls.lock().end_call(take_set(&mut outcome).as_ref());
    outcome
}

fn take_set(outcome: &mut Outcome) -> Option<ReadSet> {
    outcome.as_mut().ok()?.extensions_mut().remove()
}
