//! A request reads its own writes through services that call others, on HTTP and on gRPC.

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::sync::mpsc;

use super::{HEADER, PROPAGATE, Pod, Setup};
use crate::support::{Call, Connection, Origin, Seen, in_time, reply, streamed};

const GRPC: (&str, &str) = ("content-type", "application/grpc");

type Frames = mpsc::UnboundedSender<std::io::Result<Frame<Bytes>>>;

/// Sends each response's head at once, and leaves its body to the test.
async fn streaming(
    headers: &'static [(&'static str, &'static str)],
) -> (Origin, mpsc::UnboundedReceiver<(Seen, Frames)>) {
    let (sender, requests) = mpsc::unbounded_channel();
    let origin = Origin::new(move |seen| {
        let (frames, response) = streamed(headers);
        sender.send((seen, frames)).unwrap();
        async { response }
    });
    (origin.await, requests)
}

fn end_with_status(frames: Frames, status: u16) {
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.into())]);
    frames.send(Ok(Frame::trailers(trailers))).unwrap();
    drop(frames);
}

async fn calling(customers: &Origin, next: std::net::SocketAddr) -> Pod {
    Pod::start(customers, Setup { next: Some(next), ..Setup::default() }).await
}

#[tokio::test]
async fn any_write_outdates_the_facts_of_a_service_that_is_sent_context() {
    let (customers, deals) = (Origin::counting(&[]).await, Origin::counting(&[]).await);
    let api = calling(&customers, deals.address).await;
    let routes = format!("send_context: true, routes: [{{ match: 'GET /**', {PROPAGATE} }}],");
    api.sidecar.reload(&api.config.replace("send_context: true,", &routes)).await;
    let request = api.receive_from("acme").await;

    for fetched in ["1", "2", "3"] {
        assert_eq!([request.next().text().await, request.next().text().await], [fetched; 2]);
        request.call("customers", "/rename").method("POST").await;
    }
}

#[tokio::test]
async fn a_grpc_write_that_fails_may_have_changed_anything() {
    for (status, lookup) in [("14", "2"), ("13", "2"), ("0", "1"), ("5", "1")] {
        let customers = Origin::counting(&[]).await;
        let deals =
            Origin::new(move |_| async move { reply(200, &[GRPC, ("grpc-status", status)], "") });
        let deals = deals.await;
        let api = calling(&customers, deals.address).await;
        let request = api.receive_from("acme").await;
        request.look_up().await;

        request.next().method("POST").header(GRPC.0, GRPC.1).over_h2().await;

        assert_eq!(request.look_up().text().await, lookup, "after status {status}");
    }
}

#[tokio::test]
async fn so_may_one_that_fails_in_its_trailers() {
    for (status, lookup) in [(14, "2"), (0, "1")] {
        let customers = Origin::counting(&[]).await;
        let (deals, mut writes) = streaming(&[GRPC]).await;
        let api = calling(&customers, deals.address).await;
        let request = api.receive_from("acme").await;
        let write = request.next().method("POST").header(GRPC.0, GRPC.1);
        let response = Connection::h2(api.sidecar.outbound()).await.open(write).await.unwrap();
        request.look_up().await;

        end_with_status(writes.recv().await.unwrap().1, status);
        response.collect().await.unwrap();

        assert_eq!(request.look_up().text().await, lookup, "after status {status}");
    }
}

#[tokio::test]
async fn and_so_may_a_write_whose_answer_is_cut_short() {
    let customers = Origin::counting(&[]).await;
    let (deals, mut writes) = streaming(&[]).await;
    let api = calling(&customers, deals.address).await;
    let request = api.receive_from("acme").await;
    let mut connection = Connection::h1(api.sidecar.outbound()).await;
    let response = connection.open(request.next().method("POST")).await.unwrap();
    request.look_up().await;

    writes.recv().await.unwrap().1.send(Err(std::io::Error::other("crash"))).unwrap();
    assert!(response.collect().await.is_err());

    assert_eq!(request.look_up().text().await, "2");
}

#[tokio::test]
async fn a_write_made_after_the_responses_head_is_reported_when_it_ends() {
    for is_grpc in [true, false] {
        let customers = Origin::counting(&[]).await;
        let (app, mut served) = streaming(if is_grpc { &[GRPC] } else { &[] }).await;
        let deals = Pod::start(&customers, Setup::default()).await;
        let own_app = deals.config.split("app: '").nth(1).unwrap().split('\'').next().unwrap();
        deals.sidecar.reload(&deals.config.replace(own_app, &app.to_string())).await;
        let api = calling(&customers, deals.sidecar.inbound()).await;
        let (request, outbound) = (api.receive_from("acme").await, api.sidecar.outbound());
        request.look_up().await;
        let mut connection =
            if is_grpc { Connection::h2(outbound).await } else { Connection::h1(outbound).await };
        let response = connection.open(request.next().method("POST")).await.unwrap();

        let (seen, frames) = served.recv().await.unwrap();
        let write = Call::to(deals.sidecar.outbound(), "/rename").header("host", "customers");
        write.method("POST").header("tracestate", seen.header("tracestate")).await;
        if is_grpc {
            end_with_status(frames, 0);
        } else {
            drop(frames);
        }
        let body = in_time("body", response.collect()).await.unwrap();

        assert!(body.trailers().is_none_or(|trailers| !trailers.contains_key(HEADER)));
        assert_eq!(request.look_up().text().await, "3");
    }
}
