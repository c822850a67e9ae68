//! The stage that hashes a call for `balance: { hash: … }`. It comes before the cache and the
//! batch, so that a shared call goes where its first caller's would have.

use tower::service_fn;

use crate::config::HashBy;
use crate::http::{Outcome, Request, Stage, stable_hash};

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    request.hints_mut().affinity =
        request.route().policy::<HashBy>().and_then(|by| hash(by, &request));
    next.send(request)
}

/// `None` for a request that lacks the value, which is then balanced by latency.
fn hash(by: &HashBy, request: &Request) -> Option<u64> {
    let caller = request.caller();
    let customer = caller.customer.as_ref().map(AsRef::as_ref);
    Some(match by {
        HashBy::Customer => stable_hash(&[customer?]),
        HashBy::User => {
            stable_hash(&[customer.unwrap_or_default(), caller.user.as_ref()?.as_bytes()])
        }
        HashBy::Path => stable_hash(&[request.uri().path().as_bytes()]),
        HashBy::Header(name) => stable_hash(&[request.headers().get(&name.0)?.as_bytes()]),
    })
}
