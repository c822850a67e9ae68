//! The stage that looks into the answer to a read with a body, since gRPC and GraphQL report
//! their failures in a 200.

use std::sync::Arc;

use http::StatusCode;
use http::header::CONTENT_ENCODING;
use tower::service_fn;

use super::held::{HeldBody, HeldEnd};
use super::{ReadPolicy, graphql};
use crate::http::grpc::{Code, GrpcMessage};
use crate::http::reuse::Unshareable;
use crate::http::{Content, Dialect, Outcome, Request, Response, Stage, coding, folded};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

async fn serve(request: Request, next: impl Stage) -> Outcome {
    let is_keyed = matches!(request.content(), Content::Keyed(_));
    match is_keyed.then(|| request.policy::<ReadPolicy>()).flatten() {
        Some(policy) => Box::pin(policy.inspect(request, next)).await,
        None => next.send(request).await,
    }
}

impl ReadPolicy {
    async fn inspect(self: Arc<Self>, request: Request, next: impl Stage) -> Outcome {
        let is_grpc = request.is_grpc();
        let mut response = next.send(request).await?;
        let may_share = if is_grpc {
            self.fold_grpc(&mut response).await
        } else {
            self.graphql.is_none() || self.is_good_graphql(&mut response).await
        };
        if !may_share {
            response.extensions_mut().insert(Unshareable);
        }
        Ok(response)
    }

    /// Says whether the stages above may judge it by its status.
    async fn fold_grpc(&self, response: &mut Response) -> bool {
        folded::remove_marks(response.headers_mut());
        if response.status() != StatusCode::OK {
            return response.status().is_server_error();
        }
        if let Some(code) = Code::stated_in(response.headers()) {
            // An `OK` without a message is an empty stream.
            let is_error = code != Code::Ok && response.body().is_empty();
            return is_error && folded::fold(response, code, None);
        }
        let held = HeldBody::read(response.body_mut(), self.max_answer, Dialect::Grpc).await;
        if let HeldEnd::Whole(trailers) = &held.end
            && let Some(code) = Code::stated_in(trailers)
            && if code == Code::Ok {
                GrpcMessage::only(&held.data).is_some()
            } else {
                held.data.is_empty()
            }
            && folded::fold(response, code, Some((&held.data, trailers)))
        {
            return true;
        }
        *response.body_mut() = held.release();
        false
    }

    async fn is_good_graphql(&self, response: &mut Response) -> bool {
        if response.status() != StatusCode::OK || !graphql::is_json(response.headers()) {
            return response.status().is_server_error();
        }
        let held = HeldBody::read(response.body_mut(), self.max_answer, Dialect::Http).await;
        let mut codings = response.headers().get_all(CONTENT_ENCODING).iter();
        let is_good = held.plain().is_some_and(|body| match (codings.next(), codings.next()) {
            (None, _) => graphql::is_success(body),
            (Some(used), None) => {
                coding::decode(used.as_bytes(), body).is_some_and(|text| graphql::is_success(&text))
            }
            (Some(_), Some(_)) => false,
        });
        *response.body_mut() = held.release();
        is_good
    }
}
