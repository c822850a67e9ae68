//! The request that started a fetch: it gets the whole answer, or reads while the cache collects.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::response::Parts;
use http_body::Frame;
use tokio::sync::{mpsc, oneshot};

use super::entry::Entry;
use super::status::Fetched;
use crate::http::{Body, BodyError, Outcome, Problem, Response};
use crate::memory;

const MAX_UNREAD_PIECES: usize = 1024;

/// Failed sends are ignored, since they only mean that the caller has hung up.
pub struct FirstCaller {
    pub fetched: Fetched,
    state: FirstCallerState,
}

enum FirstCallerState {
    Waiting(oneshot::Sender<(Fetched, Delivery)>),
    Reading(mpsc::Sender<TeePiece>),
}

pub enum Delivery {
    /// With its body on loan, so that it counts against the budget until its caller runs.
    Entry(Arc<Entry>, Bytes),
    Own(Outcome),
}

enum TeePiece {
    Frame(Result<Frame<Bytes>, BodyError>),
    /// The cache is done: what remains comes straight from the upstream, with backpressure.
    Rest(Body),
}

impl FirstCaller {
    pub fn new() -> (Self, oneshot::Receiver<(Fetched, Delivery)>) {
        let (sender, delivery) = oneshot::channel();
        (Self { fetched: Fetched::default(), state: FirstCallerState::Waiting(sender) }, delivery)
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.state, FirstCallerState::Reading(_))
    }

    /// Leaves room for one more frame and the rest.
    pub fn has_fallen_behind(&self) -> bool {
        matches!(&self.state, FirstCallerState::Reading(feed) if !feed.is_closed() && feed.capacity() <= 2)
    }

    pub async fn gone(&mut self) {
        match &mut self.state {
            FirstCallerState::Waiting(caller) => caller.closed().await,
            FirstCallerState::Reading(caller) => caller.closed().await,
        }
    }

    /// For a caller who is already reading, this is the end of the body.
    pub fn deliver(self, delivery: Delivery) {
        match self.state {
            FirstCallerState::Waiting(caller) => drop(caller.send((self.fetched, delivery))),
            FirstCallerState::Reading(_) if matches!(delivery, Delivery::Own(Err(_))) => {}
            FirstCallerState::Reading(_) => self.hand_over(Body::Empty),
        }
    }

    pub fn start_streaming(&mut self, head: &Parts, so_far: &[u8]) {
        if self.is_streaming() {
            return;
        }
        let (feed, pieces) = mpsc::channel(MAX_UNREAD_PIECES);
        let response =
            Response::from_parts(head.clone(), Body::wrap(TeeBody { pieces, rest: None }));
        let waiting = Self {
            fetched: self.fetched,
            state: std::mem::replace(&mut self.state, FirstCallerState::Reading(feed)),
        };
        waiting.deliver(Delivery::Own(Ok(response)));
        if !so_far.is_empty() {
            self.feed(Ok(Frame::data(memory::reserved(so_far.to_vec()))));
        }
    }

    pub fn feed(&self, frame: Result<Frame<Bytes>, BodyError>) {
        self.send(TeePiece::Frame(frame));
    }

    pub fn hand_over(self, rest: Body) {
        self.send(TeePiece::Rest(rest));
    }

    fn send(&self, piece: TeePiece) {
        if let FirstCallerState::Reading(caller) = &self.state {
            let _ = caller.try_send(piece);
        }
    }
}

/// The error for a fetch that ended without delivering anything.
impl Default for Delivery {
    fn default() -> Self {
        Self::Own(Err(Problem::broken_off()))
    }
}

struct TeeBody {
    pieces: mpsc::Receiver<TeePiece>,
    rest: Option<Body>,
}

impl http_body::Body for TeeBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(cx);
            }
            match ready!(self.pieces.poll_recv(cx)) {
                Some(TeePiece::Frame(frame)) => return Poll::Ready(Some(frame)),
                Some(TeePiece::Rest(rest)) => self.rest = Some(rest),
                None => return Poll::Ready(Some(Err("the fetch ended early".into()))),
            }
        }
    }
}
