//! With `outbound.connect: inspect`, plain HTTP inside CONNECT is served as calls.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{MINUTE, config};
use crate::support::{Origin, Raw, RawServer, Sidecar, in_time};

const CONNECT: &str = "CONNECT users:80 HTTP/1.1\r\n\r\n";

async fn with(mode: &str, users: &impl std::fmt::Display) -> Sidecar {
    let config = config(users, &format!("{{ match: 'GET /**', share: everyone, {MINUTE} }}"));
    let listen = "listen: '127.0.0.1:0'";
    Sidecar::start(&config.replace(listen, &format!("{listen}, unlisted: deny, connect: {mode}")))
        .await
}

async fn tunnel(sidecar: &Sidecar) -> Raw {
    let mut tunnel = Raw::open(sidecar.outbound(), CONNECT).await;
    assert_eq!(tunnel.head().await.status(), 200);
    tunnel
}

#[tokio::test]
async fn calls_inside_go_where_the_connect_led_and_are_cached_by_their_host() {
    for (mode, calls) in [("inspect", 3), ("tunnel", 5)] {
        let users = Origin::counting(&[]).await;
        let sidecar = with(mode, &users).await;

        for host in ["users", "a.test", "b.test", "users", "a.test"] {
            let mut tunnel = tunnel(&sidecar).await;
            tunnel.send(format!("GET /1 HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
            assert_eq!(tunnel.head().await.status(), 200);
        }

        assert_eq!(users.calls(), calls, "{mode}");
        let mut denied = Raw::open(sidecar.outbound(), CONNECT.replace("users", "deals")).await;
        assert_eq!(denied.head().await.status(), 403);
    }
}

#[tokio::test]
async fn so_are_calls_in_http_2() {
    let users = Origin::counting(&[]).await;
    let sidecar = with("inspect", &users).await;
    let mut socket = TcpStream::connect(sidecar.outbound()).await.unwrap();
    socket.write_all(CONNECT.as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);

    for _ in 0..2 {
        let request = http::Request::get("http://users/1").body(()).unwrap();
        let response = client.send_request(request, true).unwrap().0;
        assert_eq!(in_time("response", response).await.unwrap().status(), 200);
    }

    assert_eq!(users.calls(), 1);
}

#[tokio::test]
async fn what_is_not_http_passes_whoever_speaks_first() {
    const WORDS: &str = "SSH-2.0-peer\r\n";
    for server_is_first in [true, false] {
        let mut server = RawServer::new().await;
        let sidecar = with("inspect", &server).await;
        let mut near = tunnel(&sidecar).await;
        if !server_is_first {
            near.send(WORDS).await;
        }
        let mut far = server.accept().await;
        if server_is_first {
            far.send(WORDS).await;
        }

        let listener = if server_is_first { &mut near } else { &mut far };
        assert_eq!(listener.take(WORDS.len()).await, WORDS);
    }
}
