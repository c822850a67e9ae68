//! The body of an HTTP/1 response, which is read from the socket as its reader asks for it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::Http1Error;
use super::connection::Lease;
use super::decoder::BodyDecoder;
use crate::http::{Body, BodyError, HungUp};

struct Http1Download {
    lease: Lease,
    decoder: BodyDecoder,
    /// Read, and not yet decoded.
    input: Bytes,
    keeps_alive: bool,
}

/// `input` is what came with the head.
pub fn body(mut lease: Lease, decoder: BodyDecoder, input: Bytes, keeps_alive: bool) -> Body {
    match decoder.bytes_left().map(usize::try_from) {
        Some(Ok(length)) if length <= input.len() => {
            // What a server sends past the end of one answer must not be taken for the next.
            lease.finish(keeps_alive && length == input.len());
            let mut input = input;
            input.truncate(length);
            if length == 0 { Body::Empty } else { Body::Whole(input) }
        }
        _ => Body::wrap(Http1Download { lease, decoder, input, keeps_alive }),
    }
}

impl http_body::Body for Http1Download {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { lease, decoder, input, keeps_alive } = self.get_mut();
        while !decoder.has_ended() {
            if input.is_empty() {
                // An empty slice would still keep its buffer.
                *input = Bytes::new();
                let ended = match ready!(lease.poll_read(cx)) {
                    Ok(piece) if piece.is_empty() => decoder.close().map(|()| *keeps_alive = false),
                    Ok(piece) => {
                        *input = piece;
                        Ok(())
                    }
                    Err(error) => Err(Http1Error::Cut(Some(error))),
                };
                if ended.is_err() && lease.has_passed_on_end() {
                    return Poll::Ready(Some(Err(HungUp.into())));
                }
                ended?;
            }
            let frame = decoder.decode(input)?;
            if decoder.has_ended() {
                lease.finish(*keeps_alive && input.is_empty());
            }
            if frame.is_some() {
                return Poll::Ready(frame.map(Ok));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.decoder.has_ended()
    }

    fn size_hint(&self) -> SizeHint {
        self.decoder.bytes_left().map(SizeHint::with_exact).unwrap_or_default()
    }
}
