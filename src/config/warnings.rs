//! Settings that are valid, and probably do not do what was meant.

use http::Method;

use super::{
    Config, Jwks, Port, Protocol, Route, Service, Share, Source, Sticky, WritesAffect,
    may_name_caller,
};
use crate::route::{Pattern, Wildcard};

/// Not errors, because one file of services may be shared by sidecars that differ in `caller`.
pub fn warnings(config: &Config) -> Vec<String> {
    let lacks_source = |share| match share {
        Share::User => config.caller.user.is_empty().then_some("user"),
        Share::Customer => config.caller.customer.is_empty().then_some("customer"),
        Share::Exact | Share::Everyone => None,
    };
    let of_route = |service: &str, route: &Route| {
        let part =
            lacks_source(route.share).or_else(|| lacks_source(route.propagate.as_ref()?.share?))?;
        Some(format!(
            "`share: {part}` on `{}` of `{service}` acts as `exact`, because `caller.{part}` is not set",
            route.label()
        ))
    };
    let routes = config.services.iter().flat_map(|(name, service)| {
        let routes = service.routes.as_ref().or(config.service_defaults.routes.as_ref());
        routes.into_iter().flat_map(|routes| routes.iter()).map(move |route| (name, route))
    });
    let of_routes = routes.flat_map(|(name, route)| {
        let place = format!("on `{}` of `{name}`", route.label());
        let idle = surprises(route, |share| lacks_source(share).is_some());
        of_route(name, route)
            .into_iter()
            .chain(idle.map(move |(key, why)| format!("`{key}` {place} {why}")))
    });
    let of_changes = config.services.iter().flat_map(|(name, service)| {
        about_changes(name, &service.or(&config.service_defaults), config)
    });
    of_routes
        .chain(of_changes)
        .chain(about_callers(config))
        .chain(about_certificate(config))
        .chain(about_backends(config))
        .chain(about_authorize(config))
        .chain(config.telemetry.ignored_variables.iter().chain(&config.warnings).cloned())
        .collect()
}

fn about_certificate(config: &Config) -> Option<String> {
    let tls = config.tls.as_ref()?;
    (tls.cert.refusal_by(&tls.ca)? == webpki::Error::NameConstraintViolation).then(|| format!(
        "other sidecars will refuse {}, because of its CA's name constraints; constraints on URIs are not supported",
        tls.cert
    ))
}

/// What `allow`, `refusals` and the issuer's keys name in vain.
fn about_callers(config: &Config) -> Vec<String> {
    let (inbound, mut found) = (&config.inbound, Vec::new());
    if let Some(Jwks::File(file)) = config.caller.jwt.as_ref().map(|jwt| &jwt.jwks) {
        found.extend(Jwks::keys_in(file.bytes()).into_iter().flat_map(|read| read.unusable));
    }
    if config.pod.is_some() {
        return found;
    }
    let has_http = |wanted: &dyn Fn(&Port) -> bool| {
        inbound.ports.iter().any(|port| port.protocol == Protocol::Http && wanted(port))
    };
    if inbound.allow.is_some() && inbound.ports.is_empty() {
        found.push("`inbound.allow` has no effect without `inbound.ports`".to_owned());
    }
    if inbound.refusals.is_some() && !has_http(&|_| true) {
        found.push("`inbound.refusals` has no effect without an HTTP port".to_owned());
    }
    for (at, entry) in inbound.allow.iter().flat_map(|all| all.iter()).enumerate() {
        let listed = || entry.ports.iter().flat_map(|all| all.iter()).map(|port| port.get());
        let unknown = listed().filter(|own| inbound.ports.iter().all(|one| one.app_port() != *own));
        found.extend(unknown.map(|port| {
            format!("`inbound.allow[{at}]` names port {port}, which is that of no `app` in `inbound.ports`")
        }));
        let is_meant =
            |port: &Port| entry.ports.is_none() || listed().any(|own| own == port.app_port());
        if entry.patterns.is_some() && !has_http(&is_meant) {
            found.push(format!(
                "`inbound.allow[{at}]` lets nothing in, because `match` needs an HTTP port"
            ));
        }
    }
    found
}

/// In Kubernetes a route may bring the backends at any time, and a policy's status says if none has.
fn about_backends(config: &Config) -> impl Iterator<Item = String> {
    let is_idle = |own: &Service| {
        own.sticky.is_some_and(|sticky| sticky != Sticky::None)
            && own.discovered.is_none()
            && own.backends.is_none()
    };
    let idle = config.services.iter().filter(move |(_, own)| is_idle(own));
    let unweighted = config.services.iter().filter_map(|(name, service)| {
        let all =
            service.backends.as_ref().filter(|all| all.iter().any(|own| own.weight > Some(1)))?;
        let own = &all.iter().find(|own| own.weight.is_none() && own.when.is_none())?.name;
        Some(format!(
            "the backend `{own}` of `{name}` has no `weight`, so it counts as 1 beside the others'"
        ))
    });
    idle.map(|(name, _)| format!("`sticky` of `{name}` has no effect without `backends`"))
        .chain(unweighted)
}

