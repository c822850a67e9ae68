//! Callers that are slow, many or malicious. Each meets a limit, and the others are still served.

mod content;
mod http2;

use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Origin, Raw, RawServer, Sidecar, eventually, reply};

const GET: &str = "GET / HTTP/1.1\r\nHost: app\r\n\r\n";
const MEGABYTE: u64 = 1 << 20;

async fn impatient(app: impl std::fmt::Display, patience: &str) -> Sidecar {
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}' }}");
    Sidecar::start(&format!("inbound: {{ ports: [{port}], patience: {{ {patience} }} }}")).await
}

async fn with_few_files(files: u32, app: &Origin) -> Sidecar {
    let config = format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}");
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("nearside.yaml");
    std::fs::write(&file, Sidecar::complete(&config)).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n "$0" && exec "$1" run -c "$2""#, &files.to_string()]);
    command.arg(crate::support::binary()).arg(file);
    Sidecar::spawn(command, directory).await
}

/// False for a reset too.
async fn is_served(sidecar: &Sidecar) -> bool {
    let status_line = async {
        let (mut socket, mut line) = (TcpStream::connect(sidecar.inbound()).await?, [0; 12]);
        socket.write_all(GET.as_bytes()).await?;
        socket.read_exact(&mut line).await.map(|_| line)
    };
    status_line.await.is_ok_and(|line| line.ends_with(b"200"))
}

async fn memory(sidecar: &Sidecar) -> u64 {
    sidecar.metric("process_resident_memory_bytes", &[]).await
}

#[tokio::test]
async fn slow_headers_get_408_that_names_the_limit() {
    let app = Origin::counting(&[]).await;
    let sidecar = impatient(&app, "head: 300ms").await;
    for start in ["GET / HTTP/1.1\r\nHo", "P"] {
        let refusal = Raw::open(sidecar.inbound(), start).await.message().await;
        assert!(refusal.status() == 408 && refusal.body.contains("within 300ms"), "{refusal:?}");
    }
    assert_eq!(app.calls(), 0);
}

#[tokio::test]
async fn a_body_that_stalls_gets_408_and_the_app_sees_it_cut() {
    let mut app = RawServer::new().await;
    let sidecar = impatient(&app, "body: 1s").await;
    for start in ["Content-Length: 9\r\n\r\na", "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n"] {
        let request = format!("POST / HTTP/1.1\r\nHost: app\r\n{start}");
        let mut caller = Raw::open(sidecar.inbound(), request).await;
        let mut served = app.accept().await;
        served.head().await;

        let refusal = caller.message().await;
        assert_eq!((refusal.status(), refusal.header("connection")), (408, "close"));
        assert!(refusal.body.contains("waiting for 1s"), "{refusal:?}");
        assert!(!served.rest().await.unwrap_or_default().ends_with("0\r\n\r\n"));
    }
    assert_eq!(sidecar.metric("nearside_requests_total", &["code=\"408\""]).await, 2);
}

#[tokio::test]
async fn a_slow_app_is_not_held_against_a_caller_that_waits_for_it() {
    let mut app = RawServer::new().await;
    let sidecar = impatient(&app, "body: 1s").await;
    let head = "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 1\r\n";
    let mut asking =
        Raw::open(sidecar.inbound(), format!("{head}Expect: 100-continue\r\n\r\n")).await;
    let mut asked = app.accept().await;
    let mut done = Raw::open(sidecar.inbound(), format!("{head}\r\na")).await;
    let mut working = app.accept().await;
    // This one's refusal shows that the time has passed for all three.
    let mut stalled = Raw::open(sidecar.inbound(), format!("{head}\r\n")).await;
    assert_eq!(stalled.message().await.status(), 408);

    for (served, caller) in [(&mut asked, &mut asking), (&mut working, &mut done)] {
        served.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!(caller.message().await.status(), 204);
    }
}

