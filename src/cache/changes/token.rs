//! When the credentials that an answer was fetched with run out.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use serde::Deserialize;

/// How a JWT's header, which is a JSON object, begins in base64.
const START: &[u8] = b"eyJ";
/// With more, the request is taken to have one that has run out.
const MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
struct Expiring {
    exp: f64,
}

/// Of the JWT that expires first, in any header, cookie or query. None is verified, since a false
/// one can only shorten its own answer's life.
pub fn time_left(target: &str, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let is_separator = |byte: &u8| !(byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
    let texts = headers.values().map(http::HeaderValue::as_bytes).chain([target.as_bytes()]);
    let words = texts.flat_map(|text| text.split(is_separator));
    let mut tokens = words.filter_map(|word| Some(&word[memchr::memmem::find(word, START)?..]));
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let left = |token: &[u8]| {
        let Expiring { exp } = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        Duration::try_from_secs_f64((exp - now).clamp(0.0, u32::MAX.into())).ok()
    };
    let least = tokens.by_ref().take(MAX_TOKENS).filter_map(left).min();
    tokens.next().map(|_| Duration::ZERO).or(least)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD;

    use super::*;
    use crate::http::fields::from_lines;

    #[test]
    fn the_first_token_to_expire_counts_wherever_it_is() {
        let token = |exp: u64| {
            let parts =
                [r#"{"alg":"RS256"}"#.to_owned(), format!(r#"{{"exp":{exp}}}"#), "s".into()];
            parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
        };
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(100);
        let left = |target: &str, lines: &[&str]| {
            time_left(target, &from_lines(lines), now).map(|left| left.as_secs())
        };
        let bearer = format!("authorization: Bearer {}", token(160));
        assert_eq!(left("/", &[&bearer]), Some(60));
        assert_eq!(left("/", &[&bearer, &format!("cookie: a=1; s=B%20{}", token(110))]), Some(10));
        assert_eq!(left(&format!("/?t={}&b", token(90)), &[&bearer]), Some(0));
        assert_eq!(left("/eyJ", &["authorization: Bearer opaque"]), None);
    }
}
