//! Why one of the sidecar's own calls failed.

use std::error::Error;
use std::fmt;
use std::io::ErrorKind;

use hyper_util::client::legacy;
use tower::BoxError;

use crate::http::{Problem, ProxyError};
use crate::net::DialError;
use crate::net::tls::Flaw;

/// Displays its causes too, since hyper's errors leave them out.
#[derive(Debug)]
pub struct RemoteError(BoxError);

impl RemoteError {
    pub(super) fn new(error: impl Into<BoxError>) -> Self {
        Self(error.into())
    }

    /// The failure as it would be worded for a proxied call.
    pub fn problem(&self) -> Problem {
        if let Some(error) = self.find::<DialError>() {
            return error.into();
        }
        if let Some(flaw) = Flaw::behind(&*self.0) {
            return flaw.into();
        }
        let error = self.find::<hyper::Error>();
        let (kind, detail) = if error.is_some_and(hyper::Error::is_parse_too_large) {
            (ProxyError::HeadTooLarge, "the upstream's response headers are too large")
        } else if error.is_some_and(hyper::Error::is_parse)
            || self.find().is_some_and(h2::Error::is_library)
        {
            (ProxyError::Protocol, "the upstream did not answer in the caller's version of HTTP")
        } else {
            (ProxyError::Terminated, "the upstream closed the connection before it answered")
        };
        Problem::new(kind, detail)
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

impl From<&DialError> for Problem {
    fn from(error: &DialError) -> Self {
        let (kind, detail) = match error {
            DialError::Unresolved(_) => (ProxyError::Dns, "the upstream's name did not resolve"),
            DialError::Handshake(error) => {
                return Flaw::behind(error).unwrap_or(Flaw::Protocol).into();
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

impl From<Flaw> for Problem {
    fn from(flaw: Flaw) -> Self {
        let kind = match flaw {
            Flaw::OwnExpired | Flaw::OwnWrongCa | Flaw::OwnRefused => ProxyError::TlsAlert,
            Flaw::Protocol => ProxyError::TlsProtocol,
            _ => ProxyError::TlsCertificate,
        };
        Self::new(kind, format!("the upstream {}", flaw.explained().1))
    }
}
