//! The cookies that analytics scripts set in a browser, and that servers have no use for.
//!
//! Segment's, Mixpanel's and the like are left out, since servers read them to tell visitors apart.

use http::HeaderMap;
use http::header::COOKIE;

use crate::route::Wildcard;

#[rustfmt::skip]
const KNOWN: [&str; 20] = [
    // Google.
    "_ga", "_ga_*", "_gac_*", "_gat", "_gat_*", "_gcl_*", "_gid", "__utm*",
    // Meta, Microsoft and HubSpot.
    "_fbc", "_fbp", "_clck", "_clsk", "_uetsid", "_uetvid", "__hssc", "__hssrc", "__hstc",
    // Datadog, Hotjar and Matomo.
    "_dd_s", "_hj*", "_pk_*",
];

/// The patterns of those that a request has.
pub fn cookies_in(request: &HeaderMap) -> Vec<&'static str> {
    let cookies =
        request.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    let names = cookies.filter_map(|cookie| cookie.trim_ascii().split(|&byte| byte == b'=').next());
    names.filter_map(pattern_of).collect()
}

pub fn pattern_of(cookie: &[u8]) -> Option<&'static str> {
    KNOWN.into_iter().find(|one| Wildcard::matches_in_case(one, cookie))
}
