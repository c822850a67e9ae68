//! Endpoints from DNS.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::net::UdpSocket;

use super::calling;
use crate::support::{Origin, Sidecar, eventually, reply};

/// Serves `users.prod.test` with a TTL of a second, at 127.0.0.N for each N. With none, it fails.
/// `users.later.test` is always at 127.0.0.1.
async fn name_server(hosts: Arc<Mutex<Vec<u8>>>) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((_, asker)) = socket.recv_from(&mut query).await {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let is_known =
                query[12..end].eq_ignore_ascii_case(b"\x05users\x04prod\x04test\0\0\x01\0\x01");
            let is_later =
                query[12..end].eq_ignore_ascii_case(b"\x05users\x05later\x04test\0\0\x01\0\x01");
            let hosts =
                if is_known { hosts.lock().unwrap().clone() } else { vec![1; is_later.into()] };
            let code = if !is_known && !is_later {
                3
            } else if hosts.is_empty() {
                2
            } else {
                0
            };
            let head = [
                query[0],
                query[1],
                0x81,
                0x80 | code,
                0,
                1,
                0,
                hosts.len().try_into().unwrap(),
                0,
                0,
                0,
                0,
            ];
            let records = hosts
                .iter()
                .flat_map(|&host| [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 127, 0, 0, host]);
            let answer: Vec<_> =
                head.into_iter().chain(query[12..end].iter().copied()).chain(records).collect();
            socket.send_to(&answer, asker).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn a_headless_name_is_found_by_search_followed_by_its_ttl_and_kept_when_lookups_fail() {
    let first = Origin::new(|_| async { reply(200, &[], "1") }).await;
    let (port, second) =
        (first.address.port(), Origin::new(|_| async { reply(200, &[], "2") }).await);
    let _at_another_address = Sidecar::start(&format!(
        "inbound: {{ ports: [{{ listen: '127.0.0.2:{port}', app: '{second}' }}] }}"
    ))
    .await;
    let hosts = Arc::new(Mutex::new(vec![1]));
    let dns = format!(
        "dns: {{ servers: '{}', search: [other.test, prod.test, later.test] }}\n",
        name_server(Arc::clone(&hosts)).await
    );
    let api = Sidecar::start(&(calling(&[&format!("users:{port}")], "warm_up: 0s") + &dns)).await;
    let answering = async || {
        let answers = crate::support::all(vec![api.call("/"); 16]).await;
        answers
            .iter()
            .map(crate::support::Answer::text)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect::<String>()
    };
    assert_eq!(answering().await, "1");

    for (now, expected) in [(vec![1, 2], "12"), (vec![2], "2")] {
        *hosts.lock().unwrap() = now;
        eventually(expected, async || answering().await == expected).await;
    }
    api.await_metric("nearside_upstream_endpoints", &[], 1).await;
    hosts.lock().unwrap().clear();
    api.await_log("a lookup failed").await;
    api.reload(&(calling(&[&format!("users:{port}")], "warm_up: 1s") + &dns)).await;
    assert_eq!(answering().await, "2");

    let lost = Sidecar::start(&(calling(&[&"nobody:80"], "") + &dns)).await;
    assert_eq!(lost.call("/").await.header("proxy-status"), "nearside; error=dns_error");
}
