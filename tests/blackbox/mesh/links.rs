//! HTTP/1 between sidecars on one connection. `Ways` sends the tests of HTTP/1 itself over a link too.

use std::time::Duration;

use rustix::process::Signal;
use tokio::net::{TcpListener, TcpStream};

use super::{API, USERS, calling, meshed, serving, tls};
use crate::support::{Authority, Origin, Raw, RawServer, Sidecar, all, reply};

const ACCEPTED: &str = "nearside_connections_accepted_total";
const GET: &str = "GET / HTTP/1.1\r\nHost: users\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

async fn api_with_one_worker(authority: &Authority, users: &impl std::fmt::Display) -> Sidecar {
    let config = calling(&[users], &format!("identity: '{USERS}'")) + &tls("strict");
    meshed(authority, API, &(config + "workers: 1")).await
}

/// Has that many requests in flight at once, and answers each with its own path.
async fn at_once(count: usize, api: &Sidecar, app: &mut RawServer) {
    let calls = all((0..count).map(|n| api.call(&format!("/{n}")).text()).collect::<Vec<_>>());
    let answers = async {
        let mut waiting = Vec::new();
        for _ in 0..count {
            let mut served = app.accept().await;
            waiting.push((served.head().await, served));
        }
        for (request, mut served) in waiting {
            let path = request.first_line().split(' ').nth(1).unwrap();
            let length = path.len();
            served.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{path}")).await;
        }
    };
    let expected: Vec<_> = (0..count).map(|n| format!("/{n}")).collect();
    assert_eq!(tokio::join!(calls, answers).0, expected);
}

#[tokio::test]
async fn requests_in_flight_share_one_connection_beside_an_answer_that_nobody_reads() {
    let (authority, mut app) = (Authority::new("mesh"), RawServer::new().await);
    let users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let api = api_with_one_worker(&authority, &users.inbound()).await;
    let _unread = Raw::open(api.outbound(), GET).await;
    let mut served = app.accept().await;
    served.send("HTTP/1.1 200 OK\r\n\r\n").await;
    let piece = vec![0; 1 << 20];
    while tokio::time::timeout(Duration::from_millis(300), served.send(&piece)).await.is_ok() {}

    at_once(40, &api, &mut app).await;
    assert_eq!(users.metric(ACCEPTED, &[]).await, 1);
}

#[tokio::test]
async fn behind_a_load_balancer_each_request_in_flight_has_a_connection_to_be_spread() {
    let (authority, mut app) = (Authority::new("mesh"), RawServer::new().await);
    let users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let (balancer, behind) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), users.inbound());
    let api = api_with_one_worker(&authority, &balancer.local_addr().unwrap()).await;
    tokio::spawn(async move {
        while let Ok((mut near, _)) = balancer.accept().await {
            let mut far = TcpStream::connect(behind).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    for _ in 0..2 {
        at_once(5, &api, &mut app).await;
    }
    assert_eq!(users.metric(ACCEPTED, &[]).await, 5);
}

#[tokio::test]
async fn posts_that_are_seconds_apart_need_one_handshake() {
    let authority = Authority::new("mesh");
    let app = Origin::new(|seen| async { reply(200, &[], seen.body) }).await;
    let users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let api = api_with_one_worker(&authority, &users.inbound()).await;
    for pause in [0, 900, 2500] {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        assert_eq!(api.call("/").method("POST").body("pay").text().await, "pay");
    }
    assert_eq!(users.metric(ACCEPTED, &[]).await, 1);
}

#[tokio::test]
async fn a_drain_finishes_what_is_on_a_link_and_does_not_wait_for_the_link() {
    let (authority, mut app) = (Authority::new("mesh"), RawServer::new().await);
    let mut users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let api = api_with_one_worker(&authority, &users.inbound()).await;
    at_once(3, &api, &mut app).await;
    let mut caller = Raw::open(api.outbound(), GET).await;
    let mut served = app.accept().await;
    served.head().await;
    users.signal(Signal::TERM);
    users.await_metric("nearside_draining", &[], 1).await;
    served.send(OK).await;

    assert_eq!(caller.message().await.body, "ok");
    assert!(users.exit().await.success() && users.logged("drain timed out").is_empty());
    let refused = api.call("/").await;
    assert_eq!(refused.header("proxy-status"), "nearside; error=connection_refused");
}
