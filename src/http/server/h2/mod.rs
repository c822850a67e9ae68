//! Serves an HTTP/2 connection.

mod send_timeout;
mod socket;

use std::cell::Cell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Method;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use self::socket::SharedSocket;
use super::body_timeout::{self, BodyTimeout, TimedBody};
use super::screen::screen;
use super::{Handler, answer, timeouts};
use crate::config::Patience;
use crate::http::{
    Body, BodyError, CONNECTION_WINDOW, MAX_HEAD_BYTES, MAX_SEND_QUEUE_BYTES, MAX_STREAMS, Request,
    StoredResponse, Tunnel, UPLOAD_WINDOW,
};
use crate::net::{
    DrainPhase, FrameDemand, GatheredStream, Guard, IdleConnection, LazyTimer, Stream, tunnel,
};

/// A caller that connects during a drain gets this long before GOAWAY, or it would only reconnect.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

/// When the last request came. Every stream holds a clone until its last byte is written.
type InUse = Rc<Cell<Instant>>;

pub async fn serve<H: Handler>(
    mut stream: Stream,
    handler: Rc<H>,
    guard: &Guard,
    mut timer: LazyTimer,
) {
    guard.describe("HTTP/2");
    let (opened, patience) = (Instant::now(), handler.patience());
    let grace_until =
        if guard.phase() == DrainPhase::Serving { opened } else { opened + DRAIN_GRACE };
    stream.wait_for_reader(patience.reader.0);
    let stream = GatheredStream::from_client(stream);
    let (packed, socket) = (stream.packed_streams(), SharedSocket::new(stream));
    let in_use: InUse = Rc::new(Cell::new(opened));
    {
        let service = service_fn(|request| {
            if body_timeout::is_rpc(&request) {
                socket.wait_for_reader_without_limit();
            }
            // hyper reads a tunnel's frames itself.
            if request.method() == Method::CONNECT {
                packed.stop();
            }
            let demand = packed.demand();
            // Boxed, or it would be copied several times on its way into a task.
            Box::pin(exchange(Rc::clone(&handler), request, demand, patience, Rc::clone(&in_use)))
        });
        let mut connection = pin!(
            http2::Builder::new(send_timeout::StreamExecutor)
                .max_concurrent_streams(MAX_STREAMS)
                // With hyper's 20, callers that time out together would end the connection that they share.
                .max_pending_accept_reset_streams(MAX_STREAMS as usize)
                .max_header_list_size(MAX_HEAD_BYTES)
                .max_send_buf_size(MAX_SEND_QUEUE_BYTES)
                .initial_stream_window_size(UPLOAD_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .serve_connection(TokioIo::new(socket.clone()), service)
        );
        // After GOAWAY: when to check next whether the connection is idle.
        let mut next_check = None;
        let mut was_idle = false;
        let mut idle_timer = IdleTimer { idle: None, next_check: opened };
        poll_fn(|cx| {
            loop {
                let has_ended = connection.as_mut().poll(cx).is_ready();
                let sent = socket.poll_send(cx);
                if has_ended || matches!(sent, Poll::Ready(Err(_))) {
                    return Poll::Ready(());
                }
                let phase = guard.phase();
                let deadline = match (next_check, phase) {
                    (None, DrainPhase::Serving) => {
                        ready!(idle_timer.poll_over(cx, &in_use, &mut timer));
                        opened
                    }
                    (None, _) => grace_until,
                    (Some(next_check), _) => next_check,
                };
                ready!(timer.poll(cx, Some(deadline)));
                let now = Instant::now();
                let is_idle = Rc::strong_count(&in_use) == 1
                    && sent.is_ready()
                    && now > in_use.get() + timeouts::IDLE_WHEN_CLOSING;
                if next_check.is_none() {
                    idle_timer.idle = None;
                    connection.as_mut().graceful_shutdown();
                } else if is_idle && was_idle && phase != DrainPhase::Leaving {
                    // hyper waits for the caller to answer a ping, and an idle one may not read.
                    return Poll::Ready(());
                }
                was_idle = is_idle;
                next_check = Some(now + timeouts::IDLE_WHEN_CLOSING);
            }
        })
        .await;
    }
    if let Some(stream) = socket.take_back() {
        stream.close_gently().await;
    }
}

/// The time between a connection's requests.
struct IdleTimer {
    /// The idle registration, and the time of the last request before it.
    idle: Option<(IdleConnection, Instant)>,
    next_check: Instant,
}

impl IdleTimer {
    /// Ready when the connection has been idle for too long, or its file descriptor is needed.
    fn poll_over(
        &mut self,
        cx: &mut Context<'_>,
        in_use: &InUse,
        timer: &mut LazyTimer,
    ) -> Poll<()> {
        let last = in_use.get();
        self.idle.take_if(|(_, before)| *before != last);
        while self.idle.is_none() {
            ready!(timer.poll(cx, Some(self.next_check.max(last + timeouts::PARK_AFTER))));
            self.next_check = Instant::now() + timeouts::PARK_AFTER;
            if Rc::strong_count(in_use) == 1 {
                self.idle = Some((IdleConnection::since(last, cx.waker()), last));
            }
        }
        if self.idle.as_ref().is_some_and(|(idle, _)| idle.is_dismissed()) {
            return Poll::Ready(());
        }
        timer.poll(cx, Some(last + timeouts::IDLE))
    }
}

async fn exchange<H: Handler>(
    handler: Rc<H>,
    request: http::Request<Incoming>,
    demand: FrameDemand,
    patience: Patience,
    in_use: InUse,
) -> Result<http::Response<Http2Reply>, Infallible> {
    let now = Instant::now();
    in_use.set(now);
    let body_timeout = BodyTimeout::of(&request, patience.body);
    let for_reader = patience.reader.0.filter(|_| !body_timeout::is_rpc(&request));
    let mut request = Request::new(request.map(|incoming| {
        if http_body::Body::is_end_stream(&incoming) {
            return Body::Empty;
        }
        Body::wrap(TimedBody { incoming, body_timeout: body_timeout.clone(), demand: Some(demand) })
    }));
    let dialect = request.hints().dialect;
    let is_head = request.method() == Method::HEAD;
    let caller_end =
        (request.method() == Method::CONNECT).then(|| hyper::upgrade::on(&mut *request));
    let outcome = match screen(&mut request) {
        Ok(_) => {
            answer::of(&*handler, pin!(Rc::clone(&handler).handle(request, now)), body_timeout)
                .await
        }
        Err(problem) => Err(problem),
    };
    let mut response = outcome.unwrap_or_else(|problem| {
        handler.refused(&problem);
        problem.respond(dialect)
    });
    StoredResponse::unpack(&mut response);
    if is_head {
        *response.body_mut() = Body::Empty;
    }
    let far_end = response.body_mut().take_tunnel().map(|far_end| *far_end);
    if let Some((caller_end, Tunnel::Bytes(mut far_end))) = caller_end.zip(far_end) {
        let in_use = Rc::clone(&in_use);
        tokio::task::spawn_local(async move {
            let Ok(caller_end) = caller_end.await else { return };
            if tunnel::relay(&mut TokioIo::new(caller_end), &mut far_end).await.is_err() {
                far_end.reset_on_drop(true);
            }
            drop(in_use);
        });
    }
    Ok(response.map(|body| Http2Reply { body, in_use, for_reader }))
}

struct Http2Reply {
    body: Body,
    in_use: InUse,
    for_reader: Option<Duration>,
}

impl http_body::Body for Http2Reply {
    type Data = Unsent;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<http_body::Frame<Unsent>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        send_timeout::allow(self.for_reader.filter(|_| frame.is_ready()));
        frame.map_ok(|frame| {
            frame.map_data(|bytes| Unsent { bytes, _in_use: Rc::clone(&self.in_use) })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> http_body::SizeHint {
        self.body.size_hint()
    }
}

/// Response bytes, which may wait for the caller's window after their stream's task has ended.
struct Unsent {
    bytes: Bytes,
    _in_use: InUse,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
