//! Whether a call meets a rule's conditions.

use http::header::{COOKIE, HOST};
use http::{HeaderName, HeaderValue};

use crate::config::{CallMatch, TextMatch};
use crate::http::Request;

pub(super) fn fits(wanted: &CallMatch, request: &Request) -> bool {
    let path = request.uri().path();
    let is = |wanted: &Option<TextMatch>, text: &str| {
        wanted.as_ref().is_none_or(|own| own.matches(text.as_bytes()))
    };
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    // Of a repeated parameter the first counts, as Gateway API recommends.
    let has_parameter = |(name, value): &(String, TextMatch)| {
        let mut all = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        all.find(|(own, _)| own == name).is_some_and(|(_, own)| value.matches(own.as_bytes()))
    };
    is(&wanted.path, path)
        && wanted.method.as_ref().is_none_or(|own| own == request.method().as_str())
        && is(&wanted.grpc_service, service)
        && is(&wanted.grpc_method, method)
        && wanted.headers.iter().all(|(name, value)| has_header(request, &name.0, value))
        && wanted.query.iter().all(has_parameter)
}

/// Several lines count as the one line that they stand for.
fn has_header(request: &Request, name: &HeaderName, wanted: &TextMatch) -> bool {
    // HTTP/2 has its Host in the target.
    if let Some(host) = request.uri().authority().filter(|_| name == HOST) {
        return wanted.matches(host.as_str().as_bytes());
    }
    let lines: Vec<_> = request.headers().get_all(name).iter().map(HeaderValue::as_bytes).collect();
    let separator = if name == COOKIE { "; " } else { "," };
    !lines.is_empty() && wanted.matches(&lines.join(separator.as_bytes()))
}
