//! Tells whether two answers are the same, without holding either back or keeping it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::{Frame, SizeHint};

use super::grpc::GrpcMessage;
use super::{Body, BodyError, Dialect, Outcome, Response, ResponseClass, StoredResponse, protobuf};

/// Of an answer's status and body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// `None` unless the response is a stored one.
    pub fn of(response: &Response) -> Option<Self> {
        let Body::Stored(stored) = response.body() else { return None };
        Some(Self::of_whole(stored.status, &stored.headers(), &stored.body))
    }

    pub fn of_whole(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let message =
            (Dialect::of(headers) == Dialect::Grpc).then(|| GrpcMessage::decoded(body, headers));
        let digest = message.flatten().map(|message| protobuf::digest(&message).to_be_bytes());
        Self::from(hasher(status).update(digest.as_ref().map_or(body, |digest| digest)))
    }

    /// As `take`, with `None` for a failure or a 304, which do not tell what the answer is.
    pub fn of_outcome(outcome: &mut Outcome, ended: impl FnOnce(Option<Self>) + Unpin + 'static) {
        let is_failure = ResponseClass::of(outcome).is_failure();
        match outcome {
            Ok(response) if !is_failure && response.status() != StatusCode::NOT_MODIFIED => {
                Self::take(response, usize::MAX, ended);
            }
            _ => ended(None),
        }
    }

    /// Calls `ended` when the body has gone by, with `None` if it was cut short or too large.
    pub fn take(
        response: &mut Response,
        max_bytes: usize,
        ended: impl FnOnce(Option<Self>) + Unpin + 'static,
    ) {
        StoredResponse::unpack(response);
        let hasher = hasher(response.status());
        match response.body() {
            Body::Tunnel(_) => ended(None),
            Body::Whole(body) if body.len() <= max_bytes => {
                ended(Some(Self::of_whole(response.status(), response.headers(), body)));
            }
            body if body.is_empty() => ended(Some(Self::from(&hasher))),
            _ => {
                let body = std::mem::take(response.body_mut());
                *response.body_mut() =
                    Body::wrap(Fingerprinted { body, hasher, room: max_bytes, ended: Some(ended) });
            }
        }
    }

    fn from(hasher: &blake3::Hasher) -> Self {
        Self(super::Digest(hasher.finalize().into()).short())
    }
}

fn hasher(status: StatusCode) -> blake3::Hasher {
    let mut hasher = blake3::Hasher::new();
    hasher.update(status.as_str().as_bytes());
    hasher
}

struct Fingerprinted<F: FnOnce(Option<Fingerprint>)> {
    body: Body,
    hasher: blake3::Hasher,
    room: usize,
    ended: Option<F>,
}

impl<F: FnOnce(Option<Fingerprint>)> Fingerprinted<F> {
    fn end(&mut self, is_whole: bool) {
        if let Some(ended) = self.ended.take() {
            ended(is_whole.then(|| Fingerprint::from(&self.hasher)));
        }
    }
}

impl<F: FnOnce(Option<Fingerprint>) + Unpin> http_body::Body for Fingerprinted<F> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
            _ if self.ended.is_none() => {}
            None => self.end(true),
            Some(Some(piece)) if piece.len() <= self.room => {
                self.room -= piece.len();
                self.hasher.update(piece);
                // hyper does not ask again once it has the whole length.
                if self.body.is_empty() {
                    self.end(true);
                }
            }
            Some(_) => self.end(false),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<F: FnOnce(Option<Fingerprint>)> Drop for Fingerprinted<F> {
    fn drop(&mut self) {
        self.end(false);
    }
}
