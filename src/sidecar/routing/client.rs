//! Builds what calls need in order to reach a service: its endpoints, its TLS and its retries.

use std::sync::Arc;

use crate::config::{self, Config};
use crate::net::Task;
use crate::net::tls::{Connector, TlsError};
use crate::route::Address;
use crate::upstream::retry::{self, RetryBudget};
use crate::upstream::{ClientPolicy, Discovery, Endpoints};

/// What all routes of a service share.
#[derive(Default)]
pub struct ServiceClient {
    pub policy: Arc<ClientPolicy>,
    pub retry: Option<Arc<retry::RetryPolicy>>,
    /// The settings that the endpoints were made from.
    wanted: Option<(Vec<Address>, Option<config::Dns>, Option<config::HumanDuration>)>,
    follower: Option<Arc<Task>>,
}

impl ServiceClient {
    /// `labels` name the service first, and then the backend if this is one's client.
    pub fn new(
        labels: &[(&'static str, &str)],
        service: &config::Service,
        config: &Config,
        discovery: &Discovery,
        previous: Option<&Self>,
    ) -> Result<Self, TlsError> {
        let wanted = service
            .endpoints
            .as_ref()
            .map(|list| (list.to_vec(), config.dns.clone(), service.warm_up));
        let (endpoints, follower) = match (&wanted, previous) {
            (_, Some(old)) if old.wanted == wanted => {
                (old.policy.endpoints.clone(), old.follower.clone())
            }
            (None, _) => (None, None),
            (Some((addresses, ..)), _) => {
                // Under new names, the old addresses may be another service's.
                let are_fixed =
                    addresses.iter().all(|address| !matches!(address, Address::Name(..)));
                let is_kept = |old: &&Self| {
                    are_fixed
                        || old
                            .wanted
                            .as_ref()
                            .is_some_and(|own| own.0.iter().all(|one| addresses.contains(one)))
                };
                let old = previous.filter(is_kept).and_then(|old| old.policy.endpoints.as_deref());
                let endpoints =
                    Arc::new(Endpoints::new(labels, service.warm_up.map(|span| span.0), old));
                let follower = discovery.follow(addresses, &endpoints).map(Arc::new);
                (Some(endpoints), follower)
            }
        };
        let old_budget = || Some(Arc::clone(&previous?.retry.as_ref()?.budget));
        let budget = || old_budget().unwrap_or_else(|| Arc::new(RetryBudget::new(labels[0].1)));
        let unmeshed = service.discovered.iter().flat_map(|own| &own.unmeshed);
        let policy = ClientPolicy {
            endpoints,
            tls: connector(service, config)?.map(Arc::new),
            unmeshed: unmeshed.cloned().collect(),
            pool: service.pool.unwrap_or_default(),
        };
        let retry =
            service.retry.map(|config| Arc::new(retry::RetryPolicy { config, budget: budget() }));
        Ok(Self { policy: Arc::new(policy), retry, wanted, follower })
    }
}

fn connector(service: &config::Service, config: &Config) -> Result<Option<Connector>, TlsError> {
    if let Some(wanted) = &service.identity {
        return Connector::mesh(config.tls.as_ref().ok_or("`identity` needs `tls`")?, wanted)
            .map(Some);
    }
    let Some(tls) = &service.tls else { return Ok(None) };
    let of_endpoint = || service.endpoints.as_ref()?.first()?.host();
    Connector::outside(tls, tls.server_name.clone().or_else(of_endpoint)).map(Some)
}
