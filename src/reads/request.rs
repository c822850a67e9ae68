//! The stage that reads a request's body, for its key and, with GraphQL, for its class.

use std::sync::Arc;

use http::Method;
use http::header::EXPECT;
use tower::service_fn;

use super::ReadPolicy;
use super::held::HeldBody;
use crate::http::graphql::{self, GraphqlOperation};
use crate::http::grpc::{self, GrpcMessage};
use crate::http::{
    Content, Digest, Direction, Outcome, OwnService, Reason, Request, RequestClass, Stage, detour,
    folded, reuse,
};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match policy_for(&request) {
        Some(policy) => detour(policy.send(request, next)),
        None => next.pass_on(request),
    }
}

/// `None` for a request whose body makes no difference.
fn policy_for(request: &Request) -> Option<Arc<ReadPolicy>> {
    let route = request.route();
    let policy = match route.direction {
        Direction::Outbound => route.policy::<ReadPolicy>()?,
        Direction::Inbound => {
            let as_called = route.policy::<OwnService>()?.0.find(request);
            as_called.policy::<ReadPolicy>().filter(|own| own.graphql.is_some())?
        }
    };
    let has_use = match *request.method() {
        Method::GET | Method::HEAD | Method::POST | Method::QUERY if policy.graphql.is_some() => {
            true
        }
        Method::POST => policy.shares_posts,
        Method::GET => policy.shares_safe_bodies && !request.body().is_empty(),
        Method::QUERY => policy.shares_safe_bodies,
        _ => false,
    };
    let is_stream = request.class() == RequestClass::Stream || request.hints().is_connection_bound;
    (has_use && !is_stream).then(|| Arc::clone(policy))
}

impl ReadPolicy {
    async fn send(self: Arc<Self>, mut request: Request, next: impl Stage) -> Outcome {
        // A caller that expects a 100 sends nothing until the origin has spoken.
        let limit = if request.headers().contains_key(EXPECT) { None } else { Some(self.max_body) };
        let dialect = request.hints().dialect;
        let held = match limit {
            Some(limit) => Some(HeldBody::read(request.body_mut(), limit, dialect).await),
            None => None,
        };
        let verdict = self.decide(&request, held.as_ref().and_then(HeldBody::plain));
        let class =
            if verdict == Err(Reason::Write) { RequestClass::Write } else { RequestClass::Read };
        let content = verdict.clone().map_or(Content::Unshared, Content::Keyed);
        if let Err(reason) = verdict {
            request.explain(held.as_ref().and_then(HeldBody::obstacle).unwrap_or(reason));
        }
        if let Some(held) = held {
            *request.body_mut() = held.release();
        }
        request.set_content(content);
        let hints = request.hints_mut();
        (hints.class, hints.arrived) = (class, None);

        let may_be_folded = request.is_grpc() && content != Content::Unshared;
        let mut response = next.send(request).await?;
        if may_be_folded {
            folded::unfold(&mut response);
        }
        Ok(response)
    }

    /// `body` is absent if it could not be read whole.
    fn decide(&self, request: &Request, body: Option<&[u8]>) -> Result<Digest, Reason> {
        let (is_plain, is_listed) = match &self.graphql {
            Some(config) => match graphql::operation(request, body) {
                GraphqlOperation::Write => return Err(Reason::Write),
                GraphqlOperation::Unshared => (false, true),
                GraphqlOperation::Query(name) => {
                    let is_own = |one: &String| Some(one.as_str()) == name.as_deref();
                    (true, config.operations.as_ref().is_none_or(|all| all.iter().any(is_own)))
                }
            },
            None if request.is_grpc() => (body.and_then(GrpcMessage::only).is_some(), true),
            None => (!grpc::is_enveloped(request.headers()), true),
        };
        if !(is_listed && self.shares_answers && request.route().direction == Direction::Outbound) {
            return Err(Reason::NoRoute);
        }
        let may_share = is_plain && reuse::may_key_body(request);
        body.filter(|_| may_share)
            .map(|body| Digest::of_content(request, body))
            .ok_or(Reason::Request)
    }
}
