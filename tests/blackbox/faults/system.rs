//! The pods, each an app with its sidecar, and what surrounds them.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::apps::App;
use super::callers::Edge;
use super::ledger::Ledger;
use super::server::listen;
use super::wire::Pool;
use crate::support::{Authority, Cgroup, Collector, DeadPort, Redis, Sidecar};

pub const SERVICES: [&str; 6] = ["api", "users", "customers", "deals", "catalog", "graph"];
const CANARY: &str = "deals canary";
pub const PODS: [&str; 12] = [
    "api",
    "users",
    "customers",
    "deals",
    "catalog",
    "api",
    "users",
    "customers",
    "deals",
    "catalog",
    "graph",
    CANARY,
];
pub const TTL: Duration = Duration::from_millis(500);
pub const STALE_IF_ERROR: Duration = Duration::from_millis(500);
/// So long that a busy machine alone sets off none.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const MEMORY_LIMIT: usize = 256 << 20;
/// Longer than a sidecar keeps an idle connection to an upstream.
const TIME_TO_LET_GO: Duration = Duration::from_secs(100);

pub struct System {
    pub pods: Vec<Pod>,
    pub firewall: Server,
    pub issuer: Server,
    pub collector: Option<Collector>,
    pub edge: Arc<Edge>,
    pub ledger: Arc<Ledger>,
    /// How many of the first pods keep their sidecars, so that a leak has time to show.
    pub lasting: usize,
    /// After the pods, since its cgroups must outlive them.
    pub around: Surroundings,
}

pub struct Pod {
    pub server: Server,
    pub sidecar: Sidecar,
}

pub struct Server {
    pub app: Arc<App>,
    address: SocketAddr,
    task: JoinHandle<()>,
}

pub struct Surroundings {
    authority: Authority,
    /// The sections that name Redis and the collector.
    shared: String,
    /// For each pod: its app's, its inbound and its outbound.
    ports: [[DeadPort; 3]; PODS.len()],
    firewall: DeadPort,
    issuer: DeadPort,
    /// One for each pod in a soak, and else none.
    pub cgroups: Vec<Cgroup>,
}

fn service_of(at: usize) -> &'static str {
    PODS[at].split(' ').next().unwrap()
}

impl System {
    pub async fn start(ledger: &Arc<Ledger>, redis: &Redis, is_soak: bool) -> Self {
        let (collector, edge) = (Collector::new().await, Arc::<Edge>::default());
        edge.rotate_key();
        let around = Surroundings {
            authority: Authority::new("mesh"),
            shared: redis.config() + &collector.config("sample: 0.1"),
            ports: PODS.map(|_| [(); 3].map(|()| DeadPort::lent())),
            firewall: DeadPort::lent(),
            issuer: DeadPort::lent(),
            cgroups: PODS
                .iter()
                .filter(|_| is_soak)
                .map(|_| Cgroup::limited_to(MEMORY_LIMIT))
                .collect(),
        };
        let server = |name, subject: String, own: &DeadPort, outbound: &DeadPort| {
            let app = Arc::new(App {
                name,
                is_canary: subject == CANARY,
                subject,
                health: parking_lot::Mutex::default(),
                ledger: Arc::clone(ledger),
                edge: Arc::clone(&edge),
                outbound: Pool::new(outbound.address),
            });
            Server { task: listen(&app, own.address), app, address: own.address }
        };
        let [firewall, issuer] = [("firewall", &around.firewall), ("issuer", &around.issuer)]
            .map(|(name, port)| server(name, name.to_owned(), port, port));
        let mut pods = Vec::new();
        for (at, [own, _, outbound]) in around.ports.iter().enumerate() {
            // A request depends on only one of the gateways.
            let subject = if PODS[at] == "api" { format!("api {at}") } else { PODS[at].to_owned() };
            let server = server(service_of(at), subject, own, outbound);
            pods.push(Pod { server, sidecar: around.sidecar(at).await });
        }
        let (collector, ledger) = (Some(collector), Arc::clone(ledger));
        let lasting = if is_soak { 5 } else { 0 };
        let system = Self { pods, firewall, issuer, collector, edge, ledger, lasting, around };
        (0..PODS.len()).for_each(|at| system.mark_ready(at));
        system
    }

    fn mark_ready(&self, at: usize) {
        if PODS[at] == "api" {
            let pool = Pool::new(self.around.ports[at][1].address);
            self.edge.gateways.lock().push((self.pods[at].server.app.subject.clone(), pool.into()));
        }
    }

    /// The outside balancer follows a gateway's readiness. Other sidecars are told nothing.
    pub async fn replace_sidecar(&mut self, at: usize, signal: Signal) {
        let pod = &mut self.pods[at];
        self.edge.gateways.lock().retain(|own| own.0 != pod.server.app.subject);
        pod.sidecar.signal(signal);
        assert_eq!(pod.sidecar.exit().await.success(), signal == Signal::TERM);
        pod.sidecar = self.around.sidecar(at).await;
        self.mark_ready(at);
    }

    pub fn assert_running(&mut self) {
        assert!(self.pods.iter_mut().all(|pod| pod.sidecar.is_running()), "a sidecar has died");
    }

    /// In KiB, of the sidecars that are never restarted.
    pub async fn memory(&self) -> Vec<u64> {
        let mut all = Vec::new();
        for Pod { sidecar, .. } in &self.pods[..self.lasting] {
            all.push(sidecar.metric("process_resident_memory_bytes", &[]).await >> 10);
        }
        all
    }

