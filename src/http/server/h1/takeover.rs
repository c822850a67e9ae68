//! Sends a long-lived response without hyper, so that hyper's buffers can be freed.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Buf;
use http::HeaderMap;
use http::header::{CONNECTION, TRANSFER_ENCODING};
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep, timeout};

use super::watch::{CHECK_EVERY, HALF_CLOSE_WITHIN};
use super::whole;
use crate::http::{Body, Downstream, Response, StoredResponse, Tunnel, fields};
use crate::net::Stream;

/// Marks a response to take over from hyper. It has an unknown length and no trailers, and its
/// connection closes after it.
#[derive(Clone, Copy)]
pub struct LongLived;

impl LongLived {
    /// A client that reads nothing for this long is disconnected, which frees its buffers.
    pub const SEND_TIMEOUT: Duration = Duration::from_secs(30);
}

/// Writes the head to `output`, and leaves hyper an empty response.
pub fn take_over(
    response: &mut Response,
    output: &mut Vec<u8>,
    asked: Instant,
    downstream: Option<Rc<Downstream>>,
) -> Tunnel {
    let (mut head, body) = std::mem::take(response).into_parts();
    head.headers.insert(TRANSFER_ENCODING, http::HeaderValue::from_static("chunked"));
    head.headers.insert(CONNECTION, fields::CLOSE);
    whole::write_stored_head(
        output,
        &StoredResponse::as_spelled(head, b"", asked),
        &HeaderMap::new(),
        asked,
    );
    response.headers_mut().insert(CONNECTION, fields::CLOSE);
    Tunnel::Served(Box::new(move |caller| Box::pin(serve(caller, body, asked, downstream))))
}

async fn serve(mut caller: Stream, body: Body, asked: Instant, downstream: Option<Rc<Downstream>>) {
    caller.keep_little_unsent();
    // A truncated body lacks its last chunk, so the client can tell even after an orderly close.
    if send(&mut caller, body, asked, downstream).await.is_ok() {
        Box::pin(caller.close_gently()).await;
    }
}

async fn send(
    caller: &mut Stream,
    mut body: Body,
    asked: Instant,
    mut downstream: Option<Rc<Downstream>>,
) -> io::Result<()> {
    let mut is_half_closed = false;
    loop {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            ended = input_end(caller), if !is_half_closed => {
                is_half_closed = ended.is_ok() && asked.elapsed() < HALF_CLOSE_WITHIN;
                if !is_half_closed {
                    return ended;
                }
                continue;
            }
            // With nothing to write, only the app can tell a half-close from a hang-up.
            () = async { Box::pin(sleep(CHECK_EVERY)).await }, if is_half_closed && downstream.is_some() => {
                downstream.take().inspect(|own| own.input_end.pass_on());
                continue;
            }
        };
        match frame.map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default())) {
            Some(Ok(data)) if data.is_empty() => {}
            Some(Ok(data)) => {
                // After a write, a hang-up shows as a reset.
                downstream.take_if(|_| is_half_closed);
                let size = format!("{:X}\r\n", data.len());
                write(caller, size.as_bytes().chain(data).chain(&b"\r\n"[..])).await?;
            }
            Some(Err(_)) => return Ok(()),
            None => return write(caller, fields::LAST_CHUNK).await,
        }
    }
}

async fn write(caller: &mut Stream, mut bytes: impl Buf) -> io::Result<()> {
    while bytes.has_remaining() {
        if timeout(LongLived::SEND_TIMEOUT, caller.write_buf(&mut bytes)).await?? == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
    }
    Ok(())
}

async fn input_end(caller: &mut Stream) -> io::Result<()> {
    let discard = |caller: &mut Stream, cx: &mut std::task::Context<'_>| {
        let mut space = [0; 512];
        let mut read = ReadBuf::new(&mut space);
        Pin::new(caller).poll_read(cx, &mut read).map_ok(|()| read.filled().len())
    };
    while poll_fn(|cx| discard(caller, cx)).await? > 0 {}
    Ok(())
}
