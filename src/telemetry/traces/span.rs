//! Turns a request into a span, by OpenTelemetry's semantic conventions for HTTP and for RPC.

use std::sync::LazyLock;

use http::{Method, Version};
use opentelemetry::trace::{Link, SpanContext, SpanId, SpanKind, Status};
use opentelemetry::{InstrumentationScope, Key, KeyValue};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use opentelemetry_semantic_conventions::attribute as semconv;

use super::grpc;
use crate::http::grpc::Code;
use crate::http::{ProxyError, Remedy, ResponseClass, SpanHandle};
use crate::telemetry::Direction;
use crate::telemetry::record::Record;

static SCOPE: LazyLock<InstrumentationScope> = LazyLock::new(|| {
    InstrumentationScope::builder("nearside").with_version(env!("CARGO_PKG_VERSION")).build()
});

#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn text(&mut self, key: impl Into<Key>, value: Option<impl Into<String>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value.into())));
    }

    fn number(&mut self, key: &'static str, value: Option<impl Into<i64>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value.into())));
    }
}

pub fn span(record: &Record, span: &SpanHandle) -> SpanData {
    let notes = std::mem::take(&mut *span.notes.lock());
    let (span_kind, mut attributes) = match record.direction {
        Direction::Inbound => (SpanKind::Server, server_attributes(record)),
        Direction::Outbound => (SpanKind::Client, client_attributes(record, notes.remedy)),
    };
    if let Some(reason) = &notes.reason {
        attributes.text("nearside.not_saved", Some(reason.name()));
        attributes.text("nearside.not_saved.header", reason.header().map(AsRef::as_ref));
    }
    attributes.text("nearside.backend", notes.backend.as_deref());
    add_common(&mut attributes, record);
    if record.is_grpc {
        add_grpc(&mut attributes, record);
    }
    let error = error(record);
    attributes.text(semconv::ERROR_TYPE, error.as_deref());
    let message = record.problem.as_ref().map(|problem| problem.detail().to_owned());

    let mut links = SpanLinks::default();
    links.links.extend(notes.links.into_iter().map(Link::with_context));
    let (instant, start_time) = record.began;
    SpanData {
        span_context: span.context.clone(),
        parent_span_id: record.parent.as_ref().map_or(SpanId::INVALID, SpanContext::span_id),
        parent_span_is_remote: record.parent.as_ref().is_some_and(SpanContext::is_remote),
        span_kind,
        name: name(record).into(),
        start_time,
        end_time: start_time + instant.elapsed(),
        attributes: attributes.0,
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links,
        status: error.map_or(Status::Unset, |_| Status::error(message.unwrap_or_default())),
        instrumentation_scope: SCOPE.clone(),
    }
}

/// A child that says how a call was saved. Viewers show a span's name, but not its attributes, and
/// the call's own name must stay what users' queries expect.
pub fn saved_span(record: &Record, call: &SpanHandle, remedy: Remedy) -> SpanData {
    let ((instant, start_time), parent) = (record.began, &call.context);
    let id = SpanId::from(rand::random::<std::num::NonZeroU64>().get());
    let state = parent.trace_state().clone();
    SpanData {
        span_context: SpanContext::new(parent.trace_id(), id, parent.trace_flags(), false, state),
        parent_span_id: parent.span_id(),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: format!("saved: {}", remedy.name()).into(),
        start_time,
        end_time: start_time + instant.elapsed(),
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status: Status::Unset,
        instrumentation_scope: SCOPE.clone(),
    }
}

fn name(record: &Record) -> String {
    if record.is_grpc && record.route_name.is_none() {
        return grpc::recognized_method(record).unwrap_or("grpc").to_owned();
    }
    route(record)
}

fn route(record: &Record) -> String {
    let method = known(&record.method).unwrap_or("HTTP");
    let by_template =
        || record.template.as_ref().map_or(method.to_owned(), |path| format!("{method} {path}"));
    record.route_name.clone().unwrap_or_else(by_template)
}

fn server_attributes(record: &Record) -> Attributes {
    let mut attributes = Attributes::default();
    attributes
        .text(semconv::URL_SCHEME, Some(if record.identity.is_some() { "https" } else { "http" }));
    attributes.text("nearside.peer", record.identity.as_ref());
    attributes.text(semconv::URL_PATH, Some(&record.path));
    attributes.text(semconv::HTTP_ROUTE, record.template.as_ref());
    attributes.text(semconv::CLIENT_ADDRESS, Some(record.client.to_string()));
    attributes.text(semconv::NETWORK_PEER_ADDRESS, Some(record.peer.to_string()));
    attributes.text(semconv::USER_AGENT_ORIGINAL, record.user_agent.as_ref());
    attributes
}

