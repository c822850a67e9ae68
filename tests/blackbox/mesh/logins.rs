//! Apps that bind a login to the connection that it came on, as NTLM and Negotiate do.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;

use super::{USERS, api_for, calling, meshed, serving};
use crate::support::{Authority, Call, Connection, Sidecar, Ways, all, eventually, reply};

/// Answers with the name that last logged in on the request's connection, or with 401.
struct App {
    address: SocketAddr,
    open_logins: Arc<AtomicUsize>,
}

impl App {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let app = Self { address: listener.local_addr().unwrap(), open_logins: Arc::default() };
        let open_logins = Arc::clone(&app.open_logins);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, Arc::clone(&open_logins)));
            }
        });
        app
    }
}

async fn serve(socket: tokio::net::TcpStream, open_logins: Arc<AtomicUsize>) {
    let user = Arc::new(Mutex::new(None));
    let service = service_fn(|request: http::Request<Incoming>| {
        let mut user = user.lock().unwrap();
        if let Some(login) = request.headers().get("authorization") {
            let name = login.to_str().unwrap().split_once(' ').unwrap().1.to_owned();
            open_logins.fetch_add(user.replace(name).is_none().into(), Ordering::SeqCst);
        }
        let response = user.clone().map_or(reply(401, &[], ""), |name| reply(200, &[], name));
        async { Ok::<_, Infallible>(response) }
    });
    let server = auto::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(TokioIo::new(socket), service).await;
    open_logins.fetch_sub(user.lock().unwrap().is_some().into(), Ordering::SeqCst);
}

/// Ann and Bob log in and keep their connections. Strangers come between their requests.
async fn only_those_who_logged_in_are_served(call: Call, to: SocketAddr, is_http2: bool) {
    let connect =
        async || if is_http2 { Connection::h2(to).await } else { Connection::h1(to).await };
    let mut users = [("ann", "NTLM", connect().await), ("bob", "negotiate", connect().await)];
    for (name, scheme, connection) in &mut users {
        let login = call.clone().header("authorization", &format!("{scheme} {name}"));
        assert_eq!(connection.send(login).await.unwrap().text(), *name);
    }
    for method in ["GET", "GET", "POST", "GET"] {
        for (name, _, connection) in &mut users {
            assert_eq!(connection.send(call.clone().method(method)).await.unwrap().text(), *name);
        }
        for _ in 0..10 {
            assert_eq!(connect().await.send(call.clone()).await.unwrap().status, 401);
        }
    }
}

#[tokio::test]
async fn a_login_serves_its_own_connection_and_no_stranger() {
    let app = App::new().await;
    let ways = Ways::to(app.address).await;
    for way in ways.proxied() {
        for is_http2 in [false, true] {
            let call = Call::to(way, "/me").header("host", "app");
            only_those_who_logged_in_are_served(call, way, is_http2).await;
        }
    }
    let is_closed = async || app.open_logins.load(Ordering::SeqCst) == 0;
    eventually("end of the logged-in connections", is_closed).await;
}

#[tokio::test]
async fn a_login_stays_with_its_endpoint_through_pairs_on_mutual_tls() {
    let (authority, mut providers) = (Authority::new("mesh"), Vec::new());
    for _ in 0..3 {
        let config = serving(&App::new().await.address, "strict", "", "");
        providers.push(meshed(&authority, USERS, &config).await);
    }
    let [a, b, c] = [0, 1, 2].map(|at| providers[at].inbound());
    let api = api_for(&authority, &[&a, &b, &c]).await;

    only_those_who_logged_in_are_served(api.call("/me"), api.outbound(), false).await;
}

#[tokio::test]
async fn a_logged_in_connections_answers_are_neither_cached_nor_batched() {
    let app = App::new().await;
    let shared = "share: everyone, cache: { ttl: 1h }";
    let batched = "share: everyone, batch: { request: 'GET /users?ids={ids}' }";
    for route in [shared, batched, &format!("{shared}, mode: observe")] {
        let routes = format!("routes: [{{ match: 'GET /users/{{id}}', {route} }}]");
        let api = Sidecar::start(&calling(&[&app.address], &routes)).await;

        only_those_who_logged_in_are_served(api.call("/users/me"), api.outbound(), false).await;

        assert_eq!(api.metric("nearside_observed_calls_total", &[]).await, 0);
    }
}

/// The pause is longer than a shared connection may idle before a POST, and than a caller's
/// connection keeps its buffers.
#[tokio::test]
async fn a_login_outlasts_a_pause() {
    let app = App::new().await;
    let ways = Ways::to(app.address).await;
    let callers = ways.proxied().map(|way| async move {
        let (call, mut ann) = (Call::to(way, "/").header("host", "app"), Connection::h1(way).await);
        ann.send(call.clone().header("authorization", "NTLM ann")).await.unwrap();
        tokio::time::sleep(Duration::from_millis(2500)).await;
        ann.send(call.method("POST")).await.unwrap().text()
    });
    assert_eq!(all(callers).await, ["ann"; 4]);
}
