//! Serves an HTTP/1 connection.

mod framing;
pub(super) mod interim;
mod io;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reply;
mod stored_head;
pub(super) mod takeover;
mod upload;

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use http::header::CONNECTION;
use http::{HeaderMap, StatusCode, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use self::framing::Position;
use self::interim::Interims;
use self::io::{ContinueState, ExchangePhase, Http1Io, HyperIo, PendingHead};
use self::reply::Http1Reply;
use self::takeover::LongLived;
use self::upload::RequestBody;
use super::body_timeout::{self, BodyTimeout, TimedBody};
use super::screen::{ConnectionOptions, head_too_large, screen};
use super::timeouts::{self, Activity};
use super::{Handler, answer};
use crate::config::Patience;
use crate::http::{
    Body, Dialect, MAX_BUFFER_BYTES, MAX_FIELDS, MAX_HEAD_BYTES, Problem, ProxyError, Request,
    Response, StoredResponse, fields,
};
use crate::net::{Connections, DrainPhase, Guard, LazyTimer, Stream};

/// A half-close and a hang-up look the same, except that a half-close follows the request at once.
pub const HALF_CLOSE_WITHIN: Duration = Duration::from_secs(1);

pub enum AfterHttp1 {
    /// A tunnel that has not started yet, so that the HTTP state can be freed first.
    Tunnel(Running),
    Parked(Stream),
}

type Running = futures_util::future::LocalBoxFuture<'static, ()>;

struct Http1Session<H> {
    handler: Rc<H>,
    io: Rc<RefCell<Http1Io>>,
    interims: Arc<Interims>,
    connections: Arc<Connections>,
    patience: Patience,
}

enum End {
    Finished,
    Failed(hyper::Error),
    Idle,
    Parked,
    SlowHead,
    CallerGone,
}

pub async fn serve<H: Handler>(
    stream: Stream,
    handler: Rc<H>,
    guard: &Guard,
    timer: LazyTimer,
) -> Option<AfterHttp1> {
    guard.describe("HTTP/1");
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let session = Rc::new(Http1Session {
        patience: handler.patience(),
        handler,
        io: Rc::new(RefCell::new(Http1Io::new(stream, task.clone()))),
        interims: Interims::new(task),
        connections: Arc::clone(guard.connections()),
    });
    let (end, unparsed) = {
        let mut connection = http1::Builder::new()
            .half_close(true)
            .max_headers(MAX_FIELDS)
            .max_header_size(MAX_HEAD_BYTES as usize)
            .max_buf_size(MAX_BUFFER_BYTES as usize)
            .header_read_timeout(None)
            .serve_connection(
                TokioIo::new(HyperIo(Rc::clone(&session.io))),
                service_fn(|request| Rc::clone(&session).exchange(request)),
            );
        let mut watch = CallerWatch {
            timer,
            for_head: session.patience.head.0,
            input_ended: None,
            gave_up_at: None,
        };
        let end = poll_fn(|cx| {
            session.interims.deliver(&mut session.io.borrow_mut());
            match Pin::new(&mut connection).poll(cx) {
                Poll::Ready(ended) => {
                    Poll::Ready(ended.map_or_else(End::Failed, |()| End::Finished))
                }
                Poll::Pending => {
                    let end = watch.poll(cx, &mut session.io.borrow_mut(), guard.phase());
                    if let Some(at) = watch.gave_up_at.take()
                        && let Some(downstream) = session.handler.downstream()
                        && downstream.gave_up_at.replace(Some(at)).is_none()
                    {
                        cx.waker().wake_by_ref();
                    }
                    end
                }
            }
        });
        (end.await, connection.into_parts().read_buf)
    };
    let mut stream = session.io.borrow_mut().stream.take()?;
    // Blank lines between requests would only wake a parked connection.
    if !(matches!(end, End::Parked) && unparsed.trim_ascii().is_empty()) {
        stream.unread(&unparsed);
    }
    drop(unparsed);
    Box::pin(session.finish(stream, end, guard)).await
}

impl<H: Handler> Http1Session<H> {
    fn exchange(
        self: Rc<Self>,
        request: http::Request<Incoming>,
    ) -> impl Future<Output = Result<http::Response<Http1Reply>, Infallible>> {
        let now = Instant::now();
        let version = request.version();
        let body_timeout = BodyTimeout::of(&request, self.patience.body);
        let admitted = self.admit(request, body_timeout.clone(), now);
        async move {
            let answered = match admitted {
                Ok((request, options)) => {
                    let handling = pin!(Rc::clone(&self.handler).handle(request, now));
                    answer::of(&*self.handler, handling, body_timeout)
                        .await
                        .map(|response| (response, options.close))
                }
                Err(problem) => Err(problem),
            };
            let (response, close) = answered.unwrap_or_else(|problem| {
                self.handler.refused(&problem);
                (problem.respond(Dialect::Http), true)
            });
            poll_fn(|_| self.io.borrow_mut().poll_flushed()).await;
            Ok(self.reply(response, version, close))
        }
    }

    fn admit(
        &self,
        request: http::Request<Incoming>,
        body_timeout: Option<Rc<BodyTimeout>>,
        now: Instant,
    ) -> Result<(Request, ConnectionOptions), Problem> {
        let mut io = self.io.borrow_mut();
        io.requests += 1;
        io.output.is_unflushed |= io.phase == ExchangePhase::Flushing;
        io.phase = ExchangePhase::Answering;
        io.since = now;
        io.upload = ContinueState::Granted;
        io.output.has_final_head = false;
        if let Some(stream) = &mut io.stream {
            stream.wait_for_reader(
                self.patience.reader.0.filter(|_| !body_timeout::is_rpc(&request)),
            );
        }
        if io.framing.is_ambiguous(io.requests) {
            let detail = "the request has both Content-Length and Transfer-Encoding";
            return Err(Problem::new(ProxyError::BadRequest, detail));
        }

        let (head, incoming) = request.into_parts();
        let number = io.requests;
        let interims = (head.version == Version::HTTP_11).then(|| self.interims.sink(number));
        let message = http::Request::from_parts(head, Body::Empty);
        let mut request =
            Request::from_http1(message, io.framing.take_header_case(number), interims);
        let options = screen(&mut request)?;
        if !incoming.is_end_stream() {
            let is_waiting = options.continue_first && io.framing.awaits_body(io.requests);
            if is_waiting {
                io.upload = ContinueState::Awaited(None);
            }
            let gate = is_waiting.then(|| Rc::clone(&self.io));
            *request.body_mut() = Body::wrap(RequestBody::new(
                TimedBody { incoming, body_timeout },
                &io.uploads,
                gate,
            ));
        }
        Ok((request, options))
    }

    fn reply(
        &self,
        mut response: Response,
        version: Version,
        close: bool,
    ) -> http::Response<Http1Reply> {
        let mut io = self.io.borrow_mut();
        self.interims.deliver(&mut io);
        io.output.has_final_head = true;
        io.tunnel = response.body_mut().take_tunnel();
        io.output.ends_by_closing =
            version == Version::HTTP_10 && response.body().size_hint().exact().is_none();
        if io.output.ends_by_closing
            && let Some(stream) = &mut io.stream
        {
            stream.reset_on_drop(true);
        }
        let is_last = close
            || io.output.ends_by_closing
            // Nobody can tell whether the body will still come.
            || io.awaits_permission()
            || self.connections.phase() >= DrainPhase::Leaving;
        io.output.next_head = Some(match response.body() {
            Body::Wrapped(_)
                if version == Version::HTTP_11
                    && response.extensions().get::<LongLived>().is_some()
                    && io.framing.position() == Position::Between =>
            {
                let since = io.since;
                io.tunnel =
                    Some(takeover::take_over(&mut response, &mut io.output.own, since).into());
                PendingHead::Ready
            }
            // Otherwise hyper has a `Connection` header of its own to add.
            Body::Stored(stored) if version == Version::HTTP_11 && !is_last => {
                let since = io.since;
                stored_head::write(&mut io.output.own, stored, response.headers(), since);
                response.headers_mut().clear();
                PendingHead::Ready
            }
            _ => {
                StoredResponse::unpack(&mut response);
                PendingHead::Respelled(response.extensions_mut().remove().unwrap_or_default())
            }
        });
        if is_last && io.tunnel.is_none() {
            response.headers_mut().insert(CONNECTION, fields::CLOSE);
        }
        *response.version_mut() = Version::HTTP_11;
        response.map(|body| Http1Reply::new(body, Rc::clone(&self.io)))
    }

    async fn finish(&self, mut stream: Stream, end: End, guard: &Guard) -> Option<AfterHttp1> {
        let (tunnel, output) = {
            let mut io = self.io.borrow_mut();
            io.decide_upload(ContinueState::Withheld);
            (io.tunnel.take(), std::mem::take(&mut io.output))
        };
        // hyper considers its output sent, but some may still be waiting for the outbox.
        if !matches!(end, End::CallerGone) && stream.write_all(&output.own).await.is_err() {
            return None;
        }
        let refusal = match (end, tunnel) {
            (End::Finished, Some(far_end)) => {
                guard.describe("upgraded");
                stream.wait_for_reader(None);
                return Some(AfterHttp1::Tunnel(far_end.join(stream)));
            }
            (End::Failed(_), _) if output.ends_by_closing => return None,
            (End::CallerGone, _) => return None,
            (End::Parked, _) => return Some(AfterHttp1::Parked(stream)),
            (End::Idle, _) => {
                stream.close_idle().await;
                return None;
            }
            (End::Failed(error), _) if output.owes_refusal => Some(unparsable(&error)),
            (End::Failed(error), _) if error.is_parse_version_h2() => Some(unparsable(&error)),
            (End::SlowHead, _) => {
                let limit = self.patience.head;
                let detail = format!("the request's headers did not arrive within {limit}");
                Some(Problem::refusal(StatusCode::REQUEST_TIMEOUT, detail))
            }
            (End::Finished | End::Failed(_), _) => None,
        };
        if let Some(problem) = refusal {
            self.handler.refused(&problem);
            let _ =
                timeout(timeouts::WRITE_REFUSAL, stream.write_all(&encode_refusal(&problem))).await;
        }
        stream.reset_on_drop(false);
        stream.close_gently().await;
        None
    }
}

fn unparsable(error: &hyper::Error) -> Problem {
    if !error.is_parse_too_large() {
        return Problem::new(ProxyError::BadRequest, format!("the request is malformed: {error}"));
    }
    // hyper reports a long URI and large headers alike, and only its text tells them apart.
    if error.to_string().contains("URI") {
        return Problem::refusal(StatusCode::URI_TOO_LONG, "the request's target exceeds 64 KiB");
    }
    head_too_large()
}

pub fn encode_refusal(problem: &Problem) -> BytesMut {
    let mut bytes = BytesMut::new();
    let close = HeaderMap::from_iter([(CONNECTION, fields::CLOSE)]);
    stored_head::write(&mut bytes, problem.as_json(), &close, Instant::now());
    bytes.extend_from_slice(&problem.as_json().body);
    bytes
}

/// Watches for timeouts and hang-ups while hyper is waiting for something else.
struct CallerWatch {
    timer: LazyTimer,
    for_head: Option<Duration>,
    input_ended: Option<InputEnded>,
    /// For `Downstream::gave_up_at`.
    gave_up_at: Option<Instant>,
}

struct InputEnded {
    at: Instant,
    looks_like_hang_up: bool,
    next_check: Instant,
    writes_seen: u64,
}

impl CallerWatch {
    fn poll(&mut self, cx: &mut Context<'_>, io: &mut Http1Io, phase: DrainPhase) -> Poll<End> {
        let activity = io.activity(self.for_head);
        let end = match activity {
            Activity::Busy => return self.poll_caller_gone(cx, io).map(|()| End::CallerGone),
            Activity::Idle { .. } if io.uploads.poll_finished(cx).is_pending() => {
                return Poll::Pending;
            }
            Activity::Idle { since } if phase < DrainPhase::Closing => {
                return self
                    .timer
                    .poll(cx, Some(since + timeouts::PARK_AFTER))
                    .map(|()| End::Parked);
            }
            Activity::Idle { .. } => End::Idle,
            Activity::ReceivingHead { .. } => End::SlowHead,
        };
        ready!(self.timer.poll(cx, activity.deadline(phase)));
        match (end, &io.stream) {
            (End::Idle, Some(stream)) if !stream.is_silent() => Poll::Pending,
            (end, _) => Poll::Ready(end),
        }
    }

    fn poll_caller_gone(&mut self, cx: &mut Context<'_>, io: &mut Http1Io) -> Poll<()> {
        let awaits_permission = io.awaits_permission();
        // Otherwise hyper is reading, or holding back on purpose.
        if !(awaits_permission || io.framing.position() == Position::Between) {
            return Poll::Pending;
        }
        let Some(stream) = &mut io.stream else { return Poll::Ready(()) };
        if self.input_ended.is_none() && stream.ahead().is_empty() {
            match ready!(stream.poll_read_ahead(cx)) {
                Ok(1..) => {}
                Ok(0) if !awaits_permission => {
                    let now = Instant::now();
                    self.input_ended = Some(InputEnded {
                        at: now,
                        looks_like_hang_up: now > io.since + HALF_CLOSE_WITHIN,
                        next_check: now + HALF_CLOSE_WITHIN,
                        writes_seen: io.output.writes,
                    });
                }
                Ok(0) | Err(_) => return Poll::Ready(()),
            }
        }
        let Some(ended) = &mut self.input_ended else {
            // A caller that is tired of waiting for `100 Continue` sends its body anyway.
            io.decide_upload(ContinueState::Granted);
            return Poll::Pending;
        };
        loop {
            ready!(self.timer.poll(cx, Some(ended.next_check)));
            let is_silent = ended.writes_seen == io.output.writes && !io.output.is_unflushed;
            if (ended.looks_like_hang_up && is_silent) || stream.is_broken() {
                return Poll::Ready(());
            }
            self.gave_up_at = (is_silent && !io.output.has_final_head).then_some(ended.at);
            ended.writes_seen = io.output.writes;
            ended.next_check = Instant::now() + HALF_CLOSE_WITHIN;
        }
    }
}
