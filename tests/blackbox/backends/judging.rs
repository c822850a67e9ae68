//! A canary's faults show in its own figures, however the cache and retries hide them from the app.

use super::{Versions, to_canary};
use crate::support::{Browser, Collector, Origin, Program, Sidecar, nearside, reply};

/// The canary has had 10 calls and failed 5. The stable version has had 10, of which 9 were hits.
async fn judged(more: &str) -> (Versions, Sidecar) {
    let canary = Origin::new(async |seen| match seen.target.as_str() {
        "/hangs" => std::future::pending().await,
        target => reply(if target == "/fails" { 500 } else { 200 }, &[], ""),
    });
    let versions = Versions { canary: canary.await, ..Versions::start().await };
    let routes =
        "routes: [{ match: /cached, cache: { ttl: 1h } }, { match: /hangs, timeout: 10ms }]";
    let sidecar = Sidecar::start(&format!("name: api\n{more}{}", versions.config(0, routes))).await;
    for path in [&["/fails"; 4][..], &["/hangs"], &["/"; 5]].concat() {
        to_canary(sidecar.call(path)).await;
        sidecar.call("/cached").await;
    }
    (versions, sidecar)
}

#[tokio::test]
async fn metrics_spans_top_and_explain_name_the_backend() {
    let collector = Collector::new().await;
    let (versions, sidecar) = judged(&collector.config("sample: 100%")).await;
    for (name, labels, value) in [
        ("calls_asked_total", &["stable"][..], 10),
        ("requests_total", &["stable", "200"], 1),
        ("failures_total", &["stable"], 0),
        ("failures_total", &["canary", "http_status"], 5),
        ("errors_total", &["canary", "http_response_timeout"], 1),
        ("request_duration_seconds_count", &["canary"], 10),
    ] {
        assert_eq!(
            sidecar.metric(&format!("nearside_backend_{name}"), labels).await,
            value,
            "{name}"
        );
    }
    let spans = collector.await_spans(20).await;
    let of = |backend| spans.iter().filter(|own| own.get("nearside.backend") == backend).count();
    assert_eq!([of("stable"), of("canary")], [10, 10]);

    let run = |words: &[&str]| {
        let admin = format!("--admin={}", sidecar.address("admin"));
        String::from_utf8(nearside().args(words).arg(admin).output().unwrap().stdout).unwrap()
    };
    let top = run(&["top"]);
    let has_row = |backend, failed| {
        top.lines().any(|own| own.contains(backend) && own.trim_end().ends_with(failed))
    };
    assert!(has_row("canary", " 50.0%") && has_row("stable", " 0.0%"), "{top}");

    sidecar.reload(&versions.config(10, "sticky: customer")).await;
    for (header, said) in [
        ("x-canary: 1", "`canary`, by `when`"),
        (
            "a: b",
            "drawn for each call, by the weights: stable 90%, canary 10%; what follows is for `stable`",
        ),
        ("x-customer-id: a", "which this caller sticks to"),
    ] {
        let text = run(&["explain", "GET", "users/a", "-H", header]);
        assert!(text.contains(said) && text.contains("the backend"), "{text}");
    }
    assert_eq!(sidecar.metric("nearside_backend_calls_asked_total", &[]).await, 20);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs chromium"]
async fn both_pages_show_each_backend() {
    let (_versions, sidecar) = judged("").await;
    let (port, admin) = (crate::support::DeadPort::lent(), sidecar.address("admin"));
    let arguments =
        ["dashboard", &format!("--admin={admin}"), &format!("--port={}", port.address.port())];
    let _dashboard = Program::of(nearside().args(arguments).stdout(std::process::Stdio::null()));
    crate::support::eventually("dashboard", async || {
        std::net::TcpStream::connect(port.address).is_ok()
    })
    .await;
    for (page, name) in [(admin, "backends-status"), (port.address, "backends-dashboard")] {
        let mut browser = Browser::open(&format!("http://{page}/"));
        for (backend, expected) in [("canary", ["10", "50.0%"]), ("stable", ["1", "0.0%"])] {
            let row = browser.row("#backends", backend);
            assert_eq!([&row["Sent in all"], &row["Errors in all"]], expected, "{row}");
        }
        browser.screenshots(name);
    }
}
