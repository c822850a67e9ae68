//! Sends an HTTP/1 request's trailers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;

use crate::http::{Body, BodyError, Request, fields};

/// A request's last chunk, once it is known to have trailers. hyper would send only those that a
/// `Trailer` header announced, so the socket writes this in place of hyper's.
#[derive(Clone, Default)]
pub struct RequestTrailers(Arc<Mutex<Option<BytesMut>>>);

impl RequestTrailers {
    pub fn take(&self) -> Option<BytesMut> {
        self.0.lock().take()
    }

    pub fn of(request: &mut Request) -> Self {
        // A request that another connection returned unsent is already wrapped.
        if let Some(captured) = request.extensions().get::<Self>() {
            return captured.clone();
        }
        let captured = Self::default();
        request.extensions_mut().insert(captured.clone());
        let body = std::mem::take(request.body_mut());
        *request.body_mut() = Body::wrap(TrailerTap { body, captured: captured.clone() });
        captured
    }
}

struct TrailerTap {
    body: Body,
    captured: RequestTrailers,
}

impl http_body::Body for TrailerTap {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        Poll::Ready(match frame.map(Frame::into_trailers) {
            Some(Ok(trailers)) => {
                *self.captured.0.lock() = Some(fields::last_chunk_with(trailers));
                None
            }
            Some(Err(data)) => Some(Ok(data)),
            None => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
