//! Bounds what one request allocates, so that a slide in speed shows without any timing.
//!
//! The sidecar runs in this process, to be counted. Its caller and its app allocate nothing.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::alloc::System;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const REQUESTS: usize = 2000;

#[test]
fn a_request_makes_no_more_allocations_than_it_did() {
    let app = start_app();
    // Each has an address of its own, so that no other test can take its port.
    let [plain, outbound] = [1, 2].map(|last| {
        TcpListener::bind(SocketAddr::from(([127, 64, 71, last], 0))).unwrap().local_addr().unwrap()
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = format!(
        "version: 1
workers: 1
admin: {{ listen: '127.0.0.1:0' }}
caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '{plain}', app: '{app}' }}]
  limits: [{{ name: spent, per: [customer], rate: 1/h, match: /limited }}]
outbound: {{ listen: '{outbound}' }}
services:
  app: {{ endpoints: ['{app}'], routes: [{{ match: /cached, cache: {{ ttl: 1h }} }}] }}"
    );
    std::fs::write(&file, config).unwrap();
    let arguments = ["nearside".into(), "run".into(), "-c".into(), file.path().into()];
    std::thread::spawn(|| nearside::cli::main(arguments));

    let cases = [
        (plain, "/", "200", 10),
        (outbound, "/", "200", 10),
        (outbound, "/cached", "200", 9),
        (plain, "/limited", "429", 8),
    ];
    spend_the_surveys_minute(outbound);
    let counted = cases.map(|(to, path, status, _)| allocations(to, path, status));
    assert!(counted.iter().zip(cases).all(|(count, case)| *count <= case.3), "{counted:?}");
}

/// The first 10,000 calls of a minute are watched for the advice. Each KiB of a body counts as one,
/// so this takes a small part of that minute even on a busy machine.
fn spend_the_surveys_minute(outbound: SocketAddr) {
    let body = "x".repeat(60 << 10) + "!";
    let request =
        format!("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let mut socket = connect(outbound);
    assert!((0..200).all(|_| exchange(&mut socket, &request, "200")));
}

fn connect(to: SocketAddr) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect(to).inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).ok()
    };
    (0..3000).find_map(attempt).unwrap()
}

/// Says whether the answer has this status.
fn exchange(socket: &mut TcpStream, request: &str, status: &str) -> bool {
    socket.write_all(request.as_bytes()).unwrap();
    let (mut answer, mut length) = ([0; 4096], 0);
    while !answer[..length].ends_with(b"}\n") {
        length += socket.read(&mut answer[length..]).ok().filter(|read| *read > 0).unwrap();
    }
    answer[9..12] == *status.as_bytes()
}

/// For each request, rounded down, since the sidecar's own timers allocate now and then.
fn allocations(to: SocketAddr, path: &str, status: &str) -> usize {
    let mut socket = connect(to);
    let request = format!("GET {path} HTTP/1.1\r\nHost: app\r\nX-Customer-Id: acme\r\n\r\n");
    (0..10).for_each(|_| _ = exchange(&mut socket, &request, status));
    let region = Region::new(ALLOCATOR);
    assert!((0..REQUESTS).all(|_| exchange(&mut socket, &request, status)));
    (region.change().allocations + region.change().reallocations) / REQUESTS
}

fn start_app() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = |mut socket: TcpStream| {
        let mut read = [0; 4096];
        while let Ok(length @ 1..) = socket.read(&mut read) {
            if read.starts_with(b"GET") || read[length - 1] == b'!' {
                socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n{}\n").unwrap();
            }
        }
    };
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|socket| drop(std::thread::spawn(move || serve(socket))));
    });
    address
}
