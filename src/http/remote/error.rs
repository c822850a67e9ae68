//! Why one of the sidecar's own calls failed.

use std::error::Error;
use std::fmt;

use hyper_util::client::legacy;
use tower::BoxError;

use crate::http::{Problem, ProxyError};
use crate::net::DialError;
use crate::net::tls::TlsFailure;

/// Displays its causes too, since hyper's errors leave them out.
#[derive(Debug)]
pub struct RemoteError(BoxError);

impl RemoteError {
    pub(super) fn new(error: impl Into<BoxError>) -> Self {
        Self(error.into())
    }

    /// The failure as it would be reported for a proxied call.
    pub fn problem(&self) -> Problem {
        if let Some(error) = self.find::<DialError>() {
            return error.into();
        }
        if let Some(failure) = TlsFailure::behind(&*self.0) {
            return failure.into();
        }
        let lost =
            || Problem::new(ProxyError::Terminated, "the connection ended before the answer");
        self.find::<hyper::Error>().map_or_else(lost, Problem::from)
    }

    fn find<E: Error + 'static>(&self) -> Option<&E> {
        self.chain().find_map(|error| error.downcast_ref())
    }

    fn chain(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        std::iter::successors(Some(&*self.0 as &(dyn Error + 'static)), |&error| error.source())
    }
}

impl fmt::Display for RemoteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // hyper-util's own text, such as "client error (Connect)", adds nothing to its cause.
        let is_wrapper = self.0.is::<legacy::Error>() && self.0.source().is_some();
        let causes: Vec<_> =
            self.chain().skip(is_wrapper.into()).map(ToString::to_string).collect();
        f.write_str(&causes.join(": "))
    }
}

impl Error for RemoteError {}
