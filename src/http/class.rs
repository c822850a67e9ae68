//! The one reading of how a call went, for HTTP and for gRPC.

use http::StatusCode;

use super::grpc::Code;
use super::{BodyEnd, Dialect, Outcome, Problem, ProxyError, Response};

/// How a call went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResponseClass {
    Success,
    /// The caller's fault: a 4xx, or a gRPC status such as `NOT_FOUND`.
    ClientError,
    /// The server tried, and reports that it failed: a 500, or `INTERNAL`.
    ServerError,
    /// It failed before it could take effect: no server was given the request.
    NotSent,
    /// Its fate is unknown, and it may yet take effect: a timeout, a lost connection, a 502, 503 or
    /// 504, `UNAVAILABLE` or `DEADLINE_EXCEEDED`.
    Unknown,
}

impl ResponseClass {
    /// As far as the response's head tells. A gRPC status may follow in the trailers.
    pub fn of(outcome: &Outcome) -> Self {
        outcome.as_ref().map_or_else(Self::of_problem, Self::of_response)
    }

    pub fn of_response(response: &Response) -> Self {
        match Self::of_status(response.status()) {
            Self::Success => {
                Code::stated_in(response.headers()).map_or(Self::Success, Self::of_grpc)
            }
            failed => failed,
        }
    }

    pub fn of_status(status: StatusCode) -> Self {
        match status.as_u16() {
            400..=499 => Self::ClientError,
            502..=504 => Self::Unknown,
            500..=599 => Self::ServerError,
            _ => Self::Success,
        }
    }

    /// The server's faults are those that OpenTelemetry's conventions for gRPC name.
    pub fn of_grpc(code: Code) -> Self {
        match code {
            Code::Ok => Self::Success,
            Code::Unknown | Code::Unimplemented | Code::Internal | Code::DataLoss => {
                Self::ServerError
            }
            Code::Unavailable | Code::DeadlineExceeded => Self::Unknown,
            _ => Self::ClientError,
        }
    }

    pub fn of_problem(problem: &Problem) -> Self {
        use ProxyError::{ConnectTimeout, ConnectionLimit, Dns, Loop, Refused, Unavailable};
        match problem.error() {
            Dns
            | Refused
            | Unavailable
            | ConnectTimeout
            | ConnectionLimit
            | Loop
            | ProxyError::TlsCertificate
            | ProxyError::TlsAlert => Self::NotSent,
            _ => Self::of_status(problem.status()),
        }
    }

    /// Whether the fault is the server's or the network's.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Success | Self::ClientError)
    }

    /// Whether the server may still be at work after this head: more of a good answer is to come.
    pub fn is_pending(response: &Response) -> bool {
        let awaits_grpc_status = || {
            Dialect::of(response.headers()) == Dialect::Grpc && Code::of_head(response).is_none()
        };
        Self::of_response(response) == Self::Success
            && (response.body().is_open_ended() || awaits_grpc_status())
    }

    /// Gives the final class of a response that `is_pending`, when its body ends.
    pub fn on_end(response: &mut Response, ended: impl FnOnce(Self) + Unpin + 'static) {
        let dialect = Dialect::of(response.headers());
        response.body_mut().on_end(move |end| {
            ended(match (dialect, &end) {
                (Dialect::Http, BodyEnd::Complete(_)) => Self::Success,
                (Dialect::Grpc, BodyEnd::Complete(_)) => Self::of_grpc(Code::of_end(&end)),
                (_, BodyEnd::Failed(_) | BodyEnd::Dropped) => Self::Unknown,
            });
        });
    }
}
