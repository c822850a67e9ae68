//! Requests over HTTP/1, one at a time on each connection.

mod head;
mod io;
mod trailers;

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use http::header::{CONNECTION, UPGRADE};
use http::{StatusCode, Version};
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use self::io::{ExchangeGuard, Http1Socket, SharedExchange};
use super::failure::{self, SendFailure};
use super::framing;
use super::pool::Pool;
use crate::http::loops;
use crate::http::{
    Body, MAX_BUFFER_BYTES, MAX_FIELDS, MAX_HEAD_BYTES, Problem, ProxyError, Request, Response,
    fields,
};
use crate::net::AddressSource;
use crate::net::tls::Alpn;

const MAX_IDLE_CONNECTIONS: usize = 1024;

struct Http1Connection {
    sender: SendRequest<Body>,
    /// Holds the connection during an exchange, until its task returns it to the pool.
    busy: Rc<RefCell<Option<Http1Connection>>>,
    exchange: SharedExchange,
}

pub struct Idle {
    connection: Http1Connection,
    since: Instant,
}

impl Idle {
    pub fn is_usable(&self, now: Instant, max_idle_time: Duration) -> bool {
        now.saturating_duration_since(self.since) < max_idle_time
            && self.connection.sender.is_ready()
    }
}

pub async fn send(pool: &Rc<Pool>, mut request: Request) -> Result<Response, SendFailure> {
    let (version, now) = (request.version(), request.now());
    let wants_upgrade = request.headers().contains_key(UPGRADE);
    let can_repeat = request.is_safe() && request.body().is_empty();
    let max_idle_time = pool.max_idle_time(can_repeat);

    let (mut response, guard) = 'answered: {
        let mut idle =
            (!pool.has_queue()).then(|| take_idle(pool, version, now, max_idle_time)).flatten();
        // The login is on the caller's one private connection, which may be finishing an exchange.
        let is_full = || pool.is_full() || (pool.is_private && pool.connections() > 0);
        if idle.is_none() && (is_full() || pool.has_queue()) {
            let take = || {
                let idle = take_idle(pool, version, Instant::now(), max_idle_time);
                if idle.is_none() && pool.is_full() {
                    // Close idle HTTP/2 connections to make room.
                    pool.http2.borrow_mut().retain(|connection| connection.is_busy());
                }
                (idle.is_some() || !is_full()).then_some(idle)
            };
            idle = match Box::pin(pool.wait_for(request.hints().has_choice, take)).await {
                Ok(idle) => idle,
                Err(_) if !pool.is_full() && pool.is_private => None,
                Err(problem) => return Err(SendFailure::unsent(problem, request)),
            };
        }
        if let Some(connection) = idle {
            let guard = ExchangeGuard::new(&connection.exchange);
            if !can_repeat {
                connection.exchange.lock().checks_for_close = true;
            }
            let mut failed = match connection.send(&mut request).await {
                Ok(response) => break 'answered (response, guard),
                Err(failed) => failed,
            };
            let again = guard.restore(request, failed.take_message(), can_repeat);
            request = again.ok_or_else(|| failure::of_exchange(&pool.address, failed.error()))?;
        }
        Box::pin(send_on_new_connection(pool, request)).await?
    };

    response.extensions_mut().insert(guard.take_header_case());
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    // A 426 is of no use without the protocol that it asks for.
    let names_protocol = is_upgrade || response.status() == StatusCode::UPGRADE_REQUIRED;
    fields::remove_hop_by_hop(response.headers_mut(), names_protocol);
    framing::normalize(response.headers_mut())?;
    if is_upgrade {
        guard.complete();
        return Ok(Box::pin(into_tunnel(response, wants_upgrade)).await?);
    }
    Ok(response.map(|body| guard.follow(body)))
}

/// Whether a connection wrapped the request's body to capture trailers, then returned it unsent.
pub fn has_begun_upload(request: &Request) -> bool {
    request.extensions().get::<trailers::RequestTrailers>().is_some()
}

fn take_idle(
    pool: &Pool,
    version: Version,
    now: Instant,
    max_idle_time: Duration,
) -> Option<Http1Connection> {
    let mut idle = pool.idle.borrow_mut();
    // An expired connection is closed too, since a new one is about to replace it.
    let newest =
        std::iter::from_fn(|| idle.pop_back()).find(|one| one.connection.sender.is_ready())?;
    // After an HTTP/1.0 response hyper sends only HTTP/1.0, and silently drops a chunked body.
    let would_downgrade =
        version != Version::HTTP_10 && newest.connection.exchange.lock().received.is_http_1_0;
    (newest.is_usable(now, max_idle_time) && !would_downgrade).then_some(newest.connection)
}

