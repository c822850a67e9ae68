//! Builds the response to one request from a stored answer: whole, a 304, or a range.

use std::ops::Range;
use std::sync::Arc;

use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_LOCATION, CONTENT_RANGE, DATE, ETAG, EXPIRES,
    IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED, RANGE, VARY,
};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::request::CacheRequest;
use crate::http::backend_vary::NEARSIDE_VARY;
use crate::http::{Body, Response, StoredResponse, fields};

pub fn from(
    stored: &Arc<StoredResponse>,
    cache_request: &CacheRequest,
    request: &HeaderMap,
) -> Response {
    let mut response = stored.respond();
    if !(cache_request.is_conditional || cache_request.has_range) || !stored.status.is_success() {
        return response;
    }
    let headers = stored.headers();
    if cache_request.is_conditional && is_unchanged(&headers, request) {
        StoredResponse::unpack(&mut response);
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = Body::Empty;
        fields::remove_where(response.headers_mut(), |name| {
            name != NEARSIDE_VARY
                && !matches!(
                    *name,
                    CACHE_CONTROL | CONTENT_LOCATION | DATE | ETAG | EXPIRES | LAST_MODIFIED | VARY
                )
        });
    } else if cache_request.has_range
        && stored.status == StatusCode::OK
        && is_same_version(&headers, request)
    {
        let size = stored.body.len();
        let Some(part) = wanted_bytes(request, size) else { return response };
        let (status, range) = if part.is_empty() {
            (StatusCode::RANGE_NOT_SATISFIABLE, format!("bytes */{size}"))
        } else {
            (StatusCode::PARTIAL_CONTENT, format!("bytes {}-{}/{size}", part.start, part.end - 1))
        };
        StoredResponse::unpack(&mut response);
        *response.status_mut() = status;
        fields::set(response.headers_mut(), CONTENT_RANGE, range.try_into().ok());
        response.headers_mut().insert(CONTENT_LENGTH, part.len().into());
        *response.body_mut() = Body::Whole(stored.lend_body().slice(part));
    }
    response
}

/// RFC 9111 section 4.3.2.
fn is_unchanged(stored: &HeaderMap, request: &HeaderMap) -> bool {
    if request.contains_key(IF_NONE_MATCH) {
        let current = stored.get(ETAG).map(|tag| opaque(tag.as_bytes()));
        return fields::members(request, &IF_NONE_MATCH)
            .any(|tag| tag == b"*" || Some(opaque(tag)) == current);
    }
    let Some(since) = fields::date(request, &IF_MODIFIED_SINCE) else { return false };
    match fields::date(stored, &LAST_MODIFIED) {
        Some(modified) => modified <= since,
        // Two versions can be sent within one second.
        None => fields::date(stored, &DATE).is_some_and(|sent| sent < since),
    }
}

fn opaque(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

/// Parts of two versions must not be joined, so `If-Range` takes a strong validator only.
fn is_same_version(stored: &HeaderMap, request: &HeaderMap) -> bool {
    let Some(known) = request.get(IF_RANGE) else { return true };
    if known.as_bytes().starts_with(b"\"") {
        return stored.get(ETAG) == Some(known);
    }
    let modified = fields::date(stored, &LAST_MODIFIED);
    modified.is_some()
        && modified == fields::date(request, &IF_RANGE)
        && modified < fields::date(stored, &DATE)
}

/// `None` unless there is exactly one valid range; the whole body is then sent. Empty when the
/// range is past the end.
fn wanted_bytes(request: &HeaderMap, size: usize) -> Option<Range<usize>> {
    let mut lines = request.get_all(RANGE).into_iter().map(HeaderValue::to_str);
    let range = lines.next().filter(|_| lines.next().is_none() && size > 0)?.ok()?;
    let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
    let number = |digits: &str| digits.parse::<usize>().ok().filter(|_| !digits.starts_with('+'));
    let (start, end) = match (first, last) {
        ("", count) => (size.saturating_sub(number(count)?), size),
        (first, "") => (number(first)?, size),
        (first, last) if number(first)? <= number(last)? => {
            (number(first)?, number(last)?.saturating_add(1))
        }
        _ => return None,
    };
    Some(start.min(size)..end.min(size))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    #[test]
    fn one_valid_range_is_cut_to_the_body_and_anything_else_is_ignored() {
        for (range, expected) in [
            ("bytes=0-1", Some(0..2)),
            ("bytes=8-", Some(8..10)),
            ("bytes=8-99", Some(8..10)),
            ("bytes=-3", Some(7..10)),
            ("bytes=-99", Some(0..10)),
            ("bytes=10-", Some(10..10)),
            ("bytes=-0", Some(10..10)),
            ("bytes=3-2", None),
            ("bytes=0-1,4-5", None),
            ("bytes=-", None),
            ("items=0-1", None),
        ] {
            assert_eq!(
                wanted_bytes(&from_lines(&[&format!("range: {range}")]), 10),
                expected,
                "{range}"
            );
        }
    }
}
