//! `nearside advise` leads to `until_changed`.

use serde_json::json;

use super::{Chain, LASTING, Pod, entry, reads};
use crate::advice::{advise, parsed, predicted};
use crate::support::{Redis, eventually};

const SUGGESTED: &str = "Cache GET /deal of s1 until it changes";

fn advice_of(pods: &[Pod], flags: &[&str]) -> String {
    advise(&pods.iter().map(|pod| pod.sidecar.address("admin")).collect::<Vec<_>>(), flags)
}

/// The edge reads, and only the middle sidecar sees the writes to the last service.
async fn observed(cluster: &str) -> Chain {
    observed_with(cluster, "routes: []").await
}

async fn observed_with(cluster: &str, first: &str) -> Chain {
    let routes = [first, "routes: []"].map(str::to_owned);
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

    for _ in 0..16 {
        chain.0[0].call("s1", "/deal/notes").method("PUT").customer("a").await;
        for _ in 0..5 {
            chain.get("/deal", "a").await;
        }
    }
    let advice = advice_of(&chain.0, &["--until-changed", "s"]);
    assert!(advice.contains("In all, it changed 7 times with no write to s1"), "{advice}");
    assert!(advice.contains("`--until-changed 's'` matches no service"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn once_confirmed_it_is_in_the_config_and_a_write_shows_through_it() {
    let redis = Redis::start().await;
    let chain = observed(&redis.config()).await;
    assert!(parsed(&advice_of(&chain.0, &[]))["services"].is_null());

    let partly = advice_of(&chain.0, &["--until-changed", "s1"]);
    assert!(predicted(&partly) < 1.0 && partly.contains("`--until-changed s2`"), "{partly}");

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

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_is_kept_from_a_service_with_a_narrowed_write_and_from_an_inherited_share() {
    let redis = Redis::start().await;
    for (route, why) in [
        ("match: PUT /other, invalidates: /list", "outdates only what its `invalidates` lists"),
        ("match: 'GET /**', share: customer", "would take `share: customer` from `GET /**`"),
    ] {
        let chain = observed_with(&redis.config(), &format!("routes: [{{ {route} }}]")).await;
        let advice = advice_of(&chain.0, &["--until-changed", "*"]);
        assert!(advice.contains(why) && parsed(&advice)["services"]["s1"].is_null(), "{advice}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_names_the_settings_and_the_ttl_that_could_leave_an_answer_outdated() {
    let redis = Redis::start().await;
    let keys = format!("writes_affect: customer, {}", reads("share: customer"));
    let chain = Chain::start(&format!("mode: observe\n{}", redis.config()), &[keys]).await;
    for _ in 0..40 {
        chain.get("/deal", "a").await;
    }
    let advice = advice_of(&chain.0, &["--until-changed", "*"]);
    for text in [SUGGESTED, "`writes_affect` of s1", "takes `share: customer`", "outdated by 1"] {
        assert!(advice.contains(text), "{text}: {advice}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_needs_the_services_own_sidecar_even_one_that_makes_no_call() {
    let redis = Redis::start().await;
    for (cluster, is_able) in [(redis.config(), true), (String::new(), false)] {
        let provider = Pod::start(&cluster, "s1", "").await;
        let services = entry("s1", &[provider.sidecar.inbound()], "");
        let caller =
            Pod::start(&format!("mode: observe\n{}", redis.config()), "s0", &services).await;
        let pods = [caller, provider];
        pods[0].call("s1", "/deal/notes").method("PUT").await;
        for _ in 0..40 {
            pods[0].call("s1", "/deal").await;
        }
        let routes = |pods| {
            let advice = advice_of(pods, &["--until-changed", "*"]);
            parsed(&advice)["services"]["s1"]["routes"].to_string()
        };
        let (alone, both) = (routes(&pods[..1]), routes(&pods));
        assert!(alone.contains("invalidates") && !alone.contains("until_changed"), "{alone}");
        // A `ttl` would outlast the write below the path whenever the route fell back on it.
        assert_eq!(both.contains(r#"{"ttl":"0s","until_changed":"1h"}"#), is_able, "{both}");
        assert_eq!(both.contains("invalidates"), !is_able);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_dry_run_is_judged_by_the_hits_that_would_have_been_wrong() {
    let redis = Redis::start().await;
    let chain = Chain::start(&redis.config(), &[reads(&format!("{LASTING}, mode: observe"))]).await;
    let await_advice = async |text| {
        eventually(text, async || {
            for _ in 0..30 {
                chain.get("/deal", "a").await;
            }
            advice_of(&chain.0, &[]).contains(text)
        })
        .await;
    };
    await_advice("GET /deal of s1 has held up").await;
    chain.last().state.change("a");
    await_advice("Do not enforce `until_changed` for GET /deal of s1").await;
}