#[tokio::test]
async fn a_caller_that_never_reads_is_let_go_and_never_sees_a_whole_answer() {
    let mut app = RawServer::new().await;
    let sidecar = impatient(&app, "reader: 1s").await;
    let body = "a".repeat(12 << 20);
    let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let upgrade = "GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: b\r\n\r\n";
    let switched = "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: b\r\n\r\n";
    let rpc = "POST / HTTP/1.1\r\nHost: a\r\nContent-Type: application/connect+proto\r\n\r\n";
    // These two are exempt, though an earlier answer on their connections was not.
    let mut exempt = Vec::new();
    for (request, before) in [(upgrade, switched), (rpc, "")] {
        let mut caller = Raw::open(sidecar.inbound(), GET).await;
        tokio::join!(app.answer(&answer), caller.message());
        caller.send(request).await;
        let (mut served, answer) = (app.accept().await, format!("{before}{answer}"));
        served.head().await;
        exempt.push((caller, tokio::spawn(async move { served.send(answer).await })));
    }

    let mut caller = Raw::open(sidecar.inbound(), GET).await;
    let mut served = app.accept().await;
    served.head().await;
    served.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    let (chunk, mut sent) = (format!("100000\r\n{}\r\n", "a".repeat(0x10_0000)), 0);
    while served.try_send(&chunk).await.is_ok() {
        sent += 1;
        assert!(sent < 64, "the sidecar takes what the caller does not");
    }
    assert!(caller.rest().await.is_err());
    exempt[0].0.head().await;
    for (caller, _) in &mut exempt {
        assert_eq!(caller.message().await.body.len(), body.len());
    }
}

#[tokio::test]
#[ignore = "needs a limit of 16,000 open files"]
async fn ten_thousand_idle_connections_take_little_memory_and_hold_nobody_up() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let (address, before, mut idle) = (sidecar.inbound(), memory(&sidecar).await, Vec::new());
    for _ in 0..10 {
        idle.extend((0..1000).map(|_| std::net::TcpStream::connect(address).unwrap()));
        assert_eq!(sidecar.get("/").await.status, 200);
    }
    let growth = memory(&sidecar).await - before;
    assert!(growth < 16 * 1024 * 10_000, "{growth} bytes");
    drop(idle);
    sidecar.await_metric("nearside_connections_open", &[], 0).await;
}

#[tokio::test]
async fn short_of_files_it_refuses_newcomers_and_finishes_what_it_has() {
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let sidecar = with_few_files(128, &app).await;
    let mut busy = Vec::new();
    let refusal = loop {
        let mut caller = Raw::open(sidecar.inbound(), GET).await;
        tokio::select! {
            refusal = caller.message() => break refusal,
            () = app.await_calls(busy.len() + 1) => busy.push(caller),
        }
    };
    assert!((30..48).contains(&busy.len()), "{} were let in", busy.len());
    assert_eq!((refusal.status(), refusal.header("retry-after")), (503, "1"));
    assert!(refusal.header("proxy-status").ends_with("connection_limit_reached"));
    assert_eq!(sidecar.admin("/healthz").await.status, 200);
    gate.open();
    for caller in &mut busy {
        assert_eq!(caller.message().await.status(), 200);
    }
}

#[tokio::test]
async fn short_of_files_the_longest_silent_connections_make_way() {
    let app = Origin::counting(&[]).await;
    let sidecar = with_few_files(128, &app).await;
    let mut idle = Vec::new();
    for _ in 0..64 {
        idle.push(Raw::connect(sidecar.inbound()).await);
    }
    // Newcomers stay, so that they fill whatever descriptor the sidecar frees meanwhile.
    let mut more = crate::support::all([sidecar.inbound(); 32].map(TcpStream::connect)).await;
    eventually("the end of the oldest", async || {
        more.push(TcpStream::connect(sidecar.inbound()).await);
        let end = tokio::time::timeout(std::time::Duration::from_millis(100), idle[0].rest()).await;
        end.is_ok_and(|rest| rest.unwrap().is_empty())
    })
    .await;
    eventually("room", async || is_served(&sidecar).await).await;
    idle[60].send(GET).await;
    assert_eq!(idle[60].message().await.status(), 200);
}

#[tokio::test]
async fn a_flood_of_connections_never_takes_the_files_that_open_ones_need() {
    let app = Origin::counting(&[]).await;
    let sidecar = with_few_files(128, &app).await;
    // Not silent, and with no connection to the app yet.
    let mut early = Raw::open(sidecar.inbound(), "GET / HTTP/1.1\r\n").await;
    let mut flood = Vec::new();
    // A connection that is accepted before its first byte may be closed as idle, and is then not
    // counted as refused. So the flood goes on until enough are.
    eventually("refusals, and an admin port that answers", async || {
        for _ in 0..if flood.is_empty() { 300 } else { 5 } {
            let Ok(mut socket) = TcpStream::connect(sidecar.inbound()).await else { continue };
            let _ = socket.write_all(b"GET / HTT").await;
            flood.push(socket);
        }
        sidecar.metric("nearside_errors_total", &["connection_limit"]).await > 100
    })
    .await;
    early.send("Host: app\r\n\r\n").await;
    assert_eq!(early.message().await.status(), 200);
    assert!(sidecar.logged("cannot accept").is_empty(), "the flood reached the pod's own files");

    drop(flood);
    eventually("recovery", async || is_served(&sidecar).await).await;
}
