//! What the budget for buffers and the container's limit make the sidecar do. `benches/pressure`
//! measures the memory itself.

use std::fmt::Display;

use bytes::Bytes;

use crate::support::{
    Cgroup, H2Client, H2Server, Origin, Raw, Sidecar, eventually, noise, read_to_end, reply,
};

const HELD: &str = "nearside_buffer_bytes";
const SKIPS: &str = "nearside_buffer_skips_total";
const GET: &str = "GET /8000000 HTTP/1.1\r\nHost: users\r\n\r\n";

/// Answers `/N` with N bytes.
async fn files() -> Origin {
    let all = Bytes::from(noise(8_000_000));
    Origin::new(move |seen| {
        let size: usize = seen.target[1..].split('?').next().unwrap().parse().unwrap();
        std::future::ready(reply(200, &[], all.slice(..size)))
    })
    .await
}

async fn paused_readers(count: usize, to: std::net::SocketAddr) -> Vec<Raw> {
    let mut readers = Vec::new();
    for _ in 0..count {
        let mut reader = Raw::open(to, GET).await;
        assert_eq!(reader.head().await.status(), 200);
        readers.push(reader);
    }
    readers
}

#[tokio::test]
async fn with_the_budget_filling_a_large_answer_passes_unstored_and_a_small_one_is_still_stored() {
    let app = files().await;
    let route = "share: everyone, cache: { ttl: 1h }";
    let config = Sidecar::calling_config(&app, route) + "buffers: { max_size: 1MiB }";
    let sidecar = Sidecar::start(&config).await;
    assert_eq!(sidecar.metric("nearside_buffer_max_bytes", &[]).await, 1 << 20);
    let readers = paused_readers(50, sidecar.outbound()).await;
    eventually("full budget", async || sidecar.metric(HELD, &[]).await > 600_000).await;
    assert!(sidecar.metric(HELD, &[]).await < 2 << 20);

    let second_answer = async |size: usize| {
        assert!(sidecar.call(&format!("/{size}")).await.body == noise(size));
        sidecar.call(&format!("/{size}")).await.header("cache-status")
    };
    assert_eq!(second_answer(500_000).await, "nearside; fwd=miss; detail=evicted");
    assert_eq!(second_answer(1000).await, "nearside; hit");
    sidecar.await_metric(SKIPS, &["work=\"store\""], 2).await;

    drop(readers);
    sidecar.await_metric(HELD, &[], 0).await;
    assert_eq!(second_answer(500_000).await, "nearside; hit");
}

#[tokio::test]
async fn a_stored_answer_counts_once_while_slow_readers_hold_it() {
    let app = files().await;
    let route = "share: everyone, cache: { ttl: 1h }";
    let config = Sidecar::calling_config(&app, route) + "cache: { max_entry: 8MiB }";
    let sidecar = Sidecar::start(&config).await;
    sidecar.call("/8000000").await;
    let readers = paused_readers(3, sidecar.outbound()).await;
    let is_one_answer = async || (8_000_000..8_001_000).contains(&sidecar.metric(HELD, &[]).await);
    eventually("one answer's size", is_one_answer).await;
    drop(readers);
    sidecar.await_metric(HELD, &[], 0).await;
}

#[tokio::test]
async fn a_tunnel_that_was_busy_holds_nothing_once_it_is_idle() {
    let app = files().await;
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}', protocol: tcp }}");
    let sidecar = Sidecar::start(&format!("inbound: {{ ports: [{port}] }}")).await;
    let mut readers = paused_readers(1, sidecar.inbound()).await;
    eventually("held bytes", async || sidecar.metric(HELD, &[]).await > 0).await;
    readers[0].take(8_000_000).await;
    sidecar.await_metric(HELD, &[], 0).await;
}

async fn sidecar_in(cgroup: &Cgroup, app: impl Display) -> Sidecar {
    let config = format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}");
    Sidecar::start_with(&config, |command, _| cgroup.confine(command)).await
}

#[tokio::test]
#[ignore = "needs root, for a cgroup"]
async fn near_the_containers_limit_new_requests_get_503_and_the_rest_go_on() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let (app, cgroup) = (files().await, Cgroup::limited_to(64 << 20));
    let sidecar = sidecar_in(&cgroup, &app).await;
    assert_eq!(sidecar.metric("nearside_memory_limit_bytes", &[]).await, 64 << 20);

    let mut readers = Vec::new();
    let refusal = loop {
        let mut reader = Raw::open(sidecar.inbound(), GET).await;
        match reader.head().await {
            head if head.status() == 200 && readers.len() < 900 => readers.push(reader),
            head => break head,
        }
    };
    assert_eq!((refusal.status(), refusal.header("retry-after")), (503, "1"));
    assert_eq!(sidecar.admin("/healthz").status().await, 200);
    assert!(sidecar.metric("nearside_memory_refusals_total", &[]).await > 0);
    readers[0].take(8_000_000).await;

    drop(readers);
    eventually("recovery", async || sidecar.get("/1").status().await == 200).await;
}

#[tokio::test]
#[ignore = "needs root, for a cgroup"]
async fn streams_that_were_let_in_empty_cannot_fill_the_container_and_end_whole_once_read() {
    let (mut app, cgroup) = (H2Server::new().await, Cgroup::limited_to(64 << 20));
    let sidecar = sidecar_in(&cgroup, &app).await;
    let mut streams = Vec::new();
    for _ in 0..10 {
        let client = H2Client::connect(sidecar.inbound()).await;
        for _ in 0..100 {
            let call = http::Request::post("http://app/files.Files/Watch")
                .header("content-type", "application/grpc");
            let (answer, _) = client.start(call.body(()).unwrap(), true).await;
            let sender = app.accept().await.1.send_response(http::Response::new(()), false);
            streams.push((answer.await.unwrap().into_body(), sender.unwrap()));
        }
    }
    let body = Bytes::from("x".repeat(400_000));
    for (_, sender) in &mut streams {
        sender.send_data(body.clone(), true).unwrap();
    }
    sidecar.await_log("the container's memory limit is near, so new requests get 503").await;
    assert_eq!(sidecar.admin("/healthz").status().await, 200);

    let sizes =
        streams.iter_mut().map(async |(answer, _)| read_to_end(answer).await.unwrap().len());
    assert_eq!(futures_util::future::join_all(sizes).await, [body.len(); 1000]);
}
