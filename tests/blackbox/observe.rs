//! `mode: observe` and `mode: bypass`.

mod parity;

use crate::support::{Call, Origin, Sidecar, all, reply};

const OBSERVED: &str = "nearside_observed_calls_total";
const WOULD_REFUSE: &str = "nearside_observed_refusals_total";

#[tokio::test]
async fn an_observed_cache_changes_no_answer_and_says_how_often_it_would_have_been_wrong() {
    let users =
        Origin::new(
            |seen| async move { reply(200, &[], if seen.number <= 8 { "old" } else { "new" }) },
        )
        .await;
    let sidecar = Sidecar::calling(&users, "mode: observe, cache: { ttl: 1h }").await;

    for number in 1..=10 {
        let answer = sidecar.call("/a").await;
        assert_eq!(
            (&*answer.text(), &*answer.header("cache-status")),
            (if number <= 8 { "old" } else { "new" }, "")
        );
    }
    sidecar.await_metric(OBSERVED, &["remedy=\"cache\"", "answer=\"same\""], 7).await;
    sidecar.await_metric(OBSERVED, &["answer=\"different\""], 2).await;

    // Neither a write nor another caller would have been followed by a hit.
    sidecar.call("/a").method("PUT").await;
    sidecar.call("/a").await;
    sidecar.call("/a").bearer("ann").await;
    assert_eq!((users.calls(), sidecar.metric(OBSERVED, &[]).await), (13, 9));
}

#[tokio::test]
async fn a_reload_switches_the_mode_and_nothing_kept_in_one_is_served_in_another() {
    let users = Origin::counting(&[]).await;
    let config =
        |mode| format!("mode: {mode}\n{}", Sidecar::calling_config(&users, "cache: { ttl: 1h }"));
    let sidecar = Sidecar::start(&config("observe")).await;

    for (mode, answers) in [
        ("observe", ["1", "2"]),
        ("enforce", ["3", "3"]),
        ("bypass", ["4", "5"]),
        ("enforce", ["6", "6"]),
    ] {
        if answers[0] != "1" {
            sidecar.reload(&config(mode)).await;
        }
        assert_eq!([sidecar.call("/a").text().await, sidecar.call("/a").text().await], answers);
    }
}

fn guarding(app: &Origin, mode: &str) -> String {
    format!(
        "mode: {mode}
caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  deny:
    - {{ match: /never, mode: bypass }}
    - {{ match: /trial, mode: observe }}
    - {{ match: /firm, mode: enforce }}
    - {{ name: large, max_body: 4, mode: observe }}
    - {{ match: /usual }}
  limits:
    - {{ name: trial, per: [customer], rate: 2/h, match: /limited, mode: observe }}
    - {{ name: usual, rate: 5/h, match: /limited }}"
    )
}

#[tokio::test]
async fn observed_rules_count_beside_enforced_ones_and_bypass_overrules_all() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::start(&guarding(&app, "enforce")).await;
    let statuses = async |paths: &[&str]| {
        let mut statuses = Vec::new();
        for path in paths {
            statuses.push(sidecar.get(path).customer("acme").status().await);
        }
        statuses
    };
    let paths = ["/never", "/trial", "/firm", "/usual", "/limited"];

    assert_eq!(statuses(&["/limited"; 6]).await, [200, 200, 200, 200, 200, 429]);
    assert_eq!(sidecar.metric(WOULD_REFUSE, &["kind=\"limit\"", "rule=\"trial\""]).await, 3);
    assert_eq!(statuses(&paths).await, [200, 200, 403, 403, 429]);
    assert_eq!(sidecar.metric(WOULD_REFUSE, &["kind=\"deny\"", "rule=\"2\""]).await, 1);
    for upload in [sidecar.get("/"), sidecar.get("/").header("transfer-encoding", "chunked")] {
        assert_eq!(upload.method("POST").body("12345").status().await, 200);
        assert_eq!(app.seen().pop().unwrap().body, "12345");
    }
    assert_eq!(sidecar.metric(WOULD_REFUSE, &["rule=\"large\""]).await, 2);

    sidecar.reload(&guarding(&app, "observe")).await;
    assert_eq!(statuses(&paths).await, [200, 200, 403, 200, 200]);
    assert_eq!(sidecar.metric(WOULD_REFUSE, &["kind=\"limit\""]).await, 4);
    sidecar.reload(&guarding(&app, "bypass")).await;
    assert_eq!(statuses(&paths).await, [200; 5]);
}

#[tokio::test]
async fn an_observing_sidecar_removes_no_header_and_refuses_no_call() {
    let app = Origin::echoing("x-customer-id").await;
    let more = "mode: observe\ncaller: { customer: { header: x-customer-id }, trust: { identity: [] } }\n\
                outbound: { listen: '127.0.0.1:0', unlisted: deny }";
    let sidecar = Sidecar::in_front_of(&app, more).await;

    assert_eq!(sidecar.get("/").customer("acme").text().await, "acme");
    assert_eq!(sidecar.get("/").customer("a").customer("b").status().await, 200);
    assert_eq!(
        Call::to(sidecar.outbound(), "/").header("host", &app.to_string()).status().await,
        200
    );
}

#[tokio::test]
async fn observed_lookups_go_singly_and_their_batches_are_counted() {
    let users = Origin::counting(&[]).await;
    let route = "mode: observe, batch: { request: 'GET /users?ids={ids}', window: 5s, max_wait: 10s, max_size: 5 }";
    let sidecar = Sidecar::start(
        &Sidecar::calling_config(&users, route).replace("'/**'", "'GET /users/{id}'"),
    )
    .await;

    all((0..10).map(|id| sidecar.call(&format!("/users/{id}")))).await;

    assert!(users.seen().iter().all(|seen| seen.target.starts_with("/users/")));
    assert_eq!((users.calls(), sidecar.metric(OBSERVED, &["remedy=\"batch\""]).await), (10, 8));
}

#[tokio::test]
async fn an_observed_fact_answers_nothing_and_is_counted_once() {
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let users = Origin::counting(&[]).await;
    let calling = Sidecar::calling_config(
        &users,
        "mode: observe, propagate: { ttl: 1m }, cache: { ttl: 1m }",
    );
    let config = format!(
        "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\ncontext: {{ keys: [{{ env: KEY }}] }}\n{calling}"
    );
    let sidecar =
        Sidecar::start_with(&config, |command, _| _ = command.env("KEY", "k".repeat(32))).await;
    let request = tokio::spawn(sidecar.get("/").into_future());
    app.await_calls(1).await;

    for number in ["1", "2"] {
        let answer =
            sidecar.call("/a").header("tracestate", app.seen()[0].header("tracestate")).await;
        assert_eq!((&*answer.text(), &*answer.header("nearside-context")), (number, ""));
    }
    gate.open();
    request.await.unwrap();

    sidecar.await_metric(OBSERVED, &["remedy=\"context\"", "answer=\"different\""], 1).await;
    assert_eq!(sidecar.metric(OBSERVED, &[]).await, 1);
}
