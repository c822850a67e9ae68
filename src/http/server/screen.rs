//! Refuses requests that two servers could read differently, and readies the rest.

use http::header::{CONNECTION, EXPECT, HOST, TRANSFER_ENCODING, UPGRADE};
use http::uri::Authority;
use http::{HeaderName, HeaderValue, Method, StatusCode, Version};

use crate::http::{MAX_FIELDS, MAX_HEAD_BYTES, Problem, ProxyError, Request, fields};

/// What a request asked of the connection that it came on.
#[derive(Debug, Clone, Copy, Default)]
pub struct ConnectionOptions {
    pub close: bool,
    pub continue_first: bool,
}

pub fn screen(request: &mut Request) -> Result<ConnectionOptions, Problem> {
    // In HTTP/2, hyper limits only their size.
    if request.headers().len() > MAX_FIELDS {
        return Err(head_too_large());
    }
    let has_options =
        check(request).map_err(|detail| Problem::new(ProxyError::BadRequest, detail))?;
    crate::http::target::add_root_path(request.uri_mut());
    let version = request.version();
    if !has_options && version != Version::HTTP_10 && request.method() != Method::CONNECT {
        return Ok(ConnectionOptions::default());
    }

    // If no tunnel opens, what was already sent for it must not be read as requests.
    let is_connect = request.method() == Method::CONNECT;
    let headers = request.headers_mut();
    let says = |option| fields::lists(headers, &CONNECTION, option);
    let options = ConnectionOptions {
        close: is_connect || says("close") || version == Version::HTTP_10 && !says("keep-alive"),
        continue_first: version == Version::HTTP_11
            && fields::lists(headers, &EXPECT, "100-continue"),
    };
    // An upgrade to HTTP/2 would carry its later requests past every limit.
    let is_upgrade = version == Version::HTTP_11
        && says("upgrade")
        && headers.contains_key(UPGRADE)
        && !fields::members(headers, &UPGRADE).any(is_http);
    fields::remove_hop_by_hop(headers, is_upgrade);
    Ok(options)
}

pub fn head_too_large() -> Problem {
    let detail = format!("the headers exceed {} KiB or {MAX_FIELDS} fields", MAX_HEAD_BYTES >> 10);
    Problem::refusal(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, detail)
}

fn is_http(protocol: &[u8]) -> bool {
    let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
    ["h2c", "h2", "http"].iter().any(|http| name.eq_ignore_ascii_case(http.as_bytes()))
}

/// Says whether any field asks something of the connection.
fn check(request: &Request) -> Result<bool, &'static str> {
    let (mut host, mut is_chunked, mut has_options) = (None, false, false);
    for (name, value) in request.headers() {
        has_options |= name == EXPECT || fields::may_be_hop_by_hop(name, value);
        match *name {
            HOST if host.replace(value).is_some() => {
                return Err("the request has two Host headers");
            }
            TRANSFER_ENCODING
                if is_chunked || !value.as_bytes().eq_ignore_ascii_case(b"chunked") =>
            {
                return Err("the only transfer coding accepted is a single `chunked`");
            }
            TRANSFER_ENCODING => is_chunked = true,
            CONNECTION if nominates_framing(value) => {
                return Err("the Connection header names a field that every hop needs");
            }
            _ => {}
        }
    }
    check_host(request, host)?;
    check_target(request).map(|()| has_options)
}

fn nominates_framing(options: &HeaderValue) -> bool {
    let options = options.as_bytes();
    !options.eq_ignore_ascii_case(b"keep-alive")
        && options
            .split(|&byte| byte == b',')
            .filter_map(|option| HeaderName::from_bytes(option.trim_ascii()).ok())
            .any(|name| fields::frames_or_routes(&name))
}

fn check_host(request: &Request, host: Option<&HeaderValue>) -> Result<(), &'static str> {
    let authority = request.uri().authority().map(Authority::as_str);
    if authority.is_some_and(|authority| !is_host_and_port(authority.as_bytes())) {
        return Err("the request's target has an invalid host");
    }
    match (host.map(HeaderValue::as_bytes), request.version()) {
        (None, Version::HTTP_11) if request.method() != Method::CONNECT => {
            Err("the request has no Host header")
        }
        (None, Version::HTTP_2) if authority.is_none() => Err("the request has no :authority"),
        (Some(host), _) if !is_host_and_port(host) => Err("the Host header is invalid"),
        (Some(host), Version::HTTP_2)
            if authority
                .is_some_and(|authority| !authority.as_bytes().eq_ignore_ascii_case(host)) =>
        {
            Err("the Host header and :authority differ")
        }
        _ => Ok(()),
    }
}

/// Allows only RFC 3986's characters. That excludes `@`, behind which another host could hide.
fn is_host_and_port(text: &[u8]) -> bool {
    text.iter().all(|&byte| {
        matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'A'..=b'Z' | b'.' | b':' | b'-')
            || b"_[]%~!$&'()*+;=".contains(&byte)
    })
}

fn check_target(request: &Request) -> Result<(), &'static str> {
    let uri = request.uri();
    let is_valid = match *request.method() {
        Method::CONNECT => uri.port().is_some() && uri.path_and_query().is_none(),
        Method::OPTIONS if uri.path() == "*" => true,
        _ => uri.path().starts_with('/'),
    };
    if is_valid { Ok(()) } else { Err("the request's target does not suit its method") }
}
