//! The body of an HTTP/1 response.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};

use super::io::{ContinueState, ExchangePhase, Http1Io};
use crate::http::{Body, BodyError};
use crate::net::MAX_JOINED_BYTES;

pub struct Http1Reply {
    body: Body,
    io: Rc<RefCell<Http1Io>>,
    /// Trailers or an error, held until earlier output is flushed, with the flush count at the
    /// time.
    held: Option<Box<(Result<HeaderMap, BodyError>, u64)>>,
    /// The bytes that hyper has been given since the flush with this count.
    given: (usize, u64),
}

impl Http1Reply {
    pub fn new(body: Body, io: Rc<RefCell<Http1Io>>) -> Self {
        Self { body, io, held: None, given: (0, 0) }
    }

    /// hyper would queue as much as the largest head may take. A slow reader is to hold one piece.
    fn poll_room(&mut self) -> Poll<()> {
        let output = &mut self.io.borrow_mut().output;
        if self.given.1 != output.flushes {
            self.given = (0, output.flushes);
        }
        if self.given.0 < MAX_JOINED_BYTES {
            return Poll::Ready(());
        }
        output.wake_on_flush = true;
        Poll::Pending
    }
}

impl http_body::Body for Http1Reply {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = &mut *self;
        if this.held.is_none() {
            ready!(this.poll_room());
            let end = match ready!(Pin::new(&mut this.body).poll_frame(cx)) {
                None => return Poll::Ready(None),
                Some(Ok(frame)) => match frame.into_trailers() {
                    Ok(trailers) => Ok(trailers),
                    Err(data) => {
                        this.given.0 += data.data_ref().map_or(0, Bytes::len);
                        return Poll::Ready(Some(Ok(data)));
                    }
                },
                // On an error hyper drops what it has buffered, the status line included.
                Some(Err(error)) => Err(error),
            };
            this.held = Some(Box::new((end, this.io.borrow().output.flushes)));
        }

        let mut io = this.io.borrow_mut();
        let Some(held) = this.held.take_if(|held| held.1 < io.output.flushes) else {
            io.output.wake_on_flush = true;
            return Poll::Pending;
        };
        let trailers = held.0?;
        if !io.output.ends_by_closing {
            io.end_with(trailers);
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Http1Reply {
    fn drop(&mut self) {
        let mut io = self.io.borrow_mut();
        io.phase = ExchangePhase::Flushing;
        io.decide_upload(ContinueState::Withheld);
    }
}
