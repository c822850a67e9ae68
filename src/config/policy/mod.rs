//! Reads a `ServicePolicy`, checks it by the config's own rules, and makes it part of a config.

mod accounts;
mod manifests;
mod pod;
mod workload;

use std::sync::Arc;

use serde_json::Value as Json;

pub use self::accounts::PolicyHome;
pub use self::manifests::check_manifests;
pub use self::pod::PodPolicies;
use super::error::Fault;
use super::json::{self, Variables};
use super::validate::{self, Violation};
use super::{
    AllowList, Caller, Config, Jwks, Jwt, List, Policy, PolicyInbound, Service, Share, Source,
    TlsMode, Trust,
};

/// A kind of Kubernetes object whose `spec` is part of a config.
pub trait PolicyKind: Sized + schemars::JsonSchema {
    const GROUP: &str = "nearside.io";
    const VERSION: &str = "v1";
    const KIND: &str;
    const PLURAL: &str;

    /// From a spec whose accounts have been resolved.
    fn read(spec: &Json) -> Result<Self, Violation>;

    /// Valid only if it is so in a sidecar that starts from `mesh_wide`.
    fn check(&self, mesh_wide: &Config) -> Result<(), Violation>;

    fn checked(spec: &Json, home: PolicyHome<'_>, mesh_wide: &Config) -> Result<Self, Violation> {
        let policy = Self::read(&home.resolve(spec)?)?;
        policy.check(mesh_wide).map(|()| policy)
    }
}

impl PolicyKind for Policy {
    const KIND: &str = "ServicePolicy";
    const PLURAL: &str = "servicepolicies";

    fn read(spec: &Json) -> Result<Self, Violation> {
        let mut policy: Self = json::settings(spec, Variables::Literal)
            .map_err(|violation| violation.under("spec", 0))?;
        let PolicyInbound { deny, limits, routes, .. } = &mut policy.inbound;
        let modes = (deny.0.iter_mut().map(|own| &mut own.mode))
            .chain(limits.0.iter_mut().map(|own| &mut own.mode))
            .chain(routes.0.iter_mut().map(|own| &mut own.mode))
            .chain(policy.routes.iter_mut().flat_map(|all| &mut all.0).map(|own| &mut own.mode));
        modes.for_each(|own| *own = own.or(policy.mode));
        Ok(policy)
    }

    fn check(&self, mesh_wide: &Config) -> Result<(), Violation> {
        let jwt = self.caller.as_ref().and_then(|caller| caller.jwt.as_ref());
        if jwt.is_some_and(|jwt| matches!(jwt.jwks, Jwks::File(_)) || jwt.ca.is_some()) {
            let fault = Fault::new("a policy cannot name a file", "give `jwks` a URL, and no `ca`");
            let keys = ["spec", "caller", "jwt"].map(str::to_owned).into();
            return Err(Violation { keys, fault });
        }
        let mut config = Config { inbound: super::Inbound::default(), ..mesh_wide.clone() };
        config.services = [("own".to_owned(), self.outbound())].into();
        self.enforce_in(&mut config, "own", "");
        (config.inbound.allow, config.inbound.allow_mode) =
            (self.inbound.allow.clone(), self.inbound.allow_mode);
        validate::check(&config).map_err(|violation| {
            let own_keys = if violation.keys.starts_with(&["services".to_owned()]) { 2 } else { 0 };
            violation.under("spec", own_keys)
        })
    }
}

impl Policy {
    /// The half that callers' sidecars enforce. One that names callers otherwise than the service
    /// does cannot tell who may share an answer.
    pub fn outbound_for(&self, own: &Caller, mesh_wide: &Caller) -> Service {
        let (mut service, its) = (self.outbound(), self.caller_over(mesh_wide));
        if (&its.customer, &its.user) != (&own.customer, &own.user) {
            for route in service.routes_mut() {
                let of_facts = route.propagate.as_mut().and_then(|own| own.share.as_mut());
                let personal = of_facts
                    .into_iter()
                    .chain([&mut route.share])
                    .filter(|share| **share != Share::Everyone);
                personal.for_each(|share| *share = Share::Exact);
            }
        }
        service
    }

    fn outbound(&self) -> Service {
        Service {
            timeout: self.timeout,
            balance: self.balance.clone(),
            sticky: self.sticky,
            warm_up: self.warm_up,
            retry: self.retry,
            pool: self.pool,
            send_context: self.send_context,
            writes_affect: self.writes_affect,
            settle: self.settle,
            routes: self.routes.clone().map(Arc::new),
            ..Service::default()
        }
    }

