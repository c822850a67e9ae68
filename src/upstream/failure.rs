//! Says what went wrong upstream: to the caller in general terms, to the log with the address.

use std::error::Error;
use std::io::ErrorKind;

use tokio::time::Instant;

use crate::config::Address;
use crate::http::{Problem, ProxyError, Request, Response, h2_cause};
use crate::net::DialError;
use crate::net::tls::Flaw;
use crate::telemetry::log::Throttle;

pub struct Failure {
    pub problem: Problem,
    /// The request, if none of it was written, so that it is safe to send elsewhere.
    pub unsent: Option<Request>,
}

impl Failure {
    pub fn unsent(problem: Problem, request: Request) -> Self {
        Self { problem, unsent: Some(request) }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { problem, unsent: None }
    }
}

pub fn no_endpoints() -> Problem {
    Problem::new(
        ProxyError::Dns,
        "the service has no endpoints: none is ready, or their names have not resolved",
    )
}

/// Whether an answer says that the endpoint could not serve the request at all.
pub fn is_outage(response: &Response) -> bool {
    const GRPC_UNAVAILABLE: &str = "14";
    matches!(response.status().as_u16(), 502..=504)
        || response.headers().get("grpc-status").is_some_and(|code| code == GRPC_UNAVAILABLE)
}

fn of_tls(flaw: Flaw) -> Problem {
    let kind = match flaw {
        Flaw::OwnExpired | Flaw::OwnWrongCa | Flaw::OwnRefused => ProxyError::TlsAlert,
        Flaw::Protocol => ProxyError::TlsProtocol,
        _ => ProxyError::TlsCertificate,
    };
    Problem::new(kind, format!("the upstream {}", flaw.explained().1))
}

pub fn of_dial(address: &Address, error: &DialError) -> Problem {
    log(address, error);
    let (kind, detail) = match error {
        DialError::Unresolved(_) => (ProxyError::Dns, "the upstream's name did not resolve"),
        DialError::Handshake(error) => {
            return of_tls(Flaw::behind(error).unwrap_or(Flaw::Protocol));
        }
        DialError::OwnPort => (ProxyError::Prohibited, "that is one of the sidecar's own ports"),
        DialError::TimedOut => (ProxyError::ConnectTimeout, "connecting to the upstream timed out"),
        DialError::Failed(error) => match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
                (ProxyError::Refused, "the upstream refused the connection")
            }
            _ => (ProxyError::Unavailable, "the upstream cannot be reached"),
        },
    };
    Problem::new(kind, detail)
}

pub fn of_exchange(address: &Address, error: &hyper::Error) -> Problem {
    // What hyper calls the user's error is the body that the caller was sending.
    if error.is_user() {
        return Problem::bad_body();
    }
    log(address, error);
    if let Some(flaw) = Flaw::behind(error) {
        return of_tls(flaw);
    }
    let is_h2_fault = h2_cause(error).is_some_and(h2::Error::is_library);
    let (kind, detail) = if error.is_parse_too_large() {
        (ProxyError::HeadTooLarge, "the upstream's response headers are too large")
    } else if error.is_parse() || is_h2_fault {
        (ProxyError::Protocol, "the upstream did not answer in the caller's version of HTTP")
    } else {
        (ProxyError::Terminated, "the upstream closed the connection before it answered")
    };
    Problem::new(kind, detail)
}

fn log(address: &Address, error: &dyn Error) {
    static THROTTLE: Throttle = Throttle::new();
    if let Some(left_out) = THROTTLE.admit(Instant::now()) {
        let cause = error.source().map(tracing::field::display);
        tracing::warn!(%address, %error, cause, left_out, "an upstream failed");
    }
}
