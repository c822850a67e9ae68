//! Carries the OTLP exporter's requests to the collector, over gRPC or HTTP.
//!
//! The exporter's own transports cannot do two things. They do not tell their caller of spans that
//! the collector rejected, nor the cause of most failures. And they let the headers in `OTEL_*`
//! variables overrule those of the config file.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use parking_lot::Mutex;
use prost::Message;

use crate::config::{Otlp, Url};
use crate::http::remote::{OWN_USER_AGENT, Remote, RemoteConnector};

const MAX_ANSWER_BYTES: usize = 1 << 20;
/// A flag for compression, and the message's length.
pub const GRPC_PREFIX_BYTES: usize = 5;

pub struct Transport {
    remote: Remote,
    headers: HeaderMap,
    is_grpc: bool,
    last_attempt: Mutex<Option<ExportResult>>,
}

/// An error is the text for the log.
pub type ExportResult = Result<Option<Rejection>, String>;

/// The part of a batch that the collector turned down.
pub struct Rejection {
    pub spans: usize,
    pub reason: String,
}

impl Transport {
    pub fn new(url: &Url, config: &Otlp) -> Self {
        let identity = config.cert.clone().zip(config.key.clone());
        let connector = RemoteConnector::for_url(url, config.ca.clone(), identity);
        let is_grpc = config.is_grpc();
        let mut headers: HeaderMap =
            config.headers.iter().map(|(name, value)| (name.0.clone(), value.0.clone())).collect();
        let kind = if is_grpc { "application/grpc" } else { "application/x-protobuf" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        headers.extend(is_grpc.then_some((TE, HeaderValue::from_static("trailers"))));
        headers.entry(USER_AGENT).or_insert(OWN_USER_AGENT);
        let remote = Remote::new(if is_grpc { connector.with_http2() } else { connector });
        Self { remote, headers, is_grpc, last_attempt: Mutex::default() }
    }

    /// `None` if nothing was sent since the last call.
    pub fn take_last_attempt(&self) -> Option<ExportResult> {
        self.last_attempt.lock().take()
    }

    fn read(&self, answer: &Response<Bytes>) -> ExportResult {
        let header = |name| answer.headers().get(name)?.to_str().ok();
        let status = answer.status();
        match header("grpc-status") {
            None if self.is_grpc => Err(format!(
                "the collector answered {status} and no gRPC status; try `protocol: http`"
            )),
            Some(code) if self.is_grpc && code != "0" => {
                let message = header("grpc-message").unwrap_or_default();
                Err(format!("the collector answered gRPC status {code}: {message}"))
            }
            _ if !status.is_success() => Err(format!("the collector answered {status}")),
            _ => {
                let start = if self.is_grpc { GRPC_PREFIX_BYTES } else { 0 };
                Ok(answer.body().get(start..).and_then(rejection_in))
            }
        }
    }
}

fn rejection_in(message: &[u8]) -> Option<Rejection> {
    let partial = ExportTraceServiceResponse::decode(message).ok()?.partial_success?;
    let spans = partial.rejected_spans.try_into().ok().filter(|&spans| spans > 0)?;
    Some(Rejection { spans, reason: partial.error_message })
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        request.headers_mut().clone_from(&self.headers);
        let answer = self.remote.fetch(request, MAX_ANSWER_BYTES).await;
        let result = answer.as_ref().map_err(ToString::to_string).and_then(|own| self.read(own));
        *self.last_attempt.lock() = Some(result);
        Ok(answer?)
    }
}

/// Without the headers, which may be secrets.
impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}
