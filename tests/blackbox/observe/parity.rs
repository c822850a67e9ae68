//! Observe mode counts what `enforce` does, call for call.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

use crate::support::{Call, Connection, Origin, Sidecar, all, eventually, reply};

type Saved = BTreeMap<(&'static str, &'static str), u64>;

const ROUTES: [&str; 6] = ["cached", "slow", "fact", "both", "batched", "composed"];
const REMEDIES: [&str; 5] = ["cache", "stale", "coalesced", "context", "batch"];

/// A pod whose app is in the middle of requests, and the services that it calls.
struct System {
    sidecar: Sidecar,
    app: Origin,
    /// Calls for `/slow` are not answered while this is set.
    is_held: Arc<watch::Sender<bool>>,
    _services: Origin,
}

impl System {
    async fn new(mode: &str) -> Self {
        let app = Origin::new(|_| std::future::pending()).await;
        let is_held = Arc::new(watch::Sender::new(false));
        let held = Arc::clone(&is_held);
        let services = Origin::new(move |seen| {
            let mut held = held.subscribe();
            async move {
                if seen.target.starts_with("/slow") {
                    held.wait_for(|is_held| !is_held).await.unwrap();
                }
                let ids = seen.target.split("ids=").nth(1).unwrap_or_default().split(',');
                let items: Vec<_> = ids.map(|id| format!(r#"{{"id":"{id}"}}"#)).collect();
                let body = format!("[{}]", items.join(","));
                match (seen.header("if-none-match"), seen.header("x-status")) {
                    ("\"1\"", _) => reply(304, &[("etag", "\"1\"")], ""),
                    (_, status) => reply(status.parse().unwrap_or(200), &[("etag", "\"1\"")], body),
                }
            }
        })
        .await;
        let batch =
            "batch: { request: 'GET /items?ids={ids}', max_size: 4, window: 1s, max_wait: 2s }";
        let config = format!(
            "mode: {mode}
workers: 1
inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}
outbound: {{ listen: '127.0.0.1:0' }}
context: {{ keys: [{{ env: KEY }}] }}
service_defaults: {{ endpoints: ['{services}'] }}
services:
  users:
    routes:
      - {{ name: cached, match: /cached/**, cache: {{ ttl: 1h, not_found_ttl: 1h }} }}
      - {{ name: slow, match: /slow/**, cache: {{ ttl: 0s }} }}
      - {{ name: fact, match: /fact/**, propagate: {{ ttl: 1h }} }}
      - {{ name: both, match: /both/**, propagate: {{ ttl: 1h }}, cache: {{ ttl: 1h }} }}
      - {{ name: batched, match: 'GET /batched/{{id}}', cache: {{ ttl: 1h }}, {batch} }}
      - {{ match: POST /search, read_only: true }}
  deals:
    send_context: true
    routes: [{{ name: composed, match: 'GET /composed/{{id}}', {batch} }}]"
        );
        let sidecar =
            Sidecar::start_with(&config, |command, _| _ = command.env("KEY", "k".repeat(32))).await;
        Self { sidecar, app, is_held, _services: services }
    }

    /// Begins a request, and gives a way to make calls in its scope.
    async fn request(&self) -> impl Fn(&str, &str) -> Call {
        let before = self.app.calls();
        tokio::spawn(self.sidecar.get("/").open());
        self.app.await_calls(before + 1).await;
        let (token, to) =
            (self.app.seen()[before].header("tracestate").to_owned(), self.sidecar.outbound());
        move |service, target| {
            Call::to(to, target).header("host", service).header("tracestate", &token)
        }
    }

    async fn play(&self) {
        let users = |target: &str| self.sidecar.call(target);
        // Hits for HEAD, ranges, conditions and 404s; none for another caller, or after a write.
        for call in [
            users("/cached/1"),
            users("/cached/1"),
            users("/cached/1").method("HEAD"),
            users("/cached/1").header("range", "bytes=0-1"),
            users("/cached/1").header("cache-control", "no-cache"),
            users("/cached/1").bearer("ann"),
            users("/cached/1").method("PUT"),
            users("/cached/1").header("if-none-match", "\"1\""),
            users("/cached/1"),
            users("/cached/2").header("x-status", "404"),
            users("/cached/2").header("x-status", "404"),
            users("/cached/3").header("x-status", "500"),
            users("/cached/3").header("x-status", "500"),
        ] {
            call.await;
        }

        self.is_held.send_replace(true);
        let burst = tokio::spawn(all(vec![users("/slow/1"); 5]));
        self.sidecar.await_metric("nearside_calls_asked_total", &["route=\"slow\""], 5).await;
        self.is_held.send_replace(false);
        burst.await.unwrap();

        // A full batch, the same lookups as hits, and a caller who asks one at a time.
        for _ in 0..2 {
            all((0..4).map(|id| users(&format!("/batched/{id}")))).await;
        }
        let mut sequential = Connection::h1(self.sidecar.outbound()).await;
        for id in 4..7 {
            sequential.send(users(&format!("/batched/{id}")).bearer("bob")).await.unwrap();
        }

        // Facts last through a search, and a write ends them, the cache's hits and the batches.
        let call = self.request().await;
        for method_and_target in [("POST", "/search"), ("POST", "/rename"), ("GET", "/end")] {
            for target in ["/fact/1", "/fact/1", "/both/1", "/both/1", "/cached/1"] {
                call("users", target).await;
            }
            all((0..4).map(|id| call("deals", &format!("/composed/{id}")))).await;
            call("users", method_and_target.1).method(method_and_target.0).await;
        }
        self.request().await("users", "/both/1").await;
    }

    async fn saved(&self, metric: &str) -> Saved {
        let mut saved = Saved::new();
        for (route, remedy) in ROUTES.into_iter().flat_map(|route| REMEDIES.map(|own| (route, own)))
        {
            let labels = [&*format!("route=\"{route}\""), &*format!("remedy=\"{remedy}\"")];
            saved.insert((route, remedy), self.sidecar.metric(metric, &labels).await);
        }
        saved.retain(|_, count| *count > 0);
        saved
    }
}

#[tokio::test]
async fn observe_counts_exactly_the_calls_that_enforce_saves() {
    let (enforcing, observing) = (System::new("enforce").await, System::new("observe").await);

    tokio::join!(enforcing.play(), observing.play());

    let saved = enforcing.saved("nearside_calls_saved_total").await;
    let expected = [
        (("batched", "batch"), 3),
        (("batched", "cache"), 4),
        (("both", "cache"), 1),
        (("both", "context"), 4),
        (("cached", "cache"), 7),
        (("composed", "batch"), 6),
        (("fact", "context"), 4),
        (("slow", "coalesced"), 4),
    ];
    assert_eq!(saved, expected.into());
    let observed = async || observing.saved("nearside_observed_calls_total").await;
    eventually("last count", async || observed().await.contains_key(&("slow", "coalesced"))).await;
    assert_eq!(observed().await, saved);
}
