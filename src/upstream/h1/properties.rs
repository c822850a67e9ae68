//! What must hold of any bytes from an HTTP/1 server: the sidecar frames them as hyper's client does.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body::{Body as _, Frame};
use hyper::client::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::head::HeadReader;
use super::repair;
use crate::http::{Body, MAX_FIELDS, MAX_HEAD_BYTES, fields};
use crate::upstream::framing;

/// A response that was read to its end.
#[derive(Debug, Default, PartialEq)]
struct ReadResponse {
    status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
    trailers: HeaderMap,
}

/// Both find the same response, ending at the same byte, or both find none. The exceptions are in
/// `is_known_difference`.
pub fn http1_response(input: &[u8]) {
    for method in [Method::GET, Method::HEAD] {
        let own = read(input, &method, usize::MAX);
        for size in [1, 7] {
            assert_eq!(read(input, &method, size), own, "in pieces of {size}");
        }
        let hypers = read_with_hyper(input, &method, true);
        if own.as_ref().map(|own| &own.0) != hypers.as_ref() {
            assert!(is_known_difference(input), "{own:?} against hyper's {hypers:?}");
        } else if let Some((response, Some(length))) = own {
            assert_eq!(read_with_hyper(&input[..length], &method, false), Some(response));
            assert_eq!(read_with_hyper(&input[..length - 1], &method, false), None);
        }
    }
}

/// `docs/testing.md` says why each is right.
fn is_known_difference(mut input: &[u8]) -> bool {
    while let Some(length) = super::head::head_length(input.trim_ascii_start()) {
        let (head, rest) = input.trim_ascii_start().split_at(length);
        let has_odd_coding = |line: &[u8]| {
            line.to_ascii_lowercase().starts_with(b"transfer-encoding")
                && (line.trim_ascii_end().ends_with(b",")
                    || line.trim_ascii_end().ends_with(b":")
                    || !line.is_ascii())
        };
        match repair::head(head) {
            Some(own) if own.has_lost_line => return true,
            Some(own) if own.head.split(|&byte| byte == b'\n').any(has_odd_coding) => return true,
            _ if head.get(b"HTTP/1.1 ".len()) == Some(&b'1') => input = rest,
            _ => break,
        }
    }
    false
}

/// Also gives the response's length, unless the close ends it.
fn read(input: &[u8], method: &Method, size: usize) -> Option<(ReadResponse, Option<usize>)> {
    let mut pieces = input.chunks(size).map(Bytes::copy_from_slice);
    let (mut reader, mut piece) = (HeadReader::new(method == Method::HEAD), Bytes::new());
    let head = loop {
        if piece.is_empty() {
            piece = pieces.next()?;
        }
        match reader.read(&mut piece, &mut HeaderMap::new()).ok()? {
            Some(head) if !head.is_interim() => break head,
            _ => {}
        }
    };
    let (parts, mut decoder) = (head.response.into_parts().0, head.decoder);
    let mut found =
        ReadResponse { status: parts.status, headers: parts.headers, ..ReadResponse::default() };
    while !decoder.has_ended() {
        if piece.is_empty() {
            let Some(next) = pieces.next() else {
                return decoder.close().ok().map(|()| (found, None));
            };
            piece = next;
        }
        decoder.decode(&mut piece).ok()?.into_iter().for_each(|frame| found.add(frame));
    }
    let unread = piece.len() + pieces.map(|piece| piece.len()).sum::<usize>();
    Some((found, Some(input.len() - unread)))
}

fn read_with_hyper(input: &[u8], method: &Method, closes: bool) -> Option<ReadResponse> {
    let cx = &mut Context::from_waker(Waker::noop());
    let server = ScriptedServer { output: input.to_vec().into(), is_asked: false, closes };
    let handshake = Builder::new()
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .max_headers(MAX_FIELDS)
        .max_header_size(MAX_HEAD_BYTES as usize)
        .handshake(TokioIo::new(server));
    let Poll::Ready(Ok((mut sender, mut connection))) = pin!(handshake).poll(cx) else {
        unreachable!("the handshake of HTTP/1 does nothing")
    };
    // Each turn moves at least a byte.
    let (mut turns, mut is_running) = (input.len() + 8, true);
    let mut turn = |cx: &mut Context<'_>| {
        is_running = is_running && Pin::new(&mut connection).poll(cx).is_pending();
        turns = turns.checked_sub(1)?;
        Some(())
    };
    let mut request = http::Request::new(Body::Empty);
    request.method_mut().clone_from(method);
    let mut answer = pin!(sender.send_request(request));
    let (mut parts, mut body) = loop {
        turn(cx)?;
        if let Poll::Ready(response) = answer.as_mut().poll(cx) {
            break response.ok()?.into_parts();
        }
    };
    fields::remove_hop_by_hop(&mut parts.headers, matches!(parts.status.as_u16(), 101 | 426));
    framing::normalize(&mut parts.headers).ok()?;
    let mut found =
        ReadResponse { status: parts.status, headers: parts.headers, ..ReadResponse::default() };
    loop {
        match Pin::new(&mut body).poll_frame(cx) {
            Poll::Ready(Some(frame)) => found.add(frame.ok()?),
            Poll::Ready(None) => return Some(found),
            Poll::Pending => turn(cx)?,
        }
    }
}

impl ReadResponse {
    fn add(&mut self, frame: Frame<Bytes>) {
        match frame.into_data() {
            Ok(data) => self.body.extend_from_slice(&data),
            Err(other) => self.trailers = other.into_trailers().unwrap_or_default(),
        }
    }
}

struct ScriptedServer {
    output: Bytes,
    is_asked: bool,
    closes: bool,
}

impl AsyncRead for ScriptedServer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.is_asked || (self.output.is_empty() && !self.closes) {
            return Poll::Pending;
        }
        let count = self.output.len().min(buffer.remaining());
        buffer.put_slice(&self.output.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ScriptedServer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.is_asked = true;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
