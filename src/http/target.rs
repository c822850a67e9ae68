//! Where a request says that it is going.

use std::borrow::Cow;

use http::header::HOST;
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Method, Uri, Version};

use super::Request;

/// Gives a request the form that an origin server expects: a path and a Host in HTTP/1, a whole
/// URL in HTTP/2. As RFC 9112 demands, the host in a URL overrules the Host header.
pub fn address_to_origin(request: &mut Request) {
    let path = |uri: &Uri| uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    match (request.version(), request.uri().authority()) {
        _ if request.method() == Method::CONNECT => {}
        (Version::HTTP_2, None) => {
            let host = request.headers().get(HOST).map_or(&b""[..], HeaderValue::as_bytes);
            let url = Uri::builder().scheme(Scheme::HTTP).authority(host);
            if let Ok(url) = url.path_and_query(path(request.uri())).build() {
                *request.uri_mut() = url;
            }
        }
        (Version::HTTP_2, Some(_)) | (_, None) => {}
        (_, Some(authority)) => {
            if request.headers().get(HOST).is_none_or(|host| host != authority.as_str())
                && let Ok(host) = HeaderValue::from_str(authority.as_str())
            {
                request.headers_mut().insert(HOST, host);
            }
            *request.uri_mut() = path(request.uri()).into();
        }
    }
}

/// `http://host?query` means `/?query` (RFC 9112 section 3.2.1). Every stage must see the same.
#[inline]
pub fn add_root_path(uri: &mut Uri) {
    if let Some(query) = uri.path_and_query().filter(|own| own.as_str().starts_with('?')) {
        let mut parts = uri.clone().into_parts();
        parts.path_and_query = format!("/{}", query.as_str()).parse().ok();
        *uri = Uri::from_parts(parts).unwrap_or_default();
    }
}

/// One spelling for all that a server may read as the same target. Delimiters stay escaped.
pub fn canonical(target: &str) -> Cow<'_, str> {
    let Some((start, rest)) = target.split_once('%') else { return target.into() };
    let mut text = start.to_owned();
    for piece in rest.split('%') {
        let escape = piece.split_at_checked(2).filter(|own| !own.0.starts_with('+'));
        match escape.and_then(|(hex, tail)| Some((u8::from_str_radix(hex, 16).ok()?, hex, tail))) {
            Some((byte, _, tail)) if byte.is_ascii_graphic() && !b"%/?#".contains(&byte) => {
                text.push(byte.into());
                text.push_str(tail);
            }
            Some((_, hex, tail)) => text.extend(["%", &hex.to_ascii_uppercase(), tail]),
            None => text.extend(["%", piece]),
        }
    }
    text.into()
}

/// The host, with the brackets of an IPv6 address, and the port.
pub fn host_and_port(request: &Request) -> Option<(&str, u16)> {
    let authority = match request.uri().authority() {
        Some(authority) => authority.as_str(),
        None => request.headers().get(HOST)?.to_str().ok()?,
    };
    match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        None => Some((authority, 80)),
        Some((host, "")) => Some((host, 80)),
        Some((host, port)) => Some((host, port.parse().ok()?)),
    }
}

/// Whether a server could read a segment as `.` or `..`, and so serve some other path.
pub fn has_dot_segment(path: &str) -> bool {
    if !path.bytes().any(|byte| matches!(byte, b'.' | b'%')) {
        return false;
    }
    let escapes = [("%2e", "."), ("%2f", "/"), ("%5c", "/"), ("\\", "/"), ("%3b", ";")];
    let decoded = escapes
        .iter()
        .fold(path.to_ascii_lowercase(), |path, (escape, plain)| path.replace(escape, plain));
    // Servlet containers drop `;parameters` before they resolve the dots.
    decoded.split('/').any(|segment| matches!(segment.split(';').next(), Some("." | "..")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_path_is_the_root() {
        let mut uri = Uri::from_static("http://host?a=1");
        add_root_path(&mut uri);
        assert_eq!(uri.path_and_query().unwrap().as_str(), "/?a=1");
    }

    #[test]
    fn dot_segments_are_found_however_they_are_spelled() {
        for path in ["/a/../b", "/a/.", "/a/%2E%2e/b", "/a/..%2Fb", "/a/..;x/b", "/a/..\\b"] {
            assert!(has_dot_segment(path), "{path}");
        }
        for path in ["/a.json", "/.well-known/x", "/a/...", "/a%2Fb"] {
            assert!(!has_dot_segment(path), "{path}");
        }
    }
}
