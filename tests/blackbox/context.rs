//! Context propagation. The test plays each pod's app: it takes a request, makes calls, and answers.

mod carrying;
mod composed;
mod facts;
mod messages;
mod opentelemetry;
mod travel;
mod trust;
mod writes;

use std::net::SocketAddr;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::support::{Answer, Call, Origin, Seen, Sidecar, in_time, reply};

const KEY: &str = "the key that this mesh shares, 0001";
const OTHER_KEY: &str = "another key, of some other mesh, 02";
const PROPAGATE: &str = "propagate: { ttl: 1m, share: customer }";
const HEADER: &str = "nearside-context";

struct Pod {
    sidecar: Sidecar,
    arrivals: Mutex<mpsc::UnboundedReceiver<(Seen, oneshot::Sender<()>)>>,
    config: String,
    _app: Origin,
}

/// What a pod is configured with. It knows `customers`, and `next` if there is a pod to call.
struct Setup<'a> {
    route: &'a str,
    context: &'a str,
    next: Option<SocketAddr>,
}

impl Default for Setup<'_> {
    fn default() -> Self {
        Self { route: PROPAGATE, context: "keys: [{ env: KEY }]", next: None }
    }
}

impl Pod {
    async fn start(customers: &Origin, setup: Setup<'_>) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        let app = Origin::new(move |seen: Seen| {
            let (finish, finished) = oneshot::channel();
            sender.send((seen.clone(), finish)).unwrap();
            async move {
                let _ = finished.await;
                // Like an app that copies headers carelessly.
                reply(
                    200,
                    &[(HEADER, seen.header(HEADER)), ("tracestate", seen.header("tracestate"))],
                    "",
                )
            }
        });
        let (app, Setup { route, context, next }) = (app.await, setup);
        let next =
            next.map(|next| format!("next: {{ send_context: true, endpoints: ['{next}'] }}"));
        let config = format!(
            "workers: 2
caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-user-id }} }}
inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}
outbound: {{ listen: '127.0.0.1:0' }}
context: {{ {context} }}
services:
  customers:
    endpoints: ['{customers}']
    routes:
      - {{ match: POST /search, read_only: true }}
      - {{ match: /feed, stream: true }}
      - {{ match: 'GET /**', {route} }}
  {}",
            next.unwrap_or_default()
        );
        let sidecar = Sidecar::start_with(&config, |command, _| {
            command.env("KEY", KEY).env("OTHER_KEY", OTHER_KEY);
        });
        Self { sidecar: sidecar.await, arrivals: arrivals.into(), config, _app: app }
    }

    /// Two pods with one route, of which the first calls the second as `next`.
    async fn pair(customers: &Origin, route: &str) -> (Self, Self) {
        let deals = Self::start(customers, Setup { route, ..Setup::default() }).await;
        let setup = Setup { route, next: Some(deals.sidecar.inbound()), ..Setup::default() };
        (Self::start(customers, setup).await, deals)
    }

    /// Makes `call`, and returns when it has reached this pod's app.
    async fn receive(&self, call: Call) -> Serving {
        let response = tokio::spawn(call.into_future());
        let (seen, finish) = in_time("request", self.arrivals.lock().await.recv()).await.unwrap();
        Serving { outbound: self.sidecar.outbound(), seen, finish, response }
    }

    async fn receive_from(&self, customer: &str) -> Serving {
        self.receive(self.sidecar.get("/").customer(customer)).await
    }

    async fn ignored(&self, reason: &str) -> u64 {
        self.sidecar.metric("nearside_context_ignored_total", &[reason]).await
    }
}

/// A request that an app is serving.
struct Serving {
    outbound: SocketAddr,
    seen: Seen,
    finish: oneshot::Sender<()>,
    response: JoinHandle<Answer>,
}

impl Serving {
    /// A call that forwards the trace headers and nothing else, as OpenTelemetry does.
    fn call(&self, service: &str, target: &str) -> Call {
        let call = Call::to(self.outbound, target).header("host", service);
        ["traceparent", "tracestate"]
            .iter()
            .fold(call, |call, name| call.header(name, self.seen.header(name)))
    }

    fn look_up(&self) -> Call {
        self.call("customers", "/customers/1")
    }

    fn next(&self) -> Call {
        self.call("next", "/")
    }

    fn entries(&self) -> Vec<&str> {
        self.seen.header(HEADER).split(',').collect()
    }

    async fn finish(self) -> Answer {
        drop(self.finish);
        self.response.await.unwrap()
    }
}
