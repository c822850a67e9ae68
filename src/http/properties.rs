//! What must hold of any `Cache-Control`, and how other checks make headers of their input.

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::directives::{Directives, FOR_EVER};

/// Each line of the input that can be a value goes under the next of the names.
pub fn as_headers(input: &[u8], names: &[HeaderName]) -> HeaderMap {
    let lines = names.iter().cycle().zip(input.split(|&byte| byte == b'\n').take(200));
    let fields =
        lines.filter_map(|(name, line)| Some((name.clone(), HeaderValue::from_bytes(line).ok()?)));
    fields.filter(|(_, value)| !value.is_empty()).collect()
}

/// Case changes nothing, and no line can undo a restriction in another.
pub fn cache_control(input: &[u8]) {
    let read = |parts: &[&[u8]]| Directives::of(&as_headers(&parts.concat(), &[CACHE_CONTROL]));
    let found = read(&[input]);
    assert_eq!(found, read(&[&input.to_ascii_uppercase()]));
    assert!(found.max_age.max(found.s_maxage).max(found.stale_if_error) <= Some(FOR_EVER));

    let strict = read(&[b"no-store, private, max-age=5\n", input]);
    assert!(strict.no_store && strict.private);
    assert!(strict.max_age.is_some_and(|age| age.as_secs() <= 5));
}
