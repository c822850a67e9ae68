//! Writes the advice as a config, or as `ServicePolicy` objects. Both keep what is there already.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::routes::{covers, is_only_for, label, shares_posts};
use super::words::quoted;
use super::{Advice, ConfigChange, RouteChange, name_of};
use crate::config::{Policy, PolicyKind, WorkloadPolicy};
use crate::survey::view::{Shape, View};

impl Advice {
    pub fn as_config(&self) -> String {
        let mut notes = [
            "",
            "Merge this into the config of each sidecar that is named at the top. Each service below",
            "replaces the one of its name, wherever that is written, and shows variables with their values.",
        ]
        .map(str::to_owned)
        .to_vec();
        let mut config = json!({ "version": 1 });
        if !self.has_changes() {
            let notes = ["", "There is nothing to merge yet."].map(str::to_owned);
            return comments(self.summary().into_iter().chain(notes)) + "\n" + &yaml(&config);
        }
        let mut copied = vec!["caller", "context", "tls"];
        copied.retain(|key| !self.section(key).is_null());
        for &key in &copied {
            config[key] = self.section(key).clone();
        }
        if !copied.is_empty() {
            notes.push(format!("Only here to make this file valid: {}.", quoted(copied, ", ")));
        }
        for name in self.changed_services() {
            let mut service = self.service(name).clone();
            self.change_service(name, &mut service);
            config["services"][name] = service;
        }
        let own_name = name_of(&self.views[0]);
        for (name, limits) in self.limits() {
            if self.views.iter().all(|view| name_of(view) == own_name) {
                notes.push("Add `inbound.limits` to the limits that you have.".to_owned());
                config["inbound"]["limits"] = limits.into();
            } else {
                notes.push(format!("For `inbound.limits` of {name} alone:"));
                notes.extend(limits.iter().map(|limit| format!("  - {limit}")));
            }
        }
        for (view, entries) in self.allow_entries() {
            if self.views.iter().all(|view| name_of(view) == own_name) {
                notes.push("`inbound.allow` replaces yours.".to_owned());
                config["inbound"]["allow"] = view.config["inbound"]["allow"].clone();
                add_allowed(&mut config["inbound"], entries);
            } else {
                notes.extend(allow_as_notes(view, entries));
            }
        }
        // A file would take it for a variable.
        comments(self.summary().into_iter().chain(notes))
            + "\n"
            + &yaml(&tidied(config)).replace("${", "$${")
    }

    pub fn as_policies(&self) -> String {
        let mut specs: BTreeMap<&str, Json> = BTreeMap::new();
        let mut notes = Vec::new();
        let mut spec_of = |name: &str| {
            let known = self.views.iter().find_map(|view| view.policies.get_key_value(name));
            let is_in_cluster = self.views.iter().any(|view| !view.policies.is_empty());
            let is_label = |part: &str| {
                part.starts_with(|sign: char| sign.is_ascii_lowercase())
                    && !part.contains([' ', '_'])
            };
            let could_be = name.split('.').count() <= 2
                && name.split('.').all(is_label)
                && self.service(name).is_object();
            let is_own = self.views.iter().any(|view| view.config["name"] == name);
            if known.is_none() && (is_in_cluster || !(could_be || is_own)) {
                notes.push(format!("{name} is no Service, so it has no policy below. Its place is the chart's `config.services`."));
                return None;
            }
            Some(known.map(|(_, spec)| spec.clone()).filter(Json::is_object).unwrap_or(json!({})))
        };
        for name in self.changed_services() {
            let of_file = || tidied(outbound_half(self.service(name)));
            let Some(spec) = spec_of(name) else { continue };
            let spec = if self.views.iter().all(|view| view.policies.is_empty()) {
                of_file()
            } else {
                spec
            };
            self.change_service(name, specs.entry(policy_name(name)).or_insert(spec));
        }
        for (name, limits) in self.limits() {
            let Some(spec) = spec_of(name) else { continue };
            append(&mut specs.entry(name).or_insert(spec)["inbound"]["limits"], limits);
        }
        let manifest = |(name, spec): (&str, Json)| {
            let (name, namespace) =
                name.split_once('.').map_or((name, None), |(name, rest)| (name, Some(rest)));
            manifest_of::<Policy>(name, namespace, &spec)
        };
        let mut manifests: String = specs.into_iter().map(manifest).collect();
        for (view, entries) in self.allow_entries() {
            let Some(policy) = &view.advised_policy else {
                notes.extend(allow_as_notes(view, entries));
                continue;
            };
            let mut spec = policy.spec.clone();
            add_allowed(&mut spec["inbound"], entries);
            manifests +=
                &manifest_of::<WorkloadPolicy>(&policy.name, Some(&policy.namespace), &spec);
        }
        comments(self.summary().into_iter().chain(notes)) + &manifests
    }

