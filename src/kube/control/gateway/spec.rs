//! The parts of a route's `spec` that are supported. A rule with any other field is refused, so that
//! nothing is ignored in silence.

use serde::Deserialize;
use serde_json::Value as Json;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteSpec {
    parent_refs: Vec<Json>,
    pub hostnames: Vec<String>,
    /// Each is read by itself, so that one that is not supported spoils no other.
    pub rules: Vec<Json>,
}

/// A `parentRef` or a `backendRef`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ObjectReference {
    group: Option<String>,
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: String,
    pub port: Option<u16>,
    pub section_name: Option<String>,
    pub weight: Option<u32>,
    pub filters: Vec<Json>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RuleSpec {
    pub name: Option<String>,
    pub matches: Vec<MatchSpec>,
    pub filters: Vec<Json>,
    pub backend_refs: Vec<ObjectReference>,
    pub timeouts: TimeoutsSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TimeoutsSpec {
    pub request: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct MatchSpec {
    pub path: Option<ValueSpec>,
    pub method: Option<MethodSpec>,
    pub headers: Vec<ValueSpec>,
    pub query_params: Vec<ValueSpec>,
}

/// Of a path, a header or a parameter.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ValueSpec {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub name: String,
    pub value: String,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum MethodSpec {
    Http(String),
    Grpc {
        #[serde(rename = "type")]
        kind: Option<String>,
        service: Option<String>,
        method: Option<String>,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HeaderModifierSpec {
    pub set: Vec<ValueSpec>,
    pub add: Vec<ValueSpec>,
    pub remove: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RedirectSpec {
    pub scheme: Option<String>,
    pub hostname: Option<String>,
    pub port: Option<u16>,
    pub path: Option<PathModifierSpec>,
    pub status_code: Option<u16>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase")]
pub enum PathModifierSpec {
    ReplaceFullPath { replace_full_path: String },
    ReplacePrefixMatch { replace_prefix_match: String },
}

impl RouteSpec {
    /// The API server has checked these few fields.
    pub fn read(spec: &Json) -> Self {
        Self::deserialize(spec).unwrap_or_default()
    }

    /// Other parents are other controllers'.
    pub fn service_parents(&self) -> impl Iterator<Item = (&Json, ObjectReference)> {
        let read = |written| Some((written, ObjectReference::deserialize(written).ok()?));
        self.parent_refs.iter().filter_map(read).filter(|(_, own)| {
            let may_be_meant = own.is_of_core_group() || own.group.as_deref() == Some(super::GROUP);
            own.kind.as_deref() == Some("Service") && may_be_meant
        })
    }
}

impl ObjectReference {
    pub fn is_of_core_group(&self) -> bool {
        matches!(self.group.as_deref(), None | Some("" | "core"))
    }
}

/// The error names the field that is not supported.
pub fn read<'a, T: Deserialize<'a>>(written: &'a Json) -> Result<T, String> {
    T::deserialize(written).map_err(|error| {
        let error = error.to_string();
        match error.strip_prefix("unknown field ").and_then(|rest| rest.split(',').next()) {
            Some(field) => format!("{field} is not supported"),
            None => error,
        }
    })
}
