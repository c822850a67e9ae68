//! The inbound stage in which a provider's sidecar vouches for an answer.

use std::sync::Arc;

use http::Method;
use tower::service_fn;

use super::announce::Announcer;
use crate::config::Share;
use crate::http::{
    Outcome, OwnService, ReadsQuery, Request, RequestClass, ServiceRead, Stage, Subject, detour,
};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let Some(query) = request.hints().query else { return next.pass_on(request) };
    // A sidecar that has no routes for its own service takes the caller's word that a POST only reads.
    let has_no_routes =
        request.route().policy::<OwnService>().is_some_and(|own| own.0.listed.is_empty());
    if query != ReadsQuery::Write && request.method() == Method::POST && has_no_routes {
        request.hints_mut().class = RequestClass::Read;
    }
    match (query, request.policy::<Announcer>()) {
        (ReadsQuery::Read { share, .. }, Some(own)) => detour(stamp(own, share, request, next)),
        (ReadsQuery::Write, Some(own)) => detour(stamp(own, Share::Everyone, request, next)),
        _ => next.pass_on(request),
    }
}

async fn stamp(
    announcer: Arc<Announcer>,
    share: Share,
    request: Request,
    next: impl Stage,
) -> Outcome {
    // Before the app reads, so that any write that it misses gets a later stamp.
    let stamped = announcer.stamp(request.now());
    let callers = Subject::of_reader(request.caller(), share);
    let mut response = next.send(request).await?;
    if let Some((service, stamp)) = stamped {
        let mut own = ServiceRead { service, stamp, callers: Vec::new(), names: Vec::new() };
        own.add(&callers, Subject::of_response(response.headers()));
        response.extensions_mut().insert(own);
    }
    Ok(response)
}
