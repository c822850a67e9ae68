//! Old and new sidecars in one mesh, each way round.

use super::Build;
use crate::support::{Authority, Origin, Raw, RawServer, Redis, eventually};

const WAYS: [[Build; 2]; 2] = [Build::BOTH, [Build::Current, Build::Released]];

fn port_to(app: &impl std::fmt::Display, more: &str) -> String {
    format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}], {more} }}\n")
}

#[tokio::test]
#[ignore = "needs the last release"]
async fn mutual_tls_carries_facts_the_caller_and_the_marks_of_writes() {
    for [first, second] in WAYS {
        let (authority, users) = (Authority::new("mesh"), Origin::counting(&[]).await);
        let (mut api_app, mut deals_app) = (RawServer::new().await, RawServer::new().await);
        let services = format!(
            "services:\n  users: {{ endpoints: '{users}', routes: [{{ match: 'GET /**', share: customer, propagate: {{ ttl: 1m }} }}] }}\n"
        );
        let deals =
            second.sidecar(&authority, "deals", &(port_to(&deals_app, "") + &services)).await;
        let to_deals = format!(
            "  deals: {{ endpoints: '{}', identity: 'spiffe://mesh/deals', send_context: true }}",
            deals.inbound()
        );
        let api = first
            .sidecar(&authority, "api", &(port_to(&api_app, "") + &services + &to_deals))
            .await;

        let _caller =
            Raw::open(api.inbound(), "GET / HTTP/1.1\r\nHost: a\r\nx-customer-id: acme\r\n\r\n")
                .await;
        let mut at_api = api_app.accept().await;
        let scope = at_api.head().await.header("tracestate").to_owned();
        let look_up = || api.call("/7").header("tracestate", &scope).text();
        assert_eq!(look_up().await, "1");

        let mut call = Raw::open(
            api.outbound(),
            format!("GET / HTTP/1.1\r\nHost: deals\r\ntracestate: {scope}\r\n\r\n"),
        )
        .await;
        let mut at_deals = deals_app.accept().await;
        let seen = at_deals.head().await;
        assert_eq!(
            [seen.header("nearside-peer"), seen.header("x-customer-id")],
            ["spiffe://mesh/api", "acme"]
        );
        let below = || deals.call("/7").header("tracestate", seen.header("tracestate"));
        assert_eq!(below().text().await, "1", "{first:?} to {second:?}");
        assert_eq!(below().method("PUT").text().await, "2");
        at_deals.send("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!((call.head().await.status(), &*look_up().await), (204, "3"));

        let over_h2 = Origin::echoing("nearside-peer").await;
        let provider = second.sidecar(&authority, "users", &port_to(&over_h2, "")).await;
        let services = format!(
            "services: {{ users: {{ endpoints: '{}', identity: 'spiffe://mesh/users' }} }}",
            provider.inbound()
        );
        let caller = first.sidecar(&authority, "api", &services).await;
        assert_eq!(caller.call("/").over_h2().await.text(), "spiffe://mesh/api");
    }
}

#[tokio::test]
#[ignore = "needs the last release, and redis-server"]
async fn a_write_or_a_purge_at_one_outdates_just_that_path_at_the_other() {
    for [first, second] in WAYS {
        let (authority, redis, users) =
            (Authority::new("mesh"), Redis::start().await, Origin::counting(&[]).await);
        let config = format!(
            "services: {{ users: {{ endpoints: '{users}', routes: [{{ match: 'GET /**', cache: {{ ttl: 1h }} }}] }} }}\n{}",
            redis.config()
        );
        let (writer, reader) = (
            first.sidecar(&authority, "a", &config).await,
            second.sidecar(&authority, "b", &config).await,
        );
        for sidecar in [&writer, &reader] {
            sidecar.await_metric("nearside_invalidation_subscriptions", &[], 1).await;
        }
        let is_hit = async |path| reader.call(path).await.header("cache-status") == "nearside; hit";
        let purge = writer.admin("/purge?url=http://users/a").header("nearside-admin", "1");
        for change in [writer.call("/a"), purge] {
            eventually("hits", async || is_hit("/a").await & is_hit("/b").await).await;
            assert_eq!(change.method("POST").status().await, 200);
            eventually("a miss", async || !is_hit("/a").await).await;
            assert!(is_hit("/b").await, "{first:?} to {second:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs the last release, and redis-server"]
async fn what_a_customer_spends_at_one_replica_is_gone_at_the_other() {
    const LIMIT: &str =
        "limits: [{ name: a, per: [customer], rate: 20/d, burst: 20, scope: service }]";
    for builds in WAYS {
        let (authority, redis, app) =
            (Authority::new("mesh"), Redis::start().await, Origin::counting(&[]).await);
        let config = port_to(&app, LIMIT) + &redis.config();
        let replicas = [
            builds[0].sidecar(&authority, "a", &config).await,
            builds[1].sidecar(&authority, "a", &config).await,
        ];
        for replica in &replicas {
            replica.await_metric("nearside_limit_replicas", &[], 2).await;
        }
        eventually("the whole allowance", async || {
            replicas[0].get("/").customer("acme").await;
            app.calls() >= 20
        })
        .await;
        for _ in 0..20 {
            replicas[1].get("/").customer("acme").await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        // The second may admit its part of the burst before it has heard of the first's.
        assert!(app.calls() <= 30, "{} for {builds:?}", app.calls());
        let buckets: Vec<String> = redis.ask("KEYS nearside:1:limit:*");
        assert_eq!(buckets.len(), 1, "{buckets:?}");
    }
}
