//! Unary gRPC, as bytes on the wire.

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body::Frame;
use http_body_util::BodyExt;

use super::{MINUTE, calling, config};
use crate::support::{
    Call, Connection, Gate, H2Client, H2Server, Origin, Seen, Sidecar, all, eventually, in_time,
    read_to_end, reply, streamed,
};

const GRPC: (&str, &str) = ("content-type", "application/grpc");
const METHOD: &str = "/shop.Catalog/Get";
const READ: &str = "match: POST /shop.Catalog/Get, read_only: true, share: everyone";

/// What a call ended with. `fields` has the head's fields and the trailers.
#[derive(Debug)]
pub struct Ended {
    pub fields: HeaderMap,
    pub trailers: HeaderMap,
    pub messages: Bytes,
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

pub async fn rpc(sidecar: &Sidecar, messages: &[u8], headers: &[(&str, &str)]) -> Ended {
    let call = headers.iter().fold(sidecar.call(METHOD), |call, own| call.header(own.0, own.1));
    send(sidecar.outbound(), call.body(messages.to_vec())).await
}

pub async fn send(to: std::net::SocketAddr, call: Call) -> Ended {
    let call = call.method("POST").header(GRPC.0, GRPC.1).header("te", "trailers");
    let mut connection = Connection::h2(to).await;
    let (head, body) = connection.open(call).await.unwrap().into_parts();
    let body = in_time("body", body.collect()).await.unwrap();
    let (mut fields, trailers) = (head.headers, body.trailers().cloned().unwrap_or_default());
    fields.extend(trailers.clone());
    Ended { fields, trailers, messages: body.to_bytes() }
}

/// Answers with the messages and the status that `answer` gives; with no message, in the head alone.
/// Each answer waits for `gate`, and a compressed one is said to be in gzip.
async fn gated(gate: Gate, answer: fn(&Seen) -> (Vec<u8>, u16)) -> Origin {
    Origin::new(move |seen| {
        let gate = gate.clone();
        async move {
            gate.pass().await;
            let (messages, status) = answer(&seen);
            let (frames, response) = match messages.first() {
                None => return reply(200, &[GRPC, ("grpc-status", &status.to_string())], ""),
                Some(0) => streamed(&[GRPC]),
                Some(_) => streamed(&[GRPC, ("grpc-encoding", "gzip")]),
            };
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", status.into());
            trailers.insert("x-number", seen.number.into());
            for frame in [Frame::data(messages.into()), Frame::trailers(trailers)] {
                frames.send(Ok(frame)).unwrap();
            }
            response
        }
    })
    .await
}

pub async fn server(answer: fn(&Seen) -> (Vec<u8>, u16)) -> Origin {
    let gate = Gate::default();
    gate.open();
    gated(gate, answer).await
}

fn echo(seen: &Seen) -> (Vec<u8>, u16) {
    (seen.body.to_vec(), 0)
}

#[tokio::test]
async fn a_hit_has_its_own_message_and_the_stored_trailers() {
    let catalog = server(echo).await;
    let sidecar = calling(&catalog, &format!("{{ {READ}, {MINUTE} }}")).await;

    for timeout in ["20S", "21S"] {
        for (message, number) in [(&b"\x08\x01"[..], "1"), (b"\x08\x02", "2"), (b"", "3")] {
            let ended = rpc(&sidecar, &framed(message), &[("grpc-timeout", timeout)]).await;
            assert_eq!(ended.messages, framed(message));
            assert_eq!(
                [&ended.trailers["grpc-status"], &ended.trailers["x-number"]],
                ["0", number]
            );
        }
    }
}

#[tokio::test]
async fn only_one_message_each_way_with_ok_or_not_found_is_stored() {
    let catalog = server(|seen| {
        let count = seen.header("x-messages").parse().unwrap();
        (framed(b"a").repeat(count), seen.header("x-status").parse().unwrap())
    });
    let catalog = catalog.await;
    let route = format!(
        "{{ {READ}, key_headers: [x-messages, x-status], cache: {{ ttl: 1m, not_found_ttl: 1m }} }}"
    );
    let sidecar = calling(&catalog, &route).await;
    let one = framed(b"q");

    for (request, count, status, times) in [
        (one.clone(), 1, "0", 1),
        (one.clone(), 0, "5", 1),
        (one.repeat(2), 1, "0", 2),
        (one[..5].to_vec(), 1, "0", 2),
        (Vec::new(), 1, "0", 2),
        (one.clone(), 2, "0", 2),
        (one.clone(), 0, "0", 2),
        (one.clone(), 1, "13", 2),
        (one.clone(), 0, "7", 2),
    ] {
        let (before, messages) = (catalog.calls(), count.to_string());
        for _ in 0..2 {
            let headers = [("x-messages", &*messages), ("x-status", status)];
            let ended = rpc(&sidecar, &request, &headers).await;
            assert_eq!(ended.messages, framed(b"a").repeat(count));
            assert_eq!(ended.fields["grpc-status"], status);
        }
        let sent: Vec<_> = catalog.seen().into_iter().skip(before).map(|seen| seen.body).collect();
        assert_eq!(sent, vec![request; times], "{count} messages and status {status}");
    }
}

#[tokio::test]
async fn nobody_gets_a_compression_that_they_did_not_accept() {
    let catalog = server(|seen| {
        let mut message = framed(b"a");
        message[0] = seen.header("grpc-accept-encoding").contains("gzip").into();
        (message, 0)
    });
    let catalog = catalog.await;
    let sidecar = calling(&catalog, &format!("{{ {READ}, {MINUTE} }}")).await;
    let accepting = |codings| [("grpc-accept-encoding", codings)];

    assert_eq!(rpc(&sidecar, &framed(b""), &accepting("gzip")).await.messages[0], 1);
    assert_eq!(rpc(&sidecar, &framed(b""), &accepting("gzip")).await.trailers["x-number"], "1");
    for headers in [&accepting("identity,deflate")[..], &[]] {
        let ended = rpc(&sidecar, &framed(b""), headers).await;
        assert!(ended.messages[0] == 0 && !ended.fields.contains_key("grpc-encoding"), "{ended:?}");
    }
}

#[tokio::test]
async fn stale_if_error_covers_unavailable_but_not_a_refusal() {
    let catalog = server(|seen| match seen.header("x-status").parse().unwrap() {
        0 => (framed(b"old"), 0),
        status => (Vec::new(), status),
    });
    let catalog = catalog.await;
    let route = format!("{{ {READ}, cache: {{ ttl: 20ms, stale_if_error: 1h }} }}");
    let sidecar = calling(&catalog, &route).await;
    let call = async |status| rpc(&sidecar, &framed(b""), &[("x-status", status)]).await;
    call("0").await;

    eventually("a failed fetch", async || {
        let ended = call("14").await;
        assert!(ended.messages == framed(b"old") && ended.trailers["grpc-status"] == "0");
        catalog.calls() > 1
    })
    .await;
    assert_eq!(call("7").await.fields["grpc-status"], "7");
    assert_eq!(call("14").await.fields["grpc-status"], "14", "a refusal evicts the answer");
}

#[tokio::test]
async fn concurrent_calls_make_one_fetch_and_all_get_trailers() {
    let gate = Gate::default();
    let catalog = gated(gate.clone(), echo).await;
    let sidecar = calling(&catalog, &format!("{{ {READ}, {MINUTE} }}")).await;

    let call = || send(sidecar.outbound(), sidecar.call(METHOD).body(framed(b"a")));
    let answers = tokio::spawn(all(std::iter::repeat_with(call).take(20).collect::<Vec<_>>()));
    sidecar.await_metric("nearside_connections_accepted_total", &["outbound"], 20).await;
    catalog.await_calls(1).await;
    gate.open();

    for ended in answers.await.unwrap() {
        assert!(ended.messages == framed(b"a") && ended.trailers["grpc-status"] == "0");
    }
    assert_eq!(catalog.calls(), 1);
}

#[tokio::test]
async fn a_conversation_that_a_pattern_covers_by_mistake_still_works() {
    let mut catalog = H2Server::new().await;
    let sidecar = calling(&catalog, &format!("{{ {READ}, {MINUTE} }}")).await;
    let client = H2Client::connect(sidecar.outbound()).await;
    let request = Request::post(format!("http://users{METHOD}")).header(GRPC.0, GRPC.1);
    let (response, mut upload) = client.start(request.body(()).unwrap(), false).await;

    // Neither side ends its stream before it has heard from the other.
    upload.send_data(framed(b"a").into(), false).unwrap();
    let (mut request, mut respond) = catalog.accept().await;
    let mut download = respond.send_response(reply(200, &[GRPC], "").map(drop), false).unwrap();
    download.send_data(framed(b"b").into(), false).unwrap();
    let mut body = in_time("head", response).await.unwrap().into_body();
    assert_eq!(in_time("message", body.data()).await.unwrap().unwrap(), framed(b"b"));
    upload.send_data(framed(b"c").into(), true).unwrap();

    let heard = read_to_end(request.body_mut()).await.unwrap();
    assert_eq!(heard.as_bytes(), [framed(b"a"), framed(b"c")].concat());
}

#[tokio::test]
async fn an_answer_travels_as_a_fact_with_its_trailers() {
    let catalog = server(echo).await;
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let pod = async |next: &str| {
        let calling = config(&catalog, &format!("{{ {READ}, propagate: {{ ttl: 1m }} }}"));
        let yaml = format!(
            "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n\
             context: {{ keys: [{{ env: KEY }}] }}\n{calling}{next}"
        );
        Sidecar::start_with(&yaml, |command, _| _ = command.env("KEY", "k".repeat(32))).await
    };
    let deals = pod("").await;
    let api =
        pod(&format!("  deals: {{ send_context: true, endpoints: ['{}'] }}", deals.inbound()))
            .await;
    let scope = |number: usize| app.seen()[number].header("tracestate").to_owned();

    let outer = tokio::spawn(api.get("/").into_future());
    app.await_calls(1).await;
    rpc(&api, &framed(b"a"), &[("tracestate", &scope(0))]).await;
    let next = Call::to(api.outbound(), "/").header("host", "deals");
    let inner = tokio::spawn(next.header("tracestate", &scope(0)).into_future());
    app.await_calls(2).await;

    let fact = rpc(&deals, &framed(b"a"), &[("tracestate", &scope(1))]).await;
    assert_eq!(fact.fields["cache-status"], "nearside; hit; detail=context");
    assert_eq!(fact.messages, framed(b"a"));
    assert_eq!([&fact.trailers["grpc-status"], &fact.trailers["x-number"]], ["0", "1"]);
    let other = rpc(&deals, &framed(b"b"), &[("tracestate", &scope(1))]).await;
    assert_eq!(other.messages, framed(b"b"));
    gate.open();
    assert_eq!([inner.await.unwrap().status, outer.await.unwrap().status], [200; 2]);
}

#[tokio::test]
async fn observe_mode_tells_a_changed_value_from_fields_in_another_order() {
    const OBSERVED: &str = "nearside_observed_calls_total";
    const ANSWERS: [&[u8]; 3] = [b"\x08\x01\x10\x02", b"\x10\x02\x08\x01", b"\x08\x01\x10\x03"];
    let catalog = server(|seen| (framed(ANSWERS[seen.number - 1]), 0)).await;
    let sidecar = calling(&catalog, &format!("{{ {READ}, mode: observe, {MINUTE} }}")).await;

    for (counted, (answer, different)) in (0..).zip(ANSWERS.into_iter().zip([0, 0, 1])) {
        assert_eq!(rpc(&sidecar, &framed(b""), &[]).await.messages, framed(answer));
        sidecar.await_metric(OBSERVED, &[], counted).await;
        assert_eq!(sidecar.metric(OBSERVED, &["answer=\"different\""]).await, different);
    }
}

#[tokio::test]
async fn trailers_that_restrict_sharing_are_obeyed() {
    for (name, value) in [("set-cookie", "s=1"), ("cache-control", "no-store"), ("vary", "*")] {
        let origin = Origin::new(move |_| async move {
            let (frames, response) = streamed(&[GRPC]);
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", 0.into());
            trailers.insert(name, value.parse().unwrap());
            for frame in [Frame::data(framed(b"").into()), Frame::trailers(trailers)] {
                frames.send(Ok(frame)).unwrap();
            }
            response
        })
        .await;
        let sidecar = calling(&origin, &format!("{{ {READ}, {MINUTE} }}")).await;

        for _ in 0..2 {
            assert_eq!(rpc(&sidecar, &framed(b""), &[]).await.trailers[name], value);
        }

        assert_eq!(origin.calls(), 2, "{name}");
    }
}

#[tokio::test]
async fn a_fetch_that_nobody_waits_for_ends_at_its_first_callers_deadline() {
    let mut app = H2Server::new().await;
    let sidecar = calling(&app.address, &format!("{{ {READ}, {MINUTE}, timeout: 1h }}")).await;
    let request = Request::post(format!("http://users{METHOD}")).header(GRPC.0, GRPC.1);
    let request = request.header("grpc-timeout", "1m").body(()).unwrap();
    let client = H2Client::connect(sidecar.outbound()).await;
    let (response, mut upload) = client.start(request, false).await;
    upload.send_data(framed(b"").into(), true).unwrap();
    let (_request, mut respond) = app.accept().await;

    drop((response, upload));

    in_time("reset", std::future::poll_fn(|cx| respond.poll_reset(cx))).await.unwrap();
}
