//! The rules that choose a call's backend. A file's `backends` become these, and so do Gateway API's
//! routes, which the control plane sends to sidecars in this form.

use std::fmt;
use std::str::FromStr;

use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::error::Fault;
use super::scalar::{not_a, written_as_text};
use super::{FieldName, HumanDuration, Service, ServiceBackend};
use crate::route::Wildcard;

const MAX_REGEX_BYTES: usize = 256 << 10;

/// Of a service's rules, the first that matches applies.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct RoutingRule {
    /// Where it was written, for `nearside explain`.
    pub source: String,
    pub matches: CallMatch,
    /// Answers the call in place of a backend.
    pub redirect: Option<Redirect>,
    /// Applied to the answer, after those of its backend.
    pub response_edits: Vec<HeaderEdit>,
    pub timeout: Option<HumanDuration>,
    pub backends: Vec<WeightedBackend>,
}

/// A call must meet all of it.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct CallMatch {
    pub path: Option<TextMatch>,
    pub method: Option<String>,
    pub grpc_service: Option<TextMatch>,
    pub grpc_method: Option<TextMatch>,
    pub headers: Vec<(FieldName, TextMatch)>,
    pub query: Vec<(String, TextMatch)>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TextMatch {
    Exact(String),
    /// Whole segments of a path, with no final slash.
    Prefix(String),
    Regex(WholeRegex),
    Wildcard(Wildcard),
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct WeightedBackend {
    /// One of the service's `backends`. With none, its share of the calls fails.
    pub name: Option<String>,
    pub weight: u32,
    pub request_edits: Vec<HeaderEdit>,
    pub response_edits: Vec<HeaderEdit>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HeaderEdit {
    Set(FieldName, String),
    Add(FieldName, String),
    Remove(FieldName),
}

/// What it leaves out is as the call has it.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Redirect {
    pub status: u16,
    pub is_https: bool,
    pub host: Option<String>,
    /// Absent only until the control plane has filled in the Service's own.
    pub port: Option<u16>,
    pub path: Option<String>,
    /// Replaces the prefix that the rule matches.
    pub prefix: Option<String>,
}

/// A regular expression that must match all of a text.
#[derive(Debug, Clone)]
pub struct WholeRegex {
    written: String,
    compiled: Regex,
}

impl Service {
    /// Empty unless it has `backends`.
    pub fn routing_rules(&self) -> Vec<RoutingRule> {
        let Some(backends) = &self.backends else { return Vec::new() };
        if let Some(own) = &self.discovered {
            return own.rules.clone();
        }
        let weighted = |backend: &ServiceBackend, weight| WeightedBackend {
            name: Some(backend.name.clone()),
            weight,
            ..WeightedBackend::default()
        };
        let conditional = backends.iter().filter_map(|backend| {
            let wanted = backend.when.as_ref()?.headers.clone().into_iter();
            let headers = wanted.map(|(name, value)| (name, TextMatch::Wildcard(value))).collect();
            Some(RoutingRule {
                source: "`when`".to_owned(),
                matches: CallMatch { headers, ..CallMatch::default() },
                backends: vec![weighted(backend, 1)],
                ..RoutingRule::default()
            })
        });
        let by_weight = RoutingRule {
            source: "the weights".to_owned(),
            backends: backends.iter().map(|own| weighted(own, own.weight())).collect(),
            ..RoutingRule::default()
        };
        conditional.chain([by_weight]).collect()
    }

    /// The backends that some call can go to, each as a service that is reached like this one.
    pub fn active_backends(&self) -> impl Iterator<Item = (&str, Self)> {
        let rules = self.routing_rules();
        let is_active = move |backend: &&ServiceBackend| {
            let mut all = rules.iter().flat_map(|rule| &rule.backends);
            all.any(|own| own.weight > 0 && own.name.as_ref() == Some(&backend.name))
        };
        let all = self.backends.iter().flat_map(|all| all.iter());
        all.filter(is_active).map(|own| (own.name.as_str(), self.as_backend(own)))
    }

    pub fn as_backend(&self, backend: &ServiceBackend) -> Self {
        let inherited = || self.identity.clone().filter(|_| backend.discovered.is_none());
        Self {
            endpoints: Some(backend.endpoints.clone()),
            identity: backend.identity.clone().or_else(inherited),
            tls: self.tls.clone(),
            warm_up: self.warm_up,
            pool: self.pool,
            discovered: backend.discovered.clone(),
            ..Self::default()
        }
    }
}

impl TextMatch {
    pub fn matches(&self, text: &[u8]) -> bool {
        match self {
            Self::Exact(wanted) => text == wanted.as_bytes(),
            Self::Prefix(wanted) => {
                matches!(text.strip_prefix(wanted.as_bytes()), Some([] | [b'/', ..]))
                    || wanted.is_empty()
            }
            Self::Regex(wanted) => wanted.compiled.is_match(text),
            Self::Wildcard(wanted) => wanted.matches(text),
        }
    }
}

written_as_text!(WholeRegex, { "type": "string" });

impl FromStr for WholeRegex {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let compile =
            |text: &str| RegexBuilder::new(text).unicode(false).size_limit(MAX_REGEX_BYTES).build();
        // By itself first, or `a)|(b` would pass.
        let compiled = compile(text).and_then(|_| compile(&format!("^(?:{text})$")));
        let hint = "write RE2's syntax, with no look-around or backreference";
        let compiled = compiled.map_err(|_| not_a("a regular expression", text, hint))?;
        Ok(Self { written: text.to_owned(), compiled })
    }
}

impl fmt::Display for WholeRegex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl PartialEq for WholeRegex {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}
