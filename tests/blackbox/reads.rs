//! Reads with a body: searches, unary gRPC and GraphQL, and the headers that a key leaves out.

mod batch;
mod connect;
mod graphql;
pub mod grpc;
mod headers;
mod peers;
mod searches;

use bytes::Bytes;

use crate::support::{Call, Origin, Sidecar};

const MINUTE: &str = "cache: { ttl: 1m }";
const JSON: &str = "application/json";

/// A config whose service `users` has these routes, and retries.
fn config(users: &impl std::fmt::Display, routes: &str) -> String {
    format!(
        "outbound: {{ listen: '127.0.0.1:0' }}\n\
         services:\n  users:\n    endpoints: ['{users}']\n    retry: {{}}\n    routes: [{routes}]\n"
    )
}

async fn calling(users: &impl std::fmt::Display, routes: &str) -> Sidecar {
    Sidecar::start(&config(users, routes)).await
}

fn post(sidecar: &Sidecar, target: &str, body: impl Into<Bytes>) -> Call {
    sidecar.call(target).method("POST").header("content-type", JSON).body(body)
}

/// Makes the call twice, and gives the bodies of the requests that reached `origin` meanwhile.
async fn sent_for_two(origin: &Origin, call: Call) -> Vec<Bytes> {
    let before = origin.calls();
    call.clone().await;
    call.await;
    origin.seen().into_iter().skip(before).map(|seen| seen.body).collect()
}