fn client_attributes(record: &Record, remedy: Option<Remedy>) -> Attributes {
    let url = |(host, port): &(String, u16)| match port {
        80 => format!("http://{host}{}", record.path),
        _ => format!("http://{host}:{port}{}", record.path),
    };
    let mut attributes = Attributes::default();
    attributes.text(semconv::URL_FULL, record.host.as_ref().map(url));
    attributes.text(semconv::URL_TEMPLATE, record.template.as_ref());
    attributes.text("peer.service", Some(&record.service).filter(|name| !name.is_empty()));
    let is_refused = record.problem.as_ref().is_some_and(|problem| {
        use ProxyError::{BadRequest, ConnectionLimit, Denied, Loop, Prohibited};
        problem.rule().is_some()
            || matches!(problem.error(), BadRequest | ConnectionLimit | Denied | Loop | Prohibited)
    });
    attributes.text(
        "nearside.answer",
        Some(remedy.map_or(if is_refused { "refused" } else { "upstream" }, Remedy::name)),
    );
    attributes
}

fn add_common(attributes: &mut Attributes, record: &Record) {
    let version = match record.version {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        _ => "1.1",
    };
    attributes.text(semconv::HTTP_REQUEST_METHOD, Some(known(&record.method).unwrap_or("_OTHER")));
    let original =
        known(&record.method).is_none().then(|| format!("{:.32}", record.method.as_str()));
    attributes.text(semconv::HTTP_REQUEST_METHOD_ORIGINAL, original);
    attributes.number(semconv::HTTP_RESPONSE_STATUS_CODE, record.status.map(u16::from));
    attributes.text(semconv::NETWORK_PROTOCOL_VERSION, Some(version));
    attributes.text(semconv::SERVER_ADDRESS, record.host.as_ref().map(|(host, _)| host));
    attributes.number(semconv::SERVER_PORT, record.host.as_ref().map(|(_, port)| *port));
    attributes.text("nearside.route", record.template.is_some().then(|| route(record)));
    if let Some((kind, name)) = record.problem.as_ref().and_then(|problem| problem.rule()) {
        attributes.text(format!("nearside.{kind}"), Some(name));
    }
}

fn add_grpc(attributes: &mut Attributes, record: &Record) {
    let method = grpc::recognized_method(record);
    let original = method.is_none().then(|| grpc::original_method(record));
    attributes.text(semconv::RPC_SYSTEM_NAME, Some("grpc"));
    attributes.text(semconv::RPC_METHOD, Some(method.unwrap_or("_OTHER")));
    attributes.text(semconv::RPC_METHOD_ORIGINAL, original);
    attributes.text(semconv::RPC_RESPONSE_STATUS_CODE, grpc::status_name(record));
    // The conventions have deprecated these two, but users' queries rely on them.
    attributes.text("rpc.system", Some("grpc"));
    attributes.number("rpc.grpc.status_code", record.grpc_status.map(|code| code as u8));
}

/// A 4xx is an error for the client that got it, and none for the server that gave it.
fn error(record: &Record) -> Option<String> {
    let is_client = record.direction == Direction::Outbound;
    let is_error = |status: &http::StatusCode| {
        status.is_server_error() || (is_client && status.is_client_error())
    };
    let grpc = record.grpc_status.filter(|code| {
        ResponseClass::of_grpc(*code).is_failure() || (is_client && *code != Code::Ok)
    });
    let own = record
        .error()
        .filter(|_| record.problem.is_none() || record.status.as_ref().is_some_and(is_error));
    let by_status = || record.status.filter(is_error).map(|status| status.as_str().to_owned());
    own.map(str::to_owned)
        .or_else(by_status)
        .or_else(|| grpc.map(|code| format!("grpc_{}", code as u8)))
}

fn known(method: &Method) -> Option<&str> {
    const KNOWN: [&str; 10] =
        ["GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS", "CONNECT", "TRACE", "QUERY"];
    Some(method.as_str()).filter(|name| KNOWN.contains(name))
}
