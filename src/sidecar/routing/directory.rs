//! Which service a call is for, and where it goes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::backends::ServiceBackends;
use super::client::ServiceClient;
use super::service::OutboundService;
use super::{Common, OriginalDst};
use crate::cache::{CachePolicy, ExpectedProvider};
use crate::config::{self, ConnectMode, Unlisted};
use crate::http::{Destination, Digest, Problem, ProxyError, Request, RouteTable, target};
use crate::kube::Finder;
use crate::net::SocketAddresses;
use crate::net::tls::{Connector, TlsError};
use crate::route::{Address, Identity};
use crate::upstream::{Discovery, Endpoints};

const MAX_CONNECTORS: usize = 1024;

pub struct Directory {
    /// A service's name is one of its hosts.
    by_host: HashMap<String, Arc<OutboundService>>,
    /// Kubernetes Services. Their names follow the order of their ports, so only an address is sure.
    by_address: HashMap<SocketAddr, Arc<OutboundService>>,
    /// The config that it was built from, without its services.
    basis: config::Config,
    allows_unlisted: bool,
    pub(super) inspects_connect: bool,
    /// Stands for every host that is not listed.
    pub(super) unlisted: OutboundService,
    /// Set in Kubernetes.
    finder: Option<Arc<Finder>>,
    /// For calls to single pods.
    connectors: Mutex<HashMap<Identity, Arc<Connector>>>,
}

impl Directory {
    /// A route whose answers would be the same as under `previous` keeps its cache entries.
    pub fn new(
        common: &Common,
        finder: Option<Arc<Finder>>,
        previous: Option<&Self>,
    ) -> Result<Self, TlsError> {
        let config = &*common.config;
        let keeps_callers =
            previous.is_some_and(|old| old.basis.caller.names_alike(&config.caller));
        let basis = config::Config { services: BTreeMap::new(), ..config.clone() };
        let has_same_basis = previous.is_some_and(|old| old.basis == basis);
        let discovery = Discovery::new(config.dns.as_ref());
        let (mut by_host, mut by_address) = (HashMap::default(), HashMap::default());
        for (name, service) in &config.services {
            let old = previous.and_then(|old| old.find(name)).filter(|old| *old.name == **name);
            let own = service.or(&config.service_defaults);
            let built = if let Some(same) = old.filter(|old| has_same_basis && old.config == own) {
                Arc::clone(same)
            } else {
                let (labels, old_client) =
                    ([("service", name.as_str())], old.map(|old| &old.client));
                let client = ServiceClient::new(&labels, &own, config, &discovery, old_client)?;
                let old_backends = old.map(|old| &old.backends);
                let backends = ServiceBackends::new(name, &own, config, &discovery, old_backends)?;
                let old = old.map(Arc::as_ref).filter(|_| keeps_callers);
                Arc::new(OutboundService::new(name, own, (client, backends), common, old))
            };
            let addresses = service.discovered.iter().flat_map(|own| &own.addresses);
            by_address.extend(addresses.map(|address| (*address, Arc::clone(&built))));
            by_host.extend(service.host_names(name).map(|host| (host, Arc::clone(&built))));
        }
        let outbound = config.outbound.as_ref();
        Ok(Self {
            by_host,
            by_address,
            basis,
            allows_unlisted: outbound.is_some_and(|on| on.unlisted == Unlisted::Pass),
            inspects_connect: outbound.is_some_and(|on| on.connect == ConnectMode::Inspect),
            unlisted: OutboundService::bare("", common),
            finder,
            connectors: Mutex::default(),
        })
    }

    pub fn tidy(&self, now: Instant) {
        self.endpoints().for_each(|(_, endpoints)| endpoints.tidy(now));
    }

    /// By `SERVICE`, or `SERVICE/BACKEND`.
    pub fn endpoints(&self) -> impl Iterator<Item = (String, &Arc<Endpoints>)> {
        self.by_host.values().flat_map(|service| {
            service.clients().filter_map(|(backend, client)| {
                let name: Vec<_> = [&*service.name].into_iter().chain(backend).collect();
                Some((name.join("/"), client.endpoints.as_ref()?))
            })
        })
    }

    pub(super) fn find(&self, host: &str) -> Option<&Arc<OutboundService>> {
        let host = host.strip_suffix('.').unwrap_or(host);
        self.by_host.get(host).or_else(|| self.by_host.get(&host.to_ascii_lowercase()))
    }

    pub fn cached_services(&self) -> BTreeSet<Arc<str>> {
        let cached = self.by_host.values().filter(|service| service.has_cache);
        cached.map(|service| Arc::clone(&service.name)).collect()
    }

    pub fn lasting_salts(&self) -> HashSet<Digest> {
        let routes = self.by_host.values().flat_map(|service| &service.routes.listed);
        let salts = routes.filter_map(|route| route.policy::<CachePolicy>()?.lasting_salt());
        let lasting = self.by_host.values().filter(|own| own.config.has_lasting_answers());
        salts.chain(lasting.map(|own| own.routing_digest())).collect()
    }

    pub fn expected_of(&self, service: &str) -> ExpectedProvider {
        const TOO_MANY_TO_MATCH: usize = 1 << 20;
        let Some(own) = self.find(service) else { return ExpectedProvider::default() };
        let clients = || own.clients().map(|(_, client)| client);
        let listed = Endpoints::count_pods(clients().filter_map(|own| own.endpoints.as_ref()));
        let is_meshed = clients().all(|own| own.unmeshed.is_empty());
        let replicas = if is_meshed { listed } else { TOO_MANY_TO_MATCH };
        ExpectedProvider { replicas, settle: own.config.settle.unwrap_or_default().0 }
    }

