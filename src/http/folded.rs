//! A unary gRPC answer in the form of a plain HTTP one, which the cache and the facts can keep.
//!
//! Its gRPC status becomes the HTTP status that means the same, and each trailer becomes a header
//! line, `nearside-trailer-1: NAME:VALUE`. Facts travel in this form, so the 1 is its version.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, SET_COOKIE, TRAILER, VARY};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::Frame;

use super::grpc::{self, Code};
use super::{Body, BodyError, Response, StoredResponse, fields};

const FOLDED: HeaderName = HeaderName::from_static("nearside-trailer-1");
/// With more, the head could outgrow what a `HeaderMap` holds.
const MAX_TRAILERS: usize = 64;

/// So that an origin's own header is never taken for a trailer.
pub fn remove_marks(headers: &mut HeaderMap) {
    fields::set(headers, FOLDED, None);
}

/// `rest` is the body and trailers, unless the status is in the head. Says whether it was folded.
pub fn fold(response: &mut Response, code: Code, rest: Option<(&Bytes, &HeaderMap)>) -> bool {
    let mut lines = Vec::new();
    match rest {
        None => lines.push(HeaderValue::from_static("")),
        Some((_, trailers)) if trailers.len() > MAX_TRAILERS => return false,
        // Folded, these would be hidden from the rules of who may get an answer.
        Some((_, trailers))
            if [SET_COOKIE, CACHE_CONTROL, VARY].iter().any(|name| trailers.contains_key(name)) =>
        {
            return false;
        }
        Some((body, trailers)) => {
            for (name, value) in trailers {
                let line = [name.as_str().as_bytes(), b":", value.as_bytes()].concat();
                lines.extend(HeaderValue::try_from(line).ok());
            }
            *response.body_mut() = Body::Whole(body.clone());
        }
    }
    *response.status_mut() = status_for(code);
    fields::set(response.headers_mut(), TRAILER, None);
    response.headers_mut().extend(lines.into_iter().map(|line| (FOLDED, line)));
    true
}

/// A failure that has no trailers of its own.
pub fn status(code: Code, message: &str) -> Response {
    let mut response = Response::default();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    grpc::set_status(response.headers_mut(), code, message);
    fold(&mut response, code, None);
    response
}

/// Leaves a response that was not folded as it is.
pub fn unfold(response: &mut Response) {
    StoredResponse::unpack(response);
    if !response.headers().contains_key(FOLDED) {
        return;
    }
    let trailer = |line: &HeaderValue| {
        let (name, value) = line.as_bytes().split_at(memchr::memchr(b':', line.as_bytes())?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
    };
    let trailers: HeaderMap =
        response.headers().get_all(FOLDED).iter().filter_map(trailer).collect();
    fields::remove_where(response.headers_mut(), |name| name == FOLDED || name == CONTENT_LENGTH);
    *response.status_mut() = StatusCode::OK;
    let body = std::mem::take(response.body_mut());
    if !trailers.is_empty() {
        *response.body_mut() = Body::wrap(WithTrailers { body, trailers: Some(trailers) });
    }
}

struct WithTrailers {
    body: Body,
    trailers: Option<HeaderMap>,
}

impl http_body::Body for WithTrailers {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        Poll::Ready(frame.or_else(|| self.trailers.take().map(Frame::trailers).map(Ok)))
    }
}

fn status_for(code: Code) -> StatusCode {
    match code {
        Code::Ok => StatusCode::OK,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Unknown | Code::Internal | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
        // The rest, a deadline among them, are about the one who asked.
        _ => StatusCode::BAD_REQUEST,
    }
}
