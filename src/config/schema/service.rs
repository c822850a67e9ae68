//! The keys of a service and its routes.

use std::sync::Arc;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Batch, Mode, OutsideTls, Pool, Retry, ServiceBackend, Sticky};
use crate::config::{
    Balance, Discovered, FieldName, HumanDuration, List, Listen, Percent, Ratio, Size, Timeout,
};
use crate::route::{Address, Identity, Pattern, Wildcard};

section! {
    /// A service that the app calls.
    #[derive(Default)]
    pub struct Service {
        /// Host names that mean this service, besides its name, on any port.
        pub hosts: Option<List<String>>,
        /// A port of its own, for clients that know no proxy.
        pub listen: Option<Listen>,
        /// Where calls go. Default: where the app was going.
        pub endpoints: Option<List<Address>>,
        /// Versions of the service that share its calls, in place of `endpoints`.
        pub backends: Option<List<ServiceBackend>>,
        /// Who keeps one backend. Default: `none`.
        pub sticky: Option<Sticky>,
        /// How long the service may take to start its answer. Default: none.
        pub timeout: Option<Timeout>,
        /// Calls use mutual TLS, and each endpoint must prove one of these SPIFFE IDs.
        pub identity: Option<List<Identity>>,
        pub tls: Option<OutsideTls>,
        /// Default: `latency`.
        pub balance: Option<Balance>,
        /// Over how long a new endpoint's share of the calls grows. Default: 10s.
        pub warm_up: Option<HumanDuration>,
        pub retry: Option<Retry>,
        pub pool: Option<Pool>,
        /// Whether calls carry the request's context, caller and deadline. Default: false.
        pub send_context: Option<bool>,
        /// Whose `until_changed` answers a write can change. Default: `service`.
        pub writes_affect: Option<WritesAffect>,
        /// How long a write may take to show in reads. It outdates answers again after this.
        pub settle: Option<HumanDuration>,
        /// The first route that matches applies.
        pub routes: Option<Arc<List<Route>>>,
        #[serde(skip)]
        pub discovered: Option<Discovered>,
    }

    /// What to do with some of the calls to a service.
    #[derive(Default)]
    pub struct Route {
        /// `[METHOD] PATH`, where `{name}` is one segment and `**` the rest.
        #[serde(rename = "match")]
        pub patterns: List<Pattern>,
        /// Names the route in metrics. Default: its first `match`.
        pub name: Option<String>,
        /// Replaces the service's timeout.
        pub timeout: Option<Timeout>,
        /// Who may get the same answer. A shared answer skips the service's own authorisation.
        #[serde(default)]
        pub share: Share,
        /// Request headers that must also be equal for an answer to be shared.
        #[serde(default)]
        pub key_headers: List<FieldName>,
        /// Request headers that `share: exact` leaves out. `*` is any text.
        #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
        pub ignore_headers: List<Wildcard>,
        /// Cookies that `share: exact` leaves out. `*` is any text.
        #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
        pub ignore_cookies: List<Wildcard>,
        /// The largest request body that is read for a key. A larger one passes through. Default: 64KiB.
        pub max_body: Option<Size>,
        /// Calls on this route are GraphQL, so each one's document says whether it reads.
        pub graphql: Option<Graphql>,
        pub cache: Option<RouteCache>,
        pub propagate: Option<Propagate>,
        pub batch: Option<Box<Batch>>,
        /// More paths of this service whose cached answers a write on this route outdates.
        #[serde(default)]
        pub invalidates: List<Pattern>,
        /// Replaces the service's `writes_affect`.
        pub writes_affect: Option<WritesAffect>,
        /// Calls on this route change nothing, even with POST, so they invalidate nothing. If it
        /// matches nothing but POST, their answers can be shared too.
        #[serde(default)]
        pub read_only: bool,
        /// Calls on this route are streams, to which the request's deadline does not apply.
        #[serde(default)]
        pub stream: bool,
        /// Default: the sidecar's.
        pub mode: Option<Mode>,
    }

    /// Tells GraphQL's queries from its mutations.
    pub struct Graphql {
        /// The names of the queries whose answers are shared. Default: every query.
        pub operations: Option<List<String>>,
        /// Shares answers that say `Cache-Control: no-store`, as Apollo Server's do by default.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub ignore_no_store: bool,
    }

    /// Keeps answers in this pod's memory.
    pub struct RouteCache {
        /// How long an answer is reused. Without it, the service's own headers decide (RFC 9111).
        pub ttl: Option<HumanDuration>,
        /// How long it is reused beyond `ttl`, while nothing that it was built from is written to.
        pub until_changed: Option<HumanDuration>,
        /// The share of hits that are fetched again and compared. Default: 1% with `until_changed`.
        pub verify: Option<Ratio>,
        /// How long a 404 or 410 is reused. Needs `ttl`. Default: not at all.
        pub not_found_ttl: Option<HumanDuration>,
        /// The most that a `ttl` is shortened by, at random. Default: 10%.
        pub jitter: Option<Percent>,
        /// How long after its expiry an answer is still given while it is refreshed.
        pub stale_while_revalidate: Option<HumanDuration>,
        /// How long after its expiry an answer is still given if the service fails.
        pub stale_if_error: Option<HumanDuration>,
        /// Without `ttl`, guess a lifetime from Last-Modified when the service gives none.
        #[serde(default)]
        pub heuristic: bool,
    }

    /// Lets answers travel with the request, to the services that it goes on to call.
    pub struct Propagate {
        /// How long an answer is reused, counted from when the service gave it.
        pub ttl: HumanDuration,
        /// Who may get the same answer. Default: the route's `share`.
        pub share: Option<Share>,
    }
}

