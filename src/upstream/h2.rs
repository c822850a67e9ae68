//! Requests over HTTP/2, many at a time on each connection.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use h2::Reason;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::failure::{self, Failure};
use super::framing;
use super::pool::{Pool, Room};
use super::tape::Spare;
use crate::http::loops;
use crate::http::{
    Body, CONNECTION_WINDOW, MAX_BUFFER_BYTES, MAX_HEAD_BYTES, Onlooker, Problem, Request,
    Response, h2_cause,
};
use crate::net::tls::Speaks;
use crate::net::{Dialer, Reach};

/// What RFC 9113 asks every server to allow.
const MAX_STREAMS: usize = 100;
const MAX_TRIES: usize = 3;

pub struct Channel {
    /// Requests that come while it connects share the attempt, and its failure.
    sender: OnceCell<Result<SendRequest<Body>, Problem>>,
    stream_limit: Rc<Cell<usize>>,
    streams: Cell<usize>,
    /// Uploads that wait for the server's window, which they may have used up for everyone.
    stalled_uploads: Cell<usize>,
    is_going_away: Cell<bool>,
    last_used: Cell<Instant>,
    room: Rc<Room>,
}

pub async fn send(pool: &Pool, dialer: &Dialer, mut request: Request) -> Result<Response, Failure> {
    let mut tries = 0;
    loop {
        tries += 1;
        let hints = request.hints();
        let stream =
            match pool.wait_for(hints.has_choice, || channel_with_room(pool, &mut request)).await {
                Ok(channel) => Rc::new(OpenStream::on(channel)),
                Err(problem) => return Err(Failure::unsent(problem, request)),
            };
        let channel = &stream.0;
        let is_reused = channel.sender.initialized();
        let connected = async {
            channel.sender.get_or_init(|| Box::pin(channel.connect(pool, dialer))).await.clone()
        };
        let mut sender = match pool.dial_by(hints.dial_by, connected).await {
            Ok(sender) => sender,
            Err(problem) => return Err(Failure::unsent(problem, request)),
        };

        let (has_body, is_safe) = (!request.body().is_empty(), request.method().is_safe());
        let spare = Spare::of(&mut request);
        if has_body {
            let upload = Upload { stream: Rc::clone(&stream), is_stalled: false };
            request.body_mut().watch(upload);
        }
        let mut failed = match sender.try_send_request(request.take_message()).await {
            Ok(response) => {
                let mut response = response.map(Body::Incoming);
                framing::normalize(response.headers_mut())?;
                response.body_mut().watch(stream);
                return Ok(response);
            }
            Err(failed) => failed,
        };

        let cause = h2_cause(failed.error());
        let is_going_away = cause.is_some_and(|cause| cause.is_go_away() && cause.is_remote());
        let was_refused = cause.and_then(h2::Error::reason) == Some(Reason::REFUSED_STREAM)
            || (is_going_away && cause.and_then(h2::Error::reason) == Some(Reason::NO_ERROR));
        let lost_idle_race = is_reused && cause.is_some_and(h2::Error::is_io);
        let may_repeat = was_refused || (lost_idle_race && !has_body && is_safe);
        let again = match failed.take_message() {
            Some(message) => {
                *request = message;
                Some(request)
            }
            None => may_repeat.then_some(spare).and_then(Spare::into_request),
        };
        match again {
            Some(unprocessed) if tries < MAX_TRIES => {
                channel.is_going_away.set(true);
                request = unprocessed;
            }
            unsent => {
                let problem = failure::of_exchange(&pool.address, failed.error());
                return Err(Failure { problem, unsent });
            }
        }
    }
}