    /// Each sidecar's scopes, connections, buffers and tasks, with no connection open to it.
    pub async fn holdings(&self) -> Vec<[u64; 4]> {
        // The count of tasks is taken now and then.
        sleep(Duration::from_millis(2500)).await;
        let mut all = Vec::new();
        for Pod { sidecar, .. } in &self.pods {
            let of = async |name| sidecar.metric(name, &[]).await;
            all.push([
                of("nearside_context_scopes").await,
                of("nearside_connections_open").await,
                of("nearside_buffer_bytes").await,
                of("nearside_worker_tasks").await,
            ]);
        }
        all
    }

    pub async fn await_holdings(&self, at_rest: &[[u64; 4]]) {
        self.pods.iter().for_each(|pod| pod.server.app.outbound.close());
        self.edge.gateways.lock().clear();
        let began = Instant::now();
        // A worker's outbox is a task that starts with the first answer, and stays.
        let is_back =
            |(now, then): (&[u64; 4], &[u64; 4])| now[..3] == then[..3] && now[3] <= then[3] + 2;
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

impl Server {
    pub async fn crash_for(&mut self, time: Duration) {
        self.task.abort();
        let _ = (&mut self.task).await;
        sleep(time).await;
        self.task = listen(&self.app, self.address);
    }
}

impl Surroundings {
    async fn sidecar(&self, at: usize) -> Sidecar {
        Sidecar::start_with(&self.config(at, 0), |command, directory| {
            self.cgroups.get(at).inspect(|cgroup| cgroup.confine(command));
            command.env("KEY", "k".repeat(32));
            self.issue_for(at, directory);
        })
        .await
    }

    pub fn issue_for(&self, at: usize, directory: &Path) {
        self.authority.issue_into(directory, &format!("spiffe://mesh/{}", service_of(at)));
    }

    pub fn config(&self, at: usize, revision: usize) -> String {
        let [app, inbound, outbound] = self.ports[at].each_ref().map(|port| port.address);
        let (name, shared, services) = (service_of(at), &self.shared, self.services(revision));
        let (firewall, issuer) = (self.firewall.address, self.issuer.address);
        let seats = 900 + revision;
        let (caller, guards) = match name {
            "api" => (
                format!(
                    "customer: [{{ claim: org }}, {{ header: x-customer-id }}], user: [{{ claim: sub }}, {{ header: x-user-id }}], \
                     jwt: {{ jwks: 'http://{issuer}/', issuer: id, audience: api, required: true }}"
                ),
                format!(
                    "authorize: [{{ name: firewall, url: 'http://{firewall}', body: 8KiB, timeout: {TIMEOUT:?}, headers: [x-verdict] }}]
  routes: [{{ match: [GET /events, GET /socket], events: {{ rate: 500/s }} }}]
  patience: {{ head: {TIMEOUT:?}, body: {TIMEOUT:?} }}"
                ),
            ),
            _ => (
                "customer: { header: x-customer-id }, user: { header: x-user-id }".to_owned(),
                "allow: [{ from: mesh }]".to_owned(),
            ),
        };
        format!(
            "name: {name}
workers: 2
caller: {{ {caller} }}
inbound:
  ports: [{{ listen: '{inbound}', app: '{app}' }}]
  deny: [{{ max_body: 1MiB }}]
  limits: [{{ name: customer, per: [customer], rate: 5000/s, scope: service }}, {{ name: seats, in_flight: {seats} }}]
  shed: {{ min: 500 }}
  {guards}
outbound: {{ listen: '{outbound}' }}
context: {{ keys: [{{ env: KEY }}], deadline: 10s }}
tls: {{ cert: tls.crt, key: tls.key, ca: ca.crt }}
drain: {{ delay: 500ms, timeout: 20s, streams: {{ spread: 1s }} }}
service_defaults: {{ timeout: {TIMEOUT:?}, retry: {{}}, writes_affect: customer }}
{shared}services:{services}"
        )
    }

    fn services(&self, revision: usize) -> String {
        let endpoints = |pod| {
            let own = PODS.iter().zip(&self.ports).filter(|own| *own.0 == pod);
            format!(
                "endpoints: {:?}",
                own.map(|own| own.1[1].address.to_string()).collect::<Vec<_>>()
            )
        };
        let [_, users, customers, deals, catalog, graph] = SERVICES.map(endpoints);
        let canary = endpoints(CANARY);
        let ttl = TTL.as_millis() - revision as u128 % 100;
        let cache =
            format!("share: customer, cache: {{ ttl: {ttl}ms, stale_if_error: {STALE_IF_ERROR:?}");
        format!(
            "
  users:
    {users}
    identity: spiffe://mesh/users
    routes: [{{ match: 'GET /users/{{id}}', {cache} }}, batch: {{ request: 'GET /users?ids={{ids}}' }} }}]
  customers:
    {customers}
    identity: spiffe://mesh/customers
    routes: [{{ match: GET /customers, {cache}, until_changed: 1h }}, propagate: {{ ttl: {TTL:?} }} }}]
  deals:
    backends: [{{ name: stable, {deals} }}, {{ name: canary, {canary}, when: {{ headers: {{ x-canary: '1' }} }} }}]
    identity: spiffe://mesh/deals
    send_context: true
    routes: [{{ match: GET /deals, {cache}, until_changed: 1h }} }}]
  catalog:
    {catalog}
    identity: spiffe://mesh/catalog
    routes:
      - {{ match: [POST /shop.Catalog/Read, POST /shop.Catalog/Watch], read_only: true, {cache} }} }}
      - {{ match: POST /shop.Catalog/Write, invalidates: [/shop.Catalog/Read] }}
  graph:
    {graph}
    identity: spiffe://mesh/graph
    routes: [{{ match: POST /graphql, graphql: {{}}, {cache} }} }}]
"
        )
    }
}