choice! {
    #[derive(Default)]
    pub enum Share {
        /// Requests with the same headers.
        #[default]
        Exact,
        /// Requests of one user.
        User,
        /// Requests of one customer.
        Customer,
        /// All requests.
        Everyone,
    }

    #[derive(Default)]
    pub enum WritesAffect {
        /// All of the service's answers.
        #[default]
        Service,
        /// Those for the writer's customer, and those that everyone shares.
        Customer,
        /// Those for the writer, and those that its customer or everyone shares.
        User,
    }
}

impl Service {
    pub fn routes(&self) -> &[Route] {
        self.routes.as_deref().map_or(&[], |routes| routes)
    }

    /// Routes are most of a large config, so its copies share them until they are changed.
    pub fn routes_mut(&mut self) -> &mut [Route] {
        self.routes.as_mut().map_or(&mut [], |routes| &mut Arc::make_mut(routes).0)
    }

    /// This service, with `defaults` for the keys that it does not set.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            hosts: self.hosts.clone(),
            listen: self.listen,
            endpoints: self
                .endpoints
                .clone()
                .or_else(|| defaults.endpoints.clone().filter(|_| self.backends.is_none())),
            backends: self.backends.clone(),
            sticky: self.sticky.or(defaults.sticky),
            timeout: self.timeout.or(defaults.timeout),
            // One of the two replaces both defaults.
            identity: self
                .identity
                .clone()
                .or_else(|| defaults.identity.clone().filter(|_| self.tls.is_none())),
            tls: self
                .tls
                .clone()
                .or_else(|| defaults.tls.clone().filter(|_| self.identity.is_none())),
            balance: self.balance.as_ref().or(defaults.balance.as_ref()).cloned(),
            warm_up: self.warm_up.or(defaults.warm_up),
            retry: self.retry.or(defaults.retry),
            pool: self.pool.or(defaults.pool),
            send_context: self.send_context.or(defaults.send_context),
            writes_affect: self.writes_affect.or(defaults.writes_affect),
            settle: self.settle.or(defaults.settle),
            routes: self.routes.as_ref().or(defaults.routes.as_ref()).cloned(),
            discovered: self.discovered.clone(),
        }
    }

    /// The `name` of its own sidecars. A Kubernetes Service's further ports are `NAME.PORT`.
    pub fn provider<'a>(&self, name: &'a str) -> &'a str {
        let port = name.match_indices('.').nth(1).filter(|_| self.discovered.is_some());
        port.map_or(name, |(at, _)| &name[..at])
    }

    pub fn has_lasting_answers(&self) -> bool {
        self.routes().iter().any(Route::has_lasting_answers)
    }

    /// Every host that means this service, in lower case and without a final dot.
    pub fn host_names<'a>(&'a self, name: &'a str) -> impl Iterator<Item = String> {
        let hosts = self.hosts.as_deref().unwrap_or_default().iter().map(String::as_str);
        [name].into_iter().chain(hosts).map(|host| host.trim_end_matches('.').to_ascii_lowercase())
    }
}

impl Route {
    pub const DEFAULT_MAX_BODY: usize = 64 << 10;

    pub fn label(&self) -> String {
        super::label(self.name.as_deref(), &self.patterns)
    }

    pub fn allows(&self, method: &Method) -> bool {
        self.patterns.iter().any(|pattern| pattern.allows(method))
    }

    pub fn has_lasting_answers(&self) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.until_changed.is_some())
    }

    /// Whether one call's answer may serve another call, other than by a batch of GETs.
    pub fn shares_answers(&self) -> bool {
        let merges_grpc = self.batch.as_ref().is_some_and(|batch| batch.protobuf.is_some());
        self.cache.is_some() || self.propagate.is_some() || merges_grpc
    }

    /// `read_only` on a route that also matches GET says only that its POSTs outdate nothing.
    pub fn shares_posts(&self) -> bool {
        self.graphql.is_some() || (self.read_only && self.patterns.iter().all(Pattern::only_posts))
    }

    /// Whether GET with a body and QUERY are shared. Without a `ttl`, the service's headers could be
    /// meant for caches that know only URLs.
    pub fn shares_safe_bodies(&self) -> bool {
        self.propagate.is_some() || self.cache.as_ref().is_some_and(|cache| cache.ttl.is_some())
    }
}
