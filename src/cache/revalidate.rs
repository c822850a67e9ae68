//! Asks the origin whether a stored answer still holds, and renews it from a 304.

use std::sync::Arc;

use http::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    LAST_MODIFIED, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderValue};

use crate::http::{Response, StoredResponse, fields};

/// An answer for the store must be whole, whatever its first caller already has.
pub fn replace_conditions(request: &mut HeaderMap, stored: Option<&StoredResponse>) {
    fields::remove_where(request, |name| matches!(*name, IF_NONE_MATCH | IF_MODIFIED_SINCE));
    let stored = stored.map(StoredResponse::headers).unwrap_or_default();
    if let Some(tag) = stored.get(ETAG) {
        request.insert(IF_NONE_MATCH, tag.clone());
    } else if let Some(date) = stored.get(LAST_MODIFIED) {
        request.insert(IF_MODIFIED_SINCE, date.clone());
    }
}

/// Whether the two have strong tags that differ. Then one must not renew or outlive the other.
pub fn is_other_version(stored: &StoredResponse, answer: &HeaderMap) -> bool {
    let is_strong = |tag: &&HeaderValue| tag.as_bytes().starts_with(b"\"");
    let Some(new) = answer.get(ETAG).filter(is_strong) else { return false };
    stored.headers().get(ETAG).filter(is_strong).is_some_and(|old| old != new)
}

/// The response that the origin would have sent in full (RFC 9111 section 3.2).
pub fn renewed(stored: &Arc<StoredResponse>, not_modified: &HeaderMap) -> Response {
    let mut response = stored.respond();
    StoredResponse::unpack(&mut response);
    let headers = response.headers_mut();
    // An old date would make the renewed answer look old.
    fields::remove_where(headers, |name| name == DATE && !not_modified.contains_key(DATE));
    let describes_stored_body = |name: &http::HeaderName| {
        matches!(
            *name,
            CONTENT_LENGTH | CONTENT_ENCODING | CONTENT_RANGE | ETAG | TRANSFER_ENCODING
        ) || name == "content-md5"
    };
    for name in not_modified.keys().filter(|name| !describes_stored_body(name)) {
        let mut values = not_modified.get_all(name).into_iter().cloned();
        fields::set(headers, name.clone(), values.next());
        for value in values {
            headers.append(name, value);
        }
    }
    response
}