    /// Adds the half that the service's own pods enforce. A pod may have several policies.
    fn enforce_in(&self, config: &mut Config, name: &str, title: &str) {
        let (own, inbound) = (&self.inbound, &mut config.inbound);
        let taken: Vec<_> = inbound.limits.iter().map(|limit| limit.name.clone()).collect();
        inbound.limits.0.extend(own.limits.iter().cloned().map(|mut limit| {
            make_unique(&mut limit.name, &taken, name);
            limit
        }));
        let taken: Vec<_> = inbound.authorize.iter().map(|rule| rule.name.clone()).collect();
        inbound.authorize.0.extend(own.authorize.iter().cloned().map(|mut rule| {
            make_unique(&mut rule.name, &taken, name);
            rule
        }));
        inbound.deny.0.extend_from_slice(&own.deny);
        inbound.routes.0.splice(..0, own.routes.iter().cloned());
        inbound.shed = own.shed.clone().or(inbound.shed.take());
        inbound.patience = own.patience.unwrap_or(inbound.patience);
        inbound.refusals = own.refusals.clone().or(inbound.refusals.take());
        inbound.allow_of_policies.extend(own.allow.as_ref().map(|entries| AllowList {
            policy: title.to_owned(),
            entries: entries.to_vec(),
            mode: own.allow_mode.unwrap_or_default(),
        }));
        config.caller = self.caller_over(&config.caller);
    }

    fn is_strict(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.mode == TlsMode::Strict)
    }

    /// What it leaves out stays as it was, and so does a token that is required.
    fn caller_over(&self, base: &Caller) -> Caller {
        let Some(own) = &self.caller else { return base.clone() };
        let or = |own: &List<Source>, base: &List<Source>| {
            if own.is_empty() { base } else { own }.clone()
        };
        let is_required = base.jwt.as_ref().is_some_and(|jwt| jwt.required);
        Caller {
            customer: or(&own.customer, &base.customer),
            user: or(&own.user, &base.user),
            plan: or(&own.plan, &base.plan),
            jwt: own
                .jwt
                .clone()
                .map(|jwt| Jwt { required: jwt.required || is_required, ..jwt })
                .or(base.jwt.clone()),
            trust: if own.trust == Trust::default() { &base.trust } else { &own.trust }.clone(),
        }
    }
}

fn make_unique(name: &mut String, taken: &[String], policy: &str) {
    while taken.contains(name) {
        *name = format!("{name}.{policy}");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOME: PolicyHome = PolicyHome { trust_domain: "td", namespace: "shop" };

    fn refusal(spec: &Json) -> String {
        Policy::checked(spec, HOME, &Config::mesh_wide(&Json::Null, "a").unwrap())
            .unwrap_err()
            .to_string()
    }

    #[test]
    fn a_mistake_is_placed_by_its_keys_and_worded_as_in_a_file() {
        assert_eq!(
            refusal(&json!({ "routes": [{ "match": "/a", "cache": { "tll": "5s" } }] })),
            "spec.routes[0].cache.tll: unknown key `tll` (did you mean `ttl`?)"
        );
        assert!(
            refusal(&json!({ "routes": [{ "match": "POST /a", "cache": {} }] }))
                .starts_with("spec.routes[0].cache: only answers to GET are shared")
        );
        assert!(
            refusal(&json!({ "inbound": { "limits": [{ "name": "a" }] } }))
                .starts_with("spec.inbound.limits[0]: this limits nothing")
        );
    }

    #[test]
    fn a_policy_cannot_speak_for_another_host_or_read_the_environment() {
        for key in ["hosts", "endpoints", "identity", "listen"] {
            assert!(refusal(&json!({ key: "a:1" })).contains("unknown key"));
        }
        let policy = Policy::read(&json!({ "routes": { "match": "/a", "name": "${HOME}" } }));
        assert_eq!(policy.unwrap().routes.unwrap()[0].label(), "${HOME}");
    }

    #[test]
    fn a_caller_that_names_customers_otherwise_shares_nothing_between_them() {
        let route = json!({ "match": "/a", "share": "customer" });
        let policy = Policy::read(
            &json!({ "caller": { "customer": { "header": "x-account" } }, "routes": route }),
        )
        .unwrap();
        let share =
            |own: &Caller| policy.outbound_for(own, &Caller::default()).routes.unwrap()[0].share;
        assert_eq!(share(policy.caller.as_ref().unwrap()), Share::Customer);
        assert_eq!(share(&Caller::default()), Share::Exact);
    }

    #[test]
    fn accounts_become_identities_wherever_peers_stand() {
        let spec = |[web, shop, other]: [Json; 3]| {
            json!({
                "inbound": { "allow": [{ "from": [web, "mesh"] }], "deny": { "unless_from": shop } },
                "caller": { "trust": { "forwarded_for": other } },
            })
        };
        let written = spec([
            json!({ "serviceAccount": "web" }),
            json!({ "namespace": "shop" }),
            json!({ "namespace": "edge", "serviceAccount": "in" }),
        ]);
        let ids = ["shop/sa/web", "shop/**", "edge/sa/in"];
        assert_eq!(
            HOME.resolve(&written).unwrap(),
            spec(ids.map(|id| json!(format!("spiffe://td/ns/{id}"))))
        );

        let from = |peer| refusal(&json!({ "inbound": { "allow": [{ "from": [peer] }] } }));
        assert!(from(json!({})).starts_with("spec.inbound.allow[0].from[0]: this names nobody"));
        assert!(from(json!({ "serviceAcount": "a" })).contains("did you mean `serviceAccount`"));
        assert!(from(json!({ "namespace": "**" })).contains("`**` is not a Kubernetes name"));
    }
}
