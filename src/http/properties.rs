//! What must hold of any header, target or body, and how other checks make headers of their input.

use super::backend_vary::{BY_CHANCE, BackendVary, NEARSIDE_VARY};
use super::header_case::HeaderCase;
use super::incidental::Ignored;
use super::{Body, Request, Variant, coding, fields, graphql, target, timeouts};
use crate::route::PathReadings;
use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName, HeaderValue};
use http::{Method, Uri};
use percent_encoding::percent_decode_str;
use std::time::Duration;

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

/// Removing hop-by-hop headers is final, a stated time never grows, an answer fits its own request,
/// and respelling changes only case.
pub fn request_headers(input: &[u8]) {
    let names = [
        "connection",
        "te",
        "grpc-timeout",
        "nearside-deadline",
        "accept-encoding",
        "vary",
        "nearside-vary",
        "content-encoding",
        "content-length",
        "baggage",
    ];
    let headers = as_headers(input, &names.map(HeaderName::from_static));

    let mut once = headers.clone();
    fields::remove_hop_by_hop(&mut once, false);
    let mut twice = once.clone();
    fields::remove_hop_by_hop(&mut twice, false);
    assert!(once == twice && fields::content_length(&once) == fields::content_length(&headers));

    let mut later = headers.clone();
    timeouts::deduct(&mut later, Duration::from_millis(5));
    assert!(timeouts::time_left(&headers).is_none_or(|left| {
        timeouts::time_left(&later).is_some_and(|own| own <= left + Duration::from_millis(1))
    }));

    assert!(Variant::of(&headers, &headers).is_none_or(|own| own.fits(&headers)));
    let vary: BackendVary = fields::members(&headers, &NEARSIDE_VARY).collect();
    let is_kept = |member: &[u8]| vary.members().any(|own| own == member || own == BY_CHANCE);
    assert!(fields::members(&headers, &NEARSIDE_VARY).all(is_kept));

    let rest = Ignored::default().rest_of("baggage", input).unwrap_or_default();
    for member in input.split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
        assert!(member.starts_with(b"sentry-") || memchr::memmem::find(&rest, member).is_some());
    }

    let (mut plain, mut respelled) = (Vec::new(), Vec::new());
    fields::write(&mut plain, &headers);
    HeaderCase::of_lines(input.to_vec().into()).write(&mut respelled, &headers);
    assert!(respelled.eq_ignore_ascii_case(&plain[..plain.len() - 2]));
}

/// The sidecar sees a dot segment wherever the `url` crate does, and its one spelling of a target
/// decodes as the target does.
pub fn request_target(input: &[u8]) {
    let Ok(mut uri) = Uri::try_from(input) else { return };
    let query = uri.query().map(str::to_owned);
    target::add_root_path(&mut uri);
    assert_eq!(uri.query(), query.as_deref());
    let path = uri.path();
    let decoded = |text: &str| percent_decode_str(text).collect::<Vec<_>>();
    let is_well_escaped = path.split('%').skip(1).all(|own| {
        own.get(..2).is_some_and(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
    });
    let canonical = target::canonical(path);
    assert!(!is_well_escaped || decoded(&canonical) == decoded(path));
    if path.starts_with('/')
        && let Ok(url) = url::Url::parse(&format!("http://host{path}"))
    {
        let is_resolved = decoded(url.path()).len() != decoded(path).len();
        assert!(!is_resolved || target::has_dot_segment(path));
    }
    assert!(PathReadings::of(&Method::GET, path).segments().count() <= path.len() + 1);
}

/// What was compressed comes back, and no input decodes to more than the cap.
pub fn content_coding(input: &[u8]) {
    let packed = coding::deflate(input).unwrap_or_default();
    assert_eq!(coding::decode(b"deflate", &packed).as_deref(), Some(input));
    for name in ["gzip", "deflate", "br"] {
        assert!(coding::decode(name.as_bytes(), input).is_none_or(|own| own.len() <= 4 << 20));
    }
}

/// A request is a query only if a plain reading of its JSON or its URL gives a query too.
pub fn graphql_request(input: &[u8]) {
    let is_query = |request: http::request::Builder, body| {
        let request = request.header("content-type", "application/json").body(Body::Empty);
        let read = |own| graphql::operation(&Request::new(own), Some(body));
        matches!(request.map(read), Ok(graphql::GraphqlOperation::Query(_)))
    };
    let check = |plain: &serde_json::Value| {
        // With no text, it is a persisted query that an earlier input has registered.
        let selects = |text| {
            graphql::selected_query(
                text,
                plain["operationName"].as_str().filter(|own| !own.is_empty()),
            )
        };
        assert!(
            plain["query"]
                .as_str()
                .map_or(!plain["extensions"].is_null(), |text| selects(text).is_some())
        );
    };
    if is_query(http::Request::post("/"), input)
        && let Ok(plain) = serde_json::from_slice(input)
    {
        check(&plain);
    }
    let url = [b"/?", input.split(|byte| *byte == b'#').next().unwrap_or_default()].concat();
    if is_query(http::Request::get(&url[..]), b"") {
        check(&form_urlencoded::parse(&url[2..]).collect());
    }
}
