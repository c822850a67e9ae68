//! What the server is shown of a body, and what the app then gets.

use bytes::Bytes;
use http::Request;

use super::{GRPC, config, guarded, rule, server};
use crate::support::{H2Client, H2Server, Origin, Raw, RawServer, Sidecar, eventually, in_time};

const DONE: &str = "HTTP/1.1 204 No Content\r\n\r\n";
const PARTIAL: &str = "x-envoy-auth-partial-body";

fn chunked(pieces: &[&str], trailers: &str) -> String {
    let chunks: Vec<_> = pieces.iter().map(|own| format!("{:x}\r\n{own}\r\n", own.len())).collect();
    format!(
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n{}0\r\n{trailers}\r\n",
        chunks.concat()
    )
}

#[tokio::test]
async fn a_chunked_body_is_judged_whole_and_arrives_with_its_trailers() {
    let (mut app, server) = (RawServer::new().await, server().await);
    let sidecar = guarded(&app, &server, "body: 8B").await;
    let mut caller = Raw::connect(sidecar.inbound()).await;
    for (pieces, status) in [(&["ev", "il"][..], 401), (&["1234", "5678", "9"], 413)] {
        caller.send(chunked(pieces, "")).await;
        assert_eq!(caller.message().await.status(), status);
    }
    for (pieces, trailers) in [(&["1234", "5678"][..], "Sum: 36\r\n"), (&["1"], ""), (&[], "")] {
        caller.send(chunked(pieces, trailers)).await;
        let seen = app.answer(DONE).await;
        assert_eq!((&seen.body, &*seen.trailers), (&pieces.concat(), trailers));
        assert_eq!(caller.message().await.status(), 204);
        assert_eq!(server.seen().pop().unwrap().body, seen.body);
    }
    assert_eq!(server.calls(), 4);
}

#[tokio::test]
async fn a_longer_body_is_refused_unless_the_rule_takes_its_start() {
    let (app, server) = (Origin::counting(&[]).await, server().await);
    let long = "good".repeat(100_000) + "evil";
    let sidecar = guarded(&app, &server, "body: 1KiB").await;
    let post =
        |body: &str| sidecar.get("/").method("POST").header(PARTIAL, "false").body(body.to_owned());
    assert_eq!([post(&long).await.status, post(&long).over_h2().await.status], [413; 2]);
    assert_eq!((app.calls(), server.calls()), (0, 0));

    sidecar.reload(&config(&app, &rule(&server, "body: 1KiB, on_large_body: partial"), "")).await;
    assert_eq!([post(&long).await.status, post(&long).over_h2().await.status], [200; 2]);
    assert_eq!(
        Raw::open(sidecar.inbound(), chunked(&[&long], "")).await.message().await.status(),
        200
    );
    assert!(app.seen().iter().all(|own| own.body == long));
    assert!(
        server.seen().iter().all(|own| own.body == long[..1024] && own.header(PARTIAL) == "true")
    );
    assert_eq!(post(&format!("evil{long}")).status().await, 401);
    assert_eq!(post(&long[..1024]).status().await, 200);
    assert_eq!(server.seen()[4].header(PARTIAL), "false");
}

#[tokio::test]
async fn a_caller_that_expects_100_is_asked_for_its_body_only_if_that_is_needed() {
    let (app, server) = (Origin::counting(&[]).await, server().await);
    let head = |path, length| {
        format!(
            "PUT {path} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
        )
    };
    for (keys, refused, status) in [("body: 8B", head("/", 9), 413), ("", head("/evil", 4), 401)] {
        let sidecar = guarded(&app, &server, keys).await;
        assert_eq!(Raw::open(sidecar.inbound(), refused).await.head().await.status(), status);
        let mut caller = Raw::open(sidecar.inbound(), head("/", 4)).await;
        assert_eq!(caller.head().await.status(), 100);
        caller.send("good").await;
        assert_eq!(caller.message().await.status(), 200);
        assert_eq!(app.seen().pop().unwrap().body, "good");
    }
}

#[tokio::test]
async fn a_unary_grpc_call_is_judged_whole_and_a_stream_by_its_start_if_the_rule_allows() {
    let (mut app, server) = (H2Server::new().await, server().await);
    let sidecar = guarded(&app, &server, "body: 1KiB").await;
    let client = H2Client::connect(sidecar.inbound()).await;
    let start = async |message: &str, is_unary| {
        let request =
            Request::post("http://app/S/M").header("content-type", GRPC).body(()).unwrap();
        let (response, mut upload) = client.start(request, false).await;
        upload.send_data(Bytes::from(format!("\0\0\0\0\x04{message}")), is_unary).unwrap();
        (response, upload)
    };
    for (message, is_unary, code) in [("evil", true, "16"), ("good", false, "8")] {
        let (response, _upload) = start(message, is_unary).await;
        assert_eq!(in_time("status", response).await.unwrap().headers()["grpc-status"], code);
    }
    let _call = start("good", true).await;
    assert_eq!(app.accept().await.0.body_mut().data().await.unwrap().unwrap(), "\0\0\0\0\x04good");

    sidecar.reload(&config(&app, &rule(&server, "body: 1KiB, on_large_body: partial"), "")).await;
    let (_response, mut upload) = start("good", false).await;
    let (mut request, _respond) = app.accept().await;
    assert_eq!(request.body_mut().data().await.unwrap().unwrap(), "\0\0\0\0\x04good");
    upload.send_data("more".into(), false).unwrap();
    assert_eq!(request.body_mut().data().await.unwrap().unwrap(), "more");
    assert_eq!(server.seen().pop().unwrap().header(PARTIAL), "true");
}

#[tokio::test]
async fn held_bodies_come_from_the_budget_and_a_full_one_lets_none_in_unseen() {
    let (app, server) = (Origin::counting(&[]).await, server().await);
    let config = config(&app, &rule(&server, "body: 4MiB"), "") + "buffers: { max_size: 1MiB }";
    let sidecar = Sidecar::start(&config).await;
    let head = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 3000000\r\n\r\n";
    let stalled = Raw::open(sidecar.inbound(), head.to_owned() + &"a".repeat(2_000_000)).await;
    let buffered = async || sidecar.metric("nearside_buffer_bytes", &[]).await;
    eventually("held bytes", async || buffered().await >= 2_000_000).await;

    let post = |length| sidecar.get("/").method("POST").body(vec![b'a'; length]);
    let refused = post(1 << 20).await;
    assert!(refused.status == 503 && refused.text().contains("no memory"), "{refused:?}");
    assert_eq!((post(1000).status().await, app.calls()), (200, 1));
    stalled.reset();
    eventually("room", async || buffered().await < 500_000).await;
    assert_eq!(post(1 << 20).status().await, 200);
}
