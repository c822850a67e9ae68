//! Requests over HTTP/2, many at a time on each connection.

mod download;
mod liveness;

#[cfg(any(test, fuzzing))]
pub use self::liveness::properties::http2_probe;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use h2::Reason;
use hyper::client::conn::http2::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use self::download::Http2Download;
use self::liveness::{ProbedSocket, Watchdog};
use super::failure::{self, SendFailure};
use super::framing;
use super::pool::{Pool, PoolCapacity};
use super::replay::ReplayableRequest;
use crate::http::loops;
use crate::http::{
    Body, BodyWatcher, CONNECTION_WINDOW, Dialect, MAX_HEAD_BYTES, MAX_SEND_QUEUE_BYTES, Problem,
    ProxyError, Request, Response, UPLOAD_WINDOW, h2_cause, timeouts,
};
use crate::memory::{self, Promise, Reservation, SMALL_BYTES};
use crate::net::tls::Alpn;
use crate::net::{AddressSource, DialError, PackedStreams};

/// What RFC 9113 asks every server to allow.
const MAX_STREAMS: usize = 100;
const MAX_TRIES: usize = 3;
/// How long a server may take to send its settings, once it is connected.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Http2Connection {
    /// Requests that come while it connects share the attempt, and its failure.
    sender: OnceCell<Result<SendRequest<Body>, Problem>>,
    stream_limit: Rc<Cell<usize>>,
    streams: Cell<usize>,
    /// Of each stream. hyper cannot change it, so a smaller window takes another connection.
    window: usize,
    /// Uploads blocked by flow control. They may have used up the whole connection's window.
    stalled_uploads: Cell<usize>,
    is_going_away: Cell<bool>,
    last_used: Cell<Instant>,
    capacity: Rc<PoolCapacity>,
    watchdog: std::cell::OnceCell<Watchdog>,
    packed: RefCell<PackedStreams>,
}

pub async fn send(pool: &Rc<Pool>, mut request: Request) -> Result<Response, SendFailure> {
    let mut tries = 0;
    loop {
        tries += 1;
        let (hints, began) = (*request.hints(), Instant::now());
        let stream = match pool
            .wait_for(hints.has_choice, || connection_with_room(pool, &mut request))
            .await
        {
            Ok(connection) => Rc::new(OpenStream::on(connection)),
            Err(problem) => return Err(SendFailure::unsent(problem, request)),
        };
        let connection = &stream.connection;
        let is_reused = connection.sender.initialized();
        let connected = async {
            connection.sender.get_or_init(|| Box::pin(connection.connect(pool))).await.clone()
        };
        let mut sender = match pool.dial_by(hints.dial_by, connected).await {
            Ok(sender) => sender,
            Err(problem) => return Err(SendFailure::unsent(problem, request)),
        };

        connection.expect_answer(request.is_grpc());
        let (has_body, is_safe) = (!request.body().is_empty(), request.is_safe());
        let replay = ReplayableRequest::of(&mut request);
        if has_body {
            let upload = Http2Upload {
                stream: Rc::clone(&stream),
                is_stalled: false,
                unread: Reservation::default(),
            };
            request.body_mut().watch(upload);
        }
        let mut failed = match sender.try_send_request(std::mem::take(&mut *request)).await {
            Ok(response) => {
                let mut response = response.map(Body::Incoming);
                framing::normalize(response.headers_mut())
                    .map_err(|cause| Problem::new(ProxyError::Protocol, cause))?;
                let is_grpc = hints.dialect == Dialect::Grpc
                    && Dialect::of(response.headers()) == Dialect::Grpc;
                return Ok(
                    response.map(|body| Body::wrap(Http2Download::new(body, stream, is_grpc)))
                );
            }
            Err(failed) => failed,
        };

        let cause = h2_cause(failed.error());
        let is_going_away = cause.is_some_and(|cause| cause.is_go_away() && cause.is_remote());
        // h2 gives a GOAWAY's error only to the streams after its last one, which were not processed.
        let was_refused =
            is_going_away || cause.and_then(h2::Error::reason) == Some(Reason::REFUSED_STREAM);
        let lost_idle_race = is_reused && cause.is_some_and(h2::Error::is_io);
        let may_repeat = was_refused || (lost_idle_race && !has_body && is_safe);
        let again = match failed.take_message() {
            Some(message) => {
                *request = message;
                Some(request)
            }
            None => may_repeat.then_some(replay).and_then(ReplayableRequest::into_request),
        };
        match again {
            Some(unprocessed) if tries < MAX_TRIES => {
                connection.is_going_away.set(true);
                request = unprocessed;
                timeouts::deduct(request.headers_mut(), began.elapsed());
            }
            unsent => {
                let problem = failure::of_exchange(&pool.address, failed.error());
                return Err(SendFailure { problem, unsent });
            }
        }
    }
}

