//! One question to an authorization server, and what its answer means.

use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, COOKIE, EXPECT, HOST, RANGE, TE, TRAILER,
    TRANSFER_ENCODING, UPGRADE,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use tokio::time::{Instant, timeout_at};

use super::Authorizer;
use super::upload::{HeldUpload, ShownBody};
use crate::config::HumanDuration;
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::http::grpc::Code;
use crate::http::{Body, Destination, Problem, ProxyError, Request, Response, Stage, target};
use crate::net::THIS_SIDECAR;

const PARTIAL_BODY: HeaderName = HeaderName::from_static("x-envoy-auth-partial-body");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// Ends the loop of a server that is itself behind the rule.
const ASKED_BY: HeaderName = HeaderName::from_static("nearside-asked-by");
/// A refusal with a longer body reaches the caller without it.
const MAX_ANSWER_BYTES: usize = 64 << 10;

pub(super) enum CheckResult {
    /// With the headers of the server's answer.
    Allowed(HeaderMap),
    Denied(Problem),
    TooLarge,
    /// With a cause that the caller may read.
    Failed(String),
}

impl CheckResult {
    pub const NAMES: [&str; 4] = ["allowed", "denied", "too_large", "failed"];

    pub fn index(&self) -> usize {
        match self {
            Self::Allowed(_) => 0,
            Self::Denied(_) => 1,
            Self::TooLarge => 2,
            Self::Failed(_) => 3,
        }
    }
}

impl Authorizer {
    pub(super) async fn check(
        &self,
        request: &Request,
        upload: &HeldUpload,
        client: impl Stage,
    ) -> CheckResult {
        let shown = match upload.shown_to(&self.config) {
            Ok(shown) => shown,
            Err(result) => return result,
        };
        let question = match self.question(request, shown) {
            Ok(question) => question,
            Err(problem) => return CheckResult::Denied(problem),
        };
        let (began, limit) = (Instant::now(), self.config.timeout());
        let result = match timeout_at(began + limit, client.send(question)).await {
            Ok(Ok(answer)) => self.read(answer, began + limit).await,
            Ok(Err(problem)) => Err(problem.detail().to_owned()),
            Err(_) => Err(format!("no answer came within {}", HumanDuration(limit))),
        };
        self.duration.observe(began.elapsed().as_secs_f64(), None, None);
        result.unwrap_or_else(CheckResult::Failed)
    }

    /// Always in HTTP/1.1, and as a read, so that it is sent again if a connection closes under it.
    fn question(&self, request: &Request, shown: Option<ShownBody>) -> Result<Request, Problem> {
        if fields::lists(request.headers(), &ASKED_BY, &THIS_SIDECAR) {
            let detail = "the authorization server is itself behind this rule";
            return Err(Problem::new(ProxyError::Loop, detail));
        }
        let mut headers = headers_of(request);
        headers.extend(HeaderValue::from_str(&THIS_SIDECAR).ok().map(|own| (ASKED_BY, own)));
        let has_body = !request.body().is_empty()
            || matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
        if let Some(own) = shown.as_ref().filter(|_| has_body) {
            let is_partial = if own.is_partial { "true" } else { "false" };
            headers.insert(PARTIAL_BODY, HeaderValue::from_static(is_partial));
        }
        let body = shown.map(|own| own.bytes).unwrap_or_default();
        if has_body {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let mut message = http::Request::new(Body::Whole(body));
        (*message.method_mut(), *message.headers_mut()) = (request.method().clone(), headers);
        *message.uri_mut() = self.target_for(request)?.into();
        let mut question = Request::new(message);
        question.set_route(&self.route, Destination::Own(self.config.url.address.clone()));
        Ok(question)
    }

    fn target_for(&self, request: &Request) -> Result<PathAndQuery, Problem> {
        let prefix = self.config.url.uri.path().trim_end_matches('/');
        let asked = request.uri().path_and_query().filter(|own| own.as_str().starts_with('/'));
        let bad =
            || Problem::new(ProxyError::BadRequest, "the path has a dot segment, or is too long");
        match asked {
            Some(own) if prefix.is_empty() => Ok(own.clone()),
            // `/../health` would leave the prefix, and get a 200 that is no verdict.
            Some(own) if target::has_dot_segment(own.path()) => Err(bad()),
            Some(own) => format!("{prefix}{own}").parse().map_err(|_| bad()),
            None => format!("{prefix}/{}", request.uri().path()).parse().map_err(|_| bad()),
        }
    }

    /// Any other status is no verdict. A 204 that was passed on would look like the app's success.
    async fn read(&self, mut answer: Response, until: Instant) -> Result<CheckResult, String> {
        let status = answer.status();
        let is_refusal = status.is_client_error()
            || (status.is_redirection() && status != StatusCode::NOT_MODIFIED);
        // Even if it is of no use, since only then can the connection serve the next question.
        let body = answer.body_mut().read_ahead(MAX_ANSWER_BYTES, until).await;
        let body = match body {
            // Its status is the verdict, or `on_error: pass` would let it through.
            Err(_) if is_refusal => None,
            other => other.map_err(|own| own.detail().to_owned())?,
        };
        let (mut head, _) = answer.into_parts();
        let detail = || format!("denied by the rule `{}`", self.config.name);
        match Code::stated_in(&head.headers) {
            _ if is_refusal => {
                if body.is_none() {
                    head.headers.remove(CONTENT_ENCODING);
                }
                let body = body.unwrap_or_else(Bytes::new);
                Ok(CheckResult::Denied(Problem::relayed(head, &body, detail())))
            }
            _ if status != StatusCode::OK => Err(format!("the answer was {}", status.as_u16())),
            None | Some(Code::Ok) => Ok(CheckResult::Allowed(head.headers)),
            // A proxy before the server answers a gRPC call so.
            Some(Code::PermissionDenied | Code::Unauthenticated) => {
                Ok(CheckResult::Denied(Problem::new(ProxyError::Denied, detail())))
            }
            Some(code) => Err(format!("the answer was {}", code.name())),
        }
    }
}

/// The request's own, without those that are about its connection or the framing of its body.
fn headers_of(request: &Request) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(request.headers().len() + 4);
    let authority = request.uri().authority().and_then(|own| own.as_str().parse().ok());
    headers.extend(authority.map(|host: HeaderValue| (HOST, host)));
    for (name, line) in request.headers() {
        let is_left_out = matches!(
            *name,
            CONNECTION | CONTENT_LENGTH | EXPECT | TE | TRAILER | TRANSFER_ENCODING | UPGRADE
        ) || [PARTIAL_BODY, NEARSIDE_CONTEXT].contains(name)
            || (name == HOST && request.uri().authority().is_some());
        // They are about the app's resource. The server would answer them with a 304, 412 or 416.
        if name == RANGE || name.as_str().starts_with("if-") {
            if let Ok(renamed) = HeaderName::try_from(format!("x-original-{name}")) {
                headers.append(renamed, line.clone());
            }
        } else if !is_left_out {
            headers.append(name, line.clone());
        }
    }
    // HTTP/1.0 needs none, and HTTP/1.1 does.
    headers.entry(HOST).or_insert(HeaderValue::from_static("localhost"));
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let line = crumbs.join(&b"; "[..]).try_into().ok();
        fields::set(&mut headers, COOKIE, line);
    }
    fields::add_member(
        &mut headers,
        FORWARDED_FOR,
        request.client().address.to_string().as_bytes(),
    );
    headers
}
