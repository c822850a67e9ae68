//! What must hold of whatever a request says of its caller.

use std::net::IpAddr;

use http::HeaderName;
use http::header::COOKIE;

use super::{forwarded, source};
use crate::config::Source;
use crate::http::properties::as_headers;
use crate::http::{Body, Request};
use crate::route::Peers;

/// Nothing that a client writes replaces the address that a proxy added, or a second cookie or
/// parameter of the same name.
pub fn caller_headers(input: &[u8]) {
    let name = HeaderName::from_static("x-forwarded-for");
    let headers = as_headers(&[&input[..input.len().min(150)], b"\n192.0.2.7"].concat(), &[name]);
    let client =
        forwarded::client(&headers, IpAddr::from([127, 0, 0, 1]).into(), &[Peers::Loopback]);
    assert_eq!(client, IpAddr::from([192, 0, 2, 7]));

    let mut message = http::Request::new(Body::Empty);
    *message.headers_mut() = as_headers(&[b"id=ann\n", input].concat(), &[COOKIE]);
    *message.uri_mut() = [b"/?id=ann&", input].concat().try_into().unwrap_or_default();
    let (request, id) = (Request::new(message), Some("id".to_owned()));
    for from in [
        Source { cookie: id.clone(), ..Source::default() },
        Source { query: id, ..Source::default() },
    ] {
        assert!(source::stated(&from, &request).ok().flatten().is_none_or(|own| own == "ann"));
    }
}
