//! Why a call was not saved.

use std::sync::Arc;

/// Each call that is sent has exactly one. The names are a public interface.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reason {
    /// It may change something. So may any POST that no route declares a read.
    Write,
    /// Its route, if it has one, shares nothing of its kind.
    NoRoute,
    /// An upgrade, a gRPC stream, a slow body, or a caller who has logged in for the connection.
    Stream,
    Tunnel,
    /// Its body, or the last answer to it.
    TooLarge,
    /// The request being served has written to this service.
    FollowsWrite,
    /// It asks for the origin's own answer, or cannot be read.
    Request,
    /// The last answer to it was not to be reused.
    Response,
    /// The same thing was asked for with another value of this header.
    KeySplit(Splitter),
    Expired,
    /// By a write or a purge.
    Invalidated,
    /// For want of room, in the cache or in the budget for buffers.
    Evicted,
    /// Nobody has asked for it lately.
    Cold,
    /// It does not say which request it is made for, so no fact can answer it.
    NoContext,
    /// The request being served has no fact for it.
    NoFact,
    /// It was the first or only lookup of its batch, or the bulk answer was of no use.
    Unmerged,
    /// `enforce` would have saved it.
    Observed,
    /// Its `ttl` has passed, and the provider's sidecar did not vouch for its answer.
    NoStamp,
    /// Its `ttl` has passed, and its answer was built from something that no message is about.
    UntrackedRead,
    /// Its `ttl` has passed, and a service behind its answer has not been confirmed lately.
    NoLease,
    /// Its `ttl` has passed, and `verify` has put its route back on that.
    Distrusted,
    /// Its last answer was built on a backend that others in its audience might not get.
    SplitBelow,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Splitter {
    pub name: Arc<str>,
    /// The other call may have been somebody else's, which this caller must not learn of.
    pub is_private: bool,
}

impl Reason {
    pub const NAMES: [&str; 22] = [
        "write",
        "no_route",
        "stream",
        "tunnel",
        "too_large",
        "follows_write",
        "request",
        "response",
        "key_split",
        "expired",
        "invalidated",
        "evicted",
        "cold",
        "no_context",
        "no_fact",
        "unmerged",
        "observed",
        "no_stamp",
        "untracked_read",
        "no_lease",
        "distrusted",
        "split_below",
    ];

    /// Its place among the `NAMES`.
    pub fn index(&self) -> usize {
        match self {
            Self::Write => 0,
            Self::NoRoute => 1,
            Self::Stream => 2,
            Self::Tunnel => 3,
            Self::TooLarge => 4,
            Self::FollowsWrite => 5,
            Self::Request => 6,
            Self::Response => 7,
            Self::KeySplit(_) => 8,
            Self::Expired => 9,
            Self::Invalidated => 10,
            Self::Evicted => 11,
            Self::Cold => 12,
            Self::NoContext => 13,
            Self::NoFact => 14,
            Self::Unmerged => 15,
            Self::Observed => 16,
            Self::NoStamp => 17,
            Self::UntrackedRead => 18,
            Self::NoLease => 19,
            Self::Distrusted => 20,
            Self::SplitBelow => 21,
        }
    }

    pub fn name(&self) -> &'static str {
        Self::NAMES[self.index()]
    }

    /// With what to do about it, where there is something.
    pub fn meaning(&self) -> &'static str {
        Self::meaning_of(self.name())
    }

    pub fn meanings() -> std::collections::BTreeMap<&'static str, &'static str> {
        Self::NAMES.into_iter().map(|name| (name, Self::meaning_of(name))).collect()
    }

    pub fn meaning_of(name: &str) -> &'static str {
        match name {
            "write" => "it may change something; if it only reads, give its route `read_only`",
            "no_route" => "no route shares such calls; see `nearside advise`",
            "stream" => "it is an upgrade or a stream, or belongs to its connection",
            "tunnel" => "it is a CONNECT; see `outbound.connect`",
            "too_large" => {
                "its body or its last answer is too large; see `max_body` and `cache.max_entry`"
            }
            "follows_write" => "its request has written to this service",
            "request" => "it asks for the service's own answer, or cannot be read",
            "response" => "its last answer was an error, or was not to be reused",
            "key_split" => {
                "an earlier call had another value of this header; see `ignore_headers` and `share`"
            }
            "expired" => "its answer has outlived the `ttl`",
            "invalidated" => "a write or a purge has outdated its answer",
            "evicted" => "its answer had to make room; see `cache.max_size`",
            "cold" => "nobody has made this call lately",
            "no_context" => "it lacks the `tracestate` of the request that it is made for",
            "no_fact" => "it is the first of its kind in its request",
            "unmerged" => "no other lookup was there to merge it with",
            "observed" => "`enforce` would have saved it",
            "no_stamp" => {
                "the `ttl` has passed, and the service's sidecar did not vouch for the answer"
            }
            "untracked_read" => {
                "the `ttl` has passed, and the answer was built from something untracked"
            }
            "no_lease" => "the `ttl` has passed, and a service behind the answer is not confirmed",
            "distrusted" => "`verify` has put the route back on its `ttl`",
            "split_below" => "its answer is built on a service that has a canary; see `sticky`",
            _ => "",
        }
    }

    pub fn header(&self) -> Option<&Arc<str>> {
        match self {
            Self::KeySplit(splitter) => Some(&splitter.name),
            _ => None,
        }
    }
}

/// Its name, and the header that it blames.
impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())?;
        self.header().map_or(Ok(()), |header| write!(f, " {header}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_has_a_meaning() {
        assert!(Reason::NAMES.iter().all(|name| !Reason::meaning_of(name).is_empty()));
    }
}
