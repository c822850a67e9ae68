//! Keeps endpoints equal to what their names resolve to.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::join_all;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::{Resolver, TokioResolver};
use tokio::time::{Instant, sleep};

use super::endpoints::Endpoints;
use crate::config;
use crate::net::{Task, spawn_owned};
use crate::route::Address;
use crate::telemetry::METRICS;
use crate::telemetry::log::Throttle;

const SHORTEST_TTL: Duration = Duration::from_secs(1);
const LONGEST_TTL: Duration = Duration::from_mins(5);
const LONGEST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(SHORTEST_TTL)
    .with_max_delay(LONGEST_PAUSE_AFTER_FAILURE)
    .without_max_times();

/// The query that last answered for each name, and the settings under which it did.
pub(super) type AnsweredQueries =
    parking_lot::Mutex<(Option<config::Dns>, BTreeMap<String, Query>)>;

/// Builds its resolver when the first name needs one.
pub struct Discovery {
    config: Option<config::Dns>,
    resolver: OnceCell<Option<TokioResolver>>,
}

impl Discovery {
    pub fn new(config: Option<&config::Dns>) -> Self {
        Self { config: config.cloned(), resolver: OnceCell::new() }
    }

    /// Follows the names among `wanted` for as long as the task is kept.
    pub fn follow(&self, wanted: &[Address], endpoints: &Arc<Endpoints>) -> Option<Task> {
        let is_name =
            |address: &Address| matches!(address, Address::Name(host, _) if &**host != "localhost");
        let (names, fixed): (Vec<_>, Vec<_>) = wanted.iter().cloned().partition(is_name);
        let resolver =
            (!names.is_empty()).then(|| self.resolver.get_or_init(|| self.build()).clone());
        let Some(resolver) = resolver.flatten() else {
            // Without a resolver, the system resolves the name for each new connection.
            endpoints.set(wanted.iter().cloned(), Instant::now());
            return None;
        };
        if endpoints.count() == 0 {
            endpoints.set(fixed.iter().cloned(), Instant::now());
        }
        endpoints.set_pending(names.len());
        let mut answered = endpoints.answered.lock();
        if answered.0 != self.config {
            *answered = (self.config.clone(), BTreeMap::new());
        }
        drop(answered);
        let (endpoints, found) = (Arc::clone(endpoints), RefCell::default());
        let watcher = Rc::new(DnsWatcher { resolver, endpoints, fixed, names, found });
        Some(spawn_owned(async move {
            join_all((0..watcher.names.len()).map(|at| watcher.follow(at))).await;
        }))
    }

    fn build(&self) -> Option<TokioResolver> {
        let builder = self.config.as_ref().map_or_else(Resolver::builder_tokio, |dns| {
            let server = |address: SocketAddr| {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server
                    .connections
                    .iter_mut()
                    .for_each(|connection| connection.port = address.port());
                server
            };
            let search = dns.search.iter().filter_map(|domain| domain.parse().ok()).collect();
            let config = ResolverConfig::from_parts(
                None,
                search,
                dns.servers.iter().map(|one| server(one.0)).collect(),
            );
            Ok(Resolver::builder_with_config(config, TokioRuntimeProvider::default()))
        });
        let built = builder.and_then(|mut builder| {
            let options = builder.options_mut();
            // Otherwise a pod with both kinds of address would be two endpoints.
            options.ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
            // A headless service has no records until its first pod is ready.
            options.negative_max_ttl = Some(SHORTEST_TTL);
            options.positive_max_ttl = Some(LONGEST_TTL);
            builder.build()
        });
        built.inspect_err(|error| tracing::warn!(%error, "cannot set up DNS for endpoints")).ok()
    }
}

struct DnsWatcher {
    resolver: TokioResolver,
    endpoints: Arc<Endpoints>,
    fixed: Vec<Address>,
    names: Vec<Address>,
    /// Each name's last addresses, by its index in `names`. Empty if every lookup has failed.
    found: RefCell<BTreeMap<usize, Vec<Address>>>,
}

impl DnsWatcher {
    async fn follow(&self, at: usize) {
        static THROTTLE: Throttle = Throttle::new();
        let Some(Address::Name(host, port)) = self.names.get(at) else { return };
        let [succeeded, failed] =
            ["ok", "failed"].map(|result| METRICS.dns_lookups.series(&[("result", result)]));
        let mut backoff = BACKOFF.build();

        loop {
            match self.look_up(host).await {
                Ok(lookup) => {
                    self.endpoints
                        .answered
                        .lock()
                        .1
                        .insert(host.to_string(), lookup.query().clone());
                    succeeded.inc();
                    self.note(
                        at,
                        Some(lookup.iter().map(|ip| Address::Ip((ip, *port).into())).collect()),
                    );
                    let ttl =
                        lookup.valid_until().saturating_duration_since(Instant::now().into_std());
                    backoff = BACKOFF.build();
                    sleep(ttl.clamp(SHORTEST_TTL, LONGEST_TTL)).await;
                }
                Err(error) => {
                    failed.inc();
                    self.note(at, None);
                    if let Some(left_out) = THROTTLE.admit(Instant::now()) {
                        tracing::warn!(name = &**host, %error, left_out, "a lookup failed; the last endpoints stay");
                    }
                    sleep(backoff.next().unwrap_or(LONGEST_PAUSE_AFTER_FAILURE)).await;
                }
            }
        }
    }

    /// The resolver tries the next search domain after any error, so a server's failure could move
    /// the service to another domain's host. Once a full name has answered, only its absence does.
    async fn look_up(&self, host: &str) -> Result<LookupIp, NetError> {
        let answered = self.endpoints.answered.lock().1.get(host).cloned();
        if let Some(query) = answered.filter(|own| own.name().is_fqdn()) {
            // By its type, since `lookup_ip` hides one type's failure behind the other's absence.
            match self.resolver.lookup(query.name().clone(), query.query_type()).await {
                Err(error) if error.is_no_records_found() => {}
                other => return other.map(LookupIp::from),
            }
        }
        self.resolver.lookup_ip(host).await
    }

    fn note(&self, at: usize, addresses: Option<Vec<Address>>) {
        let mut found = self.found.borrow_mut();
        let own = found.entry(at).or_default();
        if let Some(addresses) = addresses {
            *own = addresses;
            self.endpoints
                .set(found.values().flatten().chain(&self.fixed).cloned(), Instant::now());
        }
        self.endpoints.set_pending(self.names.len() - found.len());
    }
}
