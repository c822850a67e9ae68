//! What only HTTP/2 lets a caller do.

use std::future::poll_fn;

use bytes::Bytes;
use h2::Reason;
use tokio::io::AsyncReadExt;

use super::{MEGABYTE, impatient, is_served, memory, with_few_files};
use crate::support::{
    H2Client, H2Server, Origin, Raw, Sidecar, eventually, in_time, read_to_end, reply,
};

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
/// `GET http://a/`, in HPACK.
const GET: &[u8] = b"\x82\x86\x84\x01\x01a";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn cancelled_requests(count: u32) -> impl Iterator<Item = Vec<u8>> {
    let cancel = u32::from(Reason::CANCEL).to_be_bytes();
    (0..count).map(|at| 2 * at + 1).flat_map(move |stream| {
        [
            frame(HEADERS, END_STREAM | END_HEADERS, stream, GET),
            frame(RST_STREAM, 0, stream, &cancel),
        ]
    })
}

/// Sends the frames. Gives the reason for which the sidecar ends the connection, or `None` if it answers.
async fn reason_for(sidecar: &Sidecar, frames: impl Iterator<Item = Vec<u8>>) -> Option<Reason> {
    let mut caller = Raw::open(sidecar.inbound(), "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
    caller.send(frame(SETTINGS, 0, 0, b"")).await;
    caller.send(frames.flatten().collect::<Vec<_>>()).await;
    loop {
        let mut head = [0; 9];
        in_time("frame", caller.socket().read_exact(&mut head)).await.unwrap();
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        caller.socket().read_exact(&mut payload).await.unwrap();
        match head[3] {
            GOAWAY => return Some(u32::from_be_bytes(payload[4..8].try_into().unwrap()).into()),
            HEADERS => return None,
            _ => {}
        }
    }
}

#[tokio::test]
async fn callers_that_give_up_together_cost_another_on_their_connection_nothing() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let patient = frame(HEADERS, END_STREAM | END_HEADERS, 201, GET);
    assert_eq!(reason_for(&sidecar, cancelled_requests(100).chain([patient])).await, None);
}

#[tokio::test]
async fn floods_of_resets_and_of_continuations_end_their_connection() {
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let before = memory(&sidecar).await;

    assert_eq!(
        reason_for(&sidecar, cancelled_requests(100_000)).await,
        Some(Reason::ENHANCE_YOUR_CALM)
    );
    assert!(app.calls() < 1000, "{} requests reached the app", app.calls());

    for field in [&b""[..], &b"\x00\x01a\x01b".repeat(20)] {
        let more = std::iter::repeat_n(frame(CONTINUATION, 0, 1, field), 100_000);
        let frames = [frame(HEADERS, END_STREAM, 1, GET)].into_iter().chain(more);
        assert_eq!(reason_for(&sidecar, frames).await, Some(Reason::ENHANCE_YOUR_CALM));
    }
    gate.open();
    assert_eq!(sidecar.get("/").await.status, 200);
    assert!(memory(&sidecar).await < before + 32 * MEGABYTE);
}

#[tokio::test]
async fn a_body_that_stalls_gets_408_unless_it_is_grpc() {
    let mut app = H2Server::new().await;
    let sidecar = impatient(&app, "body: 300ms").await;
    let client = H2Client::connect(sidecar.inbound()).await;
    let call = http::Request::post("http://app/").header("content-type", "application/grpc");
    let (_answer, mut messages) = client.start(call.body(()).unwrap(), false).await;
    let (mut quiet, _respond) = app.accept().await;

    let (refusal, _upload) = client.post("/").await;
    assert_eq!(in_time("refusal", refusal).await.unwrap().status(), 408);
    messages.send_data(Bytes::from("at last"), true).unwrap();
    assert_eq!(read_to_end(quiet.body_mut()).await.unwrap(), "at last");
}

#[tokio::test]
async fn a_stream_that_is_never_read_is_reset_and_its_neighbours_are_not() {
    let mut app = H2Server::new().await;
    let sidecar = impatient(&app, "reader: 300ms").await;
    let client = H2Client::connect(sidecar.inbound()).await;
    let large = "a".repeat(2 << 20);
    let mut open = async |kind, body: &str| {
        let request = http::Request::post("http://app/").header("content-type", kind);
        let (response, _) = client.start(request.body(()).unwrap(), true).await;
        let (_, mut respond) = app.accept().await;
        let mut sending = respond.send_response(http::Response::new(()), false).unwrap();
        sending.send_data(body.to_owned().into(), false).unwrap();
        (sending, in_time("response", response).await.unwrap().into_body())
    };
    let neighbours = [
        (open("application/grpc", &large).await, &*large),
        (open("text/plain", "quiet").await, "quiet"),
    ];
    let (mut abandoned, mut unread) = open("text/plain", &large).await;

    in_time("reset", poll_fn(|cx| abandoned.poll_reset(cx))).await.unwrap();
    assert!(read_to_end(&mut unread).await.is_err());
    for ((mut sending, mut receiving), expected) in neighbours {
        sending.send_data(Bytes::new(), true).unwrap();
        assert!(read_to_end(&mut receiving).await.unwrap() == expected);
    }
}

#[tokio::test]
async fn short_of_files_idle_connections_make_way() {
    let app = Origin::counting(&[]).await;
    let sidecar = with_few_files(128, &app).await;
    let mut idle = Vec::new();
    while is_served(&sidecar).await {
        idle.push(Raw::connect(sidecar.inbound()).await);
        let preface =
            [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, b"")].concat();
        if idle.last_mut().unwrap().try_send(preface).await.is_err() || idle.len() > 128 {
            break;
        }
    }
    eventually("room", async || is_served(&sidecar).await).await;
    idle[0].rest().await.unwrap();
}
