//! HTTP/2 and gRPC.

mod failures;
mod streams;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};

use crate::support::{Call, H2Client, H2Server, Origin, Ways, in_time, read_to_end, reply};

fn ok() -> Response<()> {
    Response::new(())
}

#[tokio::test]
async fn a_request_and_its_answer_arrive_as_they_do_directly() {
    let date = ("date", "Thu, 01 Jan 2026 00:00:00 GMT");
    let headers = [("set-cookie", "b=2"), ("set-cookie", "a=1"), ("x_under", "1"), date];
    let app = Origin::new(move |seen| async move { reply(299, &headers, seen.body) }).await;
    let ways = Ways::to(&app).await;
    for (method, body) in [("GET", ""), ("HEAD", ""), ("POST", ""), ("PUT", "data")] {
        let exchange = async |way| {
            let call = Call::to(way, "/a%2Fb//c?x=%20").method(method).header("host", "app");
            let call = call.header("cookie", "b=2").header("cookie", "a=1").header("x_under", "1");
            let answer = call.header("te", "trailers").body(body).over_h2().await;
            let mut seen = app.seen().pop().unwrap();
            seen.headers.remove("nearside-peer");
            format!("{:?}", (seen.method, seen.target, seen.headers, seen.body, answer))
        };
        let direct = exchange(ways.direct()).await;
        for way in ways.proxied() {
            assert_eq!(exchange(way).await, direct);
        }
    }
}

#[tokio::test]
async fn messages_flow_both_ways_at_once_and_trailers_end_them() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
    for way in ways.proxied() {
        let (response, mut upload) = H2Client::connect(way).await.post("/chat").await;
        let (mut request, mut respond) = app.accept().await;
        assert_eq!(request.uri(), "http://app/chat");
        let mut download = respond.send_response(ok(), false).unwrap();
        let mut response = in_time("response", response).await.unwrap();
        for (from, to) in [(&mut upload, request.body_mut()), (&mut download, response.body_mut())]
        {
            for message in ["a", "b"] {
                from.send_data(Bytes::from(message), false).unwrap();
                assert_eq!(in_time("message", to.data()).await.unwrap().unwrap(), message);
            }
            from.send_trailers(trailers.clone()).unwrap();
            assert_eq!(read_to_end(to).await.unwrap(), "");
            assert_eq!(to.trailers().await.unwrap().unwrap(), trailers);
        }
    }
}

#[tokio::test]
async fn a_grpc_error_that_is_only_headers_stays_one_frame() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let (response, _upload) = H2Client::connect(way).await.post("/").await;
        let (_request, mut respond) = app.accept().await;
        let error = Response::builder().header("grpc-status", 5).body(()).unwrap();
        respond.send_response(error, true).unwrap();
        let response = in_time("response", response).await.unwrap();
        assert_eq!(response.headers()["grpc-status"], "5");
        assert!(response.body().is_end_stream());
    }
}

#[tokio::test]
async fn a_103_is_not_taken_for_the_final_answer() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let response = H2Client::connect(way).await.get("/").await;
        let (_request, mut respond) = app.accept().await;
        respond.send_informational(Response::builder().status(103).body(()).unwrap()).unwrap();
        respond.send_response(ok(), true).unwrap();
        assert_eq!(in_time("response", response).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn sixty_kilobytes_of_headers_or_150_fields_pass_every_hop() {
    let app = Origin::new(|seen| async move {
        let mut response = reply(200, &[], "");
        *response.headers_mut() = seen.headers;
        response
    })
    .await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for (count, value) in [(1, "x".repeat(60_000)), (150, "x".into())] {
            let call = Call::to(way, "/").header("host", "app");
            let call = (0..count).fold(call, |call, n| call.header(&format!("x-{n}"), &value));
            let answer = call.over_h2().await;
            assert!((0..count).all(|n| answer.header(&format!("x-{n}")) == value));
        }
    }
}

#[tokio::test]
async fn headers_past_96_kib_or_200_fields_get_431() {
    let app = Origin::counting(&[]).await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for (count, value) in [(2, "x".repeat(50 << 10)), (201, "x".into())] {
            let call = Call::to(way, "/").header("host", "app");
            let call = (0..count).fold(call, |call, n| call.header(&format!("x-{n}"), &value));
            assert_eq!(call.over_h2().await.status, 431, "{count} fields");
        }
    }
    assert_eq!(app.calls(), 0);
}

#[tokio::test]
async fn a_host_that_contradicts_the_authority_gets_400() {
    let app = Origin::counting(&[]).await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let request = Request::get("http://app/").header("host", "other").body(()).unwrap();
        let (response, _) = H2Client::connect(way).await.start(request, true).await;
        assert_eq!(in_time("response", response).await.unwrap().status(), 400);
    }
    assert_eq!(app.calls(), 0);
}
