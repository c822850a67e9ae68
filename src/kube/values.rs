//! The schema of the Helm chart's values, with that of the config inside it.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value as Json, json};

use crate::config::Config;

const DURATION: &str = r"^\s*([0-9.]+\s*[A-Za-zµ]+\s*)+$";

pub fn schema() -> Json {
    let generator = SchemaSettings::draft07().into_generator();
    let mut config: Json = generator.into_root_schema_for::<Config>().into();
    loosen(&mut config);
    let definitions = config["definitions"].take();
    let config = json!({
        "type": ["object", "null"],
        "properties": config["properties"],
        "patternProperties": config["patternProperties"],
        "additionalProperties": false,
    });

    let of_type = |name: &str| json!({ "type": [name, "null"] });
    let [text, flag, object, list] = ["string", "boolean", "object", "array"].map(of_type);
    let word = json!({ "type": ["string", "integer", "null"] });
    let count = json!({ "type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+$" });
    let duration = json!({ "type": "string", "pattern": DURATION });
    let domain = json!({ "type": "string", "pattern": "^[A-Za-z0-9._-]+$" });
    let texts = json!({ "type": ["object", "null"], "additionalProperties": { "type": ["string", "number", "boolean"] } });
    let port = json!({ "type": "integer", "minimum": 1024, "maximum": 65535, "not": { "enum": [6473, 6474] } });
    let mut schema = section(&json!({
        "image": section(&json!({
            "repository": { "type": "string", "minLength": 1 },
            "tag": word,
            "pullPolicy": { "enum": ["Always", "IfNotPresent", "Never"] },
            "pullSecrets": { "type": ["array", "null"], "items": { "type": "object", "required": ["name"] } },
        })),
        "config": config,
        "redis": section(&json!({
            "enabled": flag, "image": text, "password": word, "maxMemory": word, "resources": object,
        })),
        "sidecarAnnotations": texts,
        "trustDomain": domain,
        "clusterDomain": domain,
        "keys": section(&json!({
            "certificateLifetime": duration,
            "rotateCaEvery": duration,
            "rotateContextKeyEvery": duration,
            "overlap": duration,
            "caSecret": text,
            "webhookSecret": text,
            "keepOnUninstall": flag,
        })),
        "webhook": section(&json!({ "port": port })),
        "gatewayApi": flag,
        "preflight": flag,
        "replicas": count,
        "resources": object,
        "autoscaling": section(&json!({ "enabled": flag, "maxReplicas": count, "targetCPUUtilization": count })),
        "podDisruptionBudget": section(&json!({ "enabled": flag, "maxUnavailable": word })),
        "nodeSelector": texts,
        "affinity": object,
        "tolerations": list,
        "priorityClassName": text,
        "podAnnotations": texts,
        "crd": section(&json!({ "keepOnUninstall": flag })),
        "monitoring": section(&json!({ "rules": flag, "podMonitor": flag, "labels": texts })),
        // A parent chart sets these.
        "global": object,
        "enabled": flag,
    }));
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["definitions"] = definitions;
    schema
}

fn section(keys: &Json) -> Json {
    json!({
        "type": ["object", "null"],
        "properties": keys,
        "patternProperties": { "^x-": true },
        "additionalProperties": false,
    })
}

/// Leaves the keys and the words to choose from. The config's reader takes `"2"` for a number and a
/// variable for any value, so the rest is for `nearside control --check` to judge.
fn loosen(schema: &mut Json) {
    let Json::Object(rules) = schema else { return };
    let choices = rules.get("oneOf").and_then(Json::as_array).into_iter().flatten();
    let words: Option<Vec<_>> =
        choices.map(|choice| choice.as_object().and_then(words_of)).collect();
    let words =
        words.map(|all| all.concat()).filter(|all| !all.is_empty()).or_else(|| words_of(rules));
    if let Some(mut words) = words {
        if words.contains(&"grpc".into()) {
            words.push("http/protobuf".into());
        }
        *schema =
            json!({ "if": { "type": "string", "pattern": r"\$\{" }, "else": { "enum": words } });
        return;
    }
    if let Some(choices) = rules.remove("oneOf") {
        rules.insert("anyOf".to_owned(), choices);
    }
    // An optional value is that value, or else nothing.
    if let Some(Json::Array(choices)) = rules.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
        if choices.len() == 1 {
            let only = rules.remove("anyOf");
            rules.extend(only.map(|only| ("allOf".to_owned(), only)));
        }
    }
    let is_list = rules.contains_key("items");
    let is_section = rules.contains_key("properties") || rules.contains_key("additionalProperties");
    rules.retain(|key, _| {
        ["$ref", "allOf", "anyOf", "items", "definitions"].contains(&key.as_str())
            || key.to_lowercase().ends_with("properties")
    });
    if is_list || is_section {
        rules.insert("type".to_owned(), json!([if is_list { "array" } else { "object" }, "null"]));
    }
    for (key, below) in rules {
        match (key.as_str(), below) {
            ("properties" | "definitions", Json::Object(all)) => all.values_mut().for_each(loosen),
            ("allOf" | "anyOf", Json::Array(all)) => all.iter_mut().for_each(loosen),
            ("items" | "additionalProperties", one) => loosen(one),
            _ => {}
        }
    }
}

fn words_of(rules: &Map<String, Json>) -> Option<Vec<Json>> {
    let listed = rules.get("enum").and_then(Json::as_array).cloned();
    listed.or_else(|| rules.get("const").map(|word| vec![word.clone()]))
}
