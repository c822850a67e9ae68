//! One sidecar's writes and purges reach the caches of all.

use rustix::process::Signal;

use crate::support::{Origin, Raw, RawServer, Redis, Sidecar, eventually, nearside};

const SUBSCRIPTIONS: &str = "nearside_invalidation_subscriptions";

pub async fn caching(redis: &Redis, users: &Origin) -> Sidecar {
    let sidecar =
        Sidecar::start(&(Sidecar::calling_config(users, "cache: { ttl: 1h }") + &redis.config()))
            .await;
    sidecar.await_metric(SUBSCRIPTIONS, &[], 1).await;
    sidecar
}

async fn is_cached(sidecar: &Sidecar, target: &str) -> bool {
    sidecar.call(target).await.header("cache-status") == "nearside; hit"
}

async fn warm(sidecar: &Sidecar, targets: &[&str]) {
    for target in targets {
        sidecar.call(target).await;
        assert!(is_cached(sidecar, target).await);
    }
}

async fn await_outdated(sidecar: &Sidecar, target: &str) {
    eventually(target, async || !is_cached(sidecar, target).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_write_through_a_sidecar_that_caches_nothing_outdates_just_its_path() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = caching(&redis, &users).await;
    let writer = Sidecar::start(&(Sidecar::calling_config(&users, "") + &redis.config())).await;
    warm(&reader, &["/a?x=1", "/b"]).await;

    writer.call("/a").method("PUT").await;

    await_outdated(&reader, "/a?x=1").await;
    assert!(is_cached(&reader, "/b").await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_write_that_only_the_providers_own_sidecar_sees_is_heard_too() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = caching(&redis, &users).await;
    let routes =
        "[{ match: POST /search, read_only: true }, { match: /new, invalidates: /list/** }]";
    let config =
        format!("name: users\n{}services: {{ users: {{ routes: {routes} }} }}", redis.config());
    let provider = Sidecar::in_front_of(&users, &config).await;
    warm(&reader, &["/search", "/list/1", "/a"]).await;

    for path in ["/search", "/new", "/a"] {
        provider.get(path).method("POST").await;
    }

    await_outdated(&reader, "/list/1").await;
    await_outdated(&reader, "/a").await;
    assert!(is_cached(&reader, "/search").await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_write_whose_caller_hung_up_is_told_again_in_case_it_commits_later() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let (reader, mut app) = (caching(&redis, &users).await, RawServer::new().await);
    let provider = Sidecar::in_front_of(&app, &format!("name: users\n{}", redis.config())).await;
    let caller = Raw::open(provider.inbound(), "DELETE /a HTTP/1.1\r\nHost: a\r\n\r\n").await;
    let _working = app.accept().await;

    caller.reset();

    reader.await_metric("nearside_invalidations_total", &["received"], 2).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_purge_reaches_every_cache_and_says_so() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let (near, far) = (caching(&redis, &users).await, caching(&redis, &users).await);
    let purge = |what: &[&str]| {
        let mut command = nearside();
        command.args(["purge", "--admin", &near.address("admin").to_string()]).args(what);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    warm(&far, &["/a/1", "/b"]).await;

    assert_eq!(
        purge(&["--prefix", "http://users/a/"]),
        "purged 0 here, and told the other sidecars\n"
    );
    await_outdated(&far, "/a/1").await;
    assert!(is_cached(&far, "/b").await);
    purge(&["--all"]);
    await_outdated(&far, "/b").await;

    redis.signal(Signal::STOP);
    assert!(purge(&["--all"]).contains("Redis is away"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_outage_costs_the_cache_nothing_unless_a_message_may_have_been_missed() {
    let (mut redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = caching(&redis, &users).await;
    let await_connections = async |count| {
        eventually("Redis", async || reader.logged("connected to Redis").len() >= count).await;
        reader.await_metric(SUBSCRIPTIONS, &[], 1).await;
    };
    warm(&reader, &["/before"]).await;

    redis.signal(Signal::STOP);
    reader.await_metric("nearside_redis_up", &[], 0).await;
    reader.await_metric(SUBSCRIPTIONS, &[], 0).await;
    warm(&reader, &["/during"]).await;
    redis.signal(Signal::CONT);
    await_connections(2).await;
    assert!(is_cached(&reader, "/before").await && is_cached(&reader, "/during").await);
    assert_eq!(users.calls(), 2);

    // Its count is 0 again, as it was, though messages may have come and gone.
    redis.restart().await;
    await_connections(3).await;
    await_outdated(&reader, "/before").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lost_or_unreadable_message_outdates_its_service() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = caching(&redis, &users).await;
    for mishap in ["INCR nearside:1:changes:users", r#"PUBLISH nearside:1:changes:users {"new":1}"#]
    {
        warm(&reader, &["/a"]).await;
        redis.ask::<()>(mishap);
        await_outdated(&reader, "/a").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_write_that_could_not_be_told_is_told_later_and_a_reload_loses_nothing() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = caching(&redis, &users).await;
    let config =
        Sidecar::calling_config(&users, "") + &redis.config().replace("//", "//late:secret@");
    let writer = Sidecar::start(&config).await;
    warm(&reader, &["/a", "/b"]).await;
    writer.call("/a").method("PUT").await;
    reader
        .reload(
            &(Sidecar::calling_config(&users, "cache: { ttl: 1h }") + &redis.config() + "name: x"),
        )
        .await;
    assert!(is_cached(&reader, "/a").await);

    redis.ask::<()>("ACL SETUSER late on >secret ~nearside:* +@all");
    writer.await_log("Redis refused a script").await;
    assert_eq!(writer.metric("nearside_redis_up", &[]).await, 1);
    redis.ask::<()>("ACL SETUSER late &nearside:*");

    await_outdated(&reader, "/a").await;
    assert!(is_cached(&reader, "/b").await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_number_that_is_given_twice_after_redis_has_lost_a_message_is_noticed() {
    let (mut redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let (reader, writer) = (caching(&redis, &users).await, caching(&redis, &users).await);
    let write = async |count| {
        writer.call("/a").method("PUT").await;
        writer.await_metric("nearside_invalidations_total", &["sent"], count).await;
    };
    redis.ask::<()>("SAVE");
    write(1).await;
    reader.await_metric("nearside_invalidations_total", &["received"], 1).await;
    warm(&reader, &["/a"]).await;

    reader.signal(Signal::STOP);
    redis.restart().await;
    write(2).await;
    assert_eq!(redis.ask::<u64>("GET nearside:1:changes:users"), 1);
    reader.signal(Signal::CONT);
    await_outdated(&reader, "/a").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_stored_formats_of_messages_and_keys_stay() {
    let (redis, users) = (Redis::start().await, Origin::counting(&[]).await);
    let config = format!(
        "{}{}name: users\ncontext: {{ keys: [{{ env: KEY }}] }}\ninbound: {{ ports: {{ listen: '127.0.0.1:0', app: '{users}' }} }}",
        Sidecar::calling_config(&users, "cache: { ttl: 1h }"),
        redis.config()
    );
    let sidecar = Sidecar::start_with(&config, |command, _| {
        command.env("KEY", "k".repeat(32));
    })
    .await;
    sidecar.await_metric(SUBSCRIPTIONS, &[], 1).await;
    warm(&sidecar, &["/a", "/b/1", "/c", "/d"]).await;
    let (channel, message) =
        include_str!("../../fixtures/0.1.0/redis-message.txt").trim().split_once(' ').unwrap();
    redis::cmd("PUBLISH").arg(channel).arg(message).exec(&mut redis.connect()).unwrap();
    for target in ["/c", "/b/1", "/a"] {
        await_outdated(&sidecar, target).await;
    }
    assert!(is_cached(&sidecar, "/d").await);

    sidecar.get("/a").method("PUT").await;
    for key in include_str!("../../fixtures/0.2.0/redis-keys.txt").lines() {
        eventually(key, async || redis.ask::<bool>(&format!("EXISTS {key}"))).await;
    }
}
