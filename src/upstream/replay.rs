//! Remembers a request and the start of its body, so that it can be sent again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::EXPECT;
use http_body::{Frame, SizeHint};

use crate::http::{Body, BodyError, Request, fields};

const MAX_BYTES: usize = 64 << 10;
/// A small frame can keep a much larger buffer alive.
const MAX_FRAMES: usize = 32;

pub struct ReplayableRequest(Request, Option<BodyRecording>);

impl ReplayableRequest {
    pub fn of(request: &mut Request) -> Self {
        let head = request.copy_head();
        Self(head, (!request.body().is_empty()).then(|| BodyRecording::record(request.body_mut())))
    }

    pub fn is_whole(&self) -> bool {
        self.1.as_ref().is_none_or(|recording| recording.0.borrow().recorded.is_some())
    }

    pub fn into_request(self) -> Option<Request> {
        let Self(mut request, recording) = self;
        *request.body_mut() = recording.map_or(Some(Body::Empty), BodyRecording::rewind)?;
        Some(request)
    }
}

/// Dropping it ends the recording.
pub struct BodyRecording(Rc<RefCell<ReplayBuffer>>);

struct ReplayBuffer {
    /// The unread part of the body. `None` after a rewind.
    rest: Option<Body>,
    /// The frames read so far. `None` once they can no longer be replayed.
    recorded: Option<VecDeque<Frame<Bytes>>>,
    bytes: usize,
}

impl BodyRecording {
    /// Whether the request's body is known to fit, and comes without being asked for.
    pub fn can_hold(request: &Request) -> bool {
        let headers = request.headers();
        fields::content_length(headers).is_some_and(|length| length <= MAX_BYTES as u64)
            && !headers.contains_key(EXPECT)
    }

    pub fn record(body: &mut Body) -> Self {
        let buffer = ReplayBuffer {
            rest: Some(std::mem::take(body)),
            recorded: Some(VecDeque::new()),
            bytes: 0,
        };
        let buffer = Rc::new(RefCell::new(buffer));
        *body = Body::wrap(RecordingBody(Rc::clone(&buffer)));
        Self(buffer)
    }

    /// The body from its start, or `None` if more was read than the buffer keeps.
    pub fn rewind(self) -> Option<Body> {
        let mut buffer = self.0.borrow_mut();
        Some(Body::resumed(buffer.recorded.take()?, buffer.rest.take()?))
    }
}

impl Drop for BodyRecording {
    fn drop(&mut self) {
        self.0.borrow_mut().recorded = None;
    }
}

impl ReplayBuffer {
    fn keep(&mut self, frame: &Frame<Bytes>) {
        let Some(recorded) = &mut self.recorded else { return };
        self.bytes += frame.data_ref().map_or(0, Bytes::len);
        if self.bytes > MAX_BYTES || recorded.len() == MAX_FRAMES {
            self.recorded = None;
        } else {
            recorded.extend(frame.data_ref().cloned().map(Frame::data));
            recorded.extend(frame.trailers_ref().cloned().map(Frame::trailers));
        }
    }
}

struct RecordingBody(Rc<RefCell<ReplayBuffer>>);

impl http_body::Body for RecordingBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let mut buffer = self.0.borrow_mut();
        let rest = buffer.rest.as_mut().ok_or("the body went to another connection")?;
        let frame = ready!(Pin::new(rest).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => buffer.keep(frame),
            Some(Err(_)) => buffer.recorded = None,
            None => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.borrow().rest.as_ref().is_some_and(Body::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.borrow().rest.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
