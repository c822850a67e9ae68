//! Translates one route's rules into those of a sidecar.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value as Json, json};

use super::filters::{RouteFilters, guard_among};
use super::spec::{self, MatchSpec, MethodSpec, RuleSpec, ValueSpec};
use super::{KnownClusterServices, RouteFault, RouteKind};
use crate::config::{CallMatch, Fault, FieldName, RoutingRule, TextMatch, WeightedBackend};

#[derive(Default)]
pub struct TranslatedRoute {
    /// One for each match of each rule that is supported, in the order written.
    pub rules: Vec<RankedRule>,
    /// Each names a rule that was left out, and says why.
    pub dropped: Vec<String>,
    /// References that lead nowhere. The calls that they would get fail.
    pub unresolved: Vec<RouteFault>,
}

pub struct RankedRule {
    /// The greatest comes first.
    pub precedence: [usize; 6],
    pub rule: RoutingRule,
}

impl TranslatedRoute {
    pub fn new(
        kind: RouteKind,
        object: &DynamicObject,
        rules: &[Json],
        services: &KnownClusterServices<'_>,
    ) -> Self {
        let (mut route, home) = (Self::default(), object.namespace().unwrap_or_default());
        for (at, written) in rules.iter().enumerate() {
            let written = without_protected(written, &mut route.unresolved);
            let added = spec::read(&written).and_then(|rule: RuleSpec| {
                let label = rule.name.clone().unwrap_or_else(|| at.to_string());
                let source =
                    format!("rule {label} of {} {home}/{}", kind.name(), object.name_any());
                route.add(&rule, source, &home, services)
            });
            route.dropped.extend(added.err().map(|why| format!("spec.rules[{at}]: {why}")));
        }
        route
    }

    pub fn refusal(&self) -> Option<RouteFault> {
        let why = Some(self.dropped.join("; ")).filter(|all| !all.is_empty());
        let why = why.unwrap_or_else(|| "it has no rule".to_owned());
        self.rules.is_empty().then_some(("UnsupportedValue", why))
    }

    fn add(
        &mut self,
        written: &RuleSpec,
        source: String,
        home: &str,
        services: &KnownClusterServices<'_>,
    ) -> Result<(), String> {
        let (filters, mut backends) = (RouteFilters::read(&written.filters)?, Vec::new());
        for reference in &written.backend_refs {
            let own = RouteFilters::read(&reference.filters)?;
            if own.redirect.is_some() {
                return Err("a backend's own `RequestRedirect` is not supported".to_owned());
            }
            let name = match guard_among(&reference.filters) {
                Some(fault) => Err(fault),
                None => services.backend(reference, home),
            };
            backends.push(WeightedBackend {
                name: name.map_err(|fault| self.unresolved.push(fault)).ok(),
                weight: reference.weight.unwrap_or(1),
                request_edits: [&filters.request[..], &own.request].concat(),
                response_edits: own.response,
            });
        }
        let timeout = written.timeouts.request.as_deref().map(str::parse).transpose();
        let rule = RoutingRule {
            source,
            matches: CallMatch::default(),
            redirect: filters.redirect,
            response_edits: filters.response,
            timeout: timeout.map_err(|fault: Fault| fault.in_one_line())?,
            backends,
        };

        let any = [MatchSpec::default()];
        let matches = if written.matches.is_empty() { &any } else { &written.matches[..] };
        let ranked = |own: &MatchSpec| {
            let matches = call_match(own)?;
            Ok(RankedRule {
                precedence: precedence(&matches),
                rule: RoutingRule { matches, ..rule.clone() },
            })
        };
        self.rules.extend(matches.iter().map(ranked).collect::<Result<Vec<_>, String>>()?);
        Ok(())
    }
}