fn connection_with_room(pool: &Pool, request: &mut Request) -> Option<Rc<Http2Connection>> {
    let mut http2 = pool.http2.borrow_mut();
    http2.retain(|connection| connection.is_alive());
    let has_room = |connection: &&Rc<Http2Connection>| {
        connection.streams.get() < connection.stream_limit.get()
            && connection.stalled_uploads.get() == 0
    };
    // A login stays on its connection, and a full pool has to make do with those that it has.
    let (window, may_choose) = (memory::window_size(), !pool.is_private && !pool.is_full());
    let suits = |connection: &&Rc<Http2Connection>| !may_choose || connection.window == window;
    if let Some(connection) = http2.iter().filter(suits).find(has_room) {
        // The connection may have room for the next queued call too.
        pool.capacity.note_freed();
        return Some(Rc::clone(connection));
    }
    if pool.is_full() {
        // Close an idle HTTP/1 connection to make room.
        pool.idle.close_oldest();
    }
    if pool.is_full() {
        return None;
    }
    let busy: usize = http2.iter().map(|connection| connection.streams.get()).sum();
    if pool.source == AddressSource::Endpoint && busy >= loops::SUSPICIOUS_CONNECTIONS {
        loops::mark(request.headers_mut());
    }
    let connection = Http2Connection::new(pool, window);
    http2.push(Rc::clone(&connection));
    Some(connection)
}

impl Http2Connection {
    fn new(pool: &Pool, window: usize) -> Rc<Self> {
        Rc::new(Self {
            sender: OnceCell::new(),
            stream_limit: Rc::new(Cell::new(MAX_STREAMS)),
            streams: Cell::new(0),
            window,
            stalled_uploads: Cell::new(0),
            is_going_away: Cell::new(false),
            last_used: Cell::new(Instant::now()),
            capacity: Rc::clone(&pool.capacity),
            watchdog: std::cell::OnceCell::new(),
            packed: RefCell::default(),
        })
    }

    async fn connect(self: &Rc<Self>, pool: &Rc<Pool>) -> Result<SendRequest<Body>, Problem> {
        let (stream, permit) = pool.dial(Alpn::Http2).await?;
        let (socket, watchdog) = ProbedSocket::new(stream, pool.is_mesh());
        self.packed.replace(socket.packed_streams());
        let late = |_| Err(failure::of_dial(&pool.address, &DialError::TimedOut));
        let (sender, driver) = timeout(HANDSHAKE_TIMEOUT, handshake(pool, socket, self.window))
            .await
            .unwrap_or_else(late)?;
        let Some(mut driver) = driver else { return Ok(sender) };

        let stream_limit = Rc::clone(&self.stream_limit);
        let watching = watch(Rc::downgrade(self), Rc::downgrade(pool), watchdog.clone());
        let _ = self.watchdog.set(watchdog);
        tokio::task::spawn_local(async move {
            let driving = poll_fn(|cx| {
                if let stated @ 1.. = driver.current_max_send_streams() {
                    stream_limit.set(stated.min(MAX_STREAMS));
                }
                Pin::new(&mut driver).poll(cx)
            });
            // hyper also reports an error to the requests in progress.
            tokio::select! {
                _ = driving => {}
                () = watching => {}
            }
            drop(permit);
        });
        Ok(sender)
    }

    fn expect_answer(&self, is_grpc: bool) {
        if let Some(watchdog) = self.watchdog.get() {
            watchdog.expect_answer(is_grpc);
        }
    }

    fn is_alive(&self) -> bool {
        let is_open = |sender: &Result<SendRequest<Body>, Problem>| {
            sender.as_ref().is_ok_and(|sender| !sender.is_closed())
        };
        !self.is_going_away.get() && self.sender.get().is_none_or(is_open)
    }

    pub fn is_busy(&self) -> bool {
        self.streams.get() > 0
    }

    pub fn is_worth_keeping(&self, now: Instant, max_idle_time: Duration) -> bool {
        self.is_alive() && (self.is_busy() || now - self.last_used.get() < max_idle_time)
    }
}