async fn send_on_new_connection(
    pool: &Rc<Pool>,
    mut request: Request,
) -> Result<(http::Response<Incoming>, ExchangeGuard), SendFailure> {
    if pool.source == AddressSource::Endpoint && pool.connections() >= loops::SUSPICIOUS_CONNECTIONS
    {
        loops::mark(request.headers_mut());
    }
    let (shows_keep_alive, dial_by) =
        (request.version() == Version::HTTP_11, request.hints().dial_by);
    let connection = match pool.dial_by(dial_by, Http1Connection::open(pool)).await {
        Ok(connection) => connection,
        Err(problem) => return Err(SendFailure::unsent(problem, request)),
    };
    let guard = ExchangeGuard::new(&connection.exchange);
    match connection.send(&mut request).await {
        Ok(response) => {
            if shows_keep_alive
                && response.status().is_success()
                && !fields::is_event_stream(response.headers())
            {
                pool.note_first_answer(fields::lists(response.headers(), &CONNECTION, "close"));
            }
            Ok((response, guard))
        }
        Err(mut failed) => Err(SendFailure {
            unsent: guard.restore(request, failed.take_message(), false),
            problem: failure::of_exchange(&pool.address, failed.error()),
        }),
    }
}

async fn into_tunnel(
    mut response: http::Response<Incoming>,
    was_asked_for: bool,
) -> Result<Response, Problem> {
    let upgraded = hyper::upgrade::on(&mut response).await.ok().filter(|_| was_asked_for);
    let parts = upgraded.and_then(|upgraded| upgraded.downcast::<TokioIo<Http1Socket>>().ok());
    let parts = parts.ok_or_else(|| {
        Problem::new(ProxyError::Protocol, "the upstream switched protocols without being asked")
    })?;
    let mut stream = parts.io.into_inner().stream;
    stream.unread(&parts.read_buf);
    Ok(response.map(|_| Body::tunnel(stream)))
}

impl Http1Connection {
    async fn open(pool: &Rc<Pool>) -> Result<Self, Problem> {
        let (stream, permit) = pool.dial(Alpn::Http1).await?;
        let exchange = SharedExchange::default();
        let socket = Http1Socket::new(stream, &exchange, pool.source);
        let (sender, driver) = Builder::new()
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .max_headers(MAX_FIELDS)
            .max_header_size(MAX_HEAD_BYTES as usize)
            .max_buf_size(MAX_BUFFER_BYTES as usize)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(|error| failure::of_exchange(&pool.address, &error))?;

        let busy = Rc::new(RefCell::new(None));
        let (slot, pool) = (Rc::clone(&busy), Rc::downgrade(pool));
        tokio::task::spawn_local(async move {
            let mut driver = pin!(driver.with_upgrades());
            // hyper also reports an error to the request in progress, if there is one.
            let _ = poll_fn(|cx| {
                let polled = driver.as_mut().poll(cx);
                return_if_free(&slot, &pool);
                polled
            })
            .await;
            slot.take();
            drop(permit);
        });
        Ok(Self { sender, busy, exchange })
    }

    fn send(
        mut self,
        request: &mut Request,
    ) -> impl Future<Output = Result<http::Response<Incoming>, TrySendError<http::Request<Body>>>> + use<>
    {
        self.exchange.lock().begin(request);
        let response = self.sender.try_send_request(request.take_message());
        if !self.sender.is_closed() {
            Rc::clone(&self.busy).replace(Some(self));
        }
        response
    }
}

fn return_if_free(slot: &RefCell<Option<Http1Connection>>, pool: &Weak<Pool>) {
    let free = slot.borrow_mut().take_if(|connection| {
        connection.sender.is_ready() && !connection.exchange.lock().is_unflushed
    });
    if let Some((connection, pool)) = free.zip(pool.upgrade()) {
        let mut idle = pool.idle.borrow_mut();
        if idle.len() == MAX_IDLE_CONNECTIONS {
            idle.pop_front();
        }
        idle.push_back(Idle { connection, since: Instant::now() });
        pool.capacity.note_freed();
    }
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
