//! Turns a failed connection or exchange into a `Problem` that names its root cause.

use std::io::ErrorKind;

use super::grpc::Code;
use super::{Problem, ProxyError, h2_cause};
use crate::net::DialError;
use crate::net::tls::TlsFailure;

impl Problem {
    pub fn other_version() -> Self {
        let detail = "the upstream did not answer in the caller's version of HTTP";
        Self::new(ProxyError::Protocol, detail)
    }

    pub fn not_a_proxy() -> Self {
        Self::refusal(http::StatusCode::METHOD_NOT_ALLOWED, "this port is not a proxy")
            .with(&[("Allow", "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS")])
    }

    pub fn closed_early() -> Self {
        Self::new(ProxyError::Terminated, "the upstream closed the connection before it answered")
    }

    pub fn response_head_too_large() -> Self {
        Self::new(ProxyError::HeadTooLarge, "the upstream's response headers are too large")
    }
}

impl From<&DialError> for Problem {
    fn from(error: &DialError) -> Self {
        let (kind, detail) = match error {
            DialError::Unresolved(_) => (ProxyError::Dns, "the upstream's name did not resolve"),
            DialError::Handshake(error) => {
                return TlsFailure::behind(error).unwrap_or(TlsFailure::Protocol).into();
            }
            DialError::OwnPort => {
                (ProxyError::Prohibited, "that is one of the sidecar's own ports")
            }
            DialError::TimedOut => {
                (ProxyError::ConnectTimeout, "connecting to the upstream timed out")
            }
            DialError::Failed(error) => match error.kind() {
                ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
                    (ProxyError::Refused, "the upstream refused the connection")
                }
                _ => (ProxyError::Unavailable, "the upstream cannot be reached"),
            },
        };
        Self::new(kind, detail)
    }
}

impl From<TlsFailure> for Problem {
    fn from(failure: TlsFailure) -> Self {
        let kind = match failure {
            TlsFailure::OwnExpired | TlsFailure::OwnWrongCa | TlsFailure::OwnRefused => {
                ProxyError::TlsAlert
            }
            TlsFailure::Protocol => ProxyError::TlsProtocol,
            _ => ProxyError::TlsCertificate,
        };
        Self::new(kind, format!("the upstream {}", failure.explained().1))
    }
}

impl From<&hyper::Error> for Problem {
    fn from(error: &hyper::Error) -> Self {
        if let Some(failure) = TlsFailure::behind(error) {
            return failure.into();
        }
        if let Some(cause) = h2_cause(error).filter(|cause| !cause.is_io()) {
            return of_http2(cause);
        }
        if error.is_parse_too_large() {
            return Self::response_head_too_large();
        }
        if !error.is_parse() {
            return Self::closed_early();
        }
        // hyper's text names the part that is invalid, and quotes nothing of the response.
        match error.to_string() {
            cause if cause.contains("version") => Self::other_version(),
            cause => Self::new(
                ProxyError::Protocol,
                format!("the upstream's response is malformed: {cause}"),
            ),
        }
    }
}

fn of_http2(error: &h2::Error) -> Problem {
    let reason = error.reason().unwrap_or(h2::Reason::INTERNAL_ERROR);
    match (error.is_remote(), error.is_reset()) {
        (true, true) => {
            let detail =
                format!("the upstream reset the stream with {reason:?} before it answered");
            Problem::new(ProxyError::Incomplete, detail).with_grpc_code(Code::of_reset(reason))
        }
        (true, false) => {
            let detail = format!("the upstream sent GOAWAY with {reason:?} before it answered");
            Problem::new(ProxyError::Terminated, detail)
        }
        (false, true) => {
            let detail = "the upstream's response is malformed: invalid HTTP/2 headers";
            Problem::new(ProxyError::Protocol, detail).with_grpc_code(Code::Internal)
        }
        (false, false) => Problem::other_version(),
    }
}
