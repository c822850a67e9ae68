//! Leaves out of a desired state the keys that its sidecar is too old to know.
//!
//! It would refuse the whole policy, limits and all. Without these keys it keeps the plain `ttl`.

use serde_json::Value as Json;

use crate::kube::wire::{self, DesiredState, Question};

pub fn adapt(state: &mut DesiredState, question: &Question) {
    if question.keys >= wire::LASTING_KEYS {
        return;
    }
    let others = state.services.values_mut().filter_map(|service| service.policy.as_mut());
    others.chain(state.own.policies.values_mut()).for_each(of_service);
    let config = &mut state.mesh.config;
    config.get_mut("service_defaults").into_iter().for_each(of_service);
    let listed = config.get_mut("services").and_then(Json::as_object_mut);
    listed.into_iter().flat_map(|all| all.values_mut()).for_each(of_service);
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

        let old = state(json!({ "routes": { "match": "/a", "cache": { "ttl": "2s" } } }));
        assert_eq!(adapted(json!({ "services": [] })), old);
        assert_eq!(adapted(json!({ "services": [], "keys": 1 })), new);
    }
}
