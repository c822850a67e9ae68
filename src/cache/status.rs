//! What the cache did with a request, as `Cache-Status` (RFC 9211) says it.

use http::HeaderValue;

use crate::http::Response;
use crate::http::fields::CACHE_STATUS;
use crate::http::reuse::Stale;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheStatus {
    Hit,
    /// Given after its expiry, without waiting for the origin.
    StaleHit,
    /// Given after its expiry, because the origin failed with this status.
    Fallback(u16),
    /// Answered by another request's fetch.
    Coalesced(Forward),
    Fetched(Forward, Fetched),
    /// Sent on, and its answer was not looked at.
    Bypassed(Forward),
}

/// Why a request went to the origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Forward {
    Miss,
    Stale,
    Method,
    Request,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fetched {
    /// The origin said 304 to the cache's own question.
    pub was_validated: bool,
    pub is_stored: bool,
}

impl CacheStatus {
    /// The values of the metric's `result` label.
    pub const RESULTS: [&str; 6] = ["hit", "stale", "coalesced", "revalidated", "miss", "bypass"];

    pub fn result(self) -> usize {
        match self {
            Self::Hit => 0,
            Self::StaleHit | Self::Fallback(_) => 1,
            Self::Coalesced(_) => 2,
            Self::Fetched(_, Fetched { was_validated: true, .. }) => 3,
            Self::Fetched(..) => 4,
            Self::Bypassed(_) => 5,
        }
    }

    /// After any entries of caches nearer the origin.
    pub fn add_to(self, response: &mut Response) {
        if matches!(self, Self::StaleHit | Self::Fallback(_)) {
            response.extensions_mut().insert(Stale);
        }
        let text = match self {
            Self::Hit => {
                response
                    .headers_mut()
                    .append(CACHE_STATUS, HeaderValue::from_static("nearside; hit"));
                return;
            }
            Self::StaleHit => "hit; detail=stale".to_owned(),
            Self::Fallback(status) => format!("fwd=stale; fwd-status={status}; detail=stale"),
            Self::Coalesced(reason) => format!("fwd={}; collapsed", reason.name()),
            Self::Bypassed(reason) => format!("fwd={}", reason.name()),
            Self::Fetched(reason, Fetched { was_validated, is_stored }) => {
                let validated = if was_validated { "; fwd-status=304" } else { "" };
                format!(
                    "fwd={}{validated}{}",
                    reason.name(),
                    if is_stored { "; stored" } else { "" }
                )
            }
        };
        if let Ok(value) = HeaderValue::try_from(format!("nearside; {text}")) {
            response.headers_mut().append(CACHE_STATUS, value);
        }
    }
}

impl Forward {
    fn name(self) -> &'static str {
        match self {
            Self::Miss => "miss",
            Self::Stale => "stale",
            Self::Method => "method",
            Self::Request => "request",
        }
    }
}
