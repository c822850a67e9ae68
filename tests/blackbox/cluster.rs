//! What sidecars share through a real Redis.

mod invalidation;
mod limits;

use crate::support::{Authority, DeadPort, Origin, Redis, Sidecar, eventually};

#[tokio::test]
async fn the_redis_password_is_never_shown() {
    let redis = DeadPort::new();
    let sidecar =
        Sidecar::start(&format!("cluster: {{ redis: 'redis://me:hunter2@{}/3' }}", redis.address))
            .await;

    let line = sidecar.await_log("Redis is away").await.to_string();
    let config = sidecar.admin("/config").await.text();

    for shown in [line, config] {
        assert!(shown.contains("redis://***@127.0.0.1") && !shown.contains("hunter2"), "{shown}");
    }
    assert_eq!(sidecar.admin("/readyz").status().await, 200);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_is_reached_with_a_password_and_mutual_tls() {
    let authority = Authority::new("redis");
    let options = "--port 0 --tls-port {port} --tls-cert-file tls.crt --tls-key-file tls.key \
                   --tls-ca-cert-file ca.crt --requirepass p@ss/word";
    let redis = Redis::start_with(options, |home| authority.issue_into(home, "127.0.0.1")).await;
    let config = format!(
        "cluster: {{ redis: 'rediss://127.0.0.1:{}', password: {{ file: password }}, \
         ca: ca.crt, cert: tls.crt, key: tls.key }}\n{}",
        redis.port(),
        Sidecar::calling_config(&"127.0.0.1:1", "cache: {}")
    );
    let sidecar = Sidecar::start_with(&config, |_, home| {
        authority.issue_into(home, "sidecar");
        std::fs::write(home.join("password"), "wrong").unwrap();
    })
    .await;
    let error = sidecar.await_log("Redis is away").await.to_string();
    assert!(error.to_lowercase().contains("password"), "{error}");

    std::fs::write(sidecar.path("password"), "p@ss/word\n").unwrap();

    sidecar.await_metric("nearside_redis_up", &[], 1).await;
    sidecar.await_metric("nearside_invalidation_subscriptions", &[], 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_cluster_spreads_the_keys_and_carries_the_messages() {
    let nodes = Redis::cluster(2, false).await;
    let app = Origin::counting(&[]).await;
    let replica = limits::replica(&nodes[0], &app, "shop", "rate: 10/d, scope: service").await;
    replica.await_metric("nearside_redis_up", &[], 1).await;
    for customer in 0..40 {
        replica.get("/").customer(&customer.to_string()).await;
    }
    let buckets = |node: &Redis| node.ask::<Vec<String>>("KEYS nearside:1:limit:shop:*").len();
    eventually("40 buckets", async || nodes.iter().map(buckets).sum::<usize>() == 40).await;
    assert!(nodes.iter().all(|node| buckets(node) > 0));

    let (writer, reader) = (
        invalidation::caching(&nodes[0], &app).await,
        invalidation::caching(&nodes[1], &app).await,
    );
    let cached = reader.call("/a").text().await;
    writer.call("/a").method("PUT").await;
    eventually("a new answer", async || reader.call("/a").text().await != cached).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_are_heard_after_the_replica_that_the_config_names_has_died() {
    let (mut nodes, app) = (Redis::cluster(1, true).await, Origin::counting(&[]).await);
    let writer = invalidation::caching(&nodes[0], &app).await;
    // Each picks its node at random, so some of them listen on the replica.
    let mut readers = Vec::new();
    for _ in 0..4 {
        readers.push(invalidation::caching(&nodes[1], &app).await);
    }

    nodes[1].kill();

    for reader in &readers {
        eventually("a message", async || {
            writer.call("/a").method("PUT").await;
            reader.metric("nearside_invalidations_total", &["received"]).await > 0
        })
        .await;
    }
    // Nor does a new connection need that node.
    nodes[0].signal(rustix::process::Signal::STOP);
    readers[0].await_metric("nearside_redis_up", &[], 0).await;
    nodes[0].signal(rustix::process::Signal::CONT);
    readers[0].await_metric("nearside_redis_up", &[], 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_subscription_that_is_lost_shows_though_redis_answers() {
    let (redis, app) = (Redis::start().await, Origin::counting(&[]).await);
    let reader = invalidation::caching(&redis, &app).await;
    reader.await_metric("nearside_redis_subscribed", &[], 1).await;

    redis.ask::<()>("ACL SETUSER default resetchannels");

    reader.await_metric("nearside_redis_subscribed", &[], 0).await;
    reader.await_log("cannot hear of other sidecars' writes").await;
    assert_eq!(reader.metric("nearside_redis_up", &[]).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn services_that_have_nothing_in_the_cache_ask_nothing_of_redis() {
    const COMMANDS: &str = "nearside_redis_commands_total";
    let redis = Redis::start().await;
    let names: Vec<_> = (0..1000).map(|number| format!("s{number}: {{}}")).collect();
    let sidecar = Sidecar::start(&format!(
        "{}service_defaults: {{ routes: [{{ match: /**, cache: {{ ttl: 1m }} }}] }}\nservices: {{ {} }}",
        redis.config(),
        names.join(", ")
    ))
    .await;
    sidecar.await_metric("nearside_invalidation_subscriptions", &[], 1000).await;
    let before = sidecar.metric(COMMANDS, &[]).await;

    // So few take long enough for a round of comparisons, which would bring a thousand at once.
    eventually("a few commands", async || sidecar.metric(COMMANDS, &[]).await >= before + 6).await;
    assert!(sidecar.metric(COMMANDS, &[]).await < before + 100);
}
