//! The body of an HTTP/1 request.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::io::{ContinueState, Http1Io};
use crate::http::BodyError;
use crate::http::server::body_timeout::TimedBody;
use crate::memory::Reservation;

const DISCARD_FOR: Duration = Duration::from_secs(30);
/// While it is being discarded.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// The piece that is being written, the one that waits for it, and the one that hyper reads into.
const BUFFERS_OF_AN_UPLOAD: usize = 3;

pub struct RequestBody {
    /// Absent once it has ended.
    incoming: Option<(TimedBody, Unfinished)>,
    /// Present while the caller waits for `100 Continue`, which only the app may grant.
    gate: Option<Rc<RefCell<Http1Io>>>,
    buffers: Reservation,
}

/// A connection's uploads. After an early answer, the end of one may still be in hyper's buffer.
#[derive(Default)]
pub struct Uploads(Rc<Cell<Option<Waker>>>);

struct Unfinished(Rc<Cell<Option<Waker>>>);

impl Uploads {
    pub fn poll_finished(&self, cx: &Context<'_>) -> Poll<()> {
        if Rc::strong_count(&self.0) == 1 {
            return Poll::Ready(());
        }
        self.0.set(Some(cx.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

impl RequestBody {
    pub fn new(incoming: TimedBody, among: &Uploads, gate: Option<Rc<RefCell<Http1Io>>>) -> Self {
        Self {
            incoming: Some((incoming, Unfinished(Rc::clone(&among.0)))),
            gate,
            buffers: Reservation::default(),
        }
    }

    fn poll_gate(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BodyError>> {
        if let Some(io) = &self.gate {
            match &mut io.borrow_mut().upload {
                ContinueState::Granted => {}
                ContinueState::Awaited(reader) => {
                    *reader = Some(cx.waker().clone());
                    return Poll::Pending;
                }
                ContinueState::Withheld => {
                    return Poll::Ready(Err("the body was not wanted".into()));
                }
            }
        }
        self.gate = None;
        Poll::Ready(Ok(()))
    }
}

impl http_body::Body for RequestBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        ready!(self.poll_gate(cx))?;
        let Some((incoming, _)) = &mut self.incoming else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(incoming).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => {
                let bytes = BUFFERS_OF_AN_UPLOAD * frame.data_ref().map_or(0, Bytes::len);
                let most = self.buffers.bytes().max(bytes);
                self.buffers.resize(most);
            }
            _ => self.incoming = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

/// After an early answer, the rest of the body is read and thrown away. Otherwise hyper would
/// close the connection unannounced, and the caller's next request on it would be lost.
impl Drop for RequestBody {
    fn drop(&mut self) {
        let was_never_asked_for = self
            .gate
            .as_ref()
            .is_some_and(|io| !matches!(io.borrow().upload, ContinueState::Granted));
        let rest =
            self.incoming.take().filter(|(rest, _)| !rest.is_end_stream() && !was_never_asked_for);
        if let Some((mut rest, unfinished)) = rest {
            let discard = async move {
                while let Ok(Some(Ok(_))) = timeout(MAX_SILENCE, rest.frame()).await {}
                drop(unfinished);
            };
            tokio::task::spawn_local(timeout(DISCARD_FOR, discard));
        }
    }
}
