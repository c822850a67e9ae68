//! Which requests may get an answer that was fetched for another, and which answers may be given.

use http::header::{
    CONTENT_TYPE, EXPECT, IF_MATCH, IF_UNMODIFIED_SINCE, PRAGMA, RANGE, SET_COOKIE, TRAILER,
    TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderName, Method, header};

use super::directives::Directives;
use super::{Key, Reason, Request, Variant, backend_vary, coding, fields};

/// A larger answer would not fit in a scope beside its sealed form.
pub const MAX_FACT_BYTES: usize = 48 << 10;

/// What a request will take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReuseMode {
    Any,
    /// Only an answer fetched for it, which may then be stored.
    Anew,
    /// Only what the origin says to this very request.
    Bypass,
}

impl ReuseMode {
    pub fn of(request: &Request) -> Self {
        if !request.is_shareable() || request.method() == Method::HEAD {
            return Self::Bypass;
        }
        let headers = request.headers();
        let mut has_directives = false;
        for name in headers.keys() {
            match *name {
                RANGE | IF_MATCH | IF_UNMODIFIED_SINCE => {
                    return Self::Bypass;
                }
                header::ACCEPT_ENCODING if coding::refuses_identity(headers) => {
                    return Self::Bypass;
                }
                header::CACHE_CONTROL | PRAGMA => has_directives = true,
                _ => {}
            }
        }
        if !has_directives {
            return Self::Any;
        }
        match Directives::of(headers) {
            Directives { no_store: true, .. } => Self::Bypass,
            Directives { no_cache: true, .. }
            | Directives { max_age: Some(_), .. }
            | Directives { min_fresh: Some(_), .. } => Self::Anew,
            _ if fields::lists(headers, &PRAGMA, "no-cache") => Self::Anew,
            _ => Self::Any,
        }
    }
}

/// Whether a read with a body may be shared. Conditions and ranges mean something else on a POST.
pub fn may_key_body(request: &Request) -> bool {
    let is_special =
        |name: &HeaderName| matches!(*name, RANGE | EXPECT) || name.as_str().starts_with("if-");
    request.method() != Method::HEAD && !request.headers().keys().any(is_special)
}

/// Which others in the key's audience a response with these headers may go to, if any.
pub fn variant(key: Key, request: &HeaderMap, response: &HeaderMap) -> Option<Variant> {
    let directives = Directives::of(response);
    let is_personal = response.contains_key(SET_COOKIE) || (directives.private && !key.is_private);
    if (directives.no_store && !key.ignores_no_store) || is_personal || !is_plain_body(response) {
        return None;
    }
    Variant::of(response, request).filter(|_| backend_vary::fits_audience(key, response))
}

/// On a response that the cache gave although it had expired. It goes no further than its caller.
#[derive(Debug, Clone, Copy)]
pub struct Stale;

/// On a response whose body is too large, a stream, or reports an error that its status does not.
#[derive(Debug, Clone)]
pub struct Unshareable(pub Reason);

fn is_plain_body(headers: &HeaderMap) -> bool {
    let media_type = headers.get(CONTENT_TYPE).map(http::HeaderValue::as_bytes).unwrap_or_default();
    let is_events = media_type.to_ascii_lowercase().starts_with(b"text/event-stream");
    let mut codings = fields::members(headers, &TRANSFER_ENCODING);
    !is_events
        && !headers.contains_key(TRAILER)
        && codings.all(|coding| coding.eq_ignore_ascii_case(b"chunked"))
}
