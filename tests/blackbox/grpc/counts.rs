//! What the metrics, `top` and the dashboard make of failures.

use std::time::Duration;

use super::{rpc, server};
use crate::support::{Connection, H2Client, H2Server, Origin, Raw, Sidecar, Ways};
use crate::support::{eventually, nearside, reply};

const RESPONSES: &str = "nearside_grpc_responses_total";
const FAILURES: &str = "nearside_failures_total";
const REQUESTS: &str = "nearside_requests_total";

#[tokio::test]
async fn calls_are_counted_by_their_grpc_status_wherever_it_comes() {
    let app = server(0).await;
    let ways = Ways::to(&app).await;
    let call =
        rpc(crate::support::Call::to(ways.far.outbound(), "/Shop/Get").header("host", "app"));
    let mut connection = Connection::h2(ways.far.outbound()).await;

    for (count, status, early) in [(100, "0", ""), (10, "13", ""), (10, "13", "1"), (5, "5", "")] {
        for _ in 0..count {
            connection
                .send(call.clone().header("x-status", status).header("x-early", early))
                .await
                .unwrap();
        }
    }

    for sidecar in [&ways.near, &ways.far] {
        for (status, count) in [("\"OK\"", 100), ("\"INTERNAL\"", 20), ("\"NOT_FOUND\"", 5)] {
            assert_eq!(sidecar.metric(RESPONSES, &[status]).await, count, "{status}");
        }
        assert_eq!(sidecar.metric(FAILURES, &[]).await, 20);
        assert_eq!(sidecar.metric(FAILURES, &["reason=\"grpc_status\""]).await, 20);
        assert_eq!(sidecar.metric(REQUESTS, &["code=\"200\""]).await, 125);
        assert_eq!(sidecar.admin("/status").await.json()["routes"][0]["failed"], 20);
    }
}

#[tokio::test]
async fn a_failure_counts_once_whoever_words_it() {
    let app = Origin::new(|_| async { reply(503, &[], "") }).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    rpc(sidecar.get("/")).over_h2().await;
    sidecar.get("/").await;
    drop(app);
    eventually("refusal", async || rpc(sidecar.get("/")).over_h2().await.status == 200).await;

    let requests = sidecar.metric(REQUESTS, &[]).await;
    assert_eq!(sidecar.metric(FAILURES, &[]).await, requests);
    assert_eq!(sidecar.metric(RESPONSES, &["UNAVAILABLE"]).await, requests - 1);
}

#[tokio::test]
async fn top_shows_grpc_errors() {
    let app = server(13).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let mut command = nearside();
    command.args(["top", "--once", "--admin", &sidecar.address("admin").to_string()]);
    let top = tokio::task::spawn_blocking(move || command.output().unwrap().stdout);

    let mut connection = Connection::h2(sidecar.inbound()).await;
    while !top.is_finished() {
        connection.send(rpc(sidecar.get("/"))).await.unwrap();
    }

    let shown = String::from_utf8(top.await.unwrap()).unwrap();
    let mut rows =
        shown.lines().skip_while(|line| !line.contains("ROUTE")).map(str::split_whitespace);
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    assert!(columns.any(|(name, rate)| name == "ERR/S" && rate != "0"), "{shown}");
}

#[test]
fn the_dashboard_and_the_alerts_read_the_failures() {
    let dashboard = include_str!("../../../deploy/grafana/dashboards/nearside.json");
    let alerts = include_str!("../../../deploy/helm/nearside/files/rules.yaml");
    assert!(
        dashboard.contains(RESPONSES) && dashboard.contains(FAILURES) && alerts.contains(FAILURES)
    );
}

async fn has_counted_and_timed(sidecar: &Sidecar, callers: u64, each_waited: Duration) {
    sidecar.await_metric(FAILURES, &["reason=\"abandoned\""], callers).await;
    assert_eq!(sidecar.metric(REQUESTS, &["code=\"499\""]).await, callers);
    assert_eq!(sidecar.metric(REQUESTS, &[]).await, callers);
    assert_eq!(sidecar.metric("nearside_request_duration_seconds_count", &[]).await, callers);
    let bucket = format!("le=\"{}\"", each_waited.as_secs_f64());
    assert_eq!(sidecar.metric("nearside_request_duration_seconds_bucket", &[&bucket]).await, 0);
    assert_eq!(sidecar.admin("/status").await.json()["routes"][0]["abandoned"], callers);
}

#[tokio::test]
async fn grpc_callers_who_give_up_are_counted_and_timed() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    let (client, mut calls) = (H2Client::connect(ways.far.outbound()).await, Vec::new());
    let mut served = Vec::new();
    for _ in 0..10 {
        calls.push(super::start(&client).await);
        served.push(app.accept().await);
    }

    tokio::time::sleep(Duration::from_millis(60)).await;
    drop(calls);

    for sidecar in [&ways.far, &ways.near] {
        has_counted_and_timed(sidecar, 10, Duration::from_millis(50)).await;
        assert_eq!(sidecar.metric(RESPONSES, &["CANCELLED"]).await, 10);
    }
}

#[tokio::test]
async fn so_are_http_1_callers_whether_they_reset_or_close() {
    let (app, _gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let mut callers = Vec::new();
    for _ in 0..10 {
        callers.push(Raw::open(sidecar.inbound(), "GET / HTTP/1.1\r\nHost: app\r\n\r\n").await);
    }
    app.await_calls(10).await;

    tokio::time::sleep(Duration::from_millis(60)).await;
    callers.drain(..5).for_each(Raw::reset);
    drop(callers);

    has_counted_and_timed(&sidecar, 10, Duration::from_millis(50)).await;
}
