use super::{HEADER, PROPAGATE, Pod, Setup};
use crate::support::{Call, Origin, eventually, reply};

#[tokio::test]
async fn what_one_service_looked_up_answers_the_next_with_no_call() {
    let customers = Origin::counting(&[("etag", "\"1\""), ("x-a", "1"), ("x-a", "2")]).await;
    let (api, deals) = Pod::pair(&customers, PROPAGATE).await;
    let outer = api.receive_from("acme").await;
    outer.look_up().bearer("ann").await;

    let inner = deals.receive(outer.next()).await;
    let answer = inner.look_up().bearer("the service's own").await;

    assert_eq!(
        (answer.status, answer.text(), answer.header("x-a")),
        (200, "1".into(), "1, 2".into())
    );
    assert_eq!(answer.header("cache-status"), "nearside; hit; detail=context");
    assert_eq!(inner.look_up().over_h2().await.header("etag"), "\"1\"");
    assert_eq!(customers.calls(), 1);
    assert_eq!(deals.sidecar.metric("nearside_context_requests_total", &["hit"]).await, 2);
    assert_eq!(inner.call("customers", "/customers/2").text().await, "2");
}

#[tokio::test]
async fn a_received_fact_serves_that_request_only_and_never_enters_the_cache() {
    let customers = Origin::counting(&[]).await;
    let (api, deals) =
        Pod::pair(&customers, &format!("{PROPAGATE}, share: customer, cache: {{ ttl: 1m }}")).await;
    let outer = api.receive_from("acme").await;
    outer.look_up().await;
    let inner = deals.receive(outer.next()).await;
    assert_eq!(inner.look_up().text().await, "1");

    assert_eq!(deals.receive_from("acme").await.look_up().text().await, "2");
}

#[tokio::test]
async fn an_answer_from_the_cache_travels_too() {
    let customers = Origin::counting(&[]).await;
    let (api, deals) =
        Pod::pair(&customers, &format!("{PROPAGATE}, share: customer, cache: {{ ttl: 1m }}")).await;
    api.receive_from("acme").await.look_up().await;

    let outer = api.receive_from("acme").await;
    assert_eq!(outer.look_up().await.header("cache-status"), "nearside; hit");

    assert_eq!(deals.receive(outer.next()).await.look_up().text().await, "1");
}

#[tokio::test]
async fn a_scope_ends_with_its_response() {
    let customers = Origin::counting(&[]).await;
    let api = Pod::start(&customers, Setup::default()).await;
    let request = api.receive_from("acme").await;
    let look_up = request.look_up();
    assert_eq!([look_up.clone().text().await, look_up.clone().text().await], ["1", "1"]);

    request.finish().await;
    api.sidecar.await_metric("nearside_context_scopes", &[], 0).await;

    assert_eq!(look_up.text().await, "2");
}

#[tokio::test]
async fn a_receiver_caps_a_fact_at_its_own_ttl_and_the_fresh_one_travels_on() {
    let customers = Origin::counting(&[]).await;
    let last = Pod::start(&customers, Setup::default()).await;
    let brief = "propagate: { ttl: 1s, share: customer }";
    let next = Some(last.sidecar.inbound());
    let middle = Pod::start(&customers, Setup { route: brief, next, ..Setup::default() }).await;
    let first =
        Pod::start(&customers, Setup { next: Some(middle.sidecar.inbound()), ..Setup::default() })
            .await;
    let outer = first.receive_from("acme").await;
    outer.look_up().await;
    let inner = middle.receive(outer.next()).await;

    eventually("a new fetch", async || inner.look_up().text().await != "1").await;

    let innermost = last.receive(inner.next()).await;
    assert_ne!(innermost.look_up().text().await, "1");
    assert_eq!(outer.look_up().text().await, "1");
}

