//! The stage that looks into the answer to a read with a body, since gRPC and GraphQL report
//! their failures in a 200.

use std::sync::Arc;

use http::StatusCode;
use tower::service_fn;

use super::ReadPolicy;
use super::held::{HeldBody, HeldEnd};
use crate::http::grpc::{Code, GrpcMessage};
use crate::http::reuse::Unshareable;
use crate::http::{
    Content, Dialect, Outcome, Reason, Request, Response, Stage, detour, folded, graphql,
};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let is_keyed = matches!(request.content(), Content::Keyed(_));
    match is_keyed.then(|| request.policy::<ReadPolicy>()).flatten() {
        Some(policy) => detour(policy.inspect(request, next)),
        None => next.pass_on(request),
    }
}

impl ReadPolicy {
    async fn inspect(self: Arc<Self>, request: Request, next: impl Stage) -> Outcome {
        let is_grpc = request.is_grpc();
        let mut response = next.send(request).await?;
        let verdict = match self.graphql {
            _ if is_grpc => self.fold_grpc(&mut response).await,
            Some(_) => self.check_graphql(&mut response).await,
            None => Ok(()),
        };
        if let Err(reason) = verdict {
            response.extensions_mut().insert(Unshareable(reason));
        }
        Ok(response)
    }

    /// Fails unless the stages above may judge it by its status.
    async fn fold_grpc(&self, response: &mut Response) -> Result<(), Reason> {
        folded::remove_marks(response.headers_mut());
        if response.status() != StatusCode::OK {
            return only_if(response.status().is_server_error());
        }
        if let Some(code) = Code::stated_in(response.headers()) {
            // An `OK` without a message is an empty stream.
            let is_error = code != Code::Ok && response.body().is_empty();
            return only_if(is_error && folded::fold(response, code, None));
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
            return Ok(());
        }
        let reason = held.obstacle().unwrap_or(Reason::Response);
        *response.body_mut() = held.release();
        Err(reason)
    }

    async fn check_graphql(&self, response: &mut Response) -> Result<(), Reason> {
        if response.status() != StatusCode::OK || !graphql::is_json(response.headers()) {
            return only_if(response.status().is_server_error());
        }
        let held = HeldBody::read(response.body_mut(), self.max_answer, Dialect::Http).await;
        let is_good = held.plain().is_some_and(|body| graphql::is_good(response.headers(), body));
        let verdict = held.obstacle().map_or(only_if(is_good), Err);
        *response.body_mut() = held.release();
        verdict
    }
}

fn only_if(may_share: bool) -> Result<(), Reason> {
    may_share.then_some(()).ok_or(Reason::Response)
}
