//! Makes a response's framing headers describe the body that the sidecar sends on.
//!
//! The upstream's framing has already been taken off the body, and hyper frames it anew, once.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue};

use crate::http::fields;

/// The error says what is malformed.
pub fn normalize(headers: &mut HeaderMap) -> Result<(), &'static str> {
    if headers.contains_key(TRANSFER_ENCODING) {
        // RFC 9112 section 6.3: the coding overrules a length.
        fields::set(headers, CONTENT_LENGTH, None);
        let codings = codings(headers)?;
        fields::set(headers, TRANSFER_ENCODING, codings);
    } else if let Some(length) = repeated_length(headers) {
        headers.insert(CONTENT_LENGTH, length);
    }
    Ok(())
}

/// The codings that are still on the body, and then `chunked`. `None` leaves the choice to hyper.
fn codings(headers: &HeaderMap) -> Result<Option<HeaderValue>, &'static str> {
    let is_chunked = |coding: &&[u8]| coding.eq_ignore_ascii_case(b"chunked");
    let stated = || fields::members(headers, &TRANSFER_ENCODING);
    let was_chunked = stated().last().as_ref().is_some_and(is_chunked);
    if !was_chunked && stated().any(|coding| is_chunked(&coding)) {
        return Err("Transfer-Encoding has `chunked` before another coding");
    }
    if was_chunked && stated().count() == 1 {
        return Ok(headers.get_all(TRANSFER_ENCODING).iter().next_back().cloned());
    }
    let is_applied =
        |coding: &&[u8]| !is_chunked(coding) && !coding.eq_ignore_ascii_case(b"identity");
    let mut codings: Vec<_> = stated().filter(is_applied).collect();
    if codings.is_empty() && !was_chunked {
        return Ok(None);
    }
    codings.push(b"chunked");
    Ok(HeaderValue::from_bytes(&codings.join(&b", "[..])).ok())
}

/// A length that is stated more than once. A body whose lengths differ has been refused.
fn repeated_length(headers: &HeaderMap) -> Option<HeaderValue> {
    let mut lengths = fields::members(headers, &CONTENT_LENGTH);
    let first = lengths.next()?;
    lengths.next().and_then(|_| HeaderValue::from_bytes(first).ok())
}