/// A rule with a guard keeps its matches and nothing else, so that its calls fail, and do not pass
/// on to a later rule. So does one that has a guarded backend and would be dropped.
fn without_protected(written: &Json, unresolved: &mut Vec<RouteFault>) -> Json {
    let list = |own: &Json| own.as_array().cloned().unwrap_or_default();
    let is_dropped = || {
        let filters = list(&written["backendRefs"]).into_iter().map(|own| list(&own["filters"]));
        spec::read::<RuleSpec>(written).is_err()
            || filters
                .chain([list(&written["filters"])])
                .any(|own| RouteFilters::read(&own).is_err())
    };
    let of_backend =
        list(&written["backendRefs"]).iter().find_map(|own| guard_among(&list(&own["filters"])));
    let Some(fault) =
        guard_among(&list(&written["filters"])).or(of_backend.filter(|_| is_dropped()))
    else {
        return written.clone();
    };
    unresolved.push(fault);
    json!({ "name": written["name"], "matches": list(&written["matches"]) })
}

impl RankedRule {
    /// A redirect that names neither a port nor a scheme keeps the port that was called.
    pub fn at_port(&self, number: u16) -> Self {
        let mut rule = self.rule.clone();
        rule.redirect.iter_mut().for_each(|own| own.port = own.port.or(Some(number)));
        Self { precedence: self.precedence, rule }
    }
}

fn call_match(written: &MatchSpec) -> Result<CallMatch, String> {
    let value = |own: &ValueSpec| text_match(own.kind.as_deref().unwrap_or("Exact"), &own.value);
    let path =
        |own: &ValueSpec| text_match(own.kind.as_deref().unwrap_or("PathPrefix"), &own.value);
    let mut all =
        CallMatch { path: written.path.as_ref().map(path).transpose()?, ..CallMatch::default() };
    match &written.method {
        None => {}
        Some(MethodSpec::Http(method)) => all.method = Some(method.clone()),
        Some(MethodSpec::Grpc { kind, service, method }) => {
            let part = |text: &String| text_match(kind.as_deref().unwrap_or("Exact"), text);
            let service = service.as_ref().filter(|own| !own.is_empty());
            all.grpc_service = service.map(part).transpose()?;
            all.grpc_method =
                method.as_ref().filter(|own| !own.is_empty()).map(part).transpose()?;
        }
    }
    // Of several with one name, only the first counts.
    for header in &written.headers {
        let name: FieldName = header.name.parse().map_err(|fault: Fault| fault.in_one_line())?;
        if all.headers.iter().all(|(own, _)| *own != name) {
            all.headers.push((name, value(header)?));
        }
    }
    for parameter in &written.query_params {
        if all.query.iter().all(|(own, _)| *own != parameter.name) {
            all.query.push((parameter.name.clone(), value(parameter)?));
        }
    }
    Ok(all)
}

fn text_match(kind: &str, text: &str) -> Result<TextMatch, String> {
    match kind {
        "Exact" => Ok(TextMatch::Exact(text.to_owned())),
        "PathPrefix" => Ok(TextMatch::Prefix(text.trim_end_matches('/').to_owned())),
        "RegularExpression" => {
            text.parse().map(TextMatch::Regex).map_err(|fault: Fault| fault.in_one_line())
        }
        other => Err(format!("the match type `{other}` is not supported")),
    }
}

/// The spec leaves a regular expression's place open. After the prefixes, `/` would hide it.
fn precedence(of: &CallMatch) -> [usize; 6] {
    let length = |own: &Option<TextMatch>| match own {
        Some(TextMatch::Exact(text) | TextMatch::Prefix(text)) => text.len(),
        Some(TextMatch::Regex(own)) => own.to_string().len(),
        Some(TextMatch::Wildcard(_)) | None => 0,
    };
    let kind = match of.path {
        Some(TextMatch::Exact(_)) => 2,
        Some(TextMatch::Regex(_)) => 1,
        _ => 0,
    };
    let method = length(&of.grpc_method) + usize::from(of.method.is_some());
    [kind, length(&of.path), length(&of.grpc_service), method, of.headers.len(), of.query.len()]
}
