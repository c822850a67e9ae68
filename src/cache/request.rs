//! What a request asks of the cache.

use http::Method;
use http::header::{
    ACCEPT_ENCODING, CACHE_CONTROL, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    IF_UNMODIFIED_SINCE, PRAGMA, RANGE,
};

use super::status::{Forward, ForwardKind};
use crate::http::directives::Directives;
use crate::http::{Content, Request, coding, fields};

#[derive(Debug, Default)]
pub struct CacheRequest {
    /// Boxed, since few requests have any.
    pub directives: Option<Box<Directives>>,
    pub is_conditional: bool,
    pub has_range: bool,
}

impl CacheRequest {
    /// Fails, with the reason, for a request that only the origin can answer.
    pub fn of(request: &Request) -> Result<Self, Forward> {
        if !request.is_shareable() {
            let is_get = matches!(*request.method(), Method::GET | Method::HEAD);
            let is_by_method = !is_get && *request.content() == Content::Unread;
            let kind = if is_by_method { ForwardKind::Method } else { ForwardKind::Request };
            return Err(Forward { kind, reason: request.reason() });
        }
        let headers = request.headers();
        let mut cache_request = Self::default();
        for name in headers.keys() {
            match *name {
                IF_MATCH | IF_UNMODIFIED_SINCE => return Err(Forward::ON_REQUEST),
                ACCEPT_ENCODING if coding::refuses_identity(headers) => {
                    return Err(Forward::ON_REQUEST);
                }
                IF_NONE_MATCH | IF_MODIFIED_SINCE => cache_request.is_conditional = true,
                RANGE => cache_request.has_range = request.method() == Method::GET,
                CACHE_CONTROL => cache_request.directives = Some(Directives::of(headers).into()),
                PRAGMA
                    if !headers.contains_key(CACHE_CONTROL)
                        && fields::lists(headers, &PRAGMA, "no-cache") =>
                {
                    cache_request.directives =
                        Some(Directives { no_cache: true, ..Directives::default() }.into());
                }
                _ => {}
            }
        }
        if cache_request.says(|said| said.no_store && !said.only_if_cached) {
            return Err(Forward::ON_REQUEST);
        }
        Ok(cache_request)
    }

    /// Whether a fetch that began before the request would be too old for it.
    pub fn insists(&self) -> bool {
        self.says(|said| said.no_cache || said.max_age.is_some() || said.min_fresh.is_some())
    }

    pub fn says(&self, test: impl FnOnce(&Directives) -> bool) -> bool {
        self.directives.as_deref().is_some_and(test)
    }
}
