//! Rules that span more than one key.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::error::Fault;
use super::{Config, Context, File, Listen, Otlp, Protocol, Route, RouteCache, Service};
use crate::route::is_host_name;
use crate::route::{Address, Pattern};

const MAX_WORKERS: u32 = 64;
const MAX_SETTLE: Duration = Duration::from_mins(10);

/// A broken rule, and the keys that lead to it.
#[derive(Debug)]
pub struct Violation {
    pub(super) keys: Vec<String>,
    pub(super) fault: Fault,
}

impl Violation {
    /// With `key` in place of the first `replaced` keys.
    pub(super) fn under(mut self, key: &str, replaced: usize) -> Self {
        self.keys.splice(..replaced.min(self.keys.len()), [key.to_owned()]);
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, key) in self.keys.iter().enumerate() {
            match key.parse::<usize>() {
                Ok(number) => write!(f, "[{number}]")?,
                Err(_) => write!(f, "{}{}", if at == 0 { "" } else { "." }, key.escape_debug())?,
            }
        }
        write!(f, ": {}", self.fault.in_one_line())
    }
}

impl std::error::Error for Violation {}

type Checked = Result<(), Violation>;
type KeyPath = Vec<String>;

macro_rules! keys {
    ($base:expr; $($key:expr),*) => { [$base.as_slice(), &[$($key.to_string()),*]].concat() };
    ($($key:expr),*) => { vec![$($key.to_string()),*] };
}

mod admission;
mod authorize;
mod backends;
mod batch;
mod caller;
mod events;
mod mesh;
mod sharing;

fn broken(keys: KeyPath, cause: impl Into<String>, hint: impl Into<String>) -> Checked {
    Err(Violation { keys, fault: Fault::new(cause, hint) })
}

fn placed<T>(keys: KeyPath, result: Result<T, Fault>) -> Checked {
    result.map(drop).map_err(|fault| Violation { keys, fault })
}

/// A section's `ca`, `cert` and `key`.
fn tls_files(section: KeyPath, files: [&Option<File>; 3], is_tls: bool, hint: &str) -> Checked {
    for (key, file) in ["ca", "cert", "key"].into_iter().zip(files) {
        let (Some(file), here) = (file, keys![section; key]) else { continue };
        match key {
            _ if !is_tls => broken(here, format!("`{key}` would do nothing here"), hint)?,
            "key" => placed(here, file.private_key())?,
            _ => placed(here, file.certificates())?,
        }
    }
    match files {
        [_, Some(cert), Some(key)] => placed(keys![section; "key"], cert.with_key(key)),
        [_, None, None] => Ok(()),
        _ => broken(section, "`cert` and `key` go together", "give both, or neither"),
    }
}

fn otlp(otlp: &Otlp) -> Checked {
    let here = keys!["telemetry", "otlp"];
    let Some(endpoint) = &otlp.endpoint else {
        return broken(here, "`endpoint` is missing", "add `endpoint: http://127.0.0.1:4317`");
    };
    if otlp.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
        return broken(keys![here; "timeout"], "no export could succeed", "give more than zero");
    }
    tls_files(
        here,
        [&otlp.ca, &otlp.cert, &otlp.key],
        endpoint.is_https(),
        "write `https://` for TLS",
    )
}

pub fn check(config: &Config) -> Checked {
    if let Some(name) = &config.name {
        plain_name(keys!["name"], name)?;
    }
    if config.workers.is_some_and(|workers| workers.get() > MAX_WORKERS) {
        return broken(keys!["workers"], "too many workers", format!("the most is {MAX_WORKERS}"));
    }
    if config.cache.max_size.0 == 0 {
        let hint = "to store nothing, remove `cache` from the routes";
        return broken(keys!["cache", "max_size"], "the cache has no room", hint);
    }
    if config.buffers.max_size.is_some_and(|size| size.0 < 1 << 20) {
        return broken(
            keys!["buffers", "max_size"],
            "the buffers have no room",
            "the least is 1MiB",
        );
    }
    listeners(config)?;
    ports(config)?;
    inbound_routes(config)?;
    caller::check(&config.caller)?;
    admission::check(config)?;
    authorize::check(config)?;
    mesh::check(config)?;
    config.context.as_ref().map_or(Ok(()), context)?;
    config.telemetry.otlp.as_ref().map_or(Ok(()), otlp)?;
    services(config)
}

