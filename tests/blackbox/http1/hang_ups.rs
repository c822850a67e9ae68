//! The app learns that its caller has left, as it would directly.

use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::{CHUNKED_OK, GET, OK, POST};
use crate::support::{Raw, RawServer, Sidecar, Ways, eventually};

#[tokio::test]
async fn the_end_of_a_callers_input_reaches_the_app_which_may_still_answer() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, POST).await;
        caller.half_close().await;
        let mut served = app.accept().await;
        assert_eq!(served.message().await.body, "pay");
        assert_eq!(served.rest().await.unwrap(), "");
        served.send(OK).await;
        assert_eq!(caller.message().await.body, "ok");
    }
}

#[tokio::test]
async fn an_app_that_takes_it_for_a_hang_up_frees_the_limit_and_is_not_asked_again() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::start(&format!(
        "workers: 1\ninbound:\n  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]\n  \
         limits: [{{ name: total, in_flight: 1 }}]"
    ))
    .await;
    // On a connection that was used before, a close without an answer could be an idle timeout.
    tokio::join!(sidecar.get("/first").status(), app.answer(OK));
    let caller = Raw::open(sidecar.inbound(), GET).await;
    let mut served = app.accept().await;
    served.head().await;
    assert_eq!(sidecar.get("/").status().await, 429);
    drop(caller);
    assert_eq!(served.rest().await.unwrap(), "");
    drop(served);

    sidecar.await_metric("nearside_requests_total", &["code=\"499\""], 1).await;
    let (status, seen) = tokio::join!(sidecar.get("/next").status(), app.answer(OK));
    assert_eq!((status, seen.first_line()), (200, "GET /next HTTP/1.1"));
    assert_eq!(sidecar.metric("nearside_requests_total", &["code=\"502\""]).await, 0);
}

#[tokio::test]
async fn a_fetch_that_others_wait_for_outlives_its_first_callers_input() {
    let mut users = RawServer::new().await;
    let sidecar = Sidecar::calling(&users, "share: everyone, cache: { ttl: 1h }").await;
    let mut first = Raw::open(sidecar.outbound(), GET.replace("app", "users")).await;
    let mut served = users.accept().await;
    served.head().await;
    first.half_close().await;
    // By now the end of input would have been passed on.
    sidecar.await_metric("nearside_requests_total", &["code=\"499\""], 1).await;
    assert!(tokio::time::timeout(Duration::ZERO, served.rest()).await.is_err());
    served.send(OK).await;
    assert_eq!(sidecar.call("/").text().await, "ok");
}

#[tokio::test]
async fn an_uploader_that_resets_while_the_app_is_not_reading_is_closed_at_both_ends() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let head = "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 999999999\r\n\r\n";
    for way in ways.proxied() {
        let (mut caller, piece) = (Raw::open(way, head).await, vec![0; 1 << 20]);
        let mut served = app.accept().await;
        let until_stalled = Duration::from_millis(300);
        while tokio::time::timeout(until_stalled, caller.socket().write_all(&piece)).await.is_ok() {
        }
        caller.reset();
        let socket = served.socket().get_ref();
        eventually("reset", async || socket.take_error().unwrap().is_some()).await;
    }
    ways.near.await_metric("nearside_connections_open", &[], 0).await;
}

#[tokio::test]
async fn callers_that_leave_in_the_middle_of_an_answer_get_no_endpoint_ejected() {
    let (mut one, mut other) = (RawServer::new().await, RawServer::new().await);
    let sidecar = Sidecar::start(&format!(
        "outbound: {{ listen: '127.0.0.1:0' }}\nservices: {{ app: {{ endpoints: ['{one}', '{other}'] }} }}"
    ))
    .await;
    let mut exchanges = Vec::new();
    for _ in 0..24 {
        let mut caller = Raw::open(sidecar.outbound(), GET).await;
        let mut served = tokio::select! { own = one.accept() => own, own = other.accept() => own };
        served.head().await;
        served.send(CHUNKED_OK).await;
        caller.head().await;
        exchanges.push((caller, served));
    }
    let (callers, served): (Vec<_>, Vec<_>) = exchanges.into_iter().unzip();
    drop(callers);
    for mut served in served {
        assert_eq!(served.rest().await.unwrap_or_default(), "");
    }
    sidecar.await_metric("nearside_connections_open", &[], 0).await;
    assert_eq!(sidecar.metric("nearside_upstream_ejections_total", &[]).await, 0);
}

#[tokio::test]
async fn a_half_close_is_kept_from_an_app_that_has_begun_to_answer_however_long_it_then_pauses() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let mut exchanges = Vec::new();
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        caller.half_close().await;
        let mut served = app.accept().await;
        served.head().await;
        served.send("HTTP/1.1 200 OK\r\n\r\none ").await;
        exchanges.push((caller, served));
    }
    // Longer than any rule waits.
    tokio::time::sleep(Duration::from_millis(2600)).await;
    for (mut caller, mut served) in exchanges {
        assert!(tokio::time::timeout(Duration::ZERO, served.rest()).await.is_err());
        served.send("two").await;
        drop(served);
        assert_eq!(caller.message().await.body, "one two");
    }
}
