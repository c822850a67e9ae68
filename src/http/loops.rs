//! Ends a call that loops between sidecars.
//!
//! A header on every call would show to every upstream. But a loop holds one more connection with
//! each lap, so it is enough to mark a call that needs a new one when many are already busy.

use http::{HeaderMap, HeaderName, HeaderValue};
use tower::service_fn;

use super::{Outcome, Problem, ProxyError, Request, Stage, fields};
use crate::net::THIS_SIDECAR;

const MARK: HeaderName = HeaderName::from_static("nearside-loop");
pub const SUSPICIOUS_CONNECTIONS: usize = 64;

pub fn mark(headers: &mut HeaderMap) {
    if let Ok(mark) = HeaderValue::from_str(&THIS_SIDECAR) {
        headers.append(MARK, mark);
    }
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    next.send_if(check(request.headers()), request)
}

fn check(headers: &HeaderMap) -> Result<(), Problem> {
    if is_marked(headers) && fields::lists(headers, &MARK, &THIS_SIDECAR) {
        let detail = "the call came back to the sidecar that sent it";
        return Err(Problem::new(ProxyError::Loop, detail));
    }
    Ok(())
}

pub fn is_marked(headers: &HeaderMap) -> bool {
    fields::find(headers, &MARK).is_some()
}

pub fn unmark(headers: &mut HeaderMap) {
    fields::remove_where(headers, |name| name == MARK);
}
