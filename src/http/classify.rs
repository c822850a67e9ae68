//! The stage that says, once, whether a call reads, writes or streams.

use http::Method;
use http::header::UPGRADE;
use tower::service_fn;

use super::{Outcome, Request, Stage, fields};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RequestClass {
    /// It changes nothing, so its answer may be shared and it may be sent twice.
    #[default]
    Read,
    /// It may change something, so it outdates answers and is never shared.
    Write,
    /// It changes nothing, but belongs to its connection: an upgrade, a tunnel, or a read whose
    /// caller has logged in for the connection.
    Stream,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let is_bound = request
        .downstream()
        .is_some_and(|own| own.track_login(request.origin(), request.headers()));
    let class = match request.method() {
        &Method::CONNECT => RequestClass::Stream,
        method if !(method.is_safe() || request.route().is_read_only) => RequestClass::Write,
        _ if is_bound || fields::has(request.headers(), &UPGRADE) => RequestClass::Stream,
        _ => RequestClass::Read,
    };
    let hints = request.hints_mut();
    (hints.class, hints.is_connection_bound) = (class, is_bound);
    next.send(request)
}
