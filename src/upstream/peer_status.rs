//! What a sidecar tells its caller's sidecar on a response, over mutual TLS only.

use http::HeaderName;

use crate::http::{Response, fields};

const DRAINING: HeaderName = HeaderName::from_static("nearside-draining");
const UNDELIVERED: HeaderName = HeaderName::from_static("nearside-undelivered");

#[derive(Debug, Clone, Copy, Default)]
pub struct PeerStatus {
    pub is_draining: bool,
    /// The app refused the connection, so it has seen nothing of the request.
    pub is_undelivered: bool,
}

impl PeerStatus {
    /// Sets the status headers, replacing any that the app wrote.
    pub fn put_on(self, response: &mut Response) {
        Self::take_from(response);
        for (name, is_set) in [(DRAINING, self.is_draining), (UNDELIVERED, self.is_undelivered)] {
            if is_set {
                response.headers_mut().insert(name, 1.into());
            }
        }
    }

    pub(super) fn take_from(response: &mut Response) -> Self {
        let mut status = Self::default();
        for name in response.headers().keys() {
            status.is_draining |= name == DRAINING;
            status.is_undelivered |= name == UNDELIVERED;
        }
        if status.is_draining || status.is_undelivered {
            fields::remove_where(response.headers_mut(), |name| {
                name == DRAINING || name == UNDELIVERED
            });
        }
        status
    }
}