fn about_authorize(config: &Config) -> Vec<String> {
    let (inbound, caller, mut found) = (&config.inbound, &config.caller, Vec::new());
    let has_http = inbound.ports.iter().any(|port| port.protocol == Protocol::Http);
    if !inbound.authorize.is_empty() && !has_http && config.pod.is_none() {
        found.push("`inbound.authorize` has no effect without an HTTP port".to_owned());
    }
    let sources = [&caller.customer, &caller.user, &caller.plan].map(|own| Source::headers(own));
    for rule in inbound.authorize.iter().filter(|_| !inbound.limits.is_empty()) {
        let naming = rule.headers.iter().filter(|name| sources.concat().contains(&name.0));
        found.extend(naming.map(|name| {
            format!(
                "limits do not see the `{name}` that `{}` adds, because they come before `authorize`",
                rule.name
            )
        }));
    }
    found
}

/// What `until_changed`, `writes_affect` and `settle` lack.
fn about_changes(name: &str, service: &Service, config: &Config) -> Vec<String> {
    let mut found = Vec::new();
    let lacking = [("cluster", config.cluster.is_none()), ("context", config.context.is_none())];
    let lacking = lacking.into_iter().find_map(|(section, lacks)| lacks.then_some(section));
    let is_own = config.name.as_deref() == Some(name);
    let has_no_effect = |affects: WritesAffect| {
        let part = match affects {
            _ if !(is_own || service.has_lasting_answers()) => {
                return Some("no route there has `until_changed`".to_owned());
            }
            WritesAffect::Customer if config.caller.customer.is_empty() => "caller.customer",
            WritesAffect::User if config.caller.user.is_empty() => "caller.user",
            _ => lacking?,
        };
        Some(format!("`{part}` is not set"))
    };
    if let Some(why) = service.writes_affect.and_then(has_no_effect) {
        found.push(format!("`writes_affect` of `{name}` has no effect, because {why}"));
    }
    let has_cache = service.routes().iter().any(|route| route.cache.is_some());
    if service.settle.is_some() && !has_cache && config.cluster.is_none() {
        found.push(format!("`settle` of `{name}` has no effect without `cache` or `cluster`"));
    }
    for route in service.routes() {
        let place = || format!("on `{}` of `{name}`", route.label());
        if let Some(section) = lacking.filter(|_| route.has_lasting_answers()) {
            let place = place();
            found.push(format!(
                "`until_changed` {place} has no effect without `{section}`, so only its `ttl` applies"
            ));
        }
        let why = match route.writes_affect {
            None => None,
            Some(_) if route.read_only || route.patterns.iter().all(Pattern::only_reads) => {
                Some("it matches no write".to_owned())
            }
            Some(_) if !route.invalidates.is_empty() => {
                Some("`invalidates` names what changes".to_owned())
            }
            Some(affects) => has_no_effect(affects),
        };
        found.extend(
            why.map(|why| format!("`writes_affect` {} has no effect, because {why}", place())),
        );
    }
    found
}

/// A route's keys that do less or more than they seem to, each with the reason.
fn surprises<F: Fn(Share) -> bool>(
    route: &Route,
    lacks_source: F,
) -> impl Iterator<Item = (&'static str, &'static str)> + use<F> {
    const NO_EXACT_KEY: &str = "has no effect, because nothing there is shared by `exact`";
    const NAMES_CALLER: &str =
        "seems to cover what says who is asking, so callers may get each other's answers";
    let covers_caller = |ignored: &[Wildcard], usual: &[&str]| {
        ignored.iter().any(|one| {
            may_name_caller(&one.to_string())
                || usual.iter().any(|name| one.matches(name.as_bytes()))
        })
    };
    let is_exact = |share| share == Share::Exact || lacks_source(share);
    let has_exact_key = ((route.cache.is_some() || route.batch.is_some()) && is_exact(route.share))
        || route.propagate.as_ref().is_some_and(|own| is_exact(own.share.unwrap_or(route.share)));
    let reads_bodies = route.graphql.is_some()
        || (route.shares_answers() && (route.shares_posts() || route.shares_safe_bodies()));
    let has_operations = route.graphql.as_ref().is_some_and(|own| own.operations.is_some());
    let leaves_posts = route.read_only && route.allows(&Method::POST) && !route.shares_posts();
    [
        (!route.ignore_headers.is_empty() && !has_exact_key, "ignore_headers", NO_EXACT_KEY),
        (!route.ignore_cookies.is_empty() && !has_exact_key, "ignore_cookies", NO_EXACT_KEY),
        (
            covers_caller(&route.ignore_headers, &["x-api-key", "x-user-id"]),
            "ignore_headers",
            NAMES_CALLER,
        ),
        (
            covers_caller(
                &route.ignore_cookies,
                &["session", "sid", "connect.sid", "jsessionid", "phpsessid"],
            ),
            "ignore_cookies",
            NAMES_CALLER,
        ),
        (
            route.max_body.is_some() && !reads_bodies,
            "max_body",
            "has no effect, because no request with a body is shared there",
        ),
        (
            has_operations && !route.shares_answers(),
            "operations",
            "has no effect without `cache` or `propagate`",
        ),
        (
            route.graphql.as_ref().is_some_and(|own| own.ignore_no_store)
                && !route.shares_safe_bodies(),
            "ignore_no_store",
            "has no effect without `cache.ttl` or `propagate`",
        ),
        (
            leaves_posts && route.shares_answers(),
            "read_only",
            "shares no POST; to share them, give them a route that matches nothing but POST",
        ),
    ]
    .into_iter()
    .filter_map(|(is_idle, key, why)| is_idle.then_some((key, why)))
}