/// Such a name is safe in a header, a label and a host name as it is.
fn plain_name(keys: KeyPath, name: &str) -> Checked {
    if is_host_name(name) {
        return Ok(());
    }
    let cause = format!("`{}` is not a valid name", name.escape_debug());
    broken(keys, cause, "use letters, digits, `-`, `_` and `.`")
}

fn all_listeners(config: &Config) -> Vec<(KeyPath, Listen)> {
    let single = [
        (keys!["admin", "listen"], config.admin.listen),
        (keys!["admin", "probes"], config.admin.probes),
        (keys!["outbound", "listen"], config.outbound.as_ref().map(|outbound| outbound.listen)),
    ];
    let ports = config.inbound.ports.iter().enumerate();
    let ports =
        ports.map(|(at, port)| (keys!["inbound", "ports", at, "listen"], Some(port.listen)));
    let services = config.services.iter();
    let services =
        services.map(|(name, service)| (keys!["services", name, "listen"], service.listen));
    let all = single.into_iter().chain(ports).chain(services);
    all.filter_map(|(keys, listen)| Some((keys, listen?))).collect()
}

fn listeners(config: &Config) -> Checked {
    let all = all_listeners(config);
    for (at, (keys, listen)) in all.iter().enumerate() {
        if let Some((other, _)) = all[..at].iter().find(|(_, other)| listen.clashes_with(*other)) {
            let cause =
                format!("port {} is already used by `{}`", listen.0.port(), other.join("."));
            return broken(keys.clone(), cause, "give each listener a port of its own");
        }
    }
    Ok(())
}

fn ports(config: &Config) -> Checked {
    let listeners = all_listeners(config);
    for (at, port) in config.inbound.ports.iter().enumerate() {
        if let Some((own, _)) = listeners.iter().find(|(_, listen)| leads_to(&port.app, *listen)) {
            return broken(
                keys!["inbound", "ports", at, "app"],
                format!("`{}` is the sidecar's own `{}`", port.app, own.join(".")),
                "`listen` is where callers connect, and `app` is where the app listens",
            );
        }
        if port.protocol == Protocol::Tcp && port.timeout.is_some() {
            let keys = keys!["inbound", "ports", at, "timeout"];
            return broken(keys, "a TCP port has no answer to wait for", "remove `timeout`");
        }
    }
    Ok(())
}

fn inbound_routes(config: &Config) -> Checked {
    let mut shaped = HashSet::new();
    for (at, route) in config.inbound.routes.iter().enumerate() {
        let here = keys!["inbound", "routes", at];
        has_match(&here, &route.patterns)?;
        let Some(own) = &route.events else { continue };
        events::check(&keys![here; "events"], own, &config.events)?;
        if !shaped.insert(route.label()) {
            let cause = format!("two routes with `events` are named `{}`", route.label());
            return broken(here, cause, "give each a `name` of its own");
        }
    }
    Ok(())
}

fn has_match(here: &KeyPath, patterns: &[Pattern]) -> Checked {
    if patterns.is_empty() {
        return broken(
            keys![here; "match"],
            "`match` is empty",
            "write `match: /**` for every call",
        );
    }
    Ok(())
}

/// What can be told without a network; the rest is caught when connecting.
fn leads_to(address: &Address, listen: Listen) -> bool {
    let target = match address {
        Address::Ip(target) => *target,
        Address::Name(host, port) if &**host == "localhost" => {
            SocketAddr::from((Ipv4Addr::LOCALHOST, *port))
        }
        Address::Name(..) | Address::Unix(_) => return false,
    };
    target == listen.0 || (target.ip().is_loopback() && listen.clashes_with(Listen(target)))
}

