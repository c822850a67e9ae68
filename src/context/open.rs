//! The inbound stage that opens a scope for a request, until its response has ended.

use std::sync::Arc;

use bytes::Bytes;
use tower::service_fn;

use super::scope::{AskedScope, Registration, Scope};
use super::state::ScopeState;
use super::{Context, deadline, remove_mesh_headers, reply, trace, vary};
use crate::http::backend_vary::HeaderDigests;
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::http::{
    BodyEnd, Outcome, ReadCollector, ReadsQuery, Request, Response, ResponseClass, Stage, detour,
};

struct OpenScope {
    context: Arc<Context>,
    scope: Arc<Scope>,
    /// Absent when too many scopes are open. The request's calls then find none.
    registration: Option<Registration>,
    /// Only another sidecar is told of the request's writes.
    is_from_mesh: bool,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.policy::<Context>() {
        Some(context) => detour(OpenScope::new(context, &mut request).keep_through(request, next)),
        None => next.pass_on(request),
    }
}

impl OpenScope {
    fn new(context: Arc<Context>, request: &mut Request) -> Self {
        let mut state = ScopeState::default();
        state.arrived = HeaderDigests::of(request.headers());
        let received = context.codec.read_into(&mut state, request.headers());
        if let Some(ReadsQuery::Read { .. }) = received.query {
            let mut reads = ReadCollector::new(request.now());
            if received.has_marks {
                reads.spoil();
            }
            state.reads = Some(reads.into());
        }
        request.hints_mut().query = received.query;
        let scope = Scope::new(
            context.carried.take_from(request.headers(), request.caller().clone()),
            deadline::of_request(request.headers(), context.default_deadline, request.now()),
            state,
        );
        let scope = Arc::new(scope.asked(received.query));
        let registration = context.scopes.register(&scope);
        trace::enter(request.headers_mut(), registration.as_ref().map(Registration::token));
        Self { context, scope, registration, is_from_mesh: received.has_marks }
    }

    async fn keep_through(self, request: Request, next: impl Stage) -> Outcome {
        let (arrived, query) = (request.now(), self.scope.query);
        let is_about_calls = query.is_some_and(|query| query != ReadsQuery::Write);
        let asked = is_about_calls.then(|| self.context.scopes.begin_asked());
        let mut response = next.send(request).await?;
        let mut reads = None;
        if query.is_some_and(|query| query != ReadsQuery::Verify) {
            let Self { context, scope, .. } = &self;
            reads = Box::pin(reply::entry(context, scope, asked.as_ref(), arrived, &mut response))
                .await?;
        }
        self.close_with(&mut response, reads, asked);
        Ok(response)
    }

    /// Readies the app's response for the caller, and keeps the scope open until its body ends.
    fn close_with(self, response: &mut Response, reads: Option<Bytes>, asked: Option<AskedScope>) {
        let Self { context, scope, registration, is_from_mesh } = self;
        trace::leave(response.headers_mut());
        remove_mesh_headers(response.headers_mut());
        vary::mark_with(&mut scope.state(), response.headers_mut());
        let reported = is_from_mesh.then(|| scope.state().marks.clone());
        let marks = reported.as_ref().and_then(|marks| context.codec.write_marks(marks));
        response.headers_mut().extend(marks.map(|marks| (NEARSIDE_CONTEXT, marks)));
        reads.inspect(|own| fields::add_member(response.headers_mut(), NEARSIDE_CONTEXT, own));
        // A response that continues after its headers is a stream, and deadlines do not apply to
        // it.
        scope.lift_deadline();
        if !response.body().is_streaming() {
            return;
        }
        let reported = reported.filter(|_| ResponseClass::is_pending(response));
        response.body_mut().on_end(move |end| {
            drop((registration, asked));
            // The app may write after its head has gone. The trailers report that.
            if let (BodyEnd::Complete(trailers), Some(reported)) = (end, reported)
                && let marks = &scope.state().marks
                && *marks != reported
            {
                fields::set(trailers, NEARSIDE_CONTEXT, context.codec.write_marks(marks));
            }
        });
    }
}
