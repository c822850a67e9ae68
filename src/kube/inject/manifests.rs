//! Finds the pods in a stream of manifests. A document with nothing to change stays as it is.

use std::fmt::Write;

use serde_json::Value as Json;

use super::Injected;
use crate::config::{Fault, documents};

#[derive(Default)]
pub struct Edited {
    pub text: String,
    /// What was done to each workload.
    pub notes: Vec<String>,
}

pub fn edit_all(
    text: &str,
    edit: &impl Fn(&mut Json) -> Result<Injected, Fault>,
) -> Result<Edited, Fault> {
    let mut edited = Edited::default();
    let mut line = 1;
    for document in documents(text) {
        let place = |fault: Fault| Fault {
            cause: format!("the document at line {line}: {}", fault.cause),
            ..fault
        };
        // Whatever is wrong with a document that has no pod is for kubectl to say.
        let before = if document.contains("containers") {
            parse(document).map_err(place)?
        } else {
            Json::Null
        };
        let mut after = before.clone();
        edit_object(&mut after, edit, &mut edited.notes)?;
        edited.text += &if after == before {
            document.to_owned()
        } else {
            rewrite(document, &after).map_err(place)?
        };
        line += document.matches('\n').count();
    }
    Ok(edited)
}

/// As kubectl reads it, which is YAML 1.1: `0644` is octal, and `yes` is true.
fn parse(document: &str) -> Result<Json, Fault> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: 128, enforce_alias_anchor_ratio: false },
    };
    let parsed: Result<Option<Json>, _> = serde_saphyr::from_str_with_options(document, options);
    let hint = "put `---` between documents, and render a Helm template first";
    parsed
        .map(Option::unwrap_or_default)
        .map_err(|error| Fault::new(format!("not valid YAML: {error}"), hint))
}

/// Keeps the marker and the comments before the content, such as Helm's `# Source`.
fn rewrite(document: &str, object: &Json) -> Result<String, Fault> {
    let mut text = String::new();
    for line in document.lines() {
        match line.strip_prefix("---").unwrap_or(line).trim_start().chars().next() {
            None | Some('#') => drop(writeln!(text, "{line}")),
            _ if line.starts_with("---") => {
                text += "---\n";
                break;
            }
            _ => break,
        }
    }
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    let yaml = serde_saphyr::to_string_with_options(object, options);
    Ok(text
        + &yaml.map_err(|error| Fault::new(format!("cannot write it: {error}"), "simplify it"))?)
}

fn edit_object(
    object: &mut Json,
    edit: &impl Fn(&mut Json) -> Result<Injected, Fault>,
    notes: &mut Vec<String>,
) -> Result<(), Fault> {
    let text = |json: &Json| json.as_str().unwrap_or_default().to_owned();
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]));
    let name = format!("{kind} {}", text(&object["metadata"]["name"]).escape_debug());
    let place = match (version.as_str(), kind.as_str()) {
        (_, kind) if kind.ends_with("List") => {
            let mut all =
                object.get_mut("items").and_then(Json::as_array_mut).into_iter().flatten();
            return all.try_for_each(|item| edit_object(item, edit, notes));
        }
        ("v1", "Pod") => "",
        ("v1", "ReplicationController")
        | ("apps/v1", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
        | ("batch/v1", "Job") => "/spec/template",
        ("batch/v1", "CronJob") => "/spec/jobTemplate/spec/template",
        _ => return Ok(()),
    };
    let Some(pod) = object.pointer_mut(place) else { return Ok(()) };
    match edit(pod).map_err(|fault| Fault { cause: format!("{name}: {}", fault.cause), ..fault })? {
        Injected::Yes | Injected::OptedOut => {}
        Injected::Skipped(why) => notes.push(format!("{name} gets no sidecar: {why}")),
    }
    Ok(())
}
