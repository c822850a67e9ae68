//! Says what went wrong upstream: to the caller in general terms, to the log with the address.

use std::error::Error;

use tokio::time::Instant;

use crate::http::{Problem, ProxyError, Request};
use crate::net::DialError;
use crate::route::Address;
use crate::telemetry::log::Throttle;

pub struct SendFailure {
    pub problem: Problem,
    /// The request, if none of it was written, so that it is safe to send elsewhere.
    pub unsent: Option<Request>,
}

impl SendFailure {
    pub fn unsent(problem: Problem, request: Request) -> Self {
        Self { problem, unsent: Some(request) }
    }
}

impl From<Problem> for SendFailure {
    fn from(problem: Problem) -> Self {
        Self { problem, unsent: None }
    }
}

pub fn none_ready() -> Problem {
    Problem::new(ProxyError::Unavailable, "the service has no endpoint that is ready")
}

pub fn unresolved() -> Problem {
    Problem::new(ProxyError::Dns, "the names of the service's endpoints have not resolved")
}

pub fn of_dial(address: &Address, error: &DialError) -> Problem {
    log(address, error);
    error.into()
}

pub fn of_exchange(address: &Address, error: &hyper::Error) -> Problem {
    // hyper reports a failure of the caller's request body as a user error.
    if error.is_user() {
        return Problem::bad_body();
    }
    log(address, error);
    error.into()
}

pub fn log(address: &Address, error: &dyn Error) {
    static THROTTLE: Throttle = Throttle::new();
    if let Some(left_out) = THROTTLE.admit(Instant::now()) {
        let cause = error.source().map(tracing::field::display);
        tracing::warn!(%address, %error, cause, left_out, "an upstream failed");
    }
}
