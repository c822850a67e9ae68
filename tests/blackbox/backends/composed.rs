//! An answer that is built on a canary's never reaches a caller of the stable version.
//!
//! The edge calls `pages`, whose app calls `deals`, whose app calls the split `users`.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::{Versions, to_canary};
use crate::support::{Call, Origin, Raw, RawServer, Redis, Seen, Sidecar, eventually, reply};

const CALLER: &str =
    "caller: { customer: { header: x-customer-id } }\noutbound: { listen: '127.0.0.1:0' }";
const CONTEXT: &str = "context: { keys: [{ env: KEY }], headers: [x-canary] }";

struct Pod {
    sidecar: Sidecar,
    app: Origin,
    common: String,
}

impl Pod {
    /// Its app answers with what the `called` services say. It forwards these headers, and no others.
    async fn start(common: &str, services: &str, called: &'static [&'static str]) -> Self {
        let port = Arc::new(OnceLock::<SocketAddr>::new());
        let own = Arc::clone(&port);
        let app = Origin::new(move |seen: Seen| {
            let port = *own.get().unwrap();
            async move {
                let names = ["traceparent", "tracestate", "x-canary", "x-customer-id"];
                let names = names.into_iter().filter(|name| !seen.header(name).is_empty());
                let mut parts = Vec::new();
                for service in called {
                    let call = Call::to(port, &seen.target).header("host", service);
                    let call =
                        names.clone().fold(call, |call, name| call.header(name, seen.header(name)));
                    parts.push(call.text().await);
                }
                reply(200, &[], parts.join(" "))
            }
        })
        .await;
        let common = format!(
            "{common}\n{CALLER}\ninbound: {{ ports: {{ listen: '127.0.0.1:0', app: '{app}' }} }}"
        );
        let sidecar =
            Sidecar::start_with(&format!("{common}\nservices: {{ {services} }}"), |command, _| {
                command.env("KEY", "the key that this mesh shares, 0001");
            })
            .await;
        port.set(sidecar.outbound()).unwrap();
        Self { sidecar, app, common }
    }

    fn cached_as(&self, name: &str, route: &str) -> String {
        format!(
            "{name}: {{ endpoints: '{}', routes: {{ match: 'GET /**', {route} }} }}",
            self.sidecar.inbound()
        )
    }

    fn call(&self, service: &str) -> Call {
        Call::to(self.sidecar.outbound(), "/a").header("host", service)
    }
}

/// With `context`, and with none, which is like apps that do not forward `tracestate`.
async fn chains(users: &str, share: &str) -> Vec<[Pod; 3]> {
    let (route, mut all) = (format!("share: {share}, cache: {{ ttl: 1h }}"), Vec::new());
    for context in [CONTEXT, ""] {
        let deals = Pod::start(context, users, &["users"]).await;
        let pages = Pod::start(context, &deals.cached_as("deals", &route), &["deals"]).await;
        all.push([Pod::start(context, &pages.cached_as("pages", &route), &[]).await, pages, deals]);
    }
    all
}

#[tokio::test]
async fn a_header_that_picks_the_canary_keeps_the_answers_above_apart_and_both_are_cached() {
    let versions = Versions::start().await;
    for [edge, pages, _deals] in chains(&versions.service(0, ""), "everyone").await {
        for _ in 0..3 {
            assert_eq!(to_canary(edge.call("pages")).text().await, "canary");
            assert_eq!(edge.call("pages").text().await, "stable");
        }
        // The first mark that a sidecar meets costs one answer, since it has noted no headers yet.
        assert!((2..=3).contains(&pages.app.calls()));
        // A hit in the middle marks the answer that is built on it, too.
        edge.call("pages").method("DELETE").await;
        assert_eq!(to_canary(edge.call("pages")).text().await, "canary");
        assert_eq!(edge.call("pages").text().await, "stable");
    }
}

#[tokio::test]
async fn a_sticky_customers_answer_is_shared_within_that_customer_only() {
    let versions = Versions::start().await;
    let users = versions.service(50, "sticky: customer");
    for (share, calls) in [("customer", 10), ("everyone", 20)] {
        for [edge, pages, deals] in chains(&users, share).await {
            for customer in (0..20).map(|at| (at % 10).to_string()) {
                let own = deals.call("users").customer(&customer).text().await;
                assert_eq!(edge.call("pages").customer(&customer).text().await, own);
            }
            assert!((calls..=calls + 1).contains(&pages.app.calls()));
        }
    }
    assert!(versions.stable.calls() > 0 && versions.canary.calls() > 0);
}

#[tokio::test]
async fn an_answer_that_is_built_on_a_draw_is_kept_only_once_the_split_is_over() {
    let versions = Versions::start().await;
    for [edge, pages, deals] in chains(&versions.service(50, ""), "customer").await {
        for _ in 0..5 {
            edge.call("pages").customer("a").await;
        }
        assert_eq!(pages.app.calls(), 5);
        assert_eq!(
            edge.sidecar.metric("nearside_calls_not_saved_total", &["split_below"]).await,
            4
        );

        deals
            .sidecar
            .reload(&format!("{}\nservices: {{ {} }}", deals.common, versions.service(0, "")))
            .await;
        for _ in 0..5 {
            assert_eq!(edge.call("pages").customer("a").text().await, "stable");
        }
        assert_eq!(pages.app.calls(), 6);
    }
}

