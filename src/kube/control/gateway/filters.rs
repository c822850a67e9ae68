//! Translates a rule's or a backend's `filters`.

use std::collections::HashSet;

use http::{HeaderValue, StatusCode};
use serde_json::Value as Json;

use super::RouteFault;
use super::spec::{self, HeaderModifierSpec, PathModifierSpec, RedirectSpec, ValueSpec};
use crate::config::{FieldName, HeaderEdit, Redirect};

#[derive(Default)]
pub struct RouteFilters {
    pub request: Vec<HeaderEdit>,
    pub response: Vec<HeaderEdit>,
    pub redirect: Option<Redirect>,
}

/// Filters that may be meant to protect something, so their calls must fail and not pass them by.
const GUARDS: [&str; 2] = ["ExtensionRef", "ExternalAuth"];

pub fn guard_among(filters: &[Json]) -> Option<RouteFault> {
    let kind = GUARDS.into_iter().find(|kind| filters.iter().any(|own| own["type"] == *kind))?;
    Some(("InvalidKind", format!("no `{kind}` is supported")))
}

impl RouteFilters {
    pub fn read(written: &[Json]) -> Result<Self, String> {
        let mut all = Self::default();
        for filter in written {
            match filter["type"].as_str().unwrap_or_default() {
                "RequestHeaderModifier" => {
                    all.request.extend(edits(&filter["requestHeaderModifier"])?);
                }
                "ResponseHeaderModifier" => {
                    all.response.extend(edits(&filter["responseHeaderModifier"])?);
                }
                "RequestRedirect" => all.redirect = Some(redirect(&filter["requestRedirect"])?),
                guard if GUARDS.contains(&guard) => {}
                other => return Err(format!("the filter `{other}` is not supported")),
            }
        }
        Ok(all)
    }
}

fn edits(written: &Json) -> Result<Vec<HeaderEdit>, String> {
    let name = |text: &str| match text.parse::<FieldName>() {
        Ok(name) if !name.is_reserved() => Ok(name),
        _ => Err(format!("the header `{}` cannot be changed", text.escape_debug())),
    };
    let line = |own: ValueSpec, edit: fn(FieldName, String) -> HeaderEdit| {
        let bad = |_| format!("the value of `{}` cannot be in a header", own.name.escape_debug());
        HeaderValue::from_bytes(own.value.as_bytes()).map_err(bad)?;
        Ok(edit(name(&own.name)?, own.value))
    };
    let HeaderModifierSpec { set, add, remove } = spec::read(written)?;
    // Of several with one name, only the first counts.
    let firsts = |all: Vec<ValueSpec>| {
        let mut seen = HashSet::new();
        all.into_iter().filter(move |own| seen.insert(own.name.to_ascii_lowercase()))
    };
    (firsts(set).map(|own| line(own, HeaderEdit::Set)))
        .chain(firsts(add).map(|own| line(own, HeaderEdit::Add)))
        .chain(remove.iter().map(|own| name(own).map(HeaderEdit::Remove)))
        .collect()
}

fn redirect(written: &Json) -> Result<Redirect, String> {
    let RedirectSpec { scheme, hostname, port, path, status_code } = spec::read(written)?;
    let status = status_code.unwrap_or(StatusCode::FOUND.as_u16());
    if !matches!(status, 301..=303 | 307 | 308) {
        return Err(format!("the status {status} is not supported"));
    }
    let usual_port = match scheme.as_deref() {
        None => None,
        Some("http") => Some(80),
        Some("https") => Some(443),
        Some(other) => return Err(format!("the scheme `{other}` is not supported")),
    };
    let (path, prefix) = match path {
        None => (None, None),
        Some(PathModifierSpec::ReplaceFullPath { replace_full_path: own }) => (Some(own), None),
        Some(PathModifierSpec::ReplacePrefixMatch { replace_prefix_match: own }) => {
            (None, Some(own))
        }
    };
    if path.iter().chain(&prefix).any(|own| !own.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err("a redirect's path must be percent-encoded".to_owned());
    }
    let is_https = usual_port == Some(443);
    Ok(Redirect { status, is_https, host: hostname, port: port.or(usual_port), path, prefix })
}
