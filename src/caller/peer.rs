//! The stage that establishes where an inbound request came from.

use http::HeaderName;
use tower::service_fn;

use super::forwarded;
use crate::config::Config;
use crate::http::fields::{self, NEARSIDE_PEER};
use crate::http::forgery::{look_alike, remove_trailers};
use crate::http::{Outcome, Request, Stage};
use crate::route::{Peer, Peers};

pub struct PeerPolicy {
    /// The proxies whose `X-Forwarded-For` is trusted.
    proxies: Vec<Peers>,
    has_tls: bool,
}

impl PeerPolicy {
    pub fn new(config: &Config) -> Self {
        Self { proxies: config.caller.trust.forwarded_for.to_vec(), has_tls: config.tls.is_some() }
    }

    pub fn believes(&self, proxy: Peer<'_>) -> bool {
        proxy.is_among(&self.proxies)
    }
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let policy = request.route().policy::<PeerPolicy>();
    let has_tls = policy.is_some_and(|own| own.has_tls);
    request.hints_mut().client =
        policy.map(|own| forwarded::client(request.headers(), request.peer(), &own.proxies));
    name_peer(&mut request, has_tls);
    next.send(request)
}

/// Tells the app who the peer is, in a header that no caller can write.
fn name_peer(request: &mut Request, has_tls: bool) {
    let is_forged = |name: &HeaderName| look_alike(&NEARSIDE_PEER, name);
    fields::remove_where(request.headers_mut(), is_forged);
    if has_tls {
        remove_trailers(request, is_forged);
        let identity = request.peer().identity.and_then(|identity| identity.try_into().ok());
        request.headers_mut().extend(identity.map(|value| (NEARSIDE_PEER, value)));
    }
}
