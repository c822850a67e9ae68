//! The outbound stage that sends a call with its scope's facts, writes and deadline, and with the
//! cache's query. From the answer it learns what was written and read further down.

use std::sync::Arc;

use tokio::time::Instant;
use tower::service_fn;

use super::scope::Scope;
use super::state::ScopeState;
use super::{CallScope, ContextPolicy, remove_mesh_headers};
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::http::{
    BodyEnd, Outcome, ReadsQuery, Request, RequestClass, ResponseClass, ReturnedReads, Stage,
    detour, timeouts,
};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let (route, hints) = (request.route(), request.hints());
    let query = hints.query.filter(|query| {
        *query != ReadsQuery::Verify || (route.reads_others() && hints.class != RequestClass::Write)
    });
    // The caches behind a composed answer must learn of the request's writes too.
    let carries_scope = route.sends_context || (route.is_lasting && hints.follows_write);
    let scope = carries_scope.then(|| request.scope::<Scope>()).flatten();
    match (scope.is_some() || query.is_some()).then(|| request.policy()).flatten() {
        Some(policy) => detour(attach(policy, scope, query, request, next)),
        None => next.pass_on(request),
    }
}

async fn attach(
    policy: Arc<ContextPolicy>,
    scope: Option<Arc<Scope>>,
    query: Option<ReadsQuery>,
    mut request: Request,
    next: impl Stage,
) -> Outcome {
    let (codec, sends_context) = (&policy.context.codec, request.route().sends_context);
    let header = scope.as_ref().and_then(|scope| match &*scope.state() {
        state if sends_context => codec.write(state),
        state => codec.write_marks(&state.marks),
    });
    fields::set(request.headers_mut(), NEARSIDE_CONTEXT, header);
    if let Some(entry) = query.and_then(|query| codec.seal_query(query)) {
        fields::add_member(request.headers_mut(), NEARSIDE_CONTEXT, &entry);
    }
    if let Some(deadline) = request.hints().deadline.filter(|_| sends_context) {
        timeouts::pass_on(
            request.headers_mut(),
            deadline.saturating_duration_since(Instant::now()),
        );
    }

    let sent = query.map(|_| Instant::now());
    let mut response = next.send(request).await?;
    let received = match &scope {
        Some(scope) => codec.read_into(&mut scope.state(), response.headers()),
        None => codec.read_into(&mut ScopeState::default(), response.headers()),
    };
    remove_mesh_headers(response.headers_mut());
    let returned = received.reads.zip(sent);
    if let Some(returned) = returned.and_then(|(bytes, sent)| ReturnedReads::decode(&bytes, sent)) {
        response.extensions_mut().insert(returned);
    }
    if let Some(scope) = scope.filter(|_| ResponseClass::is_pending(&response)) {
        let call = CallScope { policy, scope };
        response.body_mut().on_end(move |end| {
            if let BodyEnd::Complete(trailers) = end {
                call.absorb(trailers);
            }
        });
    }
    Ok(response)
}
