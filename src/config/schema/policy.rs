//! The keys of a `ServicePolicy`: those of the config that a service's owners may decide.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Allow, AllowMode, Authorize, Caller, Deny, InboundRoute, Limit, Mode, Patience, Pool, Refusals,
    Retry, Route, Shed, Sticky, TlsMode, WritesAffect,
};
use crate::config::{Balance, HumanDuration, List, Timeout};

section! {
    /// How the Service of the same name and namespace is called and protected.
    #[derive(Default)]
    #[serde(default)]
    pub struct Policy {
        /// For those of its routes, limits and deny rules that have none. Default: each sidecar's.
        pub mode: Option<Mode>,
        /// How the Service's own pods tell whose request it is. Default: as the whole mesh does.
        pub caller: Option<Caller>,
        pub inbound: PolicyInbound,
        pub tls: Option<PolicyTls>,
        /// How long callers wait for the start of an answer.
        pub timeout: Option<Timeout>,
        /// Default: `latency`.
        pub balance: Option<Balance>,
        /// Who keeps one backend, when a Gateway API route splits the calls. Default: `none`.
        pub sticky: Option<Sticky>,
        /// Over how long a new pod's share of the calls grows. Default: 10s.
        pub warm_up: Option<HumanDuration>,
        pub retry: Option<Retry>,
        pub pool: Option<Pool>,
        /// Whether calls carry the request's context, caller and deadline. Default: false.
        pub send_context: Option<bool>,
        /// Whose `until_changed` answers a write can change. Default: `service`.
        pub writes_affect: Option<WritesAffect>,
        /// How long a write may take to show in reads. It outdates answers again after this.
        pub settle: Option<HumanDuration>,
        /// What callers' sidecars do with their calls. The first route that matches applies.
        pub routes: Option<List<Route>>,
    }

    /// What the pods that the policy covers enforce.
    #[derive(Default)]
    #[serde(default)]
    pub struct PolicyInbound {
        /// Who may call. If it is there, all else is refused, whatever the sidecar's `mode`.
        pub allow: Option<List<Allow>>,
        /// Default: `enforce`.
        pub allow_mode: Option<AllowMode>,
        pub refusals: Option<Refusals>,
        /// Requests that never reach the app.
        pub deny: List<Deny>,
        pub limits: List<Limit>,
        /// Servers that are asked, in this order, whether a request may reach the app.
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        pub authorize: List<Authorize>,
        pub shed: Option<Shed>,
        /// Default: as the whole mesh has it.
        pub patience: Option<Patience>,
        /// The first route that matches applies.
        pub routes: List<InboundRoute>,
    }

    /// Whether the pods take callers that are not in the mesh.
    pub struct PolicyTls {
        pub mode: TlsMode,
    }
}
