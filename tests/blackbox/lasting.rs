//! `until_changed`, on chains of real sidecars with a real Redis.
//!
//! Most routes here have `ttl: 0s`, so every hit is one that `until_changed` has allowed.

mod advice;
mod hazards;
mod outages;
mod scope;
mod verify;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use http_body::Frame;

use crate::support::{
    Answer, Call, Gate, Origin, Redis, Seen, Sidecar, eventually, reply, streamed,
};

const LASTING: &str = "share: customer, cache: { ttl: 0s, until_changed: 1h, verify: 0% }";
const HIT: &str = "nearside; hit";

/// An app that answers with its version for the customer, and then with what the next one says.
/// The path tells it how to misbehave, and goes on to the next unchanged.
#[derive(Default)]
struct AppState {
    versions: Mutex<HashMap<String, u64>>,
    /// Its sidecar's outbound port, and the service that it calls.
    next: OnceLock<(SocketAddr, String)>,
    gate: Gate,
}

struct Pod {
    sidecar: Sidecar,
    app: Origin,
    state: Arc<AppState>,
    config: String,
}

/// The first pod is the edge, whose app the test plays. Each calls the next, and pod N is `sN`.
struct Chain(Vec<Pod>);

impl AppState {
    fn change(&self, customer: &str) {
        *self.versions.lock().unwrap().entry(customer.to_owned()).or_default() += 1;
    }

    fn call(&self, seen: &Seen) -> Option<Call> {
        let (port, service) = self.next.get()?;
        let call = Call::to(*port, &seen.target).header("host", service);
        let forwarded = ["traceparent", "tracestate", "x-customer-id"];
        let is_kept = |name: &&str| *name != "tracestate" || seen.target != "/drops-tracestate";
        Some(
            forwarded
                .into_iter()
                .filter(is_kept)
                .fold(call, |call, name| call.header(name, seen.header(name))),
        )
    }

    async fn page(&self, seen: &Seen) -> String {
        let version = self.versions.lock().unwrap().get(seen.header("x-customer-id")).copied();
        match self.call(seen) {
            Some(call) => format!("{} {}", version.unwrap_or_default(), call.text().await),
            None => version.unwrap_or_default().to_string(),
        }
    }

    async fn serve(self: Arc<Self>, seen: Seen) -> http::Response<crate::support::Body> {
        let asked_for = seen.headers.iter().filter_map(|(name, value)| {
            Some((name.as_str().strip_prefix("x-reply-")?, value.to_str().unwrap()))
        });
        let (headers, is_last): (Vec<_>, _) = (asked_for.collect(), self.next.get().is_none());
        if seen.method == "PUT" {
            self.change(seen.header("x-customer-id"));
            return reply(seen.header("x-status").parse().unwrap_or(200), &headers, "");
        }
        match seen.target.as_str() {
            "/missing" | "/fails" if is_last && self.page(&seen).await == "0" => {
                reply(if seen.target == "/missing" { 404 } else { 500 }, &[], "none")
            }
            "/writes" if !is_last => {
                self.call(&seen).unwrap().method("PUT").await;
                reply(200, &[], "written")
            }
            "/head-first" if !is_last => {
                let (sender, response) = streamed(&[]);
                tokio::spawn(async move {
                    self.gate.pass().await;
                    sender.send(Ok(Frame::data(self.page(&seen).await.into())))
                });
                response
            }
            target => {
                let page = self.page(&seen).await;
                if target == "/held" && !is_last {
                    self.gate.pass().await;
                }
                reply(200, &headers, page)
            }
        }
    }
}

impl Pod {
    /// `services` are the lines of that section.
    async fn start(cluster: &str, name: &str, services: &str) -> Self {
        let state = Arc::<AppState>::default();
        let own = Arc::clone(&state);
        let app = Origin::new(move |seen| Arc::clone(&own).serve(seen)).await;
        let config = format!(
            "name: {name}\n{cluster}\
             caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-user-id }} }}\n\
             context: {{ keys: [{{ env: KEY }}] }}\n\
             inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n\
             outbound: {{ listen: '127.0.0.1:0' }}\n\
             services:\n{services}"
        );
        Self { sidecar: start_sidecar(&config).await, app, state, config }
    }

    fn call(&self, service: &str, target: &str) -> Call {
        Call::to(self.sidecar.outbound(), target).header("host", service)
    }

    /// From outside the mesh.
    fn write(&self, target: &str, customer: &str) -> Call {
        self.sidecar.get(target).method("PUT").customer(customer)
    }
}

/// Returns once it hears from Redis, and so soon after it has joined its feed.
async fn start_sidecar(config: &str) -> Sidecar {
    let sidecar = Sidecar::start_with(config, |command, _| {
        command.env("KEY", "the key that this mesh shares, 0001");
    });
    let sidecar = sidecar.await;
    if config.contains("cluster:") {
        sidecar.await_metric("nearside_redis_subscribed", &["invalidations"], 1).await;
    }
    sidecar
}

