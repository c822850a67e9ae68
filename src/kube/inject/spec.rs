//! Reads and edits a pod as JSON, so that fields of any Kubernetes version pass unchanged.

use serde_json::{Value as Json, json};

use crate::config::Fault;

/// Whatever is written to must be an object or absent, and the API server has not seen a file.
pub fn check_shape(pod: &Json) -> Result<(), Fault> {
    let is_object = |json: &Json| json.is_null() || json.is_object();
    let is_list = |json: &Json| {
        json.is_null() || json.as_array().is_some_and(|all| all.iter().all(Json::is_object))
    };
    let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
    let is_container = |own: &Json| {
        is_object(&own["lifecycle"]) && is_list(&own["env"]) && is_list(&own["volumeMounts"])
    };
    let is_sound =
        [metadata, &metadata["labels"], &metadata["annotations"]].into_iter().all(is_object)
            && spec["containers"].is_array()
            && ["containers", "initContainers", "volumes", "imagePullSecrets"]
                .iter()
                .all(|key| is_list(&spec[key]))
            && all_containers(spec).all(is_container);
    let hint = "`kubectl apply --dry-run=server` says what is wrong with it";
    if is_sound { Ok(()) } else { Err(Fault::new("this is not a pod with containers", hint)) }
}

pub fn all_containers(spec: &Json) -> impl Iterator<Item = &Json> {
    items(&spec["initContainers"]).iter().chain(items(&spec["containers"]))
}

/// Also says whether it is a main container.
pub fn for_each_container(spec: &mut Json, mut edit: impl FnMut(&mut Json, bool)) {
    for (key, is_main) in [("initContainers", false), ("containers", true)] {
        let all = spec.get_mut(key).and_then(Json::as_array_mut);
        all.into_iter().flatten().for_each(|container| edit(container, is_main));
    }
}

pub fn tcp_ports(container: &Json) -> impl Iterator<Item = u16> {
    let is_tcp = |port: &&Json| port["protocol"].as_str().is_none_or(|protocol| protocol == "TCP");
    items(&container["ports"])
        .iter()
        .filter(is_tcp)
        .filter_map(|port| port["containerPort"].as_u64()?.try_into().ok())
}

pub fn name_of(item: &Json) -> &str {
    item["name"].as_str().unwrap_or_default()
}

pub fn items(list: &Json) -> &[Json] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

pub fn list<'a>(object: &'a mut Json, key: &str) -> &'a mut Vec<Json> {
    let own = &mut object[key];
    if !own.is_array() {
        *own = json!([]);
    }
    match own {
        Json::Array(items) => items,
        _ => unreachable!("it was just made a list"),
    }
}

/// A list that this empties goes too.
pub fn remove_items(object: &mut Json, key: &str, is_unwanted: impl Fn(&Json) -> bool) {
    if items(&object[key]).iter().any(&is_unwanted) {
        list(object, key).retain(|item| !is_unwanted(item));
        if items(&object[key]).is_empty() {
            remove_key(object, &[key]);
        }
    }
}

/// An object that this empties goes too.
pub fn remove_key(object: &mut Json, keys: &[&str]) {
    let (Some(own), [key, below @ ..]) = (object.as_object_mut(), keys) else { return };
    if let Some(child) = own.get_mut(*key) {
        remove_key(child, below);
        if below.is_empty() || *child == json!({}) {
            own.shift_remove(*key);
        }
    }
}