    fn allow_entries(&self) -> impl Iterator<Item = (&View, &[Json])> {
        self.suggestions.iter().filter_map(|one| match &one.change {
            ConfigChange::Allow { view, entries } => Some((&self.views[*view], entries.as_slice())),
            _ => None,
        })
    }

    fn changed_services(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for RouteChange { shape, send_context, .. } in self.route_changes() {
            names.extend(
                send_context.iter().chain([&self.shapes[*shape].service]).map(String::as_str),
            );
        }
        names.sort_unstable();
        names.dedup();
        names
    }

    fn change_service(&self, name: &str, service: &mut Json) {
        for RouteChange { shape, keys, send_context, .. } in self.route_changes() {
            if send_context.contains(name) {
                service["send_context"] = true.into();
            }
            let shape = &self.shapes[*shape];
            if shape.service != name {
                continue;
            }
            let mut routes = self.routes_of(service).to_vec();
            // `/users/{id}` also matches `/users/export`, which has evidence of its own.
            let is_sibling = |other: &&Shape| {
                (&other.service, &other.route) == (&shape.service, &shape.route)
                    && other.pattern != shape.pattern
            };
            let others: Vec<_> = self
                .shapes
                .iter()
                .filter(is_sibling)
                .filter(|other| covers(&shape.pattern, &other.pattern))
                .collect();
            for other in others {
                let (narrow, wide) = (route_for(&mut routes, other), route_for(&mut routes, shape));
                if narrow > wide {
                    routes[wide..=narrow].rotate_right(1);
                }
            }
            let own = route_for(&mut routes, shape);
            for (key, value) in keys {
                routes[own][key] = tidied(value.clone());
            }
            // These exclude each other.
            let excluded = match &routes[own] {
                route if route["graphql"].is_object() => Some("read_only"),
                route if route["read_only"] == true => Some("invalidates"),
                _ => None,
            };
            if let Some((route, key)) = routes[own].as_object_mut().zip(excluded) {
                route.remove(key);
            }
            service["routes"] = routes.into();
        }
    }

    /// By the sidecar's name.
    fn limits(&self) -> BTreeMap<&str, Vec<Json>> {
        let mut all: BTreeMap<_, Vec<Json>> = BTreeMap::new();
        for suggestion in &self.suggestions {
            let ConfigChange::Limits { view, limits } = &suggestion.change else { continue };
            let own = all.entry(name_of(&self.views[*view])).or_default();
            own.retain(|other| !limits.iter().any(|limit| other["name"] == limit["name"]));
            own.extend_from_slice(limits);
        }
        all
    }
}

fn manifest_of<P: PolicyKind>(name: &str, namespace: Option<&str>, spec: &Json) -> String {
    let metadata = tidied(json!({ "name": name, "namespace": namespace }));
    let version = format!("{}/{}", P::GROUP, P::VERSION);
    let object =
        json!({ "apiVersion": version, "kind": P::KIND, "metadata": metadata, "spec": spec });
    format!("---\n{}", yaml(&object))
}

