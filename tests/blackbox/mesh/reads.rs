//! Reads with a body, through a pair on mutual TLS.

use super::{API, USERS, calling, meshed, serving, tls};
use crate::reads::grpc::{framed, rpc, server};
use crate::support::Authority;

#[tokio::test]
async fn grpc_and_searches_are_shared_through_a_pair() {
    let (authority, app) = (Authority::new("test"), server(|seen| (seen.body.to_vec(), 0)).await);
    let users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let keys = format!(
        "identity: '{USERS}', routes: [{{ match: POST /**, read_only: true, cache: {{ ttl: 1m }} }}]"
    );
    let api =
        meshed(&authority, API, &(calling(&[&users.inbound()], &keys) + &tls("strict"))).await;

    for message in [b"a", b"b", b"a"] {
        let ended = rpc(&api, &framed(message), &[]).await;
        assert_eq!(
            (&ended.messages[..], &ended.trailers["grpc-status"]),
            (&framed(message)[..], &"0".parse().unwrap())
        );
        assert_eq!(api.call("/search").method("POST").status().await, 200);
    }

    assert_eq!(app.calls(), 3);
    assert!(app.seen().iter().all(|seen| seen.header("nearside-peer") == API));
}
