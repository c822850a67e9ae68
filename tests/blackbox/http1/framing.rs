//! A response's framing headers describe what the sidecar sends, whatever the app wrote.

use super::GET;
use crate::support::{Message, Raw, RawServer, Ways};

const CHUNKS: &str = "5\r\nhello\r\n0\r\n\r\n";

fn framing(message: &Message) -> Vec<&str> {
    let frames = |line: &&str| line.starts_with("Transfer-") || line.starts_with("Content-Length");
    message.head.lines().filter(frames).collect()
}

#[tokio::test]
async fn a_body_is_framed_once() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let chunked = "Transfer-Encoding: chunked";
    for (stated, body, sent) in [
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", CHUNKS, chunked),
        ("Transfer-Encoding: chunked, Chunked", CHUNKS, chunked),
        ("Transfer-Encoding: identity, chunked", CHUNKS, chunked),
        ("Content-Length: 3\r\nTransfer-Encoding: chunked", CHUNKS, chunked),
        (
            "Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked",
            CHUNKS,
            "Transfer-Encoding: gzip, chunked",
        ),
        ("Content-Length: 5\r\nContent-Length: 5", "hello", "Content-Length: 5"),
        ("Content-Length: 5, 5", "hello", "Content-Length: 5"),
    ] {
        for way in ways.proxied() {
            let mut caller = Raw::open(way, GET).await;
            app.answer(&format!("HTTP/1.1 200 OK\r\n{stated}\r\n\r\n{body}")).await;

            let answer = caller.message().await;
            assert_eq!((framing(&answer), &*answer.body), (vec![sent], "hello"), "{stated}");
        }
    }
}

#[tokio::test]
async fn chunks_under_another_coding_give_502() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        let mut served = app.accept().await;
        served.message().await;
        served.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked, gzip\r\n\r\n").await;

        assert_eq!(caller.head().await.status(), 502);
    }
}

#[tokio::test]
async fn a_1xx_response_states_no_body() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        let hints = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nContent-Length: 5\r\n\r\n";
        app.answer(&format!("{hints}{}", super::OK)).await;

        let interim = caller.head().await;
        assert_eq!((interim.header("link"), framing(&interim)), ("</a>", vec![]));
        assert_eq!(caller.message().await.body, "ok");
    }
}

#[tokio::test]
async fn a_line_that_is_no_field_is_left_out_unless_it_bears_on_framing() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for (line, status, caching) in [
        ("Bad Name: 1", 200, ""),
        ("X-Control: a\x01b", 200, ""),
        ("no colon\r\n folded onto it", 200, ""),
        ("Cache-Control: private\x7f", 200, "private, no-store"),
        ("Content-Length\x0b: 1", 502, ""),
        ("X: a\rTransfer-Encoding: chunked", 502, ""),
        ("Content-Encoding: gzip\0", 502, ""),
    ] {
        for way in ways.proxied() {
            let mut caller = Raw::open(way, GET).await;
            let fields = format!("A: 1\r\n{line}\r\nz: 2\r\nContent-Length: 2");
            app.answer(&format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\nok")).await;

            let answer = caller.message().await;
            assert_eq!((answer.status(), answer.header("cache-control")), (status, caching));
            let kept = "HTTP/1.1 200 OK\r\nA: 1\r\nz: 2\r\nContent-Length: 2\r\n";
            assert_eq!(answer.head.starts_with(kept) && answer.body == "ok", status == 200);
        }
    }
}
