//! `verify` notices data that has changed behind the mesh's back.

use super::{Chain, LASTING, await_reason, is_hit, reads};
use crate::support::{Origin, Redis, Sidecar, eventually, reply};

const VERIFICATIONS: &str = "nearside_cache_verifications_total";
const DISTRUSTED: &str = "nearside_cache_distrusted";

fn verified() -> String {
    reads(&LASTING.replace("verify: 0%", "verify: 100%"))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_change_that_no_write_explains_puts_the_route_at_fault_back_on_its_ttl() {
    let redis = Redis::start().await;
    // Only the top verifies, and its check must get past the cache below it.
    let chain = Chain::start(&redis.config(), &[verified(), reads(LASTING)]).await;
    let middle = &chain.0[1];
    chain.warm("/page", "a").await;
    chain.warm("/other", "b").await;

    chain.last().state.change("a");
    chain.last().state.change("b");
    chain.await_page("/page", "a", "0 1").await;

    middle.sidecar.await_metric(DISTRUSTED, &["s2"], 1).await;
    let line = middle.sidecar.await_log("a cached answer changed with no write seen").await;
    assert_eq!(line["route"], "GET /**");
    chain.await_page("/other", "b", "0 1").await;
    await_reason(middle.call("s2", "/page").customer("a"), "distrusted").await;
    chain.await_reason("/page", "untracked_read").await;

    middle.sidecar.reload(&middle.config.replace("1h", "2h")).await;
    chain.warm("/page", "a").await;
    middle.sidecar.await_metric(DISTRUSTED, &[], 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_difference_that_a_write_explains_a_moment_later_is_no_fault() {
    let redis = Redis::start().await;
    let chain = Chain::start(&redis.config(), &[verified()]).await;
    let edge = &chain.0[0].sidecar;
    chain.warm("/page", "a").await;

    chain.last().state.change("a");
    chain.await_page("/page", "a", "1").await;
    chain.last().write("/", "b").await;

    eventually("a verdict", async || edge.metric(VERIFICATIONS, &["\"explained"]).await > 0).await;
    assert_eq!(edge.metric(VERIFICATIONS, &["unexplained"]).await, 0);
    assert_eq!(chain.warm("/page", "a").await, "1");
}

#[tokio::test]
async fn a_plain_route_counts_its_wrong_answers_but_not_another_layout_of_the_same() {
    let app = Origin::new(async |seen| match (seen.target.as_str(), seen.number) {
        ("/same", 1) => reply(200, &[], r#"{"a":1,"b":2}"#),
        ("/same", _) => reply(200, &[], r#"{ "b": 2, "a": 1 }"#),
        (_, number) => reply(200, &[], number.to_string()),
    })
    .await;
    let sidecar = Sidecar::calling(&app, "cache: { ttl: 1h, verify: 100% }").await;
    for target in ["/same", "/changes"] {
        sidecar.call(target).await;
        assert!(is_hit(&sidecar.call(target).await));
    }

    sidecar.await_metric(VERIFICATIONS, &["\"same"], 1).await;
    sidecar.await_metric(VERIFICATIONS, &["unexplained"], 1).await;
    assert!(!is_hit(&sidecar.call("/changes").await));
    assert_eq!(sidecar.metric("nearside_calls_not_saved_total", &[]).await, 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_plain_cache_below_is_no_fault_of_the_route_that_is_built_on_it() {
    let redis = Redis::start().await;
    let plain = reads("share: customer, cache: { ttl: 1h }");
    let chain = Chain::start(&redis.config(), &[verified(), plain]).await;
    let edge = &chain.0[0].sidecar;
    chain.warm("/page", "a").await;

    chain.last().write("/page", "a").await;
    chain.await_page("/page", "a", "0 1").await;

    eventually("a verdict", async || edge.metric(VERIFICATIONS, &["unknown"]).await > 0).await;
    assert_eq!(edge.metric(DISTRUSTED, &[]).await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_verification_leaves_an_observed_route_below_alone() {
    let redis = Redis::start().await;
    let above = verified().replace("0s", "1m");
    let chain =
        Chain::start(&redis.config(), &[above, reads(&format!("{LASTING}, mode: observe"))]).await;
    let middle = &chain.0[1];
    let count = async || {
        middle.call("s2", "/page").customer("a").await;
        middle.sidecar.metric("nearside_observed_calls_total", &["same"]).await
    };
    eventually("an observed hit", async || count().await > 0).await;

    chain.warm("/page", "a").await;
    let verified = async || chain.0[0].sidecar.metric(VERIFICATIONS, &["same"]).await;
    eventually("a verdict", async || verified().await > 0).await;

    // A difference would have ended the entry at once.
    let before = count().await;
    assert_eq!(count().await, before + 1);
    assert_eq!(middle.sidecar.metric("nearside_calls_not_saved_total", &["invalidated"]).await, 0);
}
