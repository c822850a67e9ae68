//! Rewrites a desired state for a sidecar that is too old to know some of its keys.
//!
//! It would refuse the whole policy, limits and all. So those keys are left out, or put in its terms.

use serde_json::{Value as Json, json};

use crate::config::{AllowMode, Config, List, PodPolicies, ServiceBackend, Variables, settings};
use crate::kube::wire::{self, DesiredState, Question};
use crate::route::Peers;

/// A sidecar applies its policies by the order of their names, and a Service's starts with a letter.
const BEFORE_SERVICES: &str = "0";
const AFTER_SERVICES: &str = "zzzz";

pub fn adapt(state: &mut DesiredState, question: &Question) {
    if question.keys < wire::ROUTING_KEYS {
        let workloads = state.own.workloads.iter_mut().flat_map(|all| all.values_mut());
        workloads.for_each(without_routing_keys);
        specs(state).for_each(without_routing_keys);
        without_routing_keys(&mut state.mesh.config);
        configured_services(&mut state.mesh.config).for_each(without_routing_keys);
    }
    if question.keys < wire::WORKLOAD_KEYS {
        without_workloads(state);
    }
    if question.keys >= wire::LASTING_KEYS {
        return;
    }
    // A pod has no use for the callers' half of its own policy, and one unknown key there would
    // make it refuse every new config.
    for spec in state.own.policies.values_mut() {
        remove(spec, ["routes"]);
    }
    specs(state).for_each(of_service);
    configured_services(&mut state.mesh.config).for_each(of_service);
}

/// Whether a sidecar of the first release cannot do what a policy says.
pub fn needs_newer_sidecar(spec: &Json) -> bool {
    let mut known = spec.clone();
    remove_workload_keys(&mut known);
    known != *spec
        || spec.get("telemetry").is_some()
        || spec.pointer("/inbound/authorize").is_some()
}

fn configured_services(config: &mut Json) -> impl Iterator<Item = &mut Json> {
    config.as_object_mut().into_iter().flatten().flat_map(|(key, own)| match key.as_str() {
        "service_defaults" => vec![own],
        "services" => own.as_object_mut().into_iter().flat_map(|all| all.values_mut()).collect(),
        _ => Vec::new(),
    })
}

/// Of a policy, a config or a service. The heaviest backend gets all calls. The server of an
/// `authorize` rule cannot be asked, so a rule that fails closed denies what it matches.
fn without_routing_keys(section: &mut Json) {
    let listed = |own: Option<&Json>| match own {
        Some(Json::Array(all)) => all.clone(),
        only => only.into_iter().filter(|own| !own.is_null()).cloned().collect(),
    };
    let backends = settings::<List<ServiceBackend>>(&section["backends"], Variables::Expanded);
    if let Some(heaviest) =
        backends.iter().flat_map(|all| all.iter().rev()).max_by_key(|own| own.weight())
    {
        section["endpoints"] = json!(heaviest.endpoints);
        heaviest.identity.iter().for_each(|own| section["identity"] = json!(own));
    }
    remove(section, ["backends", "sticky"]);
    let Some(inbound) = section.get_mut("inbound") else { return };
    let (rules, mut deny) = (listed(inbound.get("authorize")), listed(inbound.get("deny")));
    remove(inbound, ["authorize"]);
    for rule in rules.iter().filter(|own| own["mode"] != "observe") {
        let (name, except) = (&rule["name"], listed(rule.get("except")));
        let patterns = Some(listed(rule.get("match"))).filter(|all| !all.is_empty());
        let patterns = patterns.unwrap_or(vec!["/**".into()]);
        if rule["on_error"] != "pass" {
            deny.push(
                json!({ "name": name, "mode": "enforce", "match": patterns, "except": except }),
            );
        }
        // Nor can it remove the headers that only the server may give.
        deny.extend(
            listed(rule.get("headers")).iter().filter_map(Json::as_str).map(
                |header| json!({ "name": name, "mode": "enforce", "headers": { header: "*" } }),
            ),
        );
        inbound["deny"] = json!(deny);
    }
}

fn specs(state: &mut DesiredState) -> impl Iterator<Item = &mut Json> {
    let others = state.services.values_mut().filter_map(|service| service.policy.as_mut());
    others.chain(state.own.policies.values_mut())
}

fn without_workloads(state: &mut DesiredState) {
    let of_workloads = state.own.workloads.take().unwrap_or_default();
    let policies = &mut state.own.policies;
    let combined = Config::mesh_wide(&state.mesh.config, "pod").and_then(|mut config| {
        PodPolicies::read(policies, &of_workloads)?.enforce_in(&mut config);
        Ok(combined_policy(&config))
    });
    for (name, mut spec) in of_workloads {
        let has_selector = spec["selector"].as_object().is_some_and(|own| !own.is_empty());
        remove(&mut spec, ["selector", "telemetry"]);
        let place = if has_selector { AFTER_SERVICES } else { BEFORE_SERVICES };
        policies.insert(format!("{place}.{name}"), spec);
    }
    if let Ok(Some(combined)) = combined {
        for spec in policies.values_mut() {
            remove(spec, ["tls"]);
        }
        policies.insert(AFTER_SERVICES.to_owned(), combined);
    }
    for service in state.services.values_mut() {
        (service.policy, service.caller) = (service.policy_for_callers(), None);
    }
    specs(state).for_each(remove_workload_keys);
    remove_workload_keys(&mut state.mesh.config);
}

