//! A route shares only reads, and its key never leaves out who is asking.

use http::{HeaderName, Method};

use super::{Checked, KeyPath, broken};
use crate::config::{Config, Route, Source};
use crate::route::Wildcard;

const MAX_BODY: u64 = 4 << 20;

pub fn check(here: &KeyPath, route: &Route, config: &Config) -> Checked {
    reads(here, route)?;
    if route.max_body.is_some_and(|size| !(1..=MAX_BODY).contains(&size.0)) {
        return broken(keys![here; "max_body"], "`max_body` is out of range", "give 1B to 4MiB");
    }
    if let Some(graphql) = &route.graphql {
        if route.read_only {
            let cause = "with `graphql`, each document says whether it reads";
            return broken(keys![here; "read_only"], cause, "remove `read_only`");
        }
        if graphql.operations.as_ref().is_some_and(|names| names.is_empty()) {
            let hint = "name at least one, or remove the key to share every query";
            return broken(keys![here; "graphql", "operations"], "`operations` is empty", hint);
        }
        let is_name = |name: &String| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        if let Some(at) =
            graphql.operations.iter().flat_map(|names| names.iter()).position(|name| !is_name(name))
        {
            let (cause, hint) = (
                "no operation can have this name",
                "give each name in full, as an item of the list",
            );
            return broken(keys![here; "graphql", "operations", at], cause, hint);
        }
    }
    let caller = &config.caller;
    let of_token = caller.jwt.iter().flat_map(|jwt| jwt.from.iter());
    let of_names =
        [&caller.customer, &caller.user, &caller.plan].into_iter().flat_map(|one| &one.0);
    let sources: Vec<&Source> = of_names.chain(of_token).collect();
    let headers = sources.iter().filter_map(|source| Some(source.header.as_ref()?.0.as_str()));
    let headers = headers.chain(["authorization", "proxy-authorization", "cookie"]);
    keeps(&keys![here; "ignore_headers"], &route.ignore_headers, headers)?;
    let cookies = sources.iter().filter_map(|source| source.cookie.as_deref());
    keeps(&keys![here; "ignore_cookies"], &route.ignore_cookies, cookies)
}

fn reads(here: &KeyPath, route: &Route) -> Checked {
    if route.allows(&Method::GET) {
        return Ok(());
    }
    if route.batch.as_ref().is_some_and(|batch| batch.protobuf.is_none()) {
        let cause = "without `protobuf`, only GETs are merged, and this route matches none";
        return broken(keys![here; "batch"], cause, "remove `batch`, or match GET");
    }
    let has_reads = (route.shares_posts() && route.allows(&Method::POST))
        || (route.shares_safe_bodies() && route.allows(&Method::QUERY));
    if has_reads || !route.shares_answers() {
        return Ok(());
    }
    let key = match route {
        Route { cache: Some(_), .. } => "cache",
        Route { propagate: Some(_), .. } => "propagate",
        _ => "batch",
    };
    let hint = if route.allows(&Method::QUERY) {
        "give `cache` a `ttl`"
    } else {
        "match GET; or match nothing but POST, and add `read_only: true` or `graphql: {}`"
    };
    broken(
        keys![here; key],
        "only answers to GET are shared by default, and this route matches none",
        hint,
    )
}

fn keeps<'a>(
    here: &KeyPath,
    ignored: &[Wildcard],
    names: impl Iterator<Item = &'a str>,
) -> Checked {
    for (at, one) in ignored.iter().map(ToString::to_string).enumerate() {
        if HeaderName::try_from(&one).is_err() {
            let cause = format!("`{}` is not a name", one.escape_debug());
            return broken(keys![here; at], cause, "give each name as an item of the list");
        }
        if one.bytes().all(|byte| byte == b'*') {
            let cause = "this covers whatever says who is asking";
            return broken(
                keys![here; at],
                cause,
                "name them, or set `share` to share among callers",
            );
        }
    }
    for name in names {
        if let Some(at) = ignored.iter().position(|one| one.matches(name.as_bytes())) {
            let cause = format!("`{name}` says who is asking, so the key cannot leave it out");
            return broken(keys![here; at], cause, "to share among callers, set `share`");
        }
    }
    Ok(())
}
