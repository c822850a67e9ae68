//! The keys for requests from callers to this pod's app.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Allow, AllowList, AllowMode, Authorize, Events, Mode, Refusals};
use crate::config::{FieldName, HumanDuration, List, Listen, Rate, Size, Timeout, Unlimitable};
use crate::route::{Address, Pattern, Peers, Wildcard};

section! {
    /// Requests from callers to this pod's app.
    #[derive(Default)]
    #[serde(default)]
    pub struct Inbound {
        pub ports: List<Port>,
        /// Who may call. If it is there, all else is refused, whatever the sidecar's `mode`.
        pub allow: Option<List<Allow>>,
        /// Default: `enforce`.
        pub allow_mode: Option<AllowMode>,
        pub refusals: Option<Refusals>,
        /// Requests that never reach the app.
        pub deny: List<Deny>,
        /// Limits, shared by all HTTP ports.
        pub limits: List<Limit>,
        /// Servers that are asked, in this order, whether a request may reach the app.
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        pub authorize: List<Authorize>,
        pub shed: Option<Shed>,
        pub patience: Patience,
        /// The first route that matches applies.
        pub routes: List<InboundRoute>,
        /// In Kubernetes: the lists of the policies that cover the pod.
        #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
        #[schemars(skip)]
        pub allow_of_policies: Vec<AllowList>,
    }

    /// A port that forwards to the app.
    pub struct Port {
        pub listen: Listen,
        pub app: Address,
        #[serde(default)]
        pub protocol: Protocol,
        /// How long the app may take to start its answer. Default: none.
        pub timeout: Option<Timeout>,
    }

    /// Refuses the requests that meet all of its conditions.
    #[derive(Default)]
    #[serde(default)]
    pub struct Deny {
        /// Names the rule in refusals and metrics. Default: its place in the list, from 1.
        pub name: Option<String>,
        /// `[METHOD] PATH`. Default: every request.
        #[serde(rename = "match")]
        pub patterns: List<Pattern>,
        pub except: List<Pattern>,
        /// Headers and their values, where `*` is any text.
        pub headers: BTreeMap<FieldName, Wildcard>,
        /// Only requests from these peers.
        pub from: List<Peers>,
        /// Not requests from these peers.
        pub unless_from: List<Peers>,
        /// Only requests with a larger body, which get 413.
        pub max_body: Option<Size>,
        /// Default: the sidecar's.
        pub mode: Option<Mode>,
    }

    /// A limit on the rate of requests, or on how many are served at once. The excess gets 429.
    pub struct Limit {
        /// Names the limit in refusals and metrics.
        pub name: String,
        /// What gets an allowance of its own. Default: one allowance for all.
        #[serde(default)]
        pub per: List<Per>,
        pub rate: Option<Rate>,
        /// How many requests may come at once. Default: the count in `rate`.
        pub burst: Option<NonZeroU32>,
        /// How many requests this pod serves at the same time.
        pub in_flight: Option<NonZeroU32>,
        /// Who counts `rate` together.
        #[serde(default)]
        pub scope: Scope,
        /// Other allowances, by the caller's plan.
        #[serde(default)]
        pub plans: BTreeMap<String, Unlimitable<Allowance>>,
        /// Other allowances, by customer. They come before `plans`.
        #[serde(default)]
        pub overrides: BTreeMap<String, Unlimitable<Allowance>>,
        /// For requests that do not name whom `per` counts. Default: one allowance for all of them.
        pub missing: Option<Unlimitable<Unnamed>>,
        /// `[METHOD] PATH`. Default: every request.
        #[serde(default, rename = "match")]
        pub patterns: List<Pattern>,
        /// Default: the sidecar's.
        pub mode: Option<Mode>,
        /// Requests that the limit does not count.
        #[serde(default)]
        pub except: List<Pattern>,
    }

    /// What is left out is the limit's own, except that a new `rate` brings its own `burst`.
    #[derive(Copy, Default)]
    pub struct Allowance {
        pub rate: Option<Rate>,
        pub burst: Option<NonZeroU32>,
        pub in_flight: Option<NonZeroU32>,
    }

    /// The allowance of requests that name nobody.
    pub struct Unnamed {
        /// What gets an allowance of its own. Default: one allowance for all.
        #[serde(default)]
        pub per: List<Per>,
        pub rate: Option<Rate>,
        pub burst: Option<NonZeroU32>,
        pub in_flight: Option<NonZeroU32>,
    }

    /// Finds how many requests the app can serve at once, and refuses the excess with 503.
    #[serde(default)]
    pub struct Shed {
        /// The app is always given at least this many at once.
        pub min: NonZeroU32,
        /// How long a request may wait for its turn before the app counts as overloaded.
        pub max_wait: HumanDuration,
        /// Requests that are neither counted nor refused.
        pub except: List<Pattern>,
    }

    /// How long a slow caller is waited for. A change applies to new connections.
    #[derive(Copy)]
    #[serde(default)]
    pub struct Patience {
        /// For all of an HTTP/1 request's headers, from their first byte. Then 408.
        pub head: Timeout,
        /// For more of a request's body, until the app has answered. Then 408. Not for gRPC.
        pub body: Timeout,
        /// For the caller to take more of an answer, which is then cut off.
        pub reader: Timeout,
    }

    /// Some of the requests to the app.
    #[derive(Default)]
    pub struct InboundRoute {
        /// `[METHOD] PATH`, where `{name}` is one segment and `**` the rest.
        #[serde(rename = "match")]
        pub patterns: List<Pattern>,
        /// Names the route in metrics. Default: its first `match`.
        pub name: Option<String>,
        pub events: Option<Events>,
        /// Default: the sidecar's.
        pub mode: Option<Mode>,
    }
}

