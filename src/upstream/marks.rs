//! What a sidecar tells its caller's sidecar on a response, over mutual TLS only.

use http::HeaderName;

use crate::http::{Response, fields};

const DRAINING: HeaderName = HeaderName::from_static("nearside-draining");
const UNDELIVERED: HeaderName = HeaderName::from_static("nearside-undelivered");

#[derive(Debug, Clone, Copy, Default)]
pub struct Marks {
    pub is_draining: bool,
    /// The app refused the connection, so it has seen nothing of the request.
    pub is_undelivered: bool,
}

impl Marks {
    /// In place of any that the app wrote.
    pub fn put_on(self, response: &mut Response) {
        Self::take_from(response);
        for (name, is_set) in [(DRAINING, self.is_draining), (UNDELIVERED, self.is_undelivered)] {
            if is_set {
                response.headers_mut().insert(name, 1.into());
            }
        }
    }

    pub(super) fn take_from(response: &mut Response) -> Self {
        let mut marks = Self::default();
        for name in response.headers().keys() {
            marks.is_draining |= name == DRAINING;
            marks.is_undelivered |= name == UNDELIVERED;
        }
        if marks.is_draining || marks.is_undelivered {
            fields::remove_where(response.headers_mut(), |name| {
                name == DRAINING || name == UNDELIVERED
            });
        }
        marks
    }
}
