//! Reads a `ServicePolicy`, checks it by the config's own rules, and makes it part of a config.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::document::Document;
use super::error::{ConfigError, Fault};
use super::json::{self, Variables};
use super::manifest::{self, RepeatedKeys};
use super::validate::{self, Violation};
use super::{
    Caller, Config, Jwks, Jwt, List, Policy, PolicyInbound, Service, Share, Source, TlsMode, Trust,
    text,
};

/// How a calling sidecar names callers, and how the mesh does.
#[derive(Clone, Copy)]
pub struct Callers<'a> {
    pub mesh_wide: &'a Caller,
    pub own: &'a Caller,
}

impl Policy {
    pub const KIND: &str = "ServicePolicy";
    pub const GROUP: &str = "nearside.io";
    pub const VERSION: &str = "v1";

    pub fn read(spec: &Json) -> Result<Self, Violation> {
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

    /// Valid only if it is so in a sidecar that starts from `mesh_wide`.
    pub fn checked(spec: &Json, mesh_wide: &Config) -> Result<Self, Violation> {
        let policy = Self::read(spec)?;
        let jwt = policy.caller.as_ref().and_then(|caller| caller.jwt.as_ref());
        if jwt.is_some_and(|jwt| matches!(jwt.jwks, Jwks::File(_)) || jwt.ca.is_some()) {
            let fault = Fault::new("a policy cannot name a file", "give `jwks` a URL, and no `ca`");
            let keys = ["spec", "caller", "jwt"].map(str::to_owned).into();
            return Err(Violation { keys, fault });
        }
        let mut config = Config { inbound: super::Inbound::default(), ..mesh_wide.clone() };
        config.services = [("own".to_owned(), policy.outbound())].into();
        policy.enforce_in(&mut config, "own");
        validate::check(&config).map_err(|violation| {
            let own_keys = if violation.keys.starts_with(&["services".to_owned()]) { 2 } else { 0 };
            violation.under("spec", own_keys)
        })?;
        Ok(policy)
    }

    /// The half that callers' sidecars enforce. One that names callers otherwise than the service
    /// does cannot tell who may share an answer.
    pub fn outbound_for(&self, callers: Callers<'_>) -> Service {
        let (mut service, its) = (self.outbound(), self.caller_over(callers.mesh_wide));
        if (&its.customer, &its.user) != (&callers.own.customer, &callers.own.user) {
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

    /// Adds the half that the service's own pods enforce. A pod may be in several services.
    pub fn enforce_in(&self, config: &mut Config, service: &str) {
        let (own, inbound) = (&self.inbound, &mut config.inbound);
        let taken: Vec<_> = inbound.limits.iter().map(|limit| limit.name.clone()).collect();
        inbound.limits.0.extend(own.limits.iter().cloned().map(|mut limit| {
            if taken.contains(&limit.name) {
                limit.name = format!("{}.{service}", limit.name);
            }
            limit
        }));
        inbound.deny.0.extend_from_slice(&own.deny);
        inbound.routes.0.splice(..0, own.routes.iter().cloned());
        inbound.shed = own.shed.clone().or(inbound.shed.take());
        inbound.patience = own.patience.unwrap_or(inbound.patience);
        config.caller = self.caller_over(&config.caller);
        if let Some((tls, own)) = config.tls.as_mut().zip(self.tls.as_ref()) {
            tls.mode = own.mode;
        }
    }

    pub fn is_strict(&self) -> bool {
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

/// Checks each `ServicePolicy` among a file's manifests, and says how many there are.
pub fn check_manifests(path: &Path) -> Result<usize, ConfigError> {
    // A pipe cannot be read twice, and the config's loader has the words for an unreadable file.
    let Some(text) = path.is_file().then(|| text::read(path).ok()).flatten() else { return Ok(0) };
    // The cluster's own settings are not at hand, so whatever they could supply is taken as given.
    let source = json!({ "header": "x" });
    let mesh_wide = Config::mesh_wide(
        &json!({
            "caller": { "customer": source, "user": source, "plan": source },
            "cluster": { "redis": "redis://localhost" },
        }),
        "pod",
    )
    .map_err(|violation| ConfigError::in_file(path, violation.fault))?;
    let (mut count, mut next_line) = (0, 1);
    for part in text::documents(&text) {
        let line = next_line;
        next_line += part.matches('\n').count();
        if !part.contains(Policy::KIND) {
            continue;
        }
        // The values are those that kubectl would send. The config's parser only points at mistakes.
        let document = || Document::parse(path, "\n".repeat(line - 1) + part);
        let objects = manifest::read(part, line, RepeatedKeys::Refused).map_err(|fault| {
            document().err().unwrap_or_else(|| ConfigError::in_file(path, fault))
        })?;
        for object in objects.iter().filter(|object| object["kind"] == Policy::KIND) {
            count += 1;
            Policy::checked(&object["spec"], &mesh_wide).map_err(|violation| {
                if let Ok(document) = document() {
                    return document.error_under(&violation.keys, violation.fault);
                }
                let cause = format!("{} {}: {violation}", Policy::KIND, object["metadata"]["name"]);
                ConfigError::in_file(path, Fault { cause, hint: None })
            })?;
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(spec: &Json) -> String {
        Policy::checked(spec, &Config::mesh_wide(&Json::Null, "a").unwrap())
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
        let share = |own: &Caller| {
            policy.outbound_for(Callers { mesh_wide: &Caller::default(), own }).routes.unwrap()[0]
                .share
        };
        assert_eq!(share(policy.caller.as_ref().unwrap()), Share::Customer);
        assert_eq!(share(&Caller::default()), Share::Exact);
    }

    #[test]
    fn a_pod_in_two_services_enforces_the_limits_of_both() {
        let spec = json!({ "inbound": { "limits": [{ "name": "all", "rate": "1/s" }] } });
        let (policy, mut config) = (Policy::read(&spec).unwrap(), Config::default());
        policy.enforce_in(&mut config, "a");
        policy.enforce_in(&mut config, "b");
        let names: Vec<_> = config.inbound.limits.iter().map(|limit| &limit.name).collect();
        assert_eq!(names, ["all", "all.b"]);
    }
}