/// The list stays observed: it is for a person to enforce it.
fn add_allowed(inbound: &mut Json, entries: &[Json]) {
    append(&mut inbound["allow"], entries.to_vec());
    inbound["allow_mode"] = "observe".into();
}

fn allow_as_notes(view: &View, entries: &[Json]) -> Vec<String> {
    let title = format!("For `inbound.allow` of {} alone:", name_of(view));
    [title].into_iter().chain(entries.iter().map(|entry| format!("  - {entry}"))).collect()
}

/// Finds or adds the route that has the shape's pattern alone. A new one goes just before the route
/// that its calls were on, with that route's other keys.
fn route_for(routes: &mut Vec<Json>, shape: &Shape) -> usize {
    let Shape { pattern, route: was_on, .. } = shape;
    routes.iter().position(|route| is_only_for(route, pattern)).unwrap_or_else(|| {
        let at = routes.iter().position(|route| label(route) == was_on).unwrap_or(routes.len());
        let mut route = routes.get(at).and_then(Json::as_object).cloned().unwrap_or_default();
        let is_safe = ["GET ", "HEAD ", "QUERY "].iter().any(|method| pattern.starts_with(method));
        let shared_these = is_safe || (shape.is_post() && routes.get(at).is_some_and(shares_posts));
        route.retain(|key, _| match key.as_str() {
            // These are about the old pattern.
            "name" | "batch" => false,
            // Mutations go to the path of the queries.
            "invalidates" => !is_safe,
            // They were meant for its GETs, and `read_only` would turn them on for these.
            "cache" | "propagate" => shared_these,
            _ => true,
        });
        route.insert("match".into(), pattern.as_str().into());
        routes.insert(at, route.into());
        at
    })
}

fn outbound_half(service: &Json) -> Json {
    let keys = ["timeout", "balance", "warm_up", "retry", "pool", "send_context", "routes"];
    keys.into_iter().map(|key| (key, service[key].clone())).collect()
}

/// Without the port.
fn policy_name(service: &str) -> &str {
    service.match_indices('.').nth(1).map_or(service, |(at, _)| &service[..at])
}

fn listed(one_or_more: Json) -> Vec<Json> {
    match one_or_more {
        Json::Array(items) => items,
        Json::Null => Vec::new(),
        one => vec![one],
    }
}

fn append(list: &mut Json, more: Vec<Json>) {
    *list = listed(list.take()).into_iter().chain(more).collect();
}

/// Without keys that only say what their absence would.
fn tidied(json: Json) -> Json {
    let is_idle = |key: &str, value: &Json| match value {
        Json::Null => true,
        Json::Array(items) => items.is_empty() && !["identity", "headers", "routes"].contains(&key),
        Json::Object(keys) => keys.is_empty() && ["plans", "overrides", "headers"].contains(&key),
        Json::Bool(false) => ["read_only", "stream", "heuristic", "required"].contains(&key),
        _ => false,
    };
    // These hold the user's own JSON.
    let entry = |(key, value): (String, Json)| {
        let value = if ["body", "wrap"].contains(&key.as_str()) { value } else { tidied(value) };
        (!is_idle(&key, &value)).then_some((key, value))
    };
    match json {
        Json::Object(keys) => keys.into_iter().filter_map(entry).collect(),
        Json::Array(items) => items.into_iter().map(tidied).collect(),
        other => other,
    }
}

fn yaml(json: &Json) -> String {
    let options =
        serde_saphyr::ser_options! { prefer_block_scalars: false, compact_list_indent: false };
    serde_saphyr::to_string_with_options(json, options).unwrap_or_default()
}

/// Whatever a name holds, it stays inside its comment.
fn comments(lines: impl Iterator<Item = String>) -> String {
    let is_break = |sign: char| sign.is_control() || matches!(sign, '\u{2028}' | '\u{2029}');
    lines
        .map(|line| format!("# {}", line.replace(is_break, " ")).trim_end().to_owned() + "\n")
        .collect()
}
