//! Shaped streams, byte by byte. Rates and ages are for the tests that supply the time.

mod peers;

use rustix::process::Signal;
use tokio::io::AsyncReadExt;

use crate::support::{Origin, Raw, RawServer, Sidecar, in_time};

fn config(app: &impl std::fmt::Display, events: &str) -> String {
    format!(
        "caller: {{ user: {{ header: x-user-id }} }}\n\
         inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}], \
         routes: [{{ match: /**, name: live, events: {{ {events} }} }}] }}\n"
    )
}

/// The client's end and the app's.
async fn websocket(sidecar: &Sidecar, app: &mut RawServer, user: &str) -> (Raw, Raw) {
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let request = format!(
        "GET / HTTP/1.1\r\nHost: a\r\nX-User-Id: {user}\r\n{upgrade}\
         Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
    );
    let (mut client, mut served) =
        (Raw::open(sidecar.inbound(), request).await, app.accept().await);
    assert_eq!(served.head().await.header("sec-websocket-extensions"), "");
    served.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n")).await;
    assert_eq!(client.head().await.status(), 101);
    (client, served)
}

async fn event_stream(sidecar: &Sidecar, app: &mut RawServer) -> (Raw, Raw) {
    let request = "GET / HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n";
    let (mut client, mut served) =
        (Raw::open(sidecar.inbound(), request).await, app.accept().await);
    assert_eq!(served.head().await.header("accept-encoding"), "identity");
    served.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n").await;
    assert_eq!(client.head().await.status(), 200);
    (client, served)
}

fn text(message: &str) -> Vec<u8> {
    [&[0x81, u8::try_from(message.len()).unwrap()], message.as_bytes()].concat()
}

/// A short frame's text, or its kind in brackets.
async fn next(client: &mut Raw) -> String {
    let [first, length] = in_time("frame", client.socket().read_u16()).await.unwrap().to_be_bytes();
    if first == 0x88 {
        let code = client.socket().read_u16().await.unwrap();
        client.take(usize::from(length) - 2).await;
        return format!("(close {code})");
    }
    let payload = client.take(length.into()).await;
    if first == 0x81 { payload } else { format!("({first:x} {payload})") }
}

async fn expect(client: &mut Raw, frames: &[&str]) {
    for frame in frames {
        assert_eq!(next(client).await, *frame);
    }
}

