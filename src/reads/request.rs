//! The stage that reads a request's body, for its key and, with GraphQL, for its class.

use std::sync::Arc;

use http::Method;
use http::header::{CONTENT_TYPE, EXPECT, RANGE};
use tower::service_fn;

use super::ReadPolicy;
use super::graphql::{self, GraphqlOperation};
use super::held::HeldBody;
use crate::http::grpc::GrpcMessage;
use crate::http::{
    Content, Digest, Direction, Outcome, OwnService, Request, RequestClass, Stage, folded,
};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

async fn serve(request: Request, next: impl Stage) -> Outcome {
    match policy_for(&request) {
        Some(policy) => Box::pin(policy.send(request, next)).await,
        None => next.send(request).await,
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
        let (class, content) = self.decide(&request, held.as_ref().and_then(HeldBody::plain));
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
    fn decide(&self, request: &Request, body: Option<&[u8]>) -> (RequestClass, Content) {
        let is_shared = match &self.graphql {
            Some(config) => match graphql::operation(request, body) {
                GraphqlOperation::Write => return (RequestClass::Write, Content::Unshared),
                GraphqlOperation::Unshared => false,
                GraphqlOperation::Query(name) => config.operations.as_ref().is_none_or(|listed| {
                    listed.iter().any(|one| Some(one.as_str()) == name.as_deref())
                }),
            },
            None if request.is_grpc() => body.and_then(GrpcMessage::only).is_some(),
            None => !is_enveloped(request),
        };
        // Conditions and ranges mean something else on a POST.
        let is_conditional =
            request.headers().keys().any(|name| name == RANGE || name.as_str().starts_with("if-"));
        let may_share = is_shared
            && !is_conditional
            && self.shares_answers
            && request.method() != Method::HEAD
            && request.route().direction == Direction::Outbound;
        let digest = body.filter(|_| may_share).map(|body| Digest::of_content(request, body));
        (RequestClass::Read, digest.map_or(Content::Unshared, Content::Keyed))
    }
}

/// gRPC-Web and Connect's streams put their errors in the body of a 200, like an answer.
fn is_enveloped(request: &Request) -> bool {
    let kind = request.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    kind.is_some_and(|kind| {
        kind.starts_with(b"application/grpc") || kind.starts_with(b"application/connect+")
    })
}
