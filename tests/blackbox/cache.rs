//! The near cache: who shares an answer, and how many fetches that takes.

mod coalescing;
mod invalidation;
mod sharing;
mod standard;
mod versions;

use crate::support::{Origin, Sidecar, eventually, reply};

const MINUTE: &str = "cache: { ttl: 1m }";

#[tokio::test]
async fn a_repeated_call_is_answered_from_the_cache_and_says_so() {
    let users = Origin::counting(&[("x-a", "1"), ("x-a", "2"), ("age", "7")]).await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;

    let (first, second) = (sidecar.call("/a").await, sidecar.call("/a").await);

    assert_eq!(first.header("cache-status"), "nearside; fwd=miss; stored");
    assert_eq!(second.header("cache-status"), "nearside; hit");
    assert_eq!((second.text(), second.header("x-a")), ("1".into(), "1, 2".into()));
    assert!(second.header("age").parse::<u32>().unwrap() >= 7);
    assert_eq!(sidecar.metric("nearside_cache_requests_total", &["\"hit\""]).await, 1);
    assert_eq!(sidecar.metric("nearside_cache_requests_total", &["\"miss\""]).await, 1);
}

#[tokio::test]
async fn a_ttl_of_milliseconds_runs_out() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 20ms }").await;

    // On a busy machine any one pair of calls may be more than 20 ms apart.
    eventually("a hit", async || {
        sidecar.call("/a").await;
        sidecar.call("/a").await.header("cache-status") == "nearside; hit"
    })
    .await;
    let fetches = users.calls();
    eventually("two more fetches", async || {
        sidecar.call("/a").await;
        users.calls() >= fetches + 2
    })
    .await;
}

#[tokio::test]
async fn the_path_and_query_count_as_they_were_sent() {
    let users = Origin::new(|seen| async move { reply(200, &[], seen.target) }).await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;
    let targets = ["/a/b", "/a%2Fb", "/a%2fb", "/a//b", "/a/b?x=1&y=2", "/a/b?y=2&x=1"];

    for target in targets.iter().chain(&targets) {
        assert_eq!(sidecar.call(target).text().await, *target);
    }
    assert_eq!(users.calls(), targets.len());
}

#[tokio::test]
async fn errors_are_not_stored() {
    let users =
        Origin::new(|seen| async move { reply(seen.target[1..].parse().unwrap(), &[], "") });
    let users = users.await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;
    let statuses = [302, 401, 403, 404, 429, 500, 503];

    for status in statuses.iter().chain(&statuses) {
        assert_eq!(sidecar.call(&format!("/{status}")).status().await, *status);
    }
    assert_eq!(users.calls(), 2 * statuses.len());
}

#[tokio::test]
async fn a_write_makes_every_caller_read_its_path_again() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;
    assert_eq!(sidecar.call("/a?x").bearer("ann").text().await, "1");

    sidecar.call("/a").method("PUT").bearer("bob").body("new").await;

    assert_eq!(sidecar.call("/a?x").bearer("ann").text().await, "3");
}

#[tokio::test]
async fn a_caller_can_ask_for_a_new_answer() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;
    sidecar.call("/a").await;

    assert_eq!(sidecar.call("/a").header("cache-control", "no-cache").text().await, "2");
    assert_eq!(sidecar.call("/a").text().await, "2");
}

#[tokio::test]
async fn a_conditional_miss_fills_the_cache_and_its_304_reaches_nobody_else() {
    let users = Origin::new(|seen| async move {
        let is_current = seen.header("if-none-match") == "\"v1\"";
        reply(if is_current { 304 } else { 200 }, &[("etag", "\"v1\"")], "whole")
    });
    let users = users.await;
    let sidecar = Sidecar::calling(&users, MINUTE).await;

    assert_eq!(sidecar.call("/a").header("if-none-match", "\"v1\"").status().await, 304);
    assert_eq!(sidecar.call("/a").text().await, "whole");
    assert_eq!(users.calls(), 1);
}

#[tokio::test]
async fn the_store_stays_within_its_size() {
    let users = Origin::new(|_| async { reply(200, &[], vec![b'x'; 10_000]) }).await;
    let config = Sidecar::calling_config(&users, MINUTE) + "cache: { max_size: 100KiB }";
    let sidecar = Sidecar::start(&config).await;

    for number in 0..100 {
        sidecar.call(&format!("/{number}")).await;
    }

    eventually("a full store", async || sidecar.metric("nearside_cache_entries", &[]).await > 5)
        .await;
    assert!(sidecar.metric("nearside_cache_size_bytes", &[]).await <= 100 << 10);
    assert!(sidecar.metric("nearside_cache_entries", &[]).await <= 10);
}

#[tokio::test]
async fn an_answer_over_max_entry_passes_whole_and_is_not_stored() {
    let users = Origin::new(|_| async { reply(200, &[], vec![b'x'; 2000]) }).await;
    let config = Sidecar::calling_config(&users, MINUTE) + "cache: { max_entry: 1KiB }";
    let sidecar = Sidecar::start(&config).await;

    for _ in 0..2 {
        assert_eq!(sidecar.call("/a").await.body.len(), 2000);
    }
    assert_eq!(users.calls(), 2);
}

#[tokio::test]
async fn a_hit_spells_header_names_as_the_origin_did() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let _ = socket.read(&mut [0; 1024]).await.unwrap();
        let answer = b"HTTP/1.1 200 OK\r\nETag: \"1\"\r\nx-lower: 1\r\nContent-Length: 0\r\n\r\n";
        socket.write_all(answer).await.unwrap();
    });
    let sidecar = Sidecar::calling(&address, MINUTE).await;
    sidecar.call("/a").await;

    let mut caller = tokio::net::TcpStream::connect(sidecar.outbound()).await.unwrap();
    caller.write_all(b"GET /a HTTP/1.1\r\nHost: users\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    caller.read_to_string(&mut answer).await.unwrap();

    assert!(answer.contains("\r\nETag: \"1\"\r\nx-lower: 1\r\n"), "{answer}");
    assert!(answer.contains("nearside; hit"), "{answer}");
}
