//! Upgrades, CONNECT, TCP ports, and apps that are not on IPv4.

use bytes::Bytes;
use http::Request;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;

use crate::support::{Call, DeadPort, H2Client, Raw, RawServer, Sidecar, Ways};
use crate::support::{in_time, read_to_end};

const UPGRADE: &str = "GET /chat HTTP/1.1\r\nHost: app\r\nConnection: keep-alive, Upgrade\r\n\
                       Upgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n";
const SWITCHING: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\
                         Connection: Upgrade\r\nDate: Thu, 01 Jan 2026 00:00:00 GMT\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

async fn tcp_port_to(app: impl std::fmt::Display) -> Sidecar {
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}', protocol: tcp }}");
    Sidecar::start(&format!("inbound: {{ ports: [{port}] }}")).await
}

/// Much goes one way, and after a half-close much comes back.
async fn assert_joined(mut first: Raw, mut second: Raw) {
    let much = "0123456789".repeat(200_000);
    let pass = async |from: &mut Raw, to: &mut Raw| {
        let send = async {
            from.send(&much).await;
            from.half_close().await;
        };
        assert!(tokio::join!(send, to.rest()).1.unwrap() == much);
    };
    pass(&mut first, &mut second).await;
    pass(&mut second, &mut first).await;
}

#[tokio::test]
async fn an_upgrade_joins_both_ends_and_loses_no_byte_that_came_with_the_handshake() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, format!("{UPGRADE}\r\nearly\n")).await;
        let mut served = app.accept().await;
        assert_eq!(served.head().await.head, UPGRADE);
        served.send(format!("{SWITCHING}\r\nwelcome\n")).await;
        assert_eq!(caller.head().await.head, SWITCHING);
        assert_eq!(caller.line().await, "welcome\n");
        assert_eq!(served.line().await, "early\n");
        assert_joined(caller, served).await;
    }
}

#[tokio::test]
async fn after_a_declined_upgrade_the_connection_is_still_http() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, format!("{UPGRADE}\r\n")).await;
        app.answer("HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").await;
        assert_eq!(caller.message().await.status(), 403);
        caller.send("not HTTP\r\n\r\n").await;
        assert_eq!(caller.message().await.status(), 400);
    }
}

#[tokio::test]
async fn an_offer_to_upgrade_to_http_2_is_dropped() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let plain = "GET / HTTP/1.1\r\nHost: app\r\n";
    let offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n";
    for way in ways.proxied() {
        let mut caller = Raw::open(way, format!("{plain}{offer}\r\n")).await;
        assert_eq!(app.answer(OK).await.head, plain);
        assert_eq!(caller.message().await.body, "ok");
    }
}

#[tokio::test]
async fn connect_opens_a_tunnel_to_a_service_or_an_address() {
    let mut db = RawServer::new().await;
    let sidecar = Sidecar::start(&format!(
        "outbound: {{ listen: '127.0.0.1:0' }}\n\
         services: {{ db: {{ hosts: [localhost], endpoints: ['{db}'] }} }}"
    ))
    .await;
    let unused = DeadPort::new();
    for target in [format!("localhost:{}", unused.address.port()), db.to_string()] {
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\nearly\n");
        let mut caller = Raw::open(sidecar.outbound(), request).await;
        let head = caller.head().await;
        assert_eq!((head.status(), head.header("content-length")), (200, ""));
        let mut served = db.accept().await;
        assert_eq!(served.line().await, "early\n");
        assert_joined(served, caller).await;
    }
}

#[tokio::test]
async fn connect_works_in_http_1_0() {
    let mut db = RawServer::new().await;
    let ways = Ways::to(&db).await;
    let mut caller = Raw::open(ways.near.outbound(), "CONNECT app:443 HTTP/1.0\r\n\r\n").await;
    assert_eq!(caller.head().await.status(), 200);
    assert_joined(caller, db.accept().await).await;
}

#[tokio::test]
async fn connect_works_in_http_2() {
    let mut db = RawServer::new().await;
    let ways = Ways::to(&db).await;
    let caller = H2Client::connect(ways.near.outbound()).await;
    let request = Request::connect("app:443").body(()).unwrap();
    let (response, mut upload) = caller.start(request, false).await;
    let mut response = in_time("response", response).await.unwrap();
    upload.send_data(Bytes::from("ping"), true).unwrap();

    let mut served = db.accept().await;
    assert_eq!(served.rest().await.unwrap(), "ping");
    served.send("pong").await;
    drop(served);
    assert_eq!(read_to_end(response.body_mut()).await.unwrap(), "pong");
}

