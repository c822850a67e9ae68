//! Takes OTLP over HTTP, and keeps the spans.

use std::collections::HashMap;
use std::fmt::Write;
use std::io::Read;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use prost::Message;

use super::{Origin, Seen, eventually, reply};

pub struct Collector(pub Origin);

#[derive(Debug, Clone)]
pub struct Span {
    pub name: String,
    pub is_server: bool,
    pub is_error: bool,
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub links: Vec<String>,
    /// With those of its resource.
    pub attributes: HashMap<String, String>,
}

impl Collector {
    pub async fn new() -> Self {
        Self(Origin::new(|_| async { reply(200, &[], "") }).await)
    }

    /// The `telemetry` section for a sidecar, with `more` keys.
    pub fn config(&self, more: &str) -> String {
        format!(
            "telemetry: {{ otlp: {{ endpoint: 'http://{}', protocol: http, delay: 5ms }}, {more} }}\n",
            self.0
        )
    }

    /// Those of requests and calls.
    pub fn spans(&self) -> Vec<Span> {
        self.all_spans().into_iter().filter(|span| !span.name.starts_with("saved: ")).collect()
    }

    pub fn all_spans(&self) -> Vec<Span> {
        let exports = self.0.seen().into_iter().map(|seen| decode(&seen));
        let mut spans = Vec::new();
        for from in exports.flat_map(|export| export.resource_spans) {
            let resource = from.resource.unwrap().attributes;
            spans.extend(from.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| {
                Span {
                    is_server: span.kind == 2,
                    is_error: span.status.is_some_and(|status| status.code == 2),
                    trace: hex(&span.trace_id),
                    id: hex(&span.span_id),
                    parent: hex(&span.parent_span_id),
                    links: span.links.iter().map(|link| hex(&link.span_id)).collect(),
                    attributes: span.attributes.iter().chain(&resource).map(pair).collect(),
                    name: span.name,
                }
            }));
        }
        spans
    }

    pub async fn await_spans(&self, count: usize) -> Vec<Span> {
        eventually("spans", async || self.spans().len() >= count).await;
        self.spans()
    }
}

impl Span {
    /// Empty when it is absent.
    pub fn get(&self, key: &str) -> &str {
        self.attributes.get(key).map_or("", String::as_str)
    }
}

fn decode(export: &Seen) -> ExportTraceServiceRequest {
    let mut body = export.body.to_vec();
    if export.header("content-encoding") == "gzip" {
        body.clear();
        flate2::read::GzDecoder::new(&export.body[..]).read_to_end(&mut body).unwrap();
    }
    ExportTraceServiceRequest::decode(&body[..]).unwrap()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

fn pair(attribute: &KeyValue) -> (String, String) {
    let text = match attribute.value.clone().unwrap().value.unwrap() {
        Value::StringValue(text) => text,
        Value::IntValue(number) => number.to_string(),
        other => panic!("{other:?}"),
    };
    (attribute.key.clone(), text)
}
