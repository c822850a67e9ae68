//! The apps' sidecars, and what can be done to them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::apps::{App, Ledger, Pool};
use crate::support::{Authority, Collector, DeadPort, Redis, Sidecar};

const SERVICES: [&str; 6] = ["api", "users", "customers", "deals", "contacts", "activities"];
/// Longer than a sidecar keeps an idle connection to an upstream.
const TIME_TO_LET_GO: Duration = Duration::from_secs(75);

pub struct System {
    pods: Vec<Pod>,
    surroundings: Surroundings,
    collector: Option<Collector>,
    /// How many of the first pods keep their sidecars, so that a leak has time to show.
    lasting: usize,
}

struct Pod {
    app: Arc<App>,
    serving: JoinHandle<()>,
    sidecar: Sidecar,
}

struct Surroundings {
    authority: Authority,
    redis: Redis,
    telemetry: String,
    /// For each service: its app's, its inbound and its outbound.
    ports: [[DeadPort; 3]; SERVICES.len()],
}

impl System {
    pub async fn start(ledger: &Arc<Ledger>, is_soak: bool) -> Self {
        let collector = Collector::new().await;
        let surroundings = Surroundings {
            authority: Authority::new("mesh"),
            redis: Redis::start().await,
            telemetry: collector.config("sample: 0.1"),
            ports: SERVICES.map(|_| [(); 3].map(|()| DeadPort::lent())),
        };
        let mut pods = Vec::new();
        for (at, (name, [own, _, outbound])) in
            SERVICES.into_iter().zip(&surroundings.ports).enumerate()
        {
            let app = Arc::new(App {
                name,
                ledger: Arc::clone(ledger),
                outbound: Pool::new(outbound.address),
            });
            pods.push(Pod {
                serving: Arc::clone(&app).listen(own.address),
                app,
                sidecar: surroundings.sidecar(at).await,
            });
        }
        Self {
            pods,
            surroundings,
            collector: Some(collector),
            lasting: if is_soak { 4 } else { 0 },
        }
    }

    pub fn entrance(&self) -> SocketAddr {
        self.surroundings.ports[0][1].address
    }

    /// Each kind in turn, so that a short run has them all.
    pub async fn disturb(&mut self, turn: u64, random: &mut StdRng) {
        let at = random.random_range(0..SERVICES.len());
        let (pod, around) = (&mut self.pods[at], &mut self.surroundings);
        match turn % 7 {
            0 => {
                pod.serving.abort();
                let _ = (&mut pod.serving).await;
                sleep(Duration::from_millis(100)).await;
                pod.serving = Arc::clone(&pod.app).listen(around.ports[at][0].address);
            }
            1 => pod.sidecar.reload(&around.config(at, turn)).await,
            2 => around.redis.signal(Signal::STOP),
            3 => around.authority.issue_into(&pod.sidecar.path(""), &identity(at)),
            4 => around.redis.restart().await,
            5 if at < self.lasting => {}
            5 => {
                pod.sidecar.signal(Signal::TERM);
                assert!(pod.sidecar.exit().await.success());
                pod.sidecar = around.sidecar(at).await;
            }
            _ => self.collector = None,
        }
    }

    /// In KiB, of the sidecars that are never restarted.
    pub async fn memory(&self) -> Vec<u64> {
        let mut all = Vec::new();
        for Pod { sidecar, .. } in &self.pods[..self.lasting] {
            all.push(sidecar.metric("process_resident_memory_bytes", &[]).await >> 10);
        }
        all
    }

    /// Each sidecar's scopes and tasks, with no connection open to it.
    pub async fn holdings(&self) -> Vec<[u64; 3]> {
        // The count of tasks is taken now and then.
        sleep(Duration::from_millis(2500)).await;
        let mut all = Vec::new();
        for Pod { sidecar, .. } in &self.pods {
            let of = async |name| sidecar.metric(name, &[]).await;
            all.push([
                of("nearside_context_scopes").await,
                of("nearside_connections_open").await,
                of("nearside_worker_tasks").await,
            ]);
        }
        all
    }

    pub async fn await_holdings(&mut self, at_rest: &[[u64; 3]]) {
        self.pods.iter().for_each(|pod| pod.app.outbound.close());
        let began = Instant::now();
        // A worker's outbox is a task that starts with the first answer, and stays.
        let is_back =
            |(now, then): (&[u64; 3], &[u64; 3])| now[..2] == then[..2] && now[2] <= then[2] + 2;
        while let now = self.holdings().await
            && !now.iter().zip(at_rest).all(is_back)
        {
            assert!(
                began.elapsed() < TIME_TO_LET_GO,
                "{now:?} are left, against {at_rest:?} at first"
            );
        }
    }
}

impl Surroundings {
    async fn sidecar(&self, at: usize) -> Sidecar {
        Sidecar::start_with(&self.config(at, 0), |command, directory| {
            command.env("KEY", "k".repeat(32));
            self.authority.issue_into(directory, &identity(at));
        })
        .await
    }

    fn config(&self, at: usize, revision: u64) -> String {
        let [app, inbound, outbound] = self.ports[at].each_ref().map(|port| port.address);
        let cache = format!(
            "share: customer, cache: {{ ttl: {}ms, stale_if_error: 1s }}",
            1000 - revision % 900
        );
        let service = |at: usize| {
            let own = match SERVICES[at] {
                "customers" => format!(
                    "routes: [{{ match: /customers/me, {cache}, propagate: {{ ttl: 1s }} }}]"
                ),
                "users" => format!(
                    "routes: [{{ match: '/users/{{id}}', {cache}, batch: {{ request: 'GET /users?ids={{ids}}' }} }}]"
                ),
                _ => "send_context: true".to_owned(),
            };
            format!(
                "  {}: {{ endpoints: ['{}'], identity: '{}', {own} }}\n",
                SERVICES[at],
                self.ports[at][1].address,
                identity(at)
            )
        };
        format!(
            "name: {}
workers: 2
caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-user-id }} }}
inbound:
  ports: [{{ listen: '{inbound}', app: '{app}' }}]
  deny: [{{ max_body: 1MiB }}]
  limits: [{{ name: customer, per: [customer], rate: 5000/s, scope: service }}, {{ name: seats, in_flight: 500 }}]
  shed: {{ min: 32 }}
outbound: {{ listen: '{outbound}' }}
context: {{ keys: [{{ env: KEY }}], deadline: 5s }}
tls: {{ cert: tls.crt, key: tls.key, ca: ca.crt }}
drain: {{ delay: 0s, timeout: 3s }}
service_defaults: {{ timeout: 1s, retry: {{}} }}
{}{}services:\n{}",
            SERVICES[at],
            self.redis.config(),
            self.telemetry,
            (1..SERVICES.len()).map(service).collect::<String>(),
        )
    }
}

fn identity(at: usize) -> String {
    format!("spiffe://mesh/{}", SERVICES[at])
}
