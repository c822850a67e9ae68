//! What a cache would make of a watched call's answer.

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, StatusCode};

use super::tee::SeenBody;
use super::view::CallKind;
use crate::http::grpc::{Code, GrpcMessage};
use crate::http::{Digest, Fingerprint, Response, coding, graphql};

/// A larger answer would not be cached by default.
pub const MAX_ANSWER_BYTES: usize = 1 << 20;
const USUAL_COMPRESSION: usize = 8;

pub struct AnswerHead {
    status: StatusCode,
    pub headers: HeaderMap,
}

pub struct SeenAnswer {
    pub digest: u64,
    /// Otherwise it is one that evicts a stored answer, such as a 404.
    pub is_success: bool,
}

impl AnswerHead {
    pub fn of(response: &Response) -> Self {
        Self { status: response.status(), headers: response.headers().clone() }
    }

    /// Whether a digest of the body's bytes would tell equal answers apart.
    pub fn needs_copy(&self, kind: &CallKind) -> bool {
        *kind != CallKind::Http || self.headers.contains_key(CONTENT_ENCODING)
    }

    /// An estimate, where the body must be decompressed first.
    pub fn bytes_to_judge(&self, body: &SeenBody) -> usize {
        let message = body.copy.as_deref().and_then(GrpcMessage::only);
        let is_packed = self.headers.contains_key(CONTENT_ENCODING)
            || message.is_some_and(|own| own.is_compressed);
        body.bytes_read() * if is_packed { USUAL_COMPRESSION } else { 1 }
    }

    /// `None` for a failure or a stream, which do not tell what the answer is.
    pub fn judge(&self, kind: &CallKind, body: &SeenBody) -> Option<SeenAnswer> {
        if !matches!(self.status.as_u16(), 200..=303 | 307 | 308 | 401 | 403 | 404 | 410) {
            return None;
        }
        let (is_ok, copy) = (self.status == StatusCode::OK, body.copy.as_deref());
        if *kind == CallKind::Grpc {
            return self.judge_grpc(body).filter(|_| is_ok);
        }
        if matches!(kind, CallKind::Graphql(_))
            && !(is_ok && graphql::is_json(&self.headers) && graphql::is_good(&self.headers, copy?))
        {
            return None;
        }
        // gzip may put the time of day in its header.
        let decoded = self.headers.get(CONTENT_ENCODING).zip(copy);
        let decoded = decoded.and_then(|(used, copy)| coding::decode(used.as_bytes(), copy));
        let hash = decoded.map_or_else(|| body.hasher.finalize(), |text| blake3::hash(&text));
        Some(SeenAnswer {
            digest: Digest(hash.into()).short() ^ u64::from(self.status.as_u16()),
            is_success: is_ok && body.trailers.is_empty(),
        })
    }

    fn judge_grpc(&self, body: &SeenBody) -> Option<SeenAnswer> {
        match Code::stated_in(&body.trailers).or_else(|| Code::stated_in(&self.headers))? {
            Code::Ok => {
                let copy = body.copy.as_deref().filter(|copy| GrpcMessage::only(copy).is_some())?;
                let Fingerprint(digest) = Fingerprint::of_whole(self.status, &self.headers, copy);
                Some(SeenAnswer { digest, is_success: true })
            }
            code @ (Code::NotFound | Code::PermissionDenied | Code::Unauthenticated) => {
                Some(SeenAnswer { digest: code as u64, is_success: false })
            }
            _ => None,
        }
    }
}
