//! One observed request. It becomes a span and a line in the access log when it is dropped.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use bytes::Bytes;
use http::header::USER_AGENT;
use http::{HeaderMap, Method, StatusCode, Version};
use http_body::{Frame, SizeHint};
use tokio::time::Instant;

use super::tracer::RequestTracer;
use super::{Direction, spool, traces};
use crate::http::fields::{self, CACHE_STATUS};
use crate::http::grpc::Code;
use crate::http::trace::SpanContext;
use crate::http::{Body, BodyError, Outcome, Problem, Request, SpanHandle, target};
use crate::route::PathReadings;

const MAX_TEXT_BYTES: usize = 1024;

/// It holds neither the query nor the caller's names, since either may be a secret.
pub struct Record {
    tracer: Arc<RequestTracer>,
    pub context: Option<SpanContext>,
    pub(super) parent: Option<SpanContext>,
    pub(super) span: Option<Arc<SpanHandle>>,
    pub(super) began: (Instant, SystemTime),
    pub(super) direction: Direction,
    pub(super) peer: IpAddr,
    pub(super) identity: Option<String>,
    pub(super) client: IpAddr,
    pub(super) service: String,
    pub(super) route_name: Option<String>,
    pub(super) template: Option<String>,
    pub(super) method: Method,
    pub(super) version: Version,
    pub(super) host: Option<(String, u16)>,
    pub(super) path: String,
    pub(super) user_agent: Option<String>,
    pub(super) is_grpc: bool,
    pub(super) status: Option<StatusCode>,
    pub(super) grpc_status: Option<Code>,
    pub(super) problem: Option<Problem>,
    pub(super) is_broken_off: bool,
    cache_status: Option<String>,
}

impl Record {
    pub(super) fn new(
        tracer: &Arc<RequestTracer>,
        request: &Request,
        context: Option<SpanContext>,
        parent: Option<SpanContext>,
    ) -> Box<Self> {
        let path = PathReadings::of(request.method(), request.uri().path());
        let (route, peer) = (request.route(), request.peer());
        let pattern = route.patterns.iter().find(|own| path.may_be(std::slice::from_ref(own)));
        Box::new(Self {
            tracer: Arc::clone(tracer),
            context,
            parent,
            span: request.span().cloned(),
            began: (Instant::now(), SystemTime::now()),
            direction: route.direction,
            peer: peer.address.to_canonical(),
            identity: peer.identity.map(str::to_owned),
            client: request.client().address,
            service: route.service.to_string(),
            route_name: route.name.clone(),
            template: pattern.map(crate::route::Pattern::path),
            method: request.method().clone(),
            version: request.version(),
            host: target::host_and_port(request).map(|(host, port)| (text(host), port)),
            path: text(request.uri().path()),
            user_agent: request.headers().get(USER_AGENT).map(text),
            is_grpc: request.is_grpc(),
            status: None,
            grpc_status: None,
            problem: None,
            is_broken_off: false,
            cache_status: None,
        })
    }

    /// For an exemplar, which must lead to a trace that was recorded.
    pub fn recorded_trace(&self) -> Option<opentelemetry::TraceId> {
        self.span.as_ref().map(|span| span.context.trace_id())
    }

    /// It ends with the response's body, or at once for a stream that may never end.
    pub fn end_with(mut self: Box<Self>, outcome: &mut Outcome) {
        let response = match outcome {
            Ok(response) => response,
            Err(problem) => {
                (self.status, self.problem) = (Some(problem.status()), Some(problem.clone()));
                return;
            }
        };
        self.status = Some(response.status());
        self.note_grpc_status(response.headers());
        self.cache_status = response.headers().get_all(CACHE_STATUS).iter().next_back().map(text);
        if response.body().is_streaming() && !fields::is_event_stream(response.headers()) {
            let body = std::mem::take(response.body_mut());
            *response.body_mut() = Body::wrap(RecordedBody { body, record: self });
        }
    }

    pub(super) fn error(&self) -> Option<&'static str> {
        match (&self.problem, self.status) {
            (Some(problem), _) => Some(problem.error().name()),
            (None, None) => Some("cancelled"),
            (None, Some(_)) => self.is_broken_off.then_some("http_response_incomplete"),
        }
    }

    fn note_grpc_status(&mut self, fields: &HeaderMap) {
        let stated = || Code::stated_in(fields);
        self.grpc_status = self.is_grpc.then(stated).flatten().or(self.grpc_status);
    }

    fn log(&self) {
        let present = |text: &'_ String| (!text.is_empty()).then(|| text.clone());
        tracing::info!(
            direction = self.direction.name(),
            method = %text(self.method.as_str()),
            host = self.host.as_ref().map(|(host, _)| host.as_str()),
            path = self.path,
            status = self.status.map(|status| status.as_u16()),
            grpc_status = self.grpc_status.map(|code| code as u8),
            duration_ms = self.began.0.elapsed().as_secs_f64() * 1e3,
            client = %self.client,
            peer = self.identity,
            service = present(&self.service),
            route = self.route_name.as_ref().or(self.template.as_ref()),
            cache = self.cache_status,
            error = self.error(),
            detail = self.problem.as_ref().map(Problem::detail),
            trace_id = self.context.as_ref().map(|own| own.trace_id().to_string()),
            span_id = self.context.as_ref().map(|own| own.span_id().to_string()),
            "request"
        );
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.tracer.access_log && spool::has_room_for_request() {
            self.log();
        }
        if let Some((exporter, span)) = self.tracer.exporter.as_ref().zip(self.span.as_ref()) {
            let notes = span.notes.lock();
            // A batch's first lookup has a reason, since the bulk call is sent in its place.
            let remedy = notes.remedy.filter(|_| notes.reason.is_none());
            drop(notes);
            remedy.inspect(|own| exporter.add(|| traces::saved_span(self, span, *own)));
            exporter.add(|| traces::span(self, span));
        }
    }
}

fn text(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]).into_owned()
}

struct RecordedBody {
    body: Body,
    record: Box<Record>,
}

impl http_body::Body for RecordedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if let Some(trailers) = frame.trailers_ref() => {
                self.record.note_grpc_status(trailers);
            }
            Some(Err(_)) => self.record.is_broken_off = true,
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