fn entry(service: &str, endpoints: &[SocketAddr], keys: &str) -> String {
    let endpoints: Vec<_> = endpoints.iter().map(|own| format!("'{own}'")).collect();
    format!("  {service}: {{ endpoints: [{}], {keys} }}\n", endpoints.join(", "))
}

/// The keys of a service with one route for its reads.
fn reads(route: &str) -> String {
    format!("routes: [{{ match: 'GET /**', {route} }}]")
}

impl Chain {
    async fn lasting(redis: &Redis, depth: usize) -> Self {
        Self::start(&redis.config(), &vec![reads(LASTING); depth]).await
    }

    /// `services` are the keys of each service behind the edge, for its caller and for itself.
    async fn start(cluster: &str, services: &[String]) -> Self {
        let mut pods: Vec<Pod> = Vec::new();
        for at in (0..=services.len()).rev() {
            let (name, next) = (format!("s{at}"), format!("s{}", at + 1));
            let own = at.checked_sub(1).map(|at| format!("  {name}: {{ {} }}\n", services[at]));
            let called =
                pods.first().map(|pod| entry(&next, &[pod.sidecar.inbound()], &services[at]));
            let pod =
                Pod::start(cluster, &name, &own.into_iter().chain(called).collect::<String>())
                    .await;
            if !pods.is_empty() {
                pod.state.next.set((pod.sidecar.outbound(), next)).unwrap();
            }
            pods.insert(0, pod);
        }
        Self(pods)
    }

    fn last(&self) -> &Pod {
        self.0.last().unwrap()
    }

    fn get(&self, target: &str, customer: &str) -> Call {
        self.0[0].call("s1", target).customer(customer)
    }

    async fn warm(&self, target: &str, customer: &str) -> String {
        await_hit(self.get(target, customer)).await.text()
    }

    async fn is_hit(&self, target: &str, customer: &str) -> bool {
        is_hit(&self.get(target, customer).await)
    }

    async fn await_page(&self, target: &str, customer: &str, page: &str) {
        eventually(page, async || self.get(target, customer).text().await == page).await;
    }

    async fn await_reason(&self, target: &str, reason: &str) {
        await_reason(self.get(target, "a"), reason).await;
    }
}

/// A stored answer also tells what the caches behind it did.
fn own_status(answer: &Answer) -> String {
    answer.header("cache-status").rsplit(", ").next().unwrap().to_owned()
}

fn is_hit(answer: &Answer) -> bool {
    own_status(answer) == HIT
}

async fn await_hit(call: Call) -> Answer {
    let mut last = None;
    eventually("a hit", async || is_hit(last.insert(call.clone().await))).await;
    last.unwrap()
}

async fn await_reason(call: Call, reason: &str) {
    let detail = format!("detail={reason}");
    eventually(reason, async || own_status(&call.clone().await).ends_with(&detail)).await;
}

async fn a_write_at_any_depth_is_seen_at_the_top(cluster: &str) {
    let chain = Chain::start(cluster, &vec![reads(LASTING); 3]).await;
    assert_eq!(chain.warm("/page", "a").await, "0 0 0");
    for (at, page) in [(3, "0 0 1"), (1, "1 0 1"), (2, "1 1 1")] {
        chain.0[at].write("/elsewhere", "a").await;
        chain.await_page("/page", "a", page).await;
        assert_eq!(chain.warm("/page", "a").await, page);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_composed_answer_lasts_until_it_changes_on_redis() {
    a_write_at_any_depth_is_seen_at_the_top(&Redis::start().await.config()).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_composed_answer_lasts_until_it_changes_on_valkey() {
    a_write_at_any_depth_is_seen_at_the_top(&Redis::valkey().await.config()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_composed_answer_lasts_until_it_changes_on_a_redis_cluster_for_a_user_of_few_rights() {
    let nodes = Redis::cluster(2, false).await;
    let page = include_str!("../../docs/redis.md");
    let documented = page.lines().find(|line| line.starts_with("ACL SETUSER mesh")).unwrap();
    for node in &nodes {
        node.ask::<()>(documented);
        node.ask::<()>("ACL SETUSER tame on >PASSWORD ~* &* +@all -@dangerous");
    }
    for user in ["mesh", "tame"] {
        let login = format!("//{user}:PASSWORD@");
        let config = nodes[0].config().replace("//", &login);
        let own = format!(", prefix: {} }}", if user == "mesh" { "nearside" } else { "other" });
        a_write_at_any_depth_is_seen_at_the_top(&config.replace(" }", &own)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_demo_needs_fewer_than_one_and_a_half_calls() {
    let redis = Redis::start().await;
    let url = format!("redis://127.0.0.1:{}", redis.port());
    let mut command = crate::support::nearside();
    let output =
        command.args(["demo", "--json", "--seconds", "1", "--redis", &url]).output().unwrap();

    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let scene: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let calls = |run: usize| scene["runs"][run]["inside_calls_per_request"].as_f64().unwrap();
    assert!(calls(0) > 7.5 && calls(2) < 1.5, "{scene}");
    assert_eq!(scene["runs"][2]["missed_own_writes"], 0);
}