type Driver = Connection<TokioIo<ProbedSocket>, Body, Executor>;

/// Returns when the server has sent its settings. There is no driver if the server has already sent
/// GOAWAY; the sender then returns each request unsent, for another try.
async fn handshake(
    pool: &Pool,
    socket: ProbedSocket,
    window: usize,
) -> Result<(SendRequest<Body>, Option<Driver>), Problem> {
    let (executor, failed) =
        (Executor::default(), |error| failure::of_exchange(&pool.address, &error));
    let (sender, mut driver) = Builder::new(executor.clone())
        // Nothing is sent until the server has stated its limit, or it could refuse a request
        // that cannot be repeated.
        .initial_max_send_streams(0)
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_send_buf_size(MAX_SEND_QUEUE_BYTES)
        .initial_stream_window_size(u32::try_from(window).ok())
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(TokioIo::new(socket))
        .await
        .map_err(failed)?;
    // Wait for the settings here: a request queued inside hyper would be lost to an early GOAWAY.
    let ended = poll_fn(|cx| {
        executor.waiter.set(Some(cx.waker().clone()));
        match Pin::new(&mut driver).poll(cx) {
            Poll::Pending if driver.current_max_send_streams() > 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    });
    match ended.await {
        Some(ended) => ended.map(|()| (sender, None)).map_err(failed),
        None => Ok((sender, Some(driver))),
    }
}

/// Replaces the connection if it goes silent. This never returns, so that the driver ends the task.
async fn watch(connection: Weak<Http2Connection>, pool: Weak<Pool>, watchdog: Watchdog) {
    loop {
        watchdog.silence(|| connection.upgrade().is_some_and(|own| own.is_busy())).await;
        let Some((silent, pool)) = connection.upgrade().zip(pool.upgrade()) else { continue };
        silent.is_going_away.set(true);
        drop(silent);
        // If a new connection is silent too, the server is only busy, and may yet answer its calls.
        let is_server_busy = match pool.dial(Alpn::Http2).await {
            Ok((stream, _permit)) => {
                let greeted = handshake(&pool, ProbedSocket::new(stream, false).0, SMALL_BYTES);
                timeout(liveness::GREETING_TIMEOUT, greeted).await.is_err()
            }
            Err(_) => false,
        };
        if !is_server_busy {
            // A server that has just woken may greet the new connection before it answers the old.
            sleep(liveness::CATCH_UP).await;
            watchdog.close_if_still_silent(&pool.address);
        }
    }
}

/// Spawns hyper's tasks, and wakes `waiter` when one runs: only they see the server's settings.
#[derive(Clone, Default)]
struct Executor {
    waiter: Rc<Cell<Option<Waker>>>,
}

impl<F: Future + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        let waiter = Rc::clone(&self.waiter);
        let mut task = Box::pin(task);
        tokio::task::spawn_local(poll_fn(move |cx| {
            waiter.take().into_iter().for_each(Waker::wake);
            task.as_mut().poll(cx)
        }));
    }
}

/// Counts as one of a connection's streams until both bodies are done.
struct OpenStream {
    connection: Rc<Http2Connection>,
    _window: Promise,
}

impl OpenStream {
    fn on(connection: Rc<Http2Connection>) -> Self {
        connection.streams.update(|count| count + 1);
        Self { _window: Promise::of(connection.window), connection }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.connection.streams.update(|count| count - 1);
        self.connection.last_used.set(Instant::now());
        self.connection.capacity.note_freed();
    }
}

struct Http2Upload {
    stream: Rc<OpenStream>,
    is_stalled: bool,
    /// While it is stalled, the caller fills its window.
    unread: Reservation,
}

impl BodyWatcher for Http2Upload {
    /// hyper polls again at once unless it is waiting for room to send the last frame.
    fn polled(&mut self, gave_frame: bool) {
        let was_stalled = std::mem::replace(&mut self.is_stalled, gave_frame);
        self.unread.resize(if gave_frame {
            UPLOAD_WINDOW as usize + MAX_SEND_QUEUE_BYTES
        } else {
            0
        });
        let stalled = &self.stream.connection.stalled_uploads;
        stalled.update(|count| count + usize::from(gave_frame) - usize::from(was_stalled));
        if was_stalled && stalled.get() == 0 {
            self.stream.connection.capacity.note_freed();
        }
    }
}

impl Drop for Http2Upload {
    fn drop(&mut self) {
        self.polled(false);
    }
}
