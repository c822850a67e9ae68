//! `Expect: 100-continue`, and answers that come before the upload has ended.

use super::{CHUNKED_POST, GET, OK};
use crate::support::{Origin, Raw, RawServer, Sidecar, Ways};

const EXPECTING: &str =
    "PUT / HTTP/1.1\r\nHost: app\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";

#[tokio::test]
async fn the_apps_100_continue_reaches_the_caller_once() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, EXPECTING).await;
        let mut served = app.accept().await;
        assert_eq!(served.head().await.header("expect"), "100-continue");
        served.send("HTTP/1.1 100 Continue\r\n\r\n").await;
        assert_eq!(caller.head().await.status(), 100);
        caller.send("data").await;
        assert_eq!(served.take(4).await, "data");
        served.send(OK).await;
        assert_eq!(caller.message().await.status(), 200);
    }
}

#[tokio::test]
async fn a_caller_that_the_app_turns_down_gets_that_answer_and_no_100() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for (status, body) in [(401, "who?"), (307, "")] {
            let mut caller = Raw::open(way, EXPECTING).await;
            let mut served = app.accept().await;
            served.head().await;
            let length = body.len();
            served.send(format!("HTTP/1.1 {status} No\r\nContent-Length: {length}\r\n\r\n")).await;
            assert_eq!(caller.head().await.status(), status);
            served.send(body).await;
            assert_eq!(caller.rest().await.unwrap(), body);
        }
    }
}

#[tokio::test]
async fn a_caller_may_send_its_body_when_the_app_ignores_expect() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, EXPECTING).await;
        let mut served = app.accept().await;
        served.head().await;
        caller.send("data").await;
        assert_eq!(served.take(4).await, "data");
        served.send(OK).await;
        let mut answer = caller.message().await;
        if answer.status() == 100 {
            answer = caller.message().await;
        }
        assert_eq!(answer.body, "ok");
    }
}

const UPLOAD: usize = 30_000_000;

fn upload_head() -> String {
    format!("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: {UPLOAD}\r\n\r\n")
}

#[tokio::test]
async fn a_caller_halfway_through_an_upload_gets_the_apps_early_413() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let body = vec![b'x'; UPLOAD];
    for way in ways.proxied() {
        let mut caller = Raw::open(way, upload_head()).await;
        let refuse_and_close = async {
            let mut served = app.accept().await;
            served.head().await;
            served.take(UPLOAD / 2).await;
            served.send("HTTP/1.1 413 Too Large\r\nContent-Length: 4\r\n\r\nless").await;
        };
        // Like most clients, this one reads only when it has sent everything.
        tokio::join!(caller.send(&body), refuse_and_close);
        let answer = caller.message().await;
        assert_eq!((answer.status(), &*answer.body), (413, "less"));
    }
}

#[tokio::test]
async fn an_upload_ends_though_the_app_answered_early_and_neither_reads_nor_closes() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let body = vec![b'x'; UPLOAD];
    for way in ways.proxied() {
        let mut caller = Raw::open(way, upload_head()).await;
        let mut served = app.accept().await;
        served.head().await;
        served.send("HTTP/1.1 413 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").await;
        served.half_close().await;
        caller.send(&body).await;
        assert_eq!(caller.message().await.status(), 413);
    }
}

#[tokio::test]
async fn a_caller_over_its_limit_gets_429_during_an_upload_and_keeps_its_connection() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::start(&format!(
        "inbound:\n  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]\n  \
         limits: [{{ name: total, rate: 1/h }}]"
    ))
    .await;
    assert_eq!(sidecar.get("/").status().await, 200);

    let mut caller = Raw::open(sidecar.inbound(), upload_head()).await;
    caller.send(vec![b'x'; UPLOAD]).await;
    assert_eq!(caller.message().await.status(), 429);
    caller.send(GET).await;
    assert_eq!(caller.message().await.status(), 429);
    caller.send(EXPECTING).await;
    assert_eq!(caller.message().await.status(), 429);
    assert_eq!(app.calls(), 1);
}

#[tokio::test]
async fn an_upload_goes_on_after_a_whole_answer_and_its_connection_is_used_again() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, format!("{CHUNKED_POST}3\r\none\r\n")).await;
        let mut served = app.accept().await;
        served.head().await;
        served.send(OK).await;
        assert_eq!(caller.message().await.body, "ok");
        caller.send("3\r\ntwo\r\n0\r\n\r\n").await;
        for chunk in [Some("one"), Some("two"), None] {
            assert_eq!(served.chunk().await.as_deref(), chunk);
        }
        served.line().await;
        caller.send(GET).await;
        assert_eq!(served.head().await.first_line(), "GET / HTTP/1.1");
        served.send(OK).await;
        caller.message().await;
    }
}