#[tokio::test]
async fn after_fifty_hops_each_entry_appears_once() {
    let customers = Origin::counting(&[]).await;
    let pod = Pod::start(&customers, Setup::default()).await;
    let itself =
        format!("next: {{ send_context: true, endpoints: ['{}'] }}", pod.sidecar.inbound());
    pod.sidecar.reload(&format!("{}{itself}", pod.config)).await;

    let mut hops = vec![pod.receive_from("acme").await];
    for _ in 0..50 {
        let here = hops.last().unwrap();
        assert_eq!(here.look_up().text().await, "1");
        // This app also copies the header that it was given.
        hops.push(pod.receive(here.next().header(HEADER, here.seen.header(HEADER))).await);
    }

    assert_eq!(hops[50].entries().len(), 2);
    assert_eq!(hops[50].entries(), hops[1].entries());
    assert_eq!(hops[50].seen.header("tracestate").matches("nearside=").count(), 1);
}

#[tokio::test]
async fn whole_facts_are_left_out_to_keep_the_header_within_its_cap() {
    let customers = Origin::new(|_| async { reply(200, &[], vec![b'x'; 1000]) }).await;
    let (api, deals) = Pod::pair(&customers, PROPAGATE).await;
    let outer = api.receive_from("acme").await;
    for id in 0..10 {
        outer.call("customers", &format!("/{id}")).await;
    }

    let inner = deals.receive(outer.next()).await;
    for id in 0..10 {
        assert_eq!(inner.call("customers", &format!("/{id}")).await.body.len(), 1000);
    }

    assert!(inner.seen.header(HEADER).len() <= 6 << 10);
    let carried = inner.entries().len() - 1;
    assert!((3..10).contains(&carried));
    assert_eq!(customers.calls(), 20 - carried);
    assert_eq!(
        api.sidecar.metric("nearside_context_left_out_total", &[]).await,
        10 - carried as u64
    );
}

#[tokio::test]
async fn an_answer_too_large_to_be_a_fact_arrives_whole() {
    let customers = Origin::new(|_| async {
        let (frames, response) = crate::support::streamed(&[]);
        for _ in 0..100 {
            frames.send(Ok(http_body::Frame::data(vec![b'x'; 1000].into()))).unwrap();
        }
        response
    });
    let customers = customers.await;
    let api = Pod::start(&customers, Setup::default()).await;
    let request = api.receive_from("acme").await;

    for _ in 0..2 {
        assert_eq!(request.look_up().await.body.len(), 100_000);
    }
    assert_eq!(customers.calls(), 2);
}

#[tokio::test]
async fn a_consumer_can_use_the_context_that_a_producer_put_on_a_message() {
    let customers = Origin::counting(&[]).await;
    let (producer, consumer) = Pod::pair(&customers, PROPAGATE).await;
    let message = producer.receive_from("acme").await.look_up().await.header(HEADER);
    assert!(message.bytes().all(|byte| byte.is_ascii_graphic()));

    let look_up = Call::to(consumer.sidecar.outbound(), "/customers/1").header("host", "customers");
    let look_up = look_up.header(HEADER, &message);

    assert_eq!(look_up.clone().customer("acme").text().await, "1");
    assert_eq!(look_up.customer("zeta").text().await, "2");
    assert_eq!(customers.seen()[1].header(HEADER), "");
}

#[tokio::test]
async fn a_fact_from_the_cache_is_as_old_as_its_fetch_even_for_a_conditional_lookup() {
    let customers = Origin::counting(&[]).await;
    let route = "propagate: { ttl: 300ms }, cache: { ttl: 1h }";
    let api = Pod::start(&customers, Setup { route, ..Setup::default() }).await;
    let look_up = Call::to(api.sidecar.outbound(), "/1")
        .header("host", "customers")
        .header("if-none-match", "\"x\"");

    eventually("an answer too old to travel", async || {
        // The marks and the origin are always there.
        look_up.clone().await.header(HEADER).split(',').count() == 2
    })
    .await;

    assert_eq!(customers.calls(), 1);
}

#[tokio::test]
async fn a_lookup_that_insists_on_a_new_answer_gets_one_and_a_refusal_ends_the_fact() {
    let customers =
        Origin::new(|seen| async move { reply(if seen.number == 1 { 200 } else { 403 }, &[], "") })
            .await;
    let api = Pod::start(&customers, Setup::default()).await;
    let request = api.receive_from("acme").await;
    request.look_up().await;

    assert_eq!(request.look_up().header("cache-control", "max-age=0").status().await, 403);
    assert_eq!(request.look_up().status().await, 403);
}
