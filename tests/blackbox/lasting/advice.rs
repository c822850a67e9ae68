//! `nearside advise` leads to `until_changed`.

use serde_json::json;

use super::{Chain, LASTING, Pod, reads};
use crate::advice::{advise, parsed, predicted};
use crate::support::Redis;

const SUGGESTED: &str = "Cache GET /deal of s1 until it changes";

fn advice_of(pods: &[Pod], flags: &[&str]) -> String {
    advise(&pods.iter().map(|pod| pod.sidecar.address("admin")).collect::<Vec<_>>(), flags)
}

/// The edge reads, and only the middle sidecar sees the writes to the last service.
async fn observed(cluster: &str) -> Chain {
    let routes = vec!["routes: []".to_owned(); 2];
    let chain = Chain::start(&format!("mode: observe\n{cluster}"), &routes).await;
    for number in 1..=60 {
        chain.get("/deal", "a").await;
        if number % 10 == 5 {
            chain.0[1].call("s2", "/deal/notes").method("PUT").customer("a").await;
        }
    }
    chain
}

#[tokio::test]
async fn a_change_is_explained_by_a_write_that_another_sidecar_sent_and_by_nothing_else() {
    let chain = observed("").await;
    let advice = advice_of(&chain.0, &[]);
    let flags = "ask again with `--until-changed s1 --until-changed s2`";
    assert!(advice.contains(SUGGESTED) && advice.contains(flags), "{advice}");
    assert!(advice.contains("until_changed: about 88.3% would hit"), "{advice}");

    let without_redis = advice_of(&chain.0, &["--until-changed", "*"]);
    assert!(without_redis.contains("every sidecar needs `cluster: { redis: URL }`."));
    assert!(parsed(&without_redis)["services"].is_null());

    assert!(advice_of(&chain.0[..1], &[]).contains("Do not cache GET /deal of s1"));
    chain.last().state.change("a");
    chain.get("/deal", "a").await;
    let advice = advice_of(&chain.0, &["--until-changed", "*"]);
    assert!(!advice.contains(SUGGESTED) && advice.contains("changed once with no write seen"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn once_confirmed_it_is_in_the_config_and_a_write_shows_through_it() {
    let redis = Redis::start().await;
    let chain = observed(&redis.config()).await;
    assert!(parsed(&advice_of(&chain.0, &[]))["services"].is_null());

    let advice = advice_of(&chain.0, &["--until-changed", "s*"]);
    let services = parsed(&advice)["services"].take();
    let route = json!({ "match": "GET /deal", "cache": { "ttl": "0s", "until_changed": "1h" } });
    assert_eq!([&services["s1"]["routes"], &services["s2"]["routes"]], [&json!([route]); 2]);
    assert!(predicted(&advice) > 80.0, "{advice}");
    for pod in &chain.0 {
        let (rest, _) = pod.config.split_once("services:").unwrap();
        let rest = rest.replace("mode: observe\n", "");
        pod.sidecar.reload(&format!("{rest}services: {services}")).await;
    }
    assert_eq!(chain.warm("/deal", "a").await, "0 6");
    chain.last().write("/deal/notes", "a").await;
    chain.await_page("/deal", "a", "0 7").await;
}

#[tokio::test]
async fn it_adds_no_invalidates_that_would_narrow_a_write_for_a_route_that_lasts() {
    let routes = reads(LASTING).replace("/**", "/list");
    let chain = Chain::start("mode: observe\n", &[routes]).await;
    chain.get("/deal/notes", "b").method("PUT").await;
    for _ in 0..40 {
        chain.get("/deal", "a").await;
    }
    let advice = advice_of(&chain.0, &[]);
    assert!(advice.contains("Cache GET /deal of s1") && advice.contains("written by hand"));
    assert!(parsed(&advice)["services"].is_null(), "{advice}");
}
