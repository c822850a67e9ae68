//! Settings that are valid, and probably do not do what was meant.

use super::{Config, Route, Share};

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
    let of_routes = routes.filter_map(|(name, route)| of_route(name, route));
    of_routes
        .chain(config.telemetry.ignored_variables.iter().chain(&config.warnings).cloned())
        .collect()
}
