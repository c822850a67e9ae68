//! Facts between sidecars that differ, and facts that are large.

use std::fmt::Write;

use super::{HEADER, PROPAGATE, Pod, Setup};
use crate::support::{Call, Origin, noise, reply};

#[tokio::test]
async fn a_large_answer_travels_compressed_within_the_headers_cap() {
    let orders = (0..600).fold(String::new(), |mut text, id| {
        write!(text, r#"{{"id":{id},"status":"shipped","currency":"EUR","total":{}}},"#, id * 37)
            .unwrap();
        text
    });
    assert!(orders.len() > 30_000);
    for (body, calls) in [(orders.into_bytes(), 1), (noise(10_000), 2)] {
        let own = body.clone();
        let customers =
            Origin::new(move |_| std::future::ready(reply(200, &[], own.clone()))).await;
        let (api, deals) = Pod::pair(&customers, PROPAGATE).await;
        let outer = api.receive_from("acme").await;
        assert_eq!([outer.look_up().await.body, outer.look_up().await.body], [&body[..]; 2]);

        let inner = deals.receive(outer.next()).await;

        assert_eq!(inner.look_up().await.body, body);
        assert!(inner.seen.header(HEADER).len() <= 6 << 10);
        assert_eq!(customers.calls(), calls);
        assert_eq!(
            deals.sidecar.metric("nearside_calls_not_saved_total", &["no_fact"]).await,
            calls as u64 - 1
        );
    }
}

#[tokio::test]
async fn sidecars_that_give_a_service_different_ports_share_its_facts() {
    let customers = Origin::counting(&[]).await;
    let (api, deals) = Pod::pair(&customers, "propagate: { ttl: 1m }").await;
    for pod in [&api, &deals] {
        let own_port = "  customers:\n    listen: 127.0.0.1:0\n";
        pod.sidecar.reload(&pod.config.replace("  customers:\n", own_port)).await;
    }
    let on_own_port = |pod: &Pod, serving: &super::Serving| {
        let call = Call::to(pod.sidecar.address("services.customers"), "/customers/1");
        ["traceparent", "tracestate"]
            .iter()
            .fold(call, |call, name| call.header(name, serving.seen.header(name)))
    };
    let outer = api.receive_from("acme").await;
    on_own_port(&api, &outer).await;
    on_own_port(&api, &outer).over_h2().await;

    let inner = deals.receive(outer.next()).await;

    assert_eq!(on_own_port(&deals, &inner).text().await, "1");
    assert_eq!(on_own_port(&deals, &inner).over_h2().await.text(), "2");
    for (host, answer) in [("customers", "3"), ("localhost:3000", "4"), ("localhost:4000", "5")] {
        assert_eq!(on_own_port(&deals, &inner).header("host", host).text().await, answer);
    }
}

#[tokio::test]
async fn a_cache_that_is_skipped_after_a_write_says_so() {
    let customers = Origin::counting(&[]).await;
    let api =
        Pod::start(&customers, Setup { route: "cache: { ttl: 1m }", ..Setup::default() }).await;
    let request = api.receive_from("acme").await;
    request.call("customers", "/find").method("POST").await;

    assert_eq!(
        request.look_up().await.header("cache-status"),
        "nearside; fwd=bypass; detail=follows_write"
    );
    assert_eq!(api.sidecar.metric("nearside_calls_not_saved_total", &["follows_write"]).await, 1);
    assert_eq!(api.sidecar.metric("nearside_cache_requests_total", &["bypass"]).await, 1);
}
