//! Which answers a write outdates, and what a read set is made of.

use super::{Chain, LASTING, Pod, await_hit, await_reason, entry, is_hit, reads};
use crate::reads::grpc::{framed, send};
use crate::support::{Call, Origin, Redis, Sidecar, all, eventually, nearside, reply, streamed};

async fn behind_one_more(redis: &Redis, keys: &str) -> Chain {
    Chain::start(&redis.config(), &[reads(LASTING), keys.to_owned()]).await
}

async fn await_miss(call: Call) {
    eventually("a miss", async || !is_hit(&call.clone().await)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_write_outdates_every_answer_of_its_service_whatever_its_status() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    for status in ["200", "409", "500"] {
        chain.warm("/search?q=1", "b").await;
        chain.last().write("/other", "a").header("x-status", status).await;
        await_miss(chain.get("/search?q=1", "b")).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_affect_spares_other_customers_but_not_what_all_share_or_what_a_path_names() {
    let redis = Redis::start().await;
    let everyone = LASTING.replace("customer", "everyone");
    let keys = format!(
        "writes_affect: customer, routes: [{{ match: PUT /admin, writes_affect: service }}, \
         {{ match: GET /plans, {everyone} }}, {{ match: GET /list, {LASTING} }}, \
         {{ match: 'GET /**', {LASTING} }}]"
    );
    let chain = Chain::start(&redis.config(), &[keys.clone(), keys]).await;
    for (target, customer) in [("/list", "a"), ("/list", "b"), ("/plans", "b")] {
        chain.warm(target, customer).await;
    }

    chain.last().write("/list", "a").await;

    chain.await_page("/list", "a", "0 1").await;
    assert!(!chain.is_hit("/plans", "b").await);
    assert!(chain.is_hit("/list", "b").await);
    assert!(is_hit(&chain.0[1].call("s2", "/list").customer("b").await));

    chain.warm("/deals/7", "b").await;
    chain.last().write("/deals/7", "support").await;
    await_miss(chain.get("/deals/7", "b")).await;
    assert!(chain.is_hit("/list", "b").await);

    chain.last().write("/admin", "a").await;
    await_miss(chain.get("/list", "b")).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_that_affect_a_user_spare_the_other_users() {
    let redis = Redis::start().await;
    let keys = format!("writes_affect: user, {}", reads(&LASTING.replace("customer", "user")));
    let chain = Chain::start(&redis.config(), &[keys]).await;
    let page = |user| chain.get("/me", "a").user(user);
    tokio::join!(await_hit(page("ann")), await_hit(page("bob")));

    chain.last().write("/profile", "a").user("ann").await;

    await_miss(page("ann")).await;
    assert!(is_hit(&page("bob").await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn invalidates_cache_groups_and_purges_outdate_what_they_name_and_what_is_built_from_it() {
    let redis = Redis::start().await;
    let keys = format!(
        "routes: [{{ match: 'PUT /a/{{id}}', invalidates: '/lists/**' }}, {{ match: 'GET /**', {LASTING} }}]"
    );
    let chain = behind_one_more(&redis, &keys).await;
    let purge = |what: &[&str]| {
        let admin = chain.0[1].sidecar.address("admin").to_string();
        assert!(
            nearside()
                .args(["purge", "--admin", &admin])
                .args(what)
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    for target in ["/a/1", "/lists/all/new", "/a/2", "/b", "/c/1"] {
        chain.warm(target, "b").await;
    }

    chain.last().write("/a/1", "a").await;
    await_miss(chain.get("/a/1", "b")).await;
    assert!(!chain.is_hit("/lists/all/new", "b").await);

    purge(&["--prefix", "http://s2/c/"]);
    await_miss(chain.get("/c/1", "b")).await;

    let in_group = |group: &str| {
        chain.0[1]
            .call("s2", &format!("/{group}"))
            .header("x-reply-cache-groups", &format!("\"{group}\""))
    };
    tokio::join!(await_hit(in_group("red")), await_hit(in_group("blue")));
    chain.last().write("/z", "a").header("x-reply-cache-group-invalidation", "\"red\"").await;
    await_miss(in_group("red")).await;
    assert!(is_hit(&in_group("blue").await));
    assert!(chain.is_hit("/a/2", "b").await && chain.is_hit("/b", "b").await);

    chain.last().state.change("b");
    purge(&["--all"]);
    chain.await_page("/b", "b", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_answer_that_rests_on_a_404_lasts_until_that_changes() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    assert_eq!(chain.warm("/missing", "a").await, "0 none");
    assert!(!is_hit(&chain.0[1].call("s2", "/missing").customer("a").await));

    chain.last().write("/new", "a").await;

    chain.await_page("/missing", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_uncached_call_a_write_or_an_error_leaves_only_the_ttl() {
    let redis = Redis::start().await;
    let keys = format!("routes: [{{ match: GET /uncached }}, {{ match: 'GET /**', {LASTING} }}]");
    let chain = behind_one_more(&redis, &keys).await;
    chain.warm("/page", "a").await;
    for target in ["/uncached", "/fails", "/writes"] {
        chain.await_reason(target, "untracked_read").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_answer_that_is_built_from_a_plain_cache_ends_with_that() {
    let redis = Redis::start().await;
    let chain = behind_one_more(&redis, &reads("share: customer, cache: { ttl: 2s }")).await;
    chain.warm("/page", "a").await;
    chain.last().state.change("a");
    chain.await_page("/page", "a", "0 1").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_request_reads_its_own_write_though_no_message_tells_of_it() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 2).await;
    let log = Origin::counting(&[]).await;
    let edge = &chain.0[0];
    edge.sidecar.reload(&(edge.config.clone() + &entry("log", &[log.address], ""))).await;
    chain.warm("/page", "a").await;
    let serving = tokio::spawn(edge.sidecar.get("/held").customer("a").into_future());
    edge.app.await_calls(1).await;
    let scope = edge.app.seen()[0].header("tracestate").to_owned();

    // As if `log` had passed it on to `s2`, whose message is still on its way.
    edge.call("log", "/").method("PUT").header("tracestate", &scope).await;
    chain.last().state.change("a");

    assert_eq!(chain.get("/page", "a").header("tracestate", &scope).text().await, "0 1");
    assert_eq!(chain.get("/page", "a").text().await, "0 0");
    serving.abort();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_items_of_a_batch_and_its_absent_ones_last_until_they_change() {
    let redis = Redis::start().await;
    let users = Origin::new(async |seen| match seen.target.as_str() {
        "/users/1" => reply(200, &[], r#"{"id":"1"}"#),
        "/users/2" => reply(404, &[], ""),
        _ => reply(200, &[], r#"[{"id":"1"}]"#),
    })
    .await;
    let keys = "routes: [{ match: 'PUT /users/{id}', invalidates: /count }, { match: 'GET /users/{id}', \
                cache: { ttl: 0s, not_found_ttl: 1ms, until_changed: 1h, verify: 100% }, \
                batch: { request: 'GET /users?ids={ids}', missing: not_found, max_size: 2, window: 1s } }]";
    let provider = in_front_of(&redis, &users, keys).await;
    let caller =
        Pod::start(&redis.config(), "api", &entry("users", &[provider.inbound()], keys)).await;
    let user = |id| caller.call("users", &format!("/users/{id}"));
    let both = async || all([user(1), user(2)]).await;
    eventually("two hits", async || both().await.iter().all(is_hit)).await;
    assert!(users.seen().iter().any(|seen| seen.target.contains("ids=")));

    provider.get("/users/2").method("PUT").await;

    await_miss(user(2)).await;
    assert!(is_hit(&user(1).await));
}

async fn in_front_of(redis: &Redis, app: &Origin, keys: &str) -> Sidecar {
    super::start_sidecar(&format!(
        "name: users\n{}context: {{ keys: [{{ env: KEY }}] }}\nservices: {{ users: {{ {keys} }} }}\n\
         inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}",
        redis.config()
    ))
    .await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_grpc_read_lasts_until_another_method_is_called() {
    let redis = Redis::start().await;
    let app = Origin::new(async |seen| {
        let (sender, response) = streamed(&[("content-type", "application/grpc")]);
        let trailers = [("grpc-status".parse().unwrap(), 0.into())].into_iter().collect();
        let message = framed(seen.number.to_string().as_bytes());
        sender.send(Ok(http_body::Frame::data(message.into()))).unwrap();
        sender.send(Ok(http_body::Frame::trailers(trailers))).unwrap();
        response
    })
    .await;
    // The provider has no routes, and learns from the caller that this method only reads.
    let provider = in_front_of(&redis, &app, "").await;
    let keys = format!("routes: [{{ match: POST /Shop/Get, read_only: true, {LASTING} }}]");
    let caller =
        Pod::start(&redis.config(), "api", &entry("users", &[provider.inbound()], &keys)).await;
    let get = async || {
        send(caller.sidecar.outbound(), caller.call("users", "/Shop/Get").body(framed(b"1"))).await
    };
    eventually("a hit", async || get().await.fields["cache-status"] == super::HIT).await;
    let kept = get().await;
    assert_eq!(kept.trailers["grpc-status"], "0");
    assert!(!kept.fields.contains_key("nearside-context"));

    send(provider.inbound(), provider.get("/Shop/Put").body(framed(b"1"))).await;

    eventually("a new answer", async || get().await.messages != kept.messages).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_graphql_query_outlasts_other_queries_and_not_a_mutation() {
    const JSON: (&str, &str) = ("content-type", "application/json");
    let redis = Redis::start().await;
    let app = Origin::new(async |seen| {
        reply(200, &[JSON], format!(r#"{{"data":{{"n":{}}}}}"#, seen.number))
    })
    .await;
    let keys = format!("routes: [{{ match: POST /graphql, graphql: {{}}, {LASTING} }}]");
    let provider = in_front_of(&redis, &app, &keys).await;
    let caller =
        Pod::start(&redis.config(), "api", &entry("users", &[provider.inbound()], &keys)).await;
    let post = |call: Call, text: &str| {
        call.method("POST").header(JSON.0, JSON.1).body(format!(r#"{{"query":"{text}"}}"#))
    };
    let query = post(caller.call("users", "/graphql"), "{ n }");
    await_hit(query.clone()).await;
    let sent = provider.metric("nearside_change_messages_total", &["sent"]).await;

    post(provider.get("/graphql"), "{ other }").await;
    assert!(is_hit(&query.clone().await));
    post(provider.get("/graphql"), "mutation { n }").await;

    await_miss(query).await;
    provider.await_metric("nearside_change_messages_total", &["sent"], sent + 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn observe_mode_counts_what_would_last_and_what_would_have_been_wrong() {
    let redis = Redis::start().await;
    let observed = reads(&format!("{LASTING}, mode: observe"));
    let chain = Chain::start(&redis.config(), &[observed.clone(), observed]).await;
    let count = async |answer| {
        chain.get("/page", "a").await;
        chain.0[0].sidecar.metric("nearside_observed_calls_total", &["cache", answer]).await
    };
    eventually("a saving", async || count("same").await > 0).await;
    assert_eq!(count("different").await, 0);

    chain.last().state.change("a");

    assert_eq!(chain.get("/page", "a").text().await, "0 1");
    assert!(count("different").await > 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_answer_does_not_rest_on_a_route_that_is_only_observed() {
    let redis = Redis::start().await;
    let chain = behind_one_more(&redis, &reads(&format!("{LASTING}, mode: observe"))).await;
    chain.await_reason("/page", "untracked_read").await;
}

#[tokio::test]
async fn without_redis_a_route_keeps_its_ttl_and_says_why() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&app, LASTING).await;
    sidecar.await_log("`until_changed` on `/**` of `users` has no effect without `cluster`").await;
    await_reason(sidecar.call("/a"), "no_stamp").await;
    assert_eq!(app.seen()[0].header("nearside-context"), "");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn read_sets_count_against_the_caches_size() {
    let redis = Redis::start().await;
    let chain = Chain::lasting(&redis, 1).await;
    let size_with = async |target: &str, groups: usize| {
        let groups: Vec<_> = (0..groups).map(|group| format!("\"{group}\"")).collect();
        let size = async || chain.0[0].sidecar.metric("nearside_cache_size_bytes", &[]).await;
        let before = size().await;
        await_hit(chain.get(target, "a").header("x-reply-cache-groups", &groups.join(","))).await;
        eventually("a larger cache", async || size().await > before + 1000).await;
        size().await - before
    };
    let (few, many) = (size_with("/a", 1).await, size_with("/b", 20).await);
    assert!(many > few + 1000, "{few} {many}");
}
