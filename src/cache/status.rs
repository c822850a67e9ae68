//! What the cache did with a request, as `Cache-Status` (RFC 9211) says it.

use http::HeaderValue;

use crate::http::fields::CACHE_STATUS;
use crate::http::reuse::Stale;
use crate::http::{Reason, Response};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CacheStatus {
    Hit,
    /// Given after its expiry, without waiting for the origin.
    StaleHit,
    /// Given after its expiry, because the origin failed with this status.
    Fallback(u16),
    /// Answered by another request's fetch.
    Coalesced(ForwardKind),
    Fetched(Forward, Fetched),
    /// Sent on, and its answer was not looked at.
    Bypassed(Forward),
}

/// Why a request went to the origin, in the standard's terms and in ours.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Forward {
    pub kind: ForwardKind,
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ForwardKind {
    Miss,
    Stale,
    Method,
    Request,
    Bypass,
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

    pub fn result(&self) -> usize {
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
    pub fn add_to(&self, response: &mut Response) {
        if matches!(self, Self::StaleHit | Self::Fallback(_)) {
            response.extensions_mut().insert(Stale);
        }
        let value = self.usual().map(HeaderValue::from_static).or_else(|| self.spelled());
        if let Some(value) = value {
            response.headers_mut().append(CACHE_STATUS, value);
        }
    }

    /// These are on most answers, so they take no allocation.
    fn usual(&self) -> Option<&'static str> {
        match self {
            Self::Hit => Some("nearside; hit"),
            Self::Bypassed(Forward { kind: ForwardKind::Bypass, reason: Reason::NoRoute }) => {
                Some("nearside; fwd=bypass; detail=no_route")
            }
            Self::Bypassed(Forward { kind: ForwardKind::Method, reason: Reason::Write }) => {
                Some("nearside; fwd=method; detail=write")
            }
            _ => None,
        }
    }

    fn spelled(&self) -> Option<HeaderValue> {
        let text = match self {
            Self::Hit => "hit".to_owned(),
            Self::StaleHit => "hit; detail=stale".to_owned(),
            Self::Fallback(status) => format!("fwd=stale; fwd-status={status}; detail=stale"),
            Self::Coalesced(kind) => format!("fwd={}; collapsed", kind.name()),
            Self::Bypassed(forward) => format!("fwd={}{}", forward.kind.name(), forward.detail()),
            Self::Fetched(forward, Fetched { was_validated, is_stored }) => {
                let validated = if *was_validated { "; fwd-status=304" } else { "" };
                let stored = if *is_stored { "; stored" } else { "" };
                format!("fwd={}{validated}{stored}{}", forward.kind.name(), forward.detail())
            }
        };
        format!("nearside; {text}").try_into().ok()
    }
}

impl Forward {
    pub const ON_REQUEST: Self = Self { kind: ForwardKind::Request, reason: Reason::Request };

    /// For a request that the cache does not look at.
    pub fn past(reason: Reason) -> Self {
        let kind = if reason == Reason::Write { ForwardKind::Method } else { ForwardKind::Bypass };
        Self { kind, reason }
    }

    /// Nothing where `fwd` says it all.
    fn detail(&self) -> String {
        match (self.kind, &self.reason) {
            (ForwardKind::Miss, Reason::Cold)
            | (ForwardKind::Stale, Reason::Expired)
            | (ForwardKind::Request, Reason::Request) => String::new(),
            (_, Reason::KeySplit(splitter)) if splitter.is_private => String::new(),
            (_, reason @ Reason::KeySplit(splitter)) => {
                format!("; detail={}:{}", reason.name(), splitter.name)
            }
            (_, reason) => format!("; detail={}", reason.name()),
        }
    }
}

impl ForwardKind {
    fn name(self) -> &'static str {
        match self {
            Self::Miss => "miss",
            Self::Stale => "stale",
            Self::Method => "method",
            Self::Request => "request",
            Self::Bypass => "bypass",
        }
    }
}
