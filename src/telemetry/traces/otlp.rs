//! Sends spans to a collector, in OTLP over gRPC or HTTP.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::{BufMut, Bytes};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue};
use http_body_util::Full;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use prost::Message;
use tokio::time::{Instant, sleep, timeout_at};

use super::span::Attributes;
use crate::config::{Otlp, Url};
use crate::http::remote::{Answer, Connection, Remote, RemoteError};

const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";
/// A flag for compression, and the message's length.
const GRPC_PREFIX_BYTES: usize = 5;
/// What the protocol says may be tried again.
const PASSING_GRPC_CODES: [&str; 6] = ["1", "4", "10", "11", "14", "15"];
const PASSING_HTTP_CODES: [u16; 4] = [429, 502, 503, 504];
/// Passing only if the collector says for how long.
const GRPC_EXHAUSTED: &str = "8";
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub struct Collector {
    remote: Remote,
    connection: Option<Connection>,
    target: String,
    headers: HeaderMap,
    resource: Resource,
    timeout: Duration,
}

/// How many spans the collector turned down, and why.
type Rejection = (usize, String);

enum Failure {
    /// With the least time to wait.
    Passing(RemoteError, Duration),
    Final(RemoteError),
}

impl Collector {
    pub fn new(config: &Otlp, resource: &BTreeMap<String, String>) -> Option<Self> {
        let (url, is_grpc) = (config.endpoint.clone()?, config.is_grpc());
        let mut headers: HeaderMap =
            config.headers.iter().map(|(name, value)| (name.0.clone(), value.0.clone())).collect();
        let kind = if is_grpc { "application/grpc" } else { "application/x-protobuf" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        headers.extend(is_grpc.then_some((TE, HeaderValue::from_static("trailers"))));
        let mut attributes = Attributes::default();
        for (key, value) in resource {
            attributes.text(key, Some(value));
        }
        Some(Self {
            target: if is_grpc {
                GRPC_METHOD.to_owned()
            } else {
                http_target(&url, config.is_whole_url)
            },
            remote: Remote {
                ca: config.ca.clone(),
                identity: config.cert.clone().zip(config.key.clone()),
                speaks_http2: is_grpc,
                ..Remote::at(url)
            },
            connection: None,
            headers,
            resource: Resource { attributes: attributes.0, ..Resource::default() },
            timeout: config.timeout.map_or(TIMEOUT, |timeout| timeout.0),
        })
    }

    pub fn url(&self) -> &Url {
        &self.remote.url
    }

    pub async fn export(&mut self, spans: Vec<Span>) -> Result<Option<Rejection>, RemoteError> {
        let (body, give_up_at) = (self.encode(spans), Instant::now() + self.timeout);
        let mut pause = FIRST_PAUSE;
        loop {
            let (error, wait) = match timeout_at(give_up_at, self.try_once(body.clone())).await {
                Ok(Ok(rejection)) => return Ok(rejection),
                Ok(Err(Failure::Passing(error, wait))) => (error, wait),
                Ok(Err(Failure::Final(error))) => return Err(error),
                Err(_) => return Err("the collector did not answer in time".into()),
            };
            let wait = wait.max(pause.mul_f64(rand::random_range(0.5..1.5)));
            if Instant::now() + wait >= give_up_at {
                return Err(error);
            }
            sleep(wait).await;
            pause *= 2;
        }
    }

    fn encode(&self, spans: Vec<Span>) -> Bytes {
        let (name, version) = ("nearside".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let scope = Some(InstrumentationScope { name, version, ..InstrumentationScope::default() });
        let own = ResourceSpans {
            resource: Some(self.resource.clone()),
            scope_spans: vec![ScopeSpans { scope, spans, ..ScopeSpans::default() }],
            ..ResourceSpans::default()
        };
        let message = ExportTraceServiceRequest { resource_spans: vec![own] }.encode_to_vec();
        if !self.remote.speaks_http2 {
            return message.into();
        }
        let mut framed = vec![0];
        framed.put_u32(message.len().try_into().unwrap_or(u32::MAX));
        framed.extend(message);
        framed.into()
    }

    /// The connection is kept only after an answer, so one that hangs is not used again.
    async fn try_once(&mut self, body: Bytes) -> Result<Option<Rejection>, Failure> {
        let passing = |error| Failure::Passing(error, Duration::ZERO);
        let mut request = http::Request::post(&self.target)
            .body(Full::new(body))
            .map_err(|error| Failure::Final(error.into()))?;
        *request.headers_mut() = self.headers.clone();
        let mut connection = match self.connection.take().filter(Connection::is_open) {
            Some(open) => open,
            None => self.remote.connect().await.map_err(passing)?,
        };
        let answer = self.remote.send(&mut connection, request).await.map_err(passing)?;
        self.connection = Some(connection);
        self.read(&answer)
    }

    fn read(
        &self,
        Answer { status, headers, body }: &Answer,
    ) -> Result<Option<Rejection>, Failure> {
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (is_grpc, grpc_code) = (self.remote.speaks_http2, header("grpc-status"));
        if status.is_success() && (!is_grpc || grpc_code == "0") {
            let message =
                body.get(if is_grpc { GRPC_PREFIX_BYTES } else { 0 }..).unwrap_or_default();
            let partly = ExportTraceServiceResponse::decode(message)
                .ok()
                .and_then(|all| all.partial_success);
            let rejection =
                partly.map(|own| (own.rejected_spans.try_into().unwrap_or(0), own.error_message));
            return Ok(rejection.filter(|(count, _)| *count > 0));
        }
        let error = match grpc_code {
            "" if is_grpc => {
                format!("the collector answered {status} and no gRPC status; try `protocol: http`")
            }
            "" => format!("the collector answered {status}"),
            code => {
                format!("the collector answered gRPC status {code}: {}", header("grpc-message"))
            }
        };
        let pause = super::throttling::pause_asked_in(headers, SystemTime::now());
        if PASSING_HTTP_CODES.contains(&status.as_u16())
            || PASSING_GRPC_CODES.contains(&grpc_code)
            || (grpc_code == GRPC_EXHAUSTED && pause.is_some())
        {
            return Err(Failure::Passing(error.into(), pause.unwrap_or_default()));
        }
        Err(Failure::Final(error.into()))
    }
}

fn http_target(url: &Url, is_whole: bool) -> String {
    let (path, query) =
        (url.uri.path(), url.uri.query().map(|query| format!("?{query}")).unwrap_or_default());
    if is_whole || path.ends_with(HTTP_PATH) {
        return format!("{path}{query}");
    }
    format!("{}{HTTP_PATH}{query}", path.trim_end_matches('/'))
}
