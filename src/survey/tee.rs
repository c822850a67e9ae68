//! Looks at a body as it goes by, without holding any of it back.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::answer::MAX_ANSWER_BYTES;
use crate::http::{Body, BodyError};

/// In bytes, for the copies of all bodies together.
static ROOM: Semaphore = Semaphore::const_new(4 << 20);

/// A body that has ended.
#[derive(Default)]
pub struct SeenBody {
    pub size: usize,
    pub hasher: blake3::Hasher,
    /// Absent if there was no room for it.
    pub copy: Option<Vec<u8>>,
    pub trailers: HeaderMap,
    room: Option<SemaphorePermit<'static>>,
}

/// Calls `ended` once, with `None` if the body is cut short.
pub fn watch(
    body: &mut Body,
    max_copy: usize,
    ended: impl FnOnce(Option<&SeenBody>) + Unpin + 'static,
) {
    let seen = SeenBody { copy: Some(Vec::new()), ..SeenBody::default() };
    match body {
        Body::Tunnel(_) => ended(None),
        _ if body.is_empty() => ended(Some(&seen)),
        _ => {
            *body =
                Body::wrap(Tee { body: std::mem::take(body), seen, max_copy, ended: Some(ended) });
        }
    }
}

impl SeenBody {
    /// The rest of a body that is too large to cache goes by unread.
    pub fn bytes_read(&self) -> usize {
        self.size.min(MAX_ANSWER_BYTES)
    }

    fn add(&mut self, piece: &[u8], max_copy: usize) {
        self.hasher.update(&piece[..piece.len().min(MAX_ANSWER_BYTES - self.bytes_read())]);
        self.size += piece.len();
        let is_wanted = self.copy.is_some() && self.size <= max_copy;
        let wanted = u32::try_from(piece.len()).ok().filter(|_| is_wanted);
        let room = wanted.and_then(|bytes| ROOM.try_acquire_many(bytes).ok());
        let Some((mut room, copy)) = room.zip(self.copy.as_mut()) else {
            (self.copy, self.room) = (None, None);
            return;
        };
        copy.extend_from_slice(piece);
        if let Some(earlier) = self.room.take() {
            room.merge(earlier);
        }
        self.room = Some(room);
    }
}

struct Tee<F: FnOnce(Option<&SeenBody>)> {
    body: Body,
    seen: SeenBody,
    max_copy: usize,
    ended: Option<F>,
}

impl<F: FnOnce(Option<&SeenBody>)> Tee<F> {
    fn end(&mut self, is_whole: bool) {
        if let Some(ended) = self.ended.take() {
            ended(is_whole.then_some(&self.seen));
            (self.seen.copy, self.seen.room) = (None, None);
        }
    }
}

impl<F: FnOnce(Option<&SeenBody>) + Unpin> http_body::Body for Tee<F> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = self.get_mut();
        let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if let Some(piece) = frame.data_ref() => {
                this.seen.add(piece, this.max_copy);
                // hyper does not ask again once it has the whole length.
                if this.body.is_empty() {
                    this.end(true);
                }
            }
            Some(Ok(frame)) => {
                this.seen.trailers = frame.trailers_ref().cloned().unwrap_or_default();
                this.end(true);
            }
            Some(Err(_)) => this.end(false),
            None => this.end(true),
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

impl<F: FnOnce(Option<&SeenBody>)> Drop for Tee<F> {
    fn drop(&mut self) {
        self.end(false);
    }
}
