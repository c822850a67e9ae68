//! Serves an HTTP/1 connection.

mod framing;
pub(super) mod interim;
mod io;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reply;
pub(super) mod takeover;
mod upload;
mod watch;
mod whole;

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use http::header::CONNECTION;
use http::{HeaderMap, Method, StatusCode, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use self::framing::Position;
use self::interim::InterimSink;
use self::io::{ContinueState, ExchangePhase, Http1Io, HyperIo, PendingHead};
use self::reply::Http1Reply;
use self::takeover::LongLived;
use self::upload::RequestBody;
use self::watch::CallerWatch;
use super::body_timeout::{self, BodyTimeout, TimedBody};
use super::screen::{ConnectionOptions, head_too_large, screen};
use super::{Handler, answer, timeouts};
use crate::config::Patience;
use crate::http::{
    Body, Dialect, MAX_BUFFER_BYTES, MAX_FIELDS, MAX_HEAD_BYTES, Problem, ProxyError, Request,
    Response, StoredResponse, fields,
};
use crate::net::{Connections, DrainPhase, Guard, LazyTimer, Stream};

pub enum AfterHttp1 {
    /// A tunnel that has not started yet, so that the HTTP state can be freed first.
    Tunnel(Running),
    Parked(Stream),
}

type Running = futures_util::future::LocalBoxFuture<'static, ()>;

struct Http1Session<H> {
    handler: Rc<H>,
    io: Rc<RefCell<Http1Io>>,
    connections: Arc<Connections>,
    patience: Patience,
}

enum End {
    Finished,
    Failed(hyper::Error),
    Idle,
    Parked,
    SlowHead,
    /// Memory is short, and an unfinished head holds some.
    NoRoomForHead,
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
        io: Rc::new(RefCell::new(Http1Io::new(stream, task))),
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
        let mut watch =
            CallerWatch::new(timer, session.patience.head.0, session.handler.downstream());
        let end = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(ended) => Poll::Ready(ended.map_or_else(End::Failed, |()| End::Finished)),
            Poll::Pending => watch.poll(cx, &mut session.io.borrow_mut(), guard.phase()),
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
        let (version, is_for_head) = (request.version(), request.method() == Method::HEAD);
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
            Ok(self.reply(response, version, is_for_head, close))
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
        let interims =
            (head.version == Version::HTTP_11).then(|| InterimSink::new(&self.io, number));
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
                TimedBody { incoming, body_timeout, demand: None },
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
        is_for_head: bool,
        close: bool,
    ) -> http::Response<Http1Reply> {
        let mut io = self.io.borrow_mut();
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
        let (since, is_current) = (io.since, version == Version::HTTP_11);
        // On the last response, hyper has a `Connection` header of its own to add.
        let head = if is_current
            && !is_last
            && whole::write(&mut io.output.own, &mut response, is_for_head, since)
        {
            PendingHead::Ready
        } else if is_current
            && matches!(response.body(), Body::Wrapped(_))
            && response.extensions().get::<LongLived>().is_some()
            && io.framing.position() == Position::Between
        {
            let downstream = self.handler.downstream().cloned();
            let served = takeover::take_over(&mut response, &mut io.output.own, since, downstream);
            io.tunnel = Some(served.into());
            PendingHead::Ready
        } else {
            StoredResponse::unpack(&mut response);
            PendingHead::Respelled(response.extensions_mut().remove().unwrap_or_default())
        };
        io.output.next_head = Some(head);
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
            (End::NoRoomForHead, _) => Some(Problem::out_of_memory()),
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

pub fn encode_refusal(problem: &Problem) -> Vec<u8> {
    let mut bytes = Vec::new();
    let close = HeaderMap::from_iter([(CONNECTION, fields::CLOSE)]);
    whole::write_stored_head(&mut bytes, problem.as_json(), &close, Instant::now());
    bytes.extend_from_slice(&problem.as_json().body);
    bytes
}