#[tokio::test]
async fn critical_events_pings_and_the_close_pass_a_flood_and_the_notice_has_its_count() {
    let mut app = RawServer::new().await;
    let events = "rate: 1/h, name: /a/t, critical: [done], on_drop: { emit: resync, every: 1h }";
    let sidecar = Sidecar::start(&config(&app, events)).await;
    let (mut client, mut served) = websocket(&sidecar, &mut app, "ann").await;

    served.send(text("not JSON").repeat(100)).await;
    served.send(b"\x01\x09{\"a\":{\"t\"\x89\x01p\x80\x09:\"done\"}}\x88\x02\x03\xe8").await;

    let notice = r#"{"a":{"t":"resync"},"dropped":99}"#;
    expect(&mut client, &["not JSON", "(89 p)", r#"{"a":{"t":"done"}}"#, notice, "(close 1000)"])
        .await;
    client.send("anything").await;
    assert_eq!(served.take(8).await, "anything");
    drop(served);
    assert_eq!(client.rest().await.unwrap(), "");
    assert_eq!(sidecar.metric("nearside_events_total", &["route=\"live\""]).await, 101);
}

#[tokio::test]
async fn a_users_connections_share_the_rate_across_workers_and_another_user_has_her_own() {
    let mut app = RawServer::new().await;
    let sidecar =
        Sidecar::start(&(config(&app, "rate: 1/h, critical: [end]") + "workers: 2")).await;
    let end = r#"{"type":"end"}"#;
    let mut open = Vec::new();

    for (user, first) in [("ann", "1"), ("ann", end), ("bob", "1")] {
        let (mut client, mut served) = websocket(&sidecar, &mut app, user).await;
        served.send([text("1"), text(end)].concat()).await;
        assert_eq!(next(&mut client).await, first);
        open.push((client, served));
    }
}

#[tokio::test]
async fn a_client_that_never_reads_does_not_stall_the_app() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::start(&config(&app, "max_queue: 64KiB")).await;
    let payload = "x".repeat(60_000);
    let streams = [
        (
            websocket(&sidecar, &mut app, "ann").await,
            [b"\x81\x7e\xea\x60", payload.as_bytes()].concat(),
        ),
        (event_stream(&sidecar, &mut app).await, format!("data: {payload}\n\n").into_bytes()),
    ];

    for ((_client, mut served), event) in streams {
        served.send(event.repeat(1000)).await;
    }

    assert!(sidecar.metric("nearside_events_total", &["overflow"]).await > 1000);
}

#[tokio::test]
async fn the_close_code_says_why_the_sidecar_closed() {
    let mut app = RawServer::new().await;
    let sidecar =
        Sidecar::start(&config(&app, "critical: [a], max_queue: 4KiB, max_message: 200")).await;
    for (sent, close) in [(&b"\x81\x7e\x00\xc9"[..], "(close 1009)"), (b"\x80\x00", "(close 1002)")]
    {
        let (mut client, mut served) = websocket(&sidecar, &mut app, "ann").await;
        served.send([&text("first"), sent].concat()).await;
        expect(&mut client, &["first", close]).await;
    }

    let (mut client, mut served) = websocket(&sidecar, &mut app, "ann").await;
    let critical = |number| format!(r#"{{"type":"a","n":{number:100}}}"#);
    served.send((0..60_000).flat_map(|number| text(&critical(number))).collect::<Vec<_>>()).await;
    sidecar.await_metric("nearside_event_stream_closes_total", &["undeliverable"], 1).await;
    for number in 0.. {
        let frame = next(&mut client).await;
        if frame != critical(number) {
            assert_eq!(frame, "(close 1013)");
            break;
        }
    }

    let (mut client, mut served) = event_stream(&sidecar, &mut app).await;
    served.send(format!("data: {}", "x".repeat(200))).await;
    assert!(client.chunk().await.unwrap().contains("over max_message"));
    assert_eq!(client.chunk().await, None);
}

#[tokio::test]
async fn socketio_attachments_stay_with_their_packet_and_each_namespace_gets_its_notice() {
    let mut app = RawServer::new().await;
    let events =
        "format: socketio, rate: 1/h, latest_by: /id, on_drop: { emit: resync, every: 1h }";
    let sidecar = Sidecar::start(&config(&app, events)).await;
    let (mut client, mut served) = websocket(&sidecar, &mut app, "ann").await;
    let (first, update, other) = (r#"42["a"]"#, r#"42["a",{"id":1}]"#, r#"42/x,["a",{"id":1}]"#);

    served.send([first, update, update, other, r#"451-["f"]"#, "2"].map(text).concat()).await;
    served.send([b"\x82\x01b", &text(r#"421["asks"]"#)[..], &text("41/x,")].concat()).await;

    expect(&mut client, &[first, "2", r#"451-["f"]"#, "(82 b)", r#"421["asks"]"#]).await;
    expect(&mut client, &[r#"42/x,["resync",{"dropped":1}]"#, "41/x,"]).await;
    drop(served);
    expect(&mut client, &[r#"42["resync",{"dropped":1}]"#]).await;
}

#[tokio::test]
async fn a_finite_event_stream_arrives_whole_and_other_answers_pass_untouched() {
    let events = "id: 1\ndata: a\n\n".repeat(30);
    for kind in [&[("content-type", "text/event-stream")], &[("content-type", "text/plain")]] {
        let body = events.clone();
        let app = Origin::new(move |_| {
            std::future::ready(crate::support::reply(200, kind, body.clone()))
        })
        .await;
        let sidecar = Sidecar::start(&config(&app, "rate: 100/s")).await;

        assert_eq!(sidecar.get("/").text().await, events);
        assert_eq!(sidecar.get("/").over_h2().await.text(), events);
        let shaped = if kind[0].1 == "text/plain" { 0 } else { 60 };
        assert_eq!(sidecar.metric("nearside_events_total", &["sent"]).await, shaped);
    }
}

#[tokio::test]
async fn a_break_at_either_end_of_an_event_stream_reaches_the_other() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::start(&config(&app, "")).await;

    let (client, mut served) = event_stream(&sidecar, &mut app).await;
    client.reset();
    assert_eq!(served.rest().await.unwrap_or_default(), "");

    let (mut client, mut served) = event_stream(&sidecar, &mut app).await;
    client.half_close().await;
    served.send("data: a\n\n").await;
    assert_eq!(client.chunk().await.unwrap(), "data: a\n\n");
    served.reset();
    assert_eq!(client.rest().await.unwrap_or_default(), "");
    sidecar.await_metric("nearside_event_streams", &[], 0).await;
}

#[tokio::test]
async fn a_drain_closes_streams_with_1012_and_at_an_event_boundary() {
    let mut app = RawServer::new().await;
    let drain = "drain: { delay: 0s, streams: { spread: 100ms } }";
    let mut sidecar = Sidecar::start(&(config(&app, "") + drain)).await;
    let (mut socket, mut socket_app) = websocket(&sidecar, &mut app, "ann").await;
    let (mut stream, mut stream_app) = event_stream(&sidecar, &mut app).await;
    socket_app.send([&text("whole")[..], b"\x01\x04half"].concat()).await;
    stream_app.send("data: whole\n\ndata: half\n").await;
    assert_eq!(stream.chunk().await.unwrap(), "data: whole\n\n");
    expect(&mut socket, &["whole"]).await;

    sidecar.signal(Signal::TERM);

    expect(&mut socket, &["(close 1012)"]).await;
    assert!(stream.chunk().await.unwrap().starts_with(": nearside closes"));
    assert_eq!(stream.chunk().await, None);
    drop((socket, socket_app, stream));
    assert!(sidecar.exit().await.success());
    assert!(sidecar.logged("drain timed out").is_empty());
}

#[tokio::test]
async fn a_client_that_leaves_a_quiet_event_stream_at_once_is_noticed_by_the_app() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::start(&config(&app, "")).await;
    let (client, mut served) = event_stream(&sidecar, &mut app).await;
    drop(client);
    assert_eq!(served.rest().await.unwrap_or_default(), "");
    drop(served);
    sidecar.await_metric("nearside_event_streams", &[], 0).await;
}
