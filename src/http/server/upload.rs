//! The body of an HTTP/1 request.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;

use super::pace::Paced;
use super::wire::{Permission, Wire};
use crate::http::BodyError;

const DISCARD_FOR: Duration = Duration::from_secs(30);

pub struct Upload {
    /// Absent once it has ended.
    incoming: Option<Paced>,
    /// Present while the caller waits for `100 Continue`, which is the app's to give.
    gate: Option<Rc<RefCell<Wire>>>,
}

impl Upload {
    pub fn new(incoming: Paced, gate: Option<Rc<RefCell<Wire>>>) -> Self {
        Self { incoming: Some(incoming), gate }
    }

    fn poll_gate(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BodyError>> {
        if let Some(wire) = &self.gate {
            match &mut wire.borrow_mut().upload {
                Permission::Granted => {}
                Permission::Awaited(reader) => {
                    *reader = Some(cx.waker().clone());
                    return Poll::Pending;
                }
                Permission::Withheld => return Poll::Ready(Err("the body was not wanted".into())),
            }
        }
        self.gate = None;
        Poll::Ready(Ok(()))
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        ready!(self.poll_gate(cx))?;
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(incoming).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            self.incoming = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.as_ref().is_none_or(Paced::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.as_ref().map_or(SizeHint::with_exact(0), Paced::size_hint)
    }
}

/// After an early answer, the rest of the body is read and thrown away. Otherwise hyper would
/// close the connection unannounced, and the caller's next request on it would be lost.
impl Drop for Upload {
    fn drop(&mut self) {
        let was_never_asked_for = self
            .gate
            .as_ref()
            .is_some_and(|wire| !matches!(wire.borrow().upload, Permission::Granted));
        let rest =
            self.incoming.take().filter(|rest| !rest.is_end_stream() && !was_never_asked_for);
        if let Some(mut rest) = rest {
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::task::spawn_local(tokio::time::timeout(DISCARD_FOR, discard));
        }
    }
}
