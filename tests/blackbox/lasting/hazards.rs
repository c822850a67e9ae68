//! Each way that an answer could outlast its change, and its remedy.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rustix::process::Signal;

use super::{Chain, LASTING, Pod, await_hit, await_reason, entry, is_hit, reads, start_sidecar};
use crate::support::{Raw, Redis, Sidecar, eventually};

const RECEIVED: (&str, &[&str]) = ("nearside_change_messages_total", &["received"]);
const FEED: &str = "nearside:2:{nearside:1:changes:s2}:feed";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn news_that_overtakes_a_fetch_keeps_its_answer_from_the_cache_and_from_who_joins_later() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    chain.warm("/page", "a").await;
    let edge = &chain.0[0].sidecar;
    let overtaken = tokio::spawn(chain.get("/held", "a").into_future());
    let middle = &chain.0[1].sidecar;
    let has_read = async || is_hit(&chain.0[1].call("s2", "/held").customer("a").await);
    eventually("the read below", async || {
        chain.last().app.seen().iter().any(|own| own.target == "/held") && has_read().await
    })
    .await;
    let heard =
        [edge.metric(RECEIVED.0, RECEIVED.1).await, middle.metric(RECEIVED.0, RECEIVED.1).await];

    chain.last().write("/", "a").await;
    edge.await_metric(RECEIVED.0, RECEIVED.1, heard[0] + 1).await;
    middle.await_metric(RECEIVED.0, RECEIVED.1, heard[1] + 1).await;
    let asked = edge.metric("nearside_calls_asked_total", &[]).await;
    let later = tokio::spawn(chain.get("/held", "a").into_future());
    eventually("the later call", async || {
        edge.metric("nearside_calls_asked_total", &[]).await > asked
    })
    .await;
    chain.0[1].state.gate.open();

    assert_eq!(overtaken.await.unwrap().text(), "0 0");
    assert_eq!(later.await.unwrap().text(), "0 1");
    assert_eq!(chain.warm("/held", "a").await, "0 1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_last_message_that_is_lost_or_a_redis_that_is_emptied_ends_the_answer() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    for (mishap, page) in [(format!("HINCRBY {FEED} stamp 1"), "0 1"), ("FLUSHALL".into(), "0 2")] {
        chain.warm("/page", "a").await;
        chain.last().state.change("a");
        redis.ask::<()>(&mishap);
        chain.await_page("/page", "a", page).await;
    }
    assert_eq!(chain.warm("/page", "a").await, "0 2");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_provider_that_dies_with_news_unsent_takes_its_lease_with_it() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let other = Pod::start(&redis.config(), "s2", "").await;
    chain.warm("/page", "a").await;

    other.sidecar.signal(Signal::KILL);
    chain.await_reason("/page", "no_lease").await;
    chain.last().state.change("a");

    // Redis forgets the dead sidecar in the end, and nothing from before comes back.
    assert_eq!(chain.warm("/page", "a").await, "0 1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_listed_pod_that_announces_nothing_leaves_its_service_without_a_lease() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let (middle, current) = (&chain.0[1], chain.last().sidecar.inbound());
    chain.warm("/page", "a").await;

    // No call is made meanwhile, so only the count of the endpoints can tell.
    let both = format!("'{current}', '{}'", chain.last().app);
    middle.sidecar.reload(&middle.config.replace(&format!("'{current}'"), &both)).await;
    chain.0[0].sidecar.await_metric("nearside_change_leases", &["lapsed"], 1).await;
    middle.sidecar.await_log("a service's answers keep only their `ttl`").await;
    chain.last().state.change("a");

    assert_eq!(chain.get("/page", "a").text().await, "0 1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_pod_with_no_sidecar_that_one_caller_meets_ends_the_lease_for_all() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 1).await;
    let direct = entry("s1", &[chain.last().app.address], &reads(LASTING));
    let other = Pod::start(&redis.config(), "other", &direct).await;
    chain.warm("/page", "a").await;

    other.call("s1", "/").method("PUT").customer("a").await;

    chain.await_page("/page", "a", "1").await;
    chain.await_reason("/page", "no_lease").await;
    await_reason(other.call("s1", "/page"), "no_stamp").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sidecar_of_the_first_release_is_heard_and_still_hears() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let mut subscriber = redis.connect();
    let mut messages = subscriber.as_pubsub();
    messages.subscribe("nearside:1:changes:s2").unwrap();
    chain.last().write("/deal", "b").await;
    let message: String = messages.get_message().unwrap().get_payload().unwrap();
    let (number, json) = message.split_once(' ').unwrap();
    let mut json: serde_json::Value = serde_json::from_str(json).unwrap();
    json["from"] = "old".into();
    let expected = r#"{"from":"old","everything":false,"writes":[{"path":"/deal"}],"purges":[]}"#;
    assert_eq!((number, json), ("1", serde_json::from_str(expected).unwrap()));
    chain.warm("/page", "a").await;

    chain.last().state.change("a");
    let publish = ["nearside:1:changes:s2", &format!("2 {expected}")];
    redis::cmd("PUBLISH").arg(&publish).exec(&mut redis.connect()).unwrap();
    redis.ask::<()>("INCR nearside:1:changes:s2");

    chain.await_page("/page", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_rollout_ends_what_was_built_on_the_old_pods_when_they_come_and_when_they_go() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    chain.warm("/page", "a").await;

    chain.last().state.change("a");
    let mut new = start_sidecar(&chain.last().config).await;
    chain.await_page("/page", "a", "0 1").await;

    chain.warm("/page", "a").await;
    chain.last().state.change("a");
    new.signal(Signal::TERM);
    new.exit().await;
    assert_eq!(redis.ask::<usize>(&format!("ZCARD {}", FEED.replace("feed", "members"))), 1);
    chain.await_page("/page", "a", "0 2").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn taking_until_changed_off_a_route_ends_what_was_built_from_it() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let middle = &chain.0[1];
    chain.warm("/page", "a").await;

    chain.last().state.change("a");
    middle.sidecar.reload(&middle.config.replace(", until_changed: 1h", "")).await;

    chain.await_page("/page", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_app_that_drops_tracestate_keeps_only_its_ttl() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    chain.warm("/page", "a").await;
    chain.await_reason("/drops-tracestate", "untracked_read").await;
    let line = chain.0[1].sidecar.await_log("this app's answer keeps only its `ttl`").await;
    assert!(line["cause"].as_str().unwrap().contains("tracestate"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_app_that_calls_through_a_tunnel_keeps_only_its_ttl() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let middle = &chain.0[1].sidecar;
    let plain = entry("plain", &[chain.last().app.address], "");
    middle.reload(&(chain.0[1].config.clone() + &plain)).await;
    let _tunnel =
        Raw::open(middle.outbound(), "CONNECT plain:80 HTTP/1.1\r\nHost: plain:80\r\n\r\n").await;
    middle.await_metric("nearside_calls_not_saved_total", &["tunnel"], 1).await;
    chain.await_reason("/page", "untracked_read").await;
    assert_eq!(
        middle.await_log("this app's answer keeps only its `ttl`").await["tunnel_to"],
        "plain"
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_app_that_calls_long_after_its_head_keeps_only_its_ttl() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    chain.warm("/page", "a").await;

    let response = chain.get("/head-first", "a").open().await;
    chain.0[1].state.gate.open();
    assert_eq!(crate::support::Answer::read(response).await.unwrap().text(), "0 0");

    let next = chain.get("/head-first", "a").await;
    assert!(next.header("cache-status").ends_with("detail=untracked_read"), "{next:?}");
    // With the gate open its body ends at once, and its call is noted after all.
    chain.warm("/head-first", "a").await;
    chain.last().write("/", "a").await;
    chain.await_page("/head-first", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn settle_outdates_again_what_was_read_from_a_replica_that_lagged() {
    let redis = Redis::start().await;
    let keys = format!("settle: 3s, {}", reads(LASTING));
    let chain = Chain::start(&redis.config(), &[reads(LASTING), keys]).await;
    chain.warm("/page", "a").await;

    // Another customer's write stands for one that the read does not show yet.
    chain.last().write("/", "b").await;
    eventually("the first message", async || !chain.is_hit("/page", "a").await).await;
    chain.last().state.change("a");

    chain.await_page("/page", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_answer_outlives_the_token_that_it_was_fetched_with() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 1).await;
    chain.warm("/other", "a").await;
    let expires = SystemTime::now() + Duration::from_secs(3);
    let exp = expires.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
    let parts = [r#"{"alg":"HS256"}"#.to_owned(), format!(r#"{{"exp":{exp}}}"#), "x".into()];
    let call = chain
        .get("/page", "a")
        .bearer(&parts.map(|own| BASE64_URL_SAFE_NO_PAD.encode(own)).join("."));
    await_hit(call.clone()).await;

    eventually("the token's end", async || {
        let (asked, is_hit) = (SystemTime::now(), is_hit(&call.clone().await));
        assert!(!is_hit || asked < expires);
        asked > expires
    })
    .await;
    assert!(chain.is_hit("/other", "a").await);
}

#[tokio::test]
async fn an_outsider_cannot_ask_what_an_answer_is_built_from() {
    let pod = Pod::start("", "s1", "").await;
    let outsider = Sidecar::calling(&pod.sidecar.inbound(), LASTING).await;
    for call in [pod.sidecar.get("/").header("nearside-context", "1.UQI"), outsider.call("/")] {
        assert_eq!(call.await.header("nearside-context"), "");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_query_that_is_copied_onto_a_write_does_not_hide_it() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 1).await;
    chain.warm("/page", "a").await;
    let query = chain.last().app.seen()[0].header("nearside-context").to_owned();

    chain.last().write("/", "a").header("nearside-context", &query).await;

    chain.await_page("/page", "a", "1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn answers_last_again_after_redis_has_been_taken_out_of_the_config_and_put_back() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 1).await;
    let edge = &chain.0[0];
    chain.warm("/page", "a").await;

    edge.sidecar.reload(&edge.config.replace(&redis.config(), "")).await;
    chain.await_reason("/page", "no_stamp").await;
    chain.last().write("/", "a").await;
    edge.sidecar.reload(&edge.config).await;

    assert_eq!(chain.warm("/page", "a").await, "1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_user_who_may_only_do_what_the_first_release_did_still_shares_purges() {
    let redis = Redis::start().await;
    let rights = "+@scripting +@pubsub +@connection +get +set +incr";
    redis.ask::<()>(&format!("ACL SETUSER old on >secret ~nearside:* &nearside:* {rights}"));
    let pod = Pod::start(&redis.config().replace("//", "//old:secret@"), "s1", "").await;
    pod.write("/", "a").await;
    assert_eq!(
        pod.sidecar.admin("/purge?all").method("POST").header("nearside-admin", "1").await.json()["shared"],
        true
    );
    assert_eq!(redis.ask::<u64>("GET nearside:1:changes"), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_settle_that_only_the_caller_has_leaves_the_ttl() {
    let redis = Redis::start().await;
    let provider = Pod::start(&redis.config(), "s1", "").await;
    let keys = format!("settle: 2s, {}", reads(LASTING));
    let caller =
        Pod::start(&redis.config(), "s0", &entry("s1", &[provider.sidecar.inbound()], &keys)).await;

    caller.call("s1", "/page").await;

    let line = caller.sidecar.await_log("a service's answers keep only their `ttl`").await;
    assert!(line["cause"].as_str().unwrap().contains("settle"));
    await_reason(caller.call("s1", "/page"), "no_lease").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_job_can_purge_through_the_sidecar_of_a_provider_that_lists_no_services() {
    let redis = Redis::start().await;
    let provider = Pod::start(&redis.config(), "s1", "").await;
    let service = entry("s1", &[provider.sidecar.inbound()], &reads(LASTING));
    let caller = Pod::start(&redis.config(), "s0", &service).await;
    let page = caller.call("s1", "/a%40b").customer("a");
    await_hit(page.clone()).await;

    provider.state.change("a");
    provider
        .sidecar
        .admin("/purge?url=http://s1/a@b")
        .method("POST")
        .header("nearside-admin", "1")
        .await;

    eventually("a new answer", async || page.clone().text().await == "1").await;
}