fn channel_with_room(pool: &Pool, request: &mut Request) -> Option<Rc<Channel>> {
    let mut channels = pool.channels.borrow_mut();
    channels.retain(|channel| channel.is_alive());
    let has_room = |channel: &&Rc<Channel>| {
        channel.streams.get() < channel.stream_limit.get() && channel.stalled_uploads.get() == 0
    };
    if let Some(channel) = channels.iter().find(has_room) {
        // It may have room for the next in line too.
        pool.room.note_freed();
        return Some(Rc::clone(channel));
    }
    if pool.is_full() {
        // An idle HTTP/1 connection makes way.
        pool.idle.borrow_mut().pop_front();
        return None;
    }
    let busy: usize = channels.iter().map(|channel| channel.streams.get()).sum();
    if pool.reach == Reach::Endpoint && busy >= loops::SUSPICIOUS_CONNECTIONS {
        loops::mark(request.headers_mut());
    }
    let channel = Rc::new(Channel {
        sender: OnceCell::new(),
        stream_limit: Rc::new(Cell::new(MAX_STREAMS)),
        streams: Cell::new(0),
        stalled_uploads: Cell::new(0),
        is_going_away: Cell::new(false),
        last_used: Cell::new(Instant::now()),
        room: Rc::clone(&pool.room),
    });
    channels.push(Rc::clone(&channel));
    Some(channel)
}

impl Channel {
    async fn connect(&self, pool: &Pool, dialer: &Dialer) -> Result<SendRequest<Body>, Problem> {
        let (stream, permit) = pool.dial(dialer, Speaks::Http2).await?;
        let executor = Executor::default();
        let (sender, mut driver) = Builder::new(executor.clone())
            // Nothing is sent until the server has stated its limit, or it could refuse a request
            // that cannot be repeated.
            .initial_max_send_streams(0)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_send_buf_size(MAX_BUFFER_BYTES as usize)
            .initial_stream_window_size(MAX_BUFFER_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| failure::of_exchange(&pool.address, &error))?;

        // A request that waited for that inside hyper would be lost to an early GOAWAY.
        let ended = poll_fn(|cx| {
            executor.onlooker.set(Some(cx.waker().clone()));
            match Pin::new(&mut driver).poll(cx) {
                Poll::Pending if driver.current_max_send_streams() > 0 => Poll::Ready(None),
                polled => polled.map(Some),
            }
        });
        if let Some(ended) = ended.await {
            // Being closed, the sender gives each request back for another try.
            return ended
                .map(|()| sender)
                .map_err(|error| failure::of_exchange(&pool.address, &error));
        }

        let stream_limit = Rc::clone(&self.stream_limit);
        tokio::task::spawn_local(async move {
            // A failure reaches the requests that it concerns.
            let _ = poll_fn(|cx| {
                if let stated @ 1.. = driver.current_max_send_streams() {
                    stream_limit.set(stated.min(MAX_STREAMS));
                }
                Pin::new(&mut driver).poll(cx)
            })
            .await;
            drop(permit);
        });
        Ok(sender)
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

/// Runs hyper's tasks, which alone hear of the server's settings, and tells when one has run.
#[derive(Clone, Default)]
struct Executor {
    onlooker: Rc<Cell<Option<Waker>>>,
}

impl<F: Future + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        let onlooker = Rc::clone(&self.onlooker);
        let mut task = Box::pin(task);
        tokio::task::spawn_local(poll_fn(move |cx| {
            onlooker.take().into_iter().for_each(Waker::wake);
            task.as_mut().poll(cx)
        }));
    }
}

/// Counts as one of a channel's streams until both bodies are done.
struct OpenStream(Rc<Channel>);

impl OpenStream {
    fn on(channel: Rc<Channel>) -> Self {
        channel.streams.update(|count| count + 1);
        Self(channel)
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.streams.update(|count| count - 1);
        self.0.last_used.set(Instant::now());
        self.0.room.note_freed();
    }
}

impl Onlooker for Rc<OpenStream> {
    fn polled(&mut self, _gave_frame: bool) {}
}

struct Upload {
    stream: Rc<OpenStream>,
    is_stalled: bool,
}

impl Onlooker for Upload {
    /// hyper polls again at once unless it is waiting for room to send the last frame.
    fn polled(&mut self, gave_frame: bool) {
        let was_stalled = std::mem::replace(&mut self.is_stalled, gave_frame);
        let stalled = &self.stream.0.stalled_uploads;
        stalled.update(|count| count + usize::from(gave_frame) - usize::from(was_stalled));
        if was_stalled && stalled.get() == 0 {
            self.stream.0.room.note_freed();
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.polled(false);
    }
}
