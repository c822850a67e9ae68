//! The body of an HTTP/2 response.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};

use super::OpenStream;
use crate::http::grpc::{self, Code};
use crate::http::{Body, BodyError, MAX_SEND_QUEUE_BYTES};
use crate::memory::Reservation;
use crate::net::FrameDemand;

pub(super) struct Http2Download {
    body: Body,
    is_grpc: bool,
    stream: Rc<OpenStream>,
    /// Until the reader asks for more and there is none, the server may have filled its window.
    unread: Reservation,
    demand: FrameDemand,
}

impl Http2Download {
    pub fn new(body: Body, stream: Rc<OpenStream>, is_grpc: bool) -> Self {
        let demand = stream.connection.packed.borrow().demand();
        Self { body, is_grpc, stream, unread: Reservation::default(), demand }
    }
}

impl http_body::Body for Http2Download {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.demand.note(&polled);
        let has_more = matches!(polled, Poll::Ready(Some(Ok(_)))) && !self.body.is_empty();
        let most = self.stream.connection.window + MAX_SEND_QUEUE_BYTES;
        self.unread.resize(if has_more { most } else { 0 });
        match polled {
            // A gRPC client that loses its connection reports UNAVAILABLE, which it may retry. The
            // caller's own connection lives on, and a reset on it would be reported as INTERNAL.
            Poll::Ready(Some(Err(error))) if self.is_grpc && grpc::reset_code(&error).is_none() => {
                self.body = Body::Empty;
                let mut trailers = HeaderMap::new();
                grpc::set_status(
                    &mut trailers,
                    Code::Unavailable,
                    "the connection to the upstream was lost",
                );
                Poll::Ready(Some(Ok(Frame::trailers(trailers))))
            }
            polled => polled,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