choice! {
    #[derive(Default, Hash)]
    pub enum Protocol {
        /// HTTP/1.1 and HTTP/2, as the caller speaks.
        #[default]
        Http,
        /// Bytes, untouched.
        Tcp,
    }

    pub enum Per {
        /// Each user, within its customer.
        User,
        /// Each customer.
        Customer,
        /// Each client address; for IPv6, each /64.
        Ip,
        /// Each identity that a peer proves with mutual TLS.
        Identity,
        /// Each path, without its query.
        Path,
        /// Each of `inbound.routes`.
        Route,
    }

    #[derive(Default)]
    pub enum Scope {
        /// This pod.
        #[default]
        Pod,
        /// All pods that have this sidecar's `name`.
        Service,
        /// All pods that have a limit of this name.
        Mesh,
    }
}

impl Inbound {
    pub fn allow_lists(&self) -> Vec<AllowList> {
        let own = self.allow.as_ref().map(|entries| AllowList {
            policy: "inbound.allow".to_owned(),
            entries: entries.to_vec(),
            mode: self.allow_mode.unwrap_or_default(),
        });
        own.into_iter().chain(self.allow_of_policies.iter().cloned()).collect()
    }
}

impl Port {
    /// What `allow` calls it. An app on a Unix socket has no port of its own.
    pub fn app_port(&self) -> u16 {
        self.app.port().unwrap_or(self.listen.0.port())
    }
}

impl Per {
    pub fn noun(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Customer => "customer",
            Self::Ip => "address",
            Self::Identity => "identity",
            Self::Path => "path",
            Self::Route => "route",
        }
    }
}

impl Deny {
    /// Only such a rule can judge a connection that is not HTTP.
    pub fn is_about_peers(&self) -> bool {
        let Self { patterns, except, headers, max_body, .. } = self;
        patterns.is_empty() && except.is_empty() && headers.is_empty() && max_body.is_none()
    }
}

impl Limit {
    pub fn allowance(&self) -> Allowance {
        Allowance { rate: self.rate, burst: self.burst, in_flight: self.in_flight }
    }
}

impl Unnamed {
    pub fn allowance(&self) -> Allowance {
        Allowance { rate: self.rate, burst: self.burst, in_flight: self.in_flight }
    }
}

impl Allowance {
    pub fn or(self, base: Self) -> Self {
        Self {
            rate: self.rate.or(base.rate),
            burst: self.burst.or(base.burst.filter(|_| self.rate.is_none())),
            in_flight: self.in_flight.or(base.in_flight),
        }
    }
}

impl Default for Shed {
    fn default() -> Self {
        Self {
            min: NonZeroU32::MIN,
            max_wait: HumanDuration(Duration::from_secs(1)),
            except: List::default(),
        }
    }
}

impl Default for Patience {
    fn default() -> Self {
        let [head, body, reader] = [30, 60, 60].map(|own| Timeout(Some(Duration::from_secs(own))));
        Self { head, body, reader }
    }
}

impl Patience {
    /// Without the limits that could cut a request that the app would have served.
    pub fn for_head_only(self) -> Self {
        Self { body: Timeout(None), reader: Timeout(None), ..self }
    }
}

impl InboundRoute {
    pub fn label(&self) -> String {
        super::label(self.name.as_deref(), &self.patterns)
    }
}
