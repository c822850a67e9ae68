//! The sidecar's own errors, and the responses that they become.

use std::sync::{Arc, LazyLock};

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::Instant;

use super::grpc::{self, Code};
use super::{Body, Response, StoredResponse, fields};

/// Cheap to clone, so that a frequent refusal is built once.
#[derive(Debug, Clone)]
pub struct Problem {
    details: Arc<ProblemDetails>,
}

#[derive(Debug, Clone)]
struct ProblemDetails {
    rule: Option<(&'static str, String)>,
    error: ProxyError,
    grpc_code: Code,
    detail: String,
    json: Arc<StoredResponse>,
}

macro_rules! proxy_errors {
    ($($variant:ident = $name:literal, $status:ident;)*) => {
        /// The error types of RFC 9209 that the sidecar uses.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum ProxyError { $($variant),* }

        impl ProxyError {
            pub const COUNT: usize = [$($name),*].len();

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            fn usual_status(self) -> StatusCode {
                match self { $(Self::$variant => StatusCode::$status),* }
            }
        }
    };
}

proxy_errors! {
    BadRequest = "http_request_error", BAD_REQUEST;
    Denied = "http_request_denied", FORBIDDEN;
    Prohibited = "destination_ip_prohibited", FORBIDDEN;
    Loop = "proxy_loop_detected", LOOP_DETECTED;
    Internal = "proxy_internal_error", INTERNAL_SERVER_ERROR;
    Configuration = "proxy_configuration_error", INTERNAL_SERVER_ERROR;
    Dns = "dns_error", BAD_GATEWAY;
    Refused = "connection_refused", BAD_GATEWAY;
    Unavailable = "destination_unavailable", BAD_GATEWAY;
    Terminated = "connection_terminated", BAD_GATEWAY;
    Protocol = "http_protocol_error", BAD_GATEWAY;
    HeadTooLarge = "http_response_header_section_size", BAD_GATEWAY;
    Incomplete = "http_response_incomplete", BAD_GATEWAY;
    TlsCertificate = "tls_certificate_error", BAD_GATEWAY;
    TlsAlert = "tls_alert_received", BAD_GATEWAY;
    TlsProtocol = "tls_protocol_error", BAD_GATEWAY;
    ConnectionLimit = "connection_limit_reached", SERVICE_UNAVAILABLE;
    ConnectTimeout = "connection_timeout", GATEWAY_TIMEOUT;
    ResponseTimeout = "http_response_timeout", GATEWAY_TIMEOUT;
}

/// How a caller expects to hear of a failure.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Http,
    Grpc,
}

impl Dialect {
    pub fn of(request: &HeaderMap) -> Self {
        let content_type = fields::find(request, &CONTENT_TYPE).map(HeaderValue::as_bytes);
        match content_type.and_then(|value| value.strip_prefix(b"application/grpc")) {
            Some([] | [b'+' | b';', ..]) => Self::Grpc,
            _ => Self::Http,
        }
    }
}

impl Problem {
    /// `detail` reaches the caller, so it names no address and repeats nothing from the request.
    pub fn new(error: ProxyError, detail: impl Into<String>) -> Self {
        Self::worded(error.usual_status(), error, detail.into())
    }

    /// A refusal of the request itself, with a status other than 400.
    pub fn refusal(status: StatusCode, detail: impl Into<String>) -> Self {
        Self::worded(status, ProxyError::BadRequest, detail.into())
    }

    /// A 503 that asks the caller to come back in a moment.
    pub fn unavailable(detail: &str) -> Self {
        Self::worded(StatusCode::SERVICE_UNAVAILABLE, ProxyError::Unavailable, detail.into())
            .with(&[("Retry-After", "1")])
    }

    pub fn too_many_connections() -> Self {
        Self::new(ProxyError::ConnectionLimit, "the server has too many connections")
            .with(&[("Retry-After", "1")])
    }

    pub fn out_of_memory() -> Self {
        static PROBLEM: LazyLock<Problem> = LazyLock::new(|| {
            Problem::new(ProxyError::ConnectionLimit, "the sidecar is near its memory limit")
                .with(&[("Retry-After", "1")])
        });
        PROBLEM.clone()
    }

    pub fn bad_body() -> Self {
        Self::new(ProxyError::BadRequest, "the request's body is malformed or cut short")
    }

