//! Writes a request: its head, and then its body in the framing that the head states.

use std::future::poll_fn;
use std::io::Write;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::uri::PathAndQuery;
use http::{HeaderValue, Version};
use http_body::{Body as _, Frame};

use super::Http1Error;
use super::connection::Http1Connection;
use crate::http::{Body, Request, fields};

pub struct Upload {
    connection: Rc<Http1Connection>,
    /// Absent once its end is on its way.
    body: Option<Body>,
    /// `None` for a body in chunks.
    bytes_left: Option<u64>,
    /// A piece of the body, and the line end that closes a chunk.
    piece: Chain<Bytes, &'static [u8]>,
}

impl Upload {
    /// Queues the head, and takes the body if there is one.
    pub fn begin(connection: &Rc<Http1Connection>, request: &mut Request) -> Option<Box<Self>> {
        let bytes_left = state_framing(request);
        write_head(&mut connection.unsent(), request);
        let body = std::mem::take(request.body_mut());
        (bytes_left != Some(0)).then(|| {
            connection.begin_upload();
            let (connection, piece) = (Rc::clone(connection), Bytes::new().chain(&b""[..]));
            Box::new(Self { connection, body: Some(body), bytes_left, piece })
        })
    }

    /// Ready when all is written, or the server has stopped taking it.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http1Error>> {
        loop {
            // The body is asked first, so that its start goes in one write with the head.
            let is_starved = match &mut self.body {
                Some(body) if !self.piece.has_remaining() => match Pin::new(body).poll_frame(cx) {
                    Poll::Ready(frame) => {
                        self.queue(frame.transpose().map_err(|_| Http1Error::BadUpload)?)?;
                        false
                    }
                    Poll::Pending => true,
                },
                _ => false,
            };
            let was_taken = ready!(self.connection.poll_send(cx, &mut self.piece));
            // Written or not, it would keep the caller's buffer from being used again.
            *self.piece.first_mut() = Bytes::new();
            if !was_taken || self.body.is_none() {
                self.connection.end_upload();
                return Poll::Ready(Ok(()));
            }
            if is_starved {
                return Poll::Pending;
            }
        }
    }

    /// The response's reader may be slow, or done, while the server still reads.
    pub async fn finish_beside_response(mut self: Box<Self>) {
        let connection = Rc::clone(&self.connection);
        let is_done = poll_fn(|cx| {
            if connection.wants_upload(cx) {
                self.poll(cx).map(|ended| ended.is_ok())
            } else {
                Poll::Ready(false)
            }
        });
        if !is_done.await {
            connection.abandon();
        }
    }

    fn queue(&mut self, frame: Option<Frame<Bytes>>) -> Result<(), Http1Error> {
        let mut unsent = self.connection.unsent();
        match (frame.map(Frame::into_data), &mut self.bytes_left) {
            (Some(Ok(data)), _) if data.is_empty() => {}
            (Some(Ok(data)), Some(left)) => {
                *left = left.checked_sub(data.len() as u64).ok_or(Http1Error::BadUpload)?;
                self.body.take_if(|_| *left == 0);
                self.piece = data.chain(&b""[..]);
            }
            (_, Some(_)) => return Err(Http1Error::BadUpload),
            (Some(Ok(data)), None) => {
                // Writing to a vector cannot fail.
                let _ = write!(unsent, "{:X}\r\n", data.len());
                self.piece = data.chain(&b"\r\n"[..]);
            }
            (last, None) => {
                let trailers = last.and_then(|last| last.err()?.into_trailers().ok());
                unsent.extend_from_slice(&fields::last_chunk_with(trailers.unwrap_or_default()));
                self.body = None;
            }
        }
        Ok(())
    }
}

/// Gives the body's length, or `None` for chunks, and sees that the head says so.
fn state_framing(request: &mut Request) -> Option<u64> {
    let known = request.body().size_hint().exact().or(request.body().is_empty().then_some(0));
    let headers = request.headers_mut();
    if fields::has(headers, &TRANSFER_ENCODING) {
        fields::set(headers, CONTENT_LENGTH, None);
        return None;
    }
    if let Some(stated) = fields::content_length(headers) {
        return Some(stated);
    }
    match known {
        Some(0) => {}
        Some(length) => drop(headers.insert(CONTENT_LENGTH, length.into())),
        None => drop(headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))),
    }
    known
}

fn write_head(output: &mut Vec<u8>, request: &Request) {
    output.extend_from_slice(request.method().as_str().as_bytes());
    output.push(b' ');
    let target = request.uri().path_and_query().map_or("", PathAndQuery::as_str);
    if target.starts_with('/') && request.uri().authority().is_none() {
        output.extend_from_slice(target.as_bytes());
    } else {
        let _ = write!(output, "{}", request.uri());
    }
    let is_old = request.version() == Version::HTTP_10;
    output.extend_from_slice(if is_old { b" HTTP/1.0\r\n" } else { b" HTTP/1.1\r\n" });
    request.header_case().write(output, request.headers());
    output.extend_from_slice(b"\r\n");
}