/// The pod's TLS mode, and as much of `allow` as a deny rule can say: whom no entry names is refused.
fn combined_policy(config: &Config) -> Option<Json> {
    let mut lists = config.inbound.allow_lists();
    lists.retain(|list| list.mode == AllowMode::Enforce);
    let named: Vec<_> =
        lists.iter().flat_map(|list| &list.entries).flat_map(|own| &*own.from).collect();
    let tls = config.tls.as_ref().filter(|tls| tls.policy.is_some() || !lists.is_empty())?;
    let mut spec = json!({ "tls": { "mode": tls.mode } });
    // A deny rule reads `X-Forwarded-For`, so it could refuse an address that `allow` lets in.
    if !lists.is_empty() && named.iter().copied().all(Peers::need_proof) {
        let peers = named.iter().map(ToString::to_string).chain(["spiffe://nobody".to_owned()]);
        let rule =
            json!({ "name": "allow", "mode": "enforce", "unless_from": peers.collect::<Json>() });
        spec["inbound"] = json!({ "deny": rule });
    }
    Some(spec)
}

fn remove_workload_keys(spec: &mut Json) {
    if let Some(inbound) = spec.get_mut("inbound") {
        remove(inbound, ["allow", "allow_mode", "refusals"]);
    }
    spec.pointer_mut("/caller/jwt").into_iter().for_each(|jwt| remove(jwt, ["claims"]));
    if let Some(mode) = spec.pointer_mut("/tls/mode").filter(|mode| **mode == "observe") {
        *mode = "permissive".into();
    }
}

fn of_service(service: &mut Json) {
    remove(service, ["writes_affect", "settle"]);
    let routes = match service.get_mut("routes") {
        Some(Json::Array(routes)) => routes.as_mut_slice(),
        Some(only) => std::slice::from_mut(only),
        None => return,
    };
    for route in routes {
        remove(route, ["writes_affect"]);
        if let Some(cache) = route.get_mut("cache") {
            remove(cache, ["until_changed", "verify"]);
        }
    }
}

fn remove<const COUNT: usize>(section: &mut Json, keys: [&str; COUNT]) {
    if let Json::Object(all) = section {
        all.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_sidecar_of_the_first_release_gets_a_workloads_policies_in_its_own_terms() {
        let policies_for = |from: &str| {
            let inbound =
                json!({ "allow": { "from": from, "ports": 80 }, "deny": { "match": "/a" } });
            let selected = json!({ "selector": { "matchLabels": { "a": "b" } }, "inbound": inbound, "tls": { "mode": "observe" } });
            let mut state = from_value(json!({
                "digest": 0, "catalog_digest": 0, "catalog": null, "services": {},
                "mesh": { "config": {}, "cluster_domain": "", "roots": "", "issuer": 0, "context_keys": [] },
                "own": {
                    "name": "a", "protocols": {}, "policies": {},
                    "workloads": { "all": { "tls": { "mode": "strict" } }, "web": selected },
                },
            }))
            .unwrap();
            adapt(&mut state, &Question::default());
            json!(state.own.policies)
        };
        let rule = json!({ "name": "allow", "mode": "enforce", "unless_from": ["mesh", "spiffe://nobody"] });
        assert_eq!(
            policies_for("mesh"),
            json!({
                "0.all": {},
                "zzzz": { "tls": { "mode": "permissive" }, "inbound": { "deny": rule } },
                "zzzz.web": { "inbound": { "deny": { "match": "/a" } } },
            })
        );
        assert_eq!(policies_for("anyone")["zzzz"], json!({ "tls": { "mode": "permissive" } }));
    }

    #[test]
    fn an_older_sidecar_fails_closed_for_authorize_and_calls_the_heaviest_backend() {
        let rule = |name, more: Json| {
            let mut own = json!({ "name": name, "url": "http://a" });
            json_patch::merge(&mut own, &more);
            own
        };
        let backend = |name, weight| json!({ "name": name, "endpoints": format!("{name}:80"), "weight": weight });
        let mut section = json!({
            "sticky": "user",
            "backends": [backend("new", 1), backend("old", 9)],
            "inbound": { "deny": { "match": "/a" }, "authorize": [
                rule("tried", json!({ "mode": "observe" })),
                rule("waf", json!({ "except": "/health" })),
                rule("open", json!({ "on_error": "pass", "headers": "x-user" })),
            ] },
        });
        without_routing_keys(&mut section);
        let deny = json!([
            { "match": "/a" },
            { "name": "waf", "mode": "enforce", "match": ["/**"], "except": ["/health"] },
            { "name": "open", "mode": "enforce", "headers": { "x-user": "*" } },
        ]);
        assert_eq!(section, json!({ "endpoints": ["old:80"], "inbound": { "deny": deny } }));
    }

    #[test]
    fn a_sidecar_of_the_first_release_gets_the_plain_ttl_and_a_newer_one_all() {
        let state = |service: Json| {
            json!({
                "digest": 0, "catalog_digest": 0, "catalog": null,
                "mesh": {
                    "config": { "service_defaults": service, "services": { "a": service } },
                    "cluster_domain": "", "roots": "", "issuer": 0, "context_keys": [],
                },
                "own": { "name": "a", "policies": { "a": service }, "protocols": {} },
                "services": { "a": { "uid": "", "policy": service, "endpoints": null } },
            })
        };
        let cache = json!({ "ttl": "2s", "until_changed": "1h", "verify": "5%" });
        let route = json!({ "match": "/a", "writes_affect": "user", "cache": cache });
        let new = state(json!({ "settle": "1s", "writes_affect": "user", "routes": route }));
        let adapted = |question: Json| {
            let mut own = from_value(new.clone()).unwrap();
            adapt(&mut own, &from_value(question).unwrap());
            json!(own)
        };

        let mut old = state(json!({ "routes": { "match": "/a", "cache": { "ttl": "2s" } } }));
        old["own"]["policies"]["a"] = json!({});
        assert_eq!(adapted(json!({ "services": [] })), old);
        assert_eq!(adapted(json!({ "services": [], "keys": 1 })), new);
    }
}
