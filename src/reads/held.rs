//! Holds a body back while it is read, so that it can still go on as it came.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::http::grpc::GrpcMessage;
use crate::http::{Body, BodyError, Dialect, Reason};
use crate::memory::{HeldBytes, OptionalWork};

/// How long a body may take.
const MAX_HOLD: Duration = Duration::from_secs(1);
/// A unary call ends right after its message. One that takes longer is a stream.
const MAX_HOLD_AFTER_MESSAGE: Duration = Duration::from_millis(50);

pub struct HeldBody {
    pub data: Bytes,
    pub end: HeldEnd,
    rest: Body,
}

pub enum HeldEnd {
    /// With its trailers, if it has any.
    Whole(HeaderMap),
    TooLarge,
    /// In the budget.
    NoRoom,
    /// It is too slow, or a gRPC stream.
    Unfinished,
    Broken(BodyError),
}

impl HeldBody {
    pub async fn read(body: &mut Body, max_bytes: usize, dialect: Dialect) -> Self {
        let mut rest = std::mem::take(body);
        let (mut data, mut until) = (HeldBytes::default(), Instant::now() + MAX_HOLD);
        let end = loop {
            let message = GrpcMessage::first(&data).filter(|_| dialect == Dialect::Grpc);
            if message.as_ref().is_some_and(|first| !first.rest.is_empty()) {
                break HeldEnd::Unfinished;
            }
            if message.is_some() {
                until = until.min(Instant::now() + MAX_HOLD_AFTER_MESSAGE);
            }
            if data.len().saturating_add(rest.bytes_to_come()) > max_bytes {
                break HeldEnd::TooLarge;
            }
            if !data.try_reserve(rest.bytes_to_come(), OptionalWork::Inspect) {
                break HeldEnd::NoRoom;
            }
            match timeout_at(until, rest.frame()).await {
                Ok(None) => break HeldEnd::Whole(HeaderMap::new()),
                Ok(Some(Ok(frame))) => match frame.into_data() {
                    Ok(piece) => data.extend(&piece),
                    Err(other) => break HeldEnd::Whole(other.into_trailers().unwrap_or_default()),
                },
                Ok(Some(Err(error))) => break HeldEnd::Broken(error),
                Err(_) => break HeldEnd::Unfinished,
            }
        };
        Self { data: data.freeze(), end, rest }
    }

    /// `None` unless it has ended, without trailers.
    pub fn plain(&self) -> Option<&[u8]> {
        matches!(&self.end, HeldEnd::Whole(trailers) if trailers.is_empty()).then_some(&self.data)
    }

    /// Why it cannot be shared, if it was not read to its end.
    pub fn obstacle(&self) -> Option<Reason> {
        match self.end {
            HeldEnd::TooLarge => Some(Reason::TooLarge),
            HeldEnd::NoRoom => Some(Reason::Evicted),
            HeldEnd::Unfinished => Some(Reason::Stream),
            HeldEnd::Whole(_) | HeldEnd::Broken(_) => None,
        }
    }

    pub fn release(self) -> Body {
        let mut frames = VecDeque::new();
        frames.extend((!self.data.is_empty()).then(|| Frame::data(self.data)));
        let rest = match self.end {
            HeldEnd::Whole(trailers) => {
                frames.extend((!trailers.is_empty()).then(|| Frame::trailers(trailers)));
                Body::Empty
            }
            HeldEnd::TooLarge | HeldEnd::NoRoom | HeldEnd::Unfinished => self.rest,
            HeldEnd::Broken(error) => Body::wrap(http_body_util::StreamBody::new(
                futures_util::stream::iter([Err(error)]),
            )),
        };
        if frames.is_empty() { rest } else { Body::resumed(frames, rest) }
    }
}