#[tokio::test]
async fn connect_to_a_dead_port_gives_502_and_what_was_sent_for_the_tunnel_is_not_served() {
    let dead = DeadPort::new();
    let ways = Ways::to(dead.address).await;
    let request = "CONNECT app:443 HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nHost: app\r\n\r\n";
    let mut caller = Raw::open(ways.near.outbound(), request).await;
    caller.half_close().await;
    let answer = caller.message().await;
    assert_eq!(answer.status(), 502);
    assert_eq!(answer.header("proxy-status"), "nearside; error=connection_refused");
    assert_eq!(caller.rest().await.unwrap(), "");
}

#[tokio::test]
async fn on_a_tcp_port_a_server_that_speaks_first_is_heard() {
    let mut app = RawServer::new().await;
    let sidecar = tcp_port_to(&app).await;
    let mut caller = Raw::connect(sidecar.inbound()).await;
    let mut served = app.accept().await;
    served.send("220 ready\r\n").await;
    assert_eq!(caller.line().await, "220 ready\r\n");
}

#[tokio::test]
async fn on_a_tcp_port_a_caller_that_half_closes_gets_the_whole_answer() {
    let mut app = RawServer::new().await;
    let sidecar = tcp_port_to(&app).await;
    assert_joined(Raw::connect(sidecar.inbound()).await, app.accept().await).await;
}

#[tokio::test]
async fn on_a_tcp_port_a_reset_stays_a_reset() {
    let mut app = RawServer::new().await;
    let sidecar = tcp_port_to(&app).await;
    let mut caller = Raw::open(sidecar.inbound(), "hello\n").await;
    let mut served = app.accept().await;
    served.line().await;
    served.reset();
    assert!(caller.rest().await.is_err());
}

#[tokio::test]
async fn a_tcp_port_whose_app_is_dead_resets_its_callers() {
    let app = DeadPort::new();
    let sidecar = tcp_port_to(app.address).await;
    let read = async {
        let mut socket = BufReader::new(tokio::net::TcpStream::connect(sidecar.inbound()).await?);
        socket.fill_buf().await.map(<[u8]>::len)
    };
    let error = in_time("reset", read).await.unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn an_app_may_listen_on_a_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("app.sock");
    let app = format!("unix:{}", path.display());
    let (http, tcp) = (Sidecar::in_front_of(&app, "").await, tcp_port_to(&app).await);
    assert_eq!(http.get("/").status().await, 502);

    let listener = UnixListener::bind(path).unwrap();
    for sidecar in [http, tcp] {
        let serve = async {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            let mut line = String::new();
            socket.read_line(&mut line).await.unwrap();
            socket.write_all(OK.as_bytes()).await.unwrap();
            (line, socket)
        };
        let (text, (line, _socket)) =
            tokio::join!(sidecar.get("/x").text(), in_time("call", serve));
        assert_eq!((&*line, &*text), ("GET /x HTTP/1.1\r\n", "ok"));
    }
}

#[tokio::test]
#[ignore = "needs IPv6 on loopback"]
async fn listeners_apps_and_hosts_may_be_ipv6() {
    let mut app = RawServer::at("[::1]:0").await;
    let sidecar = Sidecar::start(&format!(
        "inbound: {{ ports: [{{ listen: '[::1]:0', app: '{app}' }}] }}\n\
         outbound: {{ listen: '[::1]:0' }}"
    ))
    .await;
    let proxied = |to| Call::to(sidecar.outbound(), &format!("http://{to}/"));
    for call in [sidecar.get("/"), proxied(app.address)] {
        assert_eq!(tokio::join!(call.text(), app.answer(OK)).0, "ok");
    }
    assert_eq!(proxied(sidecar.inbound()).status().await, 403);
}

#[tokio::test]
async fn a_switch_to_a_protocol_that_was_not_offered_opens_no_tunnel() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let head = "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut caller = Raw::open(sidecar.inbound(), head).await;
    app.answer("HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n").await;
    assert_eq!(caller.head().await.status(), 502);
}