    /// For a connection that was captured. Its service is in the next directory at the latest.
    pub async fn original_dst(
        &self,
        ends: impl FnOnce() -> Option<SocketAddresses>,
    ) -> Option<OriginalDst> {
        let finder = self.finder.as_ref()?;
        let address = ends()?.original?;
        let info = finder.info_of(address).await;
        let is_new = |name: &Arc<str>| {
            if info.is_one_host {
                self.find(name).is_none()
            } else {
                !self.by_address.contains_key(&address)
            }
        };
        if let Some(name) = info.service.clone().filter(is_new) {
            Arc::clone(finder).introduce(name).await;
        }
        Some(OriginalDst { address, info })
    }

    /// Set for a call to a Kubernetes Service that this directory lacks.
    pub fn introduction(
        &self,
        request: &Request,
        original_dst: Option<&OriginalDst>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let finder = self.finder.as_ref()?;
        let address = match original_dst {
            Some(original_dst) => original_dst.address,
            None => finder.address_of(target::host_and_port(request)?)?,
        };
        let name =
            (!self.by_address.contains_key(&address)).then(|| finder.service_at(address))??;
        Some(Arc::clone(finder).introduce(name))
    }

    /// The service that a call is for, and where it goes. `only` is the service that owns the port.
    pub(super) fn resolve<'a>(
        &'a self,
        asked: Option<(&str, u16)>,
        only: Option<&'a OutboundService>,
        original_dst: Option<&OriginalDst>,
    ) -> Result<(&'a OutboundService, Destination), Problem> {
        if let Some(original_dst) = original_dst {
            // A Host header can pick a service of the config, though never one of the cluster.
            let is_outside = original_dst.info.is_one_host && original_dst.info.identity.is_none();
            if !(is_outside && asked.and_then(|(host, _)| self.configured(host)).is_some()) {
                let service = self.captured(original_dst)?;
                return Ok((service, self.towards(original_dst, service)?));
            }
        }
        let service = only.or_else(|| self.named(asked?)).map_or_else(|| self.other(), Ok)?;
        Ok((service, service.destination(asked).ok_or_else(no_host)?))
    }

    /// The routes that the callers of a service have for it, whether or not it is listed here.
    pub(super) fn routes_of(&self, name: &str, common: &Common) -> RouteTable {
        self.find(name)
            .map_or_else(|| OutboundService::own(name, common).routes, |own| own.routes.clone())
    }

    fn named(&self, (host, port): (&str, u16)) -> Option<&OutboundService> {
        match self.finder.as_ref().and_then(|finder| finder.address_of((host, port))) {
            Some(address) => self.by_address.get(&address).map(Arc::as_ref),
            None => self.configured(host),
        }
    }

    fn configured(&self, host: &str) -> Option<&OutboundService> {
        self.find(host).map(Arc::as_ref).filter(|service| !service.is_discovered())
    }

    fn captured(
        &self,
        OriginalDst { address, info }: &OriginalDst,
    ) -> Result<&OutboundService, Problem> {
        let is_unmeshed_pod = info.is_one_host && info.identity.is_none();
        if let Some(service) = self.by_address.get(address) {
            return Ok(service);
        }
        let service =
            info.service.as_ref().filter(|_| info.is_one_host).and_then(|name| self.find(name));
        match service.filter(|service| !(service.routes.other.sends_context && is_unmeshed_pod)) {
            Some(service) => Ok(service),
            None if info.identity.is_some() => Ok(&self.unlisted),
            None => self.other(),
        }
    }

    fn other(&self) -> Result<&OutboundService, Problem> {
        let detail = "the host is not in `services`, and `outbound.unlisted` is `deny`";
        let denied = || Problem::new(ProxyError::Denied, detail);
        self.allows_unlisted.then_some(&self.unlisted).ok_or_else(denied)
    }

    fn towards(
        &self,
        original_dst: &OriginalDst,
        service: &OutboundService,
    ) -> Result<Destination, Problem> {
        // A call to one pod has its Service's policy, and still goes to that pod.
        if let Some(listed) = service.destination(None).filter(|_| !original_dst.info.is_one_host) {
            return Ok(listed);
        }
        let tls = original_dst.info.identity.as_ref().map(|one| self.connector(one)).transpose()?;
        Ok(Destination::Pod(Address::Ip(original_dst.address), tls))
    }

    fn connector(&self, identity: &Identity) -> Result<Arc<Connector>, Problem> {
        let mut connectors = self.connectors.lock();
        if let Some(known) = connectors.get(identity) {
            return Ok(Arc::clone(known));
        }
        let wanted = std::slice::from_ref(identity);
        let made = self.basis.tls.as_ref().and_then(|own| Connector::mesh(own, wanted).ok());
        let no_certificate =
            || Problem::new(ProxyError::TlsAlert, "this sidecar has no certificate");
        let made = Arc::new(made.ok_or_else(no_certificate)?);
        if connectors.len() < MAX_CONNECTORS {
            connectors.insert(identity.clone(), Arc::clone(&made));
        }
        Ok(made)
    }
}

fn no_host() -> Problem {
    Problem::new(ProxyError::BadRequest, "the call names no valid host and port")
}