    pub fn broken_off() -> Self {
        Self::new(ProxyError::Incomplete, "the upstream broke off its answer")
    }

    fn worded(status: StatusCode, error: ProxyError, detail: String) -> Self {
        let title = status.canonical_reason();
        let json =
            serde_json::json!({ "title": title, "status": status.as_u16(), "detail": detail });
        let json = format!("{json}\n");
        let lines = format!(
            "Proxy-Status: nearside; error={}\r\n\
             Content-Type: application/problem+json\r\nContent-Length: {}\r\n",
            error.name(),
            json.len()
        );
        let json =
            StoredResponse::from_lines(status, lines.as_bytes(), json.as_bytes(), Instant::now());
        let grpc_code = grpc_code(status, error);
        let details =
            Arc::new(ProblemDetails { rule: None, error, grpc_code, detail, json: Arc::new(json) });
        Self { details }
    }

    /// Another server's refusal, which the caller gets as that server worded it.
    pub fn relayed(mut head: Parts, body: &[u8], detail: String) -> Self {
        let (error, grpc_code) = match head.status {
            StatusCode::TOO_MANY_REQUESTS => (ProxyError::BadRequest, Code::ResourceExhausted),
            StatusCode::UNAUTHORIZED => (ProxyError::Denied, Code::Unauthenticated),
            _ => (ProxyError::Denied, Code::PermissionDenied),
        };
        if let Ok(status) = HeaderValue::try_from(format!("nearside; error={}", error.name())) {
            head.headers.append("proxy-status", status);
        }
        let json = Arc::new(StoredResponse::new(head, body, Instant::now()));
        Self { details: Arc::new(ProblemDetails { rule: None, error, grpc_code, detail, json }) }
    }

    /// The same, with more header fields. No value may hold a line break.
    pub fn with(&self, fields: &[(&str, &str)]) -> Self {
        let json = &self.details.json;
        let mut lines = json.lines.to_vec();
        for (name, value) in fields {
            lines.extend([name, ": ", value, "\r\n"].into_iter().flat_map(str::bytes));
        }
        let json =
            Arc::new(StoredResponse::from_lines(json.status, &lines, &json.body, json.received));
        Self { details: Arc::new(ProblemDetails { json, ..ProblemDetails::clone(&self.details) }) }
    }

    /// Names the rule of the config that refused the request: its kind, and its name.
    pub fn by(mut self, kind: &'static str, name: &str) -> Self {
        Arc::make_mut(&mut self.details).rule = Some((kind, name.to_owned()));
        self
    }

    /// For a failure that a gRPC client would have reported with another code than its HTTP status gives.
    pub fn with_grpc_code(mut self, code: Code) -> Self {
        Arc::make_mut(&mut self.details).grpc_code = code;
        self
    }

    pub fn grpc_code(&self) -> Code {
        self.details.grpc_code
    }

    pub fn rule(&self) -> Option<(&'static str, &str)> {
        self.details.rule.as_ref().map(|(kind, name)| (*kind, name.as_str()))
    }

    pub fn status(&self) -> StatusCode {
        self.details.json.status
    }

    pub fn error(&self) -> ProxyError {
        self.details.error
    }

    pub fn detail(&self) -> &str {
        &self.details.detail
    }

    pub fn as_json(&self) -> &StoredResponse {
        &self.details.json
    }

    pub fn respond(&self, dialect: Dialect) -> Response {
        match dialect {
            Dialect::Http => self.details.json.respond(),
            Dialect::Grpc => self.as_grpc(),
        }
    }

    fn as_grpc(&self) -> Response {
        let mut response = Response::new(Body::Empty);
        let headers = response.headers_mut();
        *headers = self.as_json().headers();
        headers.remove(CONTENT_LENGTH);
        headers.remove(CONTENT_ENCODING);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        grpc::set_status(headers, self.grpc_code(), self.detail());
        response
    }
}

fn grpc_code(status: StatusCode, error: ProxyError) -> Code {
    match status {
        // No deadline has passed, and a client that cannot connect reports this.
        _ if error == ProxyError::ConnectTimeout => Code::Unavailable,
        StatusCode::GATEWAY_TIMEOUT => Code::DeadlineExceeded,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
        _ => Code::Internal,
    }
}
