//! Requests over HTTP/1, one at a time on each connection.
//!
//! An exchange runs in its request's task, and an idle connection has no task and no buffer.

mod connection;
mod decoder;
mod download;
mod head;
mod idle;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod repair;
mod upload;

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Poll, ready};

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, Method, StatusCode, Version};
use tokio::time::Instant;

use self::connection::{Http1Connection, Lease};
use self::head::{HeadReader, ResponseHead};
pub use self::idle::IdleConnections;
use self::upload::Upload;
use super::failure::{self, SendFailure};
use super::pool::Pool;
use super::replay::BodyRecording;
use crate::http::{Body, Problem, ProxyError, Request, RequestClass, Response, fields, loops};
use crate::net::AddressSource;
use crate::net::tls::TlsFailure;

#[derive(Debug, thiserror::Error)]
enum Http1Error {
    /// Not a byte of a response came.
    #[error("the connection ended before the response")]
    Unanswered(#[source] Option<io::Error>),
    #[error("the connection ended in the middle of the response")]
    Cut(#[source] Option<io::Error>),
    #[error("the response's head is too large")]
    HeadTooLarge,
    #[error("the response is not HTTP/1")]
    OtherVersion,
    /// Names the part that is invalid, and quotes nothing of the response.
    #[error("the upstream's response is malformed: {0}")]
    Malformed(&'static str),
    #[error("the upstream switched protocols without being asked")]
    UnaskedUpgrade,
    #[error("the request's body is malformed or cut short")]
    BadUpload,
}

pub async fn send(pool: &Rc<Pool>, mut request: Request) -> Result<Response, SendFailure> {
    let is_read = request.is_safe() || request.class() == RequestClass::Read;
    let has_body = !request.body().is_empty();
    let can_repeat = is_read && (!has_body || BodyRecording::can_hold(&request));

    let mut idle =
        if pool.has_queue() { None } else { pool.idle.take(pool, request.now(), can_repeat) };
    if idle.is_none() && (is_full(pool) || pool.has_queue()) {
        idle = match Box::pin(wait_for_room(pool, request.hints().has_choice, can_repeat)).await {
            Ok(idle) => idle,
            Err(problem) => return Err(SendFailure::unsent(problem, request)),
        };
    }
    if let Some(connection) = idle {
        let recording = (can_repeat && has_body).then(|| BodyRecording::record(request.body_mut()));
        // A write that waited for the outbox could meet a close that came meanwhile.
        let error = match exchange(connection, &mut request, can_repeat).await {
            Ok((response, _)) => return Ok(response),
            Err(error) => error,
        };
        // The server may have closed the connection as idle, just as the request was on its way.
        let has_lost_race = can_repeat && matches!(error, Http1Error::Unanswered(_));
        match recording.map_or(Some(Body::Empty), BodyRecording::rewind) {
            Some(body) if has_lost_race => *request.body_mut() = body,
            _ => return Err(error.into_problem(pool).into()),
        }
    }
    Box::pin(send_on_new_connection(pool, request)).await
}

/// A login is on the caller's one private connection, which may be finishing an exchange.
fn is_full(pool: &Pool) -> bool {
    pool.is_full() || (pool.is_private && pool.connections() > 0)
}

/// Gives an idle connection, or `None` when a new one may be opened.
async fn wait_for_room(
    pool: &Pool,
    has_choice: bool,
    can_repeat: bool,
) -> Result<Option<Rc<Http1Connection>>, Problem> {
    let take = || {
        let idle = pool.idle.take(pool, Instant::now(), can_repeat);
        if idle.is_none() && pool.is_full() {
            // Close idle HTTP/2 connections to make room.
            pool.http2.borrow_mut().retain(|connection| connection.is_busy());
        }
        (idle.is_some() || !is_full(pool)).then_some(idle)
    };
    match pool.wait_for(has_choice, take).await {
        Err(_) if pool.is_private && !pool.is_full() => Ok(None),
        waited => waited,
    }
}

async fn send_on_new_connection(
    pool: &Rc<Pool>,
    mut request: Request,
) -> Result<Response, SendFailure> {
    if pool.source == AddressSource::Endpoint && pool.connections() >= loops::SUSPICIOUS_CONNECTIONS
    {
        loops::mark(request.headers_mut());
    }
    let connection = match pool.dial_by(request.hints().dial_by, Http1Connection::open(pool)).await
    {
        Ok(connection) => connection,
        Err(problem) => return Err(SendFailure::unsent(problem, request)),
    };
    let (response, says_close) = exchange(connection, &mut request, false)
        .await
        .map_err(|error| error.into_problem(pool))?;
    if request.version() == Version::HTTP_11
        && response.status().is_success()
        && !fields::is_event_stream(response.headers())
    {
        pool.note_first_answer(says_close);
    }
    Ok(response)
}

/// Also says whether the server asked to close. The request keeps its head until a response begins.
async fn exchange(
    connection: Rc<Http1Connection>,
    request: &mut Request,
    may_defer: bool,
) -> Result<(Response, bool), Http1Error> {
    let mut lease = Lease::new(connection, request.waiting_caller().cloned());
    let mut upload = Upload::begin(&lease, request);
    if may_defer && upload.is_none() {
        lease.defer_write();
    }
    let headers = request.headers();
    let offered: Vec<_> =
        fields::members(headers, &UPGRADE).map(<[u8]>::to_ascii_lowercase).collect();
    let asks_to_stay =
        request.version() == Version::HTTP_11 || fields::lists(headers, &CONNECTION, "keep-alive");

    let mut reader = HeadReader::new(request.method() == Method::HEAD);
    let (mut input, mut has_begun) = (Bytes::new(), false);
    let head = poll_fn(|cx| {
        if let Some(own) = &mut upload
            && own.poll(cx)?.is_ready()
        {
            upload = None;
        }
        loop {
            while input.is_empty() {
                let ended = if has_begun { Http1Error::Cut } else { Http1Error::Unanswered };
                input = match ready!(lease.poll_read(cx)) {
                    Ok(piece) if !piece.is_empty() => piece,
                    _ if lease.ends_with_caller(cx) => return Poll::Pending,
                    other => return Poll::Ready(Err(ended(other.err()))),
                };
            }
            has_begun = true;
            // The request's table is reused, since it can no longer be sent again.
            match reader.read(&mut input, request.headers_mut())? {
                Some(head) if head.is_interim() => {
                    request.pass_on_interim(head.response.status(), head.response.headers());
                }
                Some(head) => return Poll::Ready(Ok(head)),
                None => {}
            }
        }
    })
    .await?;

    if head.response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let chosen = fields::members(head.response.headers(), &UPGRADE).next();
        let was_asked_for =
            offered.iter().any(|own| chosen.is_none_or(|chosen| chosen.eq_ignore_ascii_case(own)));
        let upgrading = upgrade(lease, head, input, upload, was_asked_for);
        return Ok((Box::pin(upgrading).await?, false));
    }
    if let Some(upload) = upload {
        tokio::task::spawn_local(upload.finish_beside_response());
    }
    let ResponseHead { mut response, decoder, keeps_alive, says_close } = head;
    // If the server then gave up, its close would pass for the body's end.
    if decoder.ends_by_closing() && !fields::is_event_stream(response.headers()) {
        lease.forget_caller();
    }
    *response.body_mut() = download::body(lease, decoder, input, keeps_alive && asks_to_stay);
    Ok((response, says_close))
}

async fn upgrade(
    lease: Lease,
    head: ResponseHead,
    input: Bytes,
    upload: Option<Box<Upload>>,
    was_asked_for: bool,
) -> Result<Response, Http1Error> {
    if !was_asked_for {
        return Err(Http1Error::UnaskedUpgrade);
    }
    if let Some(mut upload) = upload {
        poll_fn(|cx| upload.poll(cx)).await?;
    }
    let mut stream = lease.into_stream().ok_or(Http1Error::Cut(None))?;
    stream.unread(&input);
    Ok(head.response.map(|_| Body::tunnel(stream)))
}

impl Http1Error {
    fn into_problem(self, pool: &Pool) -> Problem {
        let problem = match &self {
            Self::BadUpload => return Problem::bad_body(),
            Self::Unanswered(_) | Self::Cut(_) => {
                TlsFailure::behind(&self).map_or_else(Problem::closed_early, Problem::from)
            }
            Self::HeadTooLarge => Problem::response_head_too_large(),
            Self::OtherVersion => Problem::other_version(),
            Self::Malformed(_) | Self::UnaskedUpgrade => {
                Problem::new(ProxyError::Protocol, self.to_string())
            }
        };
        failure::log(&pool.address, &self);
        problem
    }
}

/// Empties a table of fields for its next use, and keeps its room.
fn recycled(headers: &mut HeaderMap) -> HeaderMap {
    headers.clear();
    std::mem::take(headers)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixListener;
    use tokio::task::{LocalSet, yield_now};

    use super::*;
    use crate::http::{Destination, Stage};
    use crate::route::Address;
    use crate::upstream::send;

    #[tokio::test]
    async fn a_write_is_not_sent_to_a_connection_whose_close_only_the_kernel_has_seen() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("app");
        let app = UnixListener::bind(&path).unwrap();
        let to = Destination::App(Address::Unix(path.into()));
        let answer = async || {
            let (mut socket, _) = app.accept().await.unwrap();
            socket.read_buf(&mut Vec::with_capacity(1024)).await.unwrap();
            socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            Ok(socket)
        };
        let twice = async {
            for _ in 0..2 {
                let mut post = Request::new(http::Request::post("/").body(Body::Empty).unwrap());
                post.set_route(&std::sync::Arc::default(), to.clone());
                let sent = send::service().send(post);
                let (response, socket) = tokio::try_join!(sent, answer()).unwrap();
                assert_eq!(response.status(), 204);
                yield_now().await;
                // The next request follows before the runtime has a turn.
                drop(socket);
            }
        };
        LocalSet::new().run_until(twice).await;
    }
}