#[tokio::test]
async fn a_fact_serves_only_a_lookup_that_goes_to_its_backend() {
    let versions = Versions::start().await;
    let users = |percent| {
        versions.service(
            percent,
            "routes: { match: 'GET /**', propagate: { ttl: 1h, share: everyone } }",
        )
    };
    let deals = Pod::start(CONTEXT, &users(0), &["users"]).await;
    let to_deals =
        format!("deals: {{ endpoints: '{}', send_context: true }}", deals.sidecar.inbound());
    for (percent, page, calls) in [(100, "canary stable", [1, 1]), (0, "stable stable", [2, 1])] {
        let api =
            Pod::start(CONTEXT, &format!("{}, {to_deals}", users(percent)), &["users", "deals"])
                .await;
        assert_eq!(api.sidecar.get("/a").text().await, page);
        assert_eq!([versions.stable.calls(), versions.canary.calls()], calls);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lasting_answer_ends_with_a_write_to_either_backend_and_with_a_new_weight() {
    const LASTING: &str = "share: customer, cache: { ttl: 0s, until_changed: 1h, verify: 0% }";
    let (redis, versions) = (Redis::start().await, Versions::start().await);
    let named = |name| format!("name: {name}\n{}{CONTEXT}", redis.config());
    let mut providers = Vec::new();
    for app in [&versions.stable, &versions.canary] {
        let config = format!(
            "{}\n{CALLER}\ninbound: {{ ports: {{ listen: '127.0.0.1:0', app: '{app}' }} }}",
            named("users")
        );
        let sidecar = Sidecar::start_with(&config, |command, _| {
            command.env("KEY", "the key that this mesh shares, 0001");
        });
        providers.push(sidecar.await);
    }
    let users = |percent| {
        let direct =
            versions.service(percent, &format!("routes: {{ match: 'GET /**', {LASTING} }}"));
        let direct =
            direct.replace(&versions.stable.to_string(), &providers[0].inbound().to_string());
        direct.replace(&versions.canary.to_string(), &providers[1].inbound().to_string())
    };
    let deals = Pod::start(&named("deals"), &users(100), &["users"]).await;
    let edge = Pod::start(&named("edge"), &deals.cached_as("deals", LASTING), &[]).await;
    let await_page = async |page: &str, is_hit: bool| {
        eventually(page, async || {
            let answer = edge.call("deals").customer("a").await;
            answer.text() == page
                && answer.header("cache-status").ends_with("nearside; hit") == is_hit
        })
        .await;
    };
    for provider in &providers {
        await_page("canary", true).await;
        provider.get("/b").method("PUT").await;
        await_page("canary", false).await;
    }
    await_page("canary", true).await;
    deals.sidecar.reload(&format!("{}\nservices: {{ {} }}", deals.common, users(0))).await;
    await_page("stable", true).await;
}

/// Serves one request as the app would: `call` makes its calls, and gives what is to stay open.
async fn mark_after<T>(
    users: &str,
    request: &str,
    call: impl AsyncFnOnce(&Sidecar, &str) -> T,
) -> String {
    let mut app = RawServer::new().await;
    let config = format!(
        "{CONTEXT}\n{CALLER}\ninbound: {{ ports: {{ listen: '127.0.0.1:0', app: '{app}' }} }}\nservices: {{ {users} }}"
    );
    let sidecar = Sidecar::start_with(&config, |command, _| {
        command.env("KEY", "k".repeat(32));
    })
    .await;
    let mut caller =
        Raw::open(sidecar.inbound(), format!("GET / HTTP/1.1\r\nHost: a\r\n{request}\r\n")).await;
    let mut served = app.accept().await;
    let _open = call(&sidecar, served.head().await.header("tracestate")).await;
    served.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    caller.head().await.header("nearside-vary").to_owned()
}

#[tokio::test]
async fn a_header_that_the_app_has_made_up_tells_a_cache_above_nothing() {
    let users = Versions::start().await;
    for (request, mark) in [("x-canary: 1\r\n", "x-canary"), ("", "*")] {
        let call = async |sidecar: &Sidecar, state: &str| {
            to_canary(sidecar.call("/").header("tracestate", state)).await
        };
        assert_eq!(mark_after(&users.service(0, ""), request, call).await, mark);
    }
}

#[tokio::test]
async fn a_fallback_for_a_canary_that_has_not_answered_is_not_shared() {
    let (versions, (canary, _gate)) =
        (Versions::start().await, Origin::gated(|_| reply(200, &[], "")).await);
    let versions = Versions { canary, ..versions };
    let call = async |sidecar: &Sidecar, state: &str| {
        let head = format!("GET / HTTP/1.1\r\nHost: users\r\ntracestate: {state}\r\n\r\n");
        let waiting = Raw::open(sidecar.outbound(), head).await;
        versions.canary.await_calls(1).await;
        waiting
    };
    assert_eq!(mark_after(&versions.service(100, ""), "", call).await, "*");
}

#[tokio::test]
async fn the_caches_own_304_and_a_batchs_own_404_keep_the_mark() {
    let marked = [("etag", "\"1\""), ("nearside-vary", "x-canary")];
    let users = Origin::new(move |_| std::future::ready(reply(200, &marked, "[]"))).await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1h }").await;
    let answer = sidecar.call("/").header("if-none-match", "\"1\"").await;
    assert_eq!((answer.status, &*answer.header("nearside-vary")), (304, "x-canary"));

    let batch =
        "batch: { request: 'GET /?ids={ids}', missing: not_found, max_size: 2, window: 100ms }";
    let sidecar =
        Sidecar::start(&Sidecar::calling_config(&users, batch).replace("/**", "GET /{id}")).await;
    eventually("a batch", async || {
        let answers =
            crate::support::all(["/1", "/2", "/3", "/4"].map(|path| sidecar.call(path))).await;
        assert!(answers.iter().all(|own| own.header("nearside-vary") == "x-canary"));
        answers.iter().any(|own| own.status == 404)
    })
    .await;
}