fn services(config: &Config) -> Checked {
    let defaults = &config.service_defaults;
    for (key, is_set) in [
        ("hosts", defaults.hosts.is_some()),
        ("listen", defaults.listen.is_some()),
        ("backends", defaults.backends.is_some()),
    ] {
        if is_set {
            let cause = format!("services cannot share `{key}`");
            return broken(keys!["service_defaults", key], cause, "set it on each service");
        }
    }
    routes(&keys!["service_defaults"], defaults, config)?;

    let mut owners = HashMap::new();
    for (name, service) in &config.services {
        let here = keys!["services", name];
        plain_name(here.clone(), name)?;
        routes(&here, service, config)?;
        let whole = service.or(defaults);
        mesh::service(&here, &whole, config)?;
        backends::check(&here, &whole, config)?;
        for (at, host) in service.host_names(name).enumerate() {
            let keys = if at == 0 { here.clone() } else { keys![here; "hosts", at - 1] };
            if Address::from_host(&host, 80).is_none() {
                let cause = format!("`{}` is not a host name", host.escape_debug());
                return broken(
                    keys,
                    cause,
                    "leave out the scheme, port and path; any port matches",
                );
            }
            if let Some(owner) = owners.insert(host.clone(), name).filter(|owner| *owner != name) {
                let cause = format!("the host `{host}` already means the service `{owner}`");
                return broken(keys, cause, "a host can belong to one service only");
            }
        }
        let endpoints = whole.endpoints.as_ref();
        if endpoints.is_some_and(|endpoints| endpoints.is_empty()) {
            let hint = "list at least one, or remove the key to go where the app was going";
            return broken(keys![here; "endpoints"], "`endpoints` is empty", hint);
        }
        if service.listen.is_some() && endpoints.is_none() && whole.backends.is_none() {
            let cause = "a call to this port does not say where it is going";
            return broken(keys![here; "listen"], cause, "give the service `endpoints`");
        }
    }
    Ok(())
}

fn context(context: &Context) -> Checked {
    if context.keys.is_empty() {
        return broken(keys!["context", "keys"], "there is no key", "add `{ file: mesh.key }`");
    }
    if !(1 << 10..=32 << 10).contains(&context.max_header.0) {
        return broken(
            keys!["context", "max_header"],
            "`max_header` is out of range",
            "give 1KiB to 32KiB",
        );
    }
    match context.headers.iter().position(super::scalar::FieldName::is_reserved) {
        Some(at) => broken(
            keys!["context", "headers", at],
            "this header belongs to each call itself",
            "remove it",
        ),
        None => Ok(()),
    }
}

fn needs_context(keys: KeyPath, config: &Config) -> Checked {
    if config.context.is_some() {
        return Ok(());
    }
    let cause = format!("`{}` needs a `context` section", keys.last().map_or("", String::as_str));
    broken(keys, cause, "add `context: { keys: [{ file: mesh.key }] }`")
}

fn routes(service_keys: &KeyPath, service: &Service, config: &Config) -> Checked {
    if service.send_context == Some(true) {
        needs_context(keys![service_keys; "send_context"], config)?;
    }
    if service.settle.is_some_and(|settle| settle.0 > MAX_SETTLE) {
        return broken(keys![service_keys; "settle"], "`settle` is too long", "the most is 10m");
    }
    let mut routes = service.routes().iter().enumerate();
    routes.try_for_each(|(at, one)| route(&keys![service_keys; "routes", at], one, config))
}

fn route(here: &KeyPath, route: &Route, config: &Config) -> Checked {
    has_match(here, &route.patterns)?;
    sharing::check(here, route, config)?;
    if !route.invalidates.is_empty()
        && (route.read_only || route.patterns.iter().all(Pattern::only_reads))
    {
        let cause = "only writes invalidate, and this route matches none";
        return broken(
            keys![here; "invalidates"],
            cause,
            "put it on the route of the write, such as `POST /orders`",
        );
    }
    route.cache.as_ref().map_or(Ok(()), |config| cache(&keys![here; "cache"], config))?;
    if route.propagate.is_some() {
        needs_context(keys![here; "propagate"], config)?;
    }
    route.batch.as_ref().map_or(Ok(()), |config| batch::check(here, route, config))
}

fn cache(here: &KeyPath, cache: &RouteCache) -> Checked {
    if let Some(lasts) = cache.until_changed {
        let here = keys![here; "until_changed"];
        let Some(ttl) = cache.ttl else {
            let hint = "add `ttl: 2s`, which bounds staleness when writes cannot be heard";
            return broken(here, "`until_changed` needs a `ttl`", hint);
        };
        if lasts.0 <= ttl.0 {
            return broken(here, "`until_changed` would do nothing here", "give more than `ttl`");
        }
    }
    let (key, hint) = match cache.ttl {
        Some(_) if cache.heuristic => ("heuristic", "it applies only without `ttl`"),
        None if cache.not_found_ttl.is_some() => ("not_found_ttl", "it applies only with `ttl`"),
        None if cache.jitter.is_some() => ("jitter", "it applies only with `ttl`"),
        _ => return Ok(()),
    };
    broken(keys![here; key], format!("`{key}` would do nothing here"), hint)
}
