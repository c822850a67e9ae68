//! Rules for a service's backends.

use std::collections::HashSet;

use super::{Checked, KeyPath, admission, broken, mesh, plain_name};
use crate::config::{Config, Service, Sticky};

const MAX_BACKENDS: usize = 16;

/// `service` has its defaults filled in.
pub fn check(here: &KeyPath, service: &Service, config: &Config) -> Checked {
    match service.sticky {
        Some(Sticky::Customer) if config.caller.customer.is_empty() => {
            admission::unnamed(keys![here; "sticky"], "customer")?;
        }
        Some(Sticky::User) if config.caller.user.is_empty() => {
            admission::unnamed(keys![here; "sticky"], "user")?;
        }
        _ => {}
    }
    let Some(backends) = &service.backends else { return Ok(()) };
    if service.endpoints.is_some() {
        let cause = "a service has `endpoints` or `backends`, not both";
        return broken(keys![here; "endpoints"], cause, "make these the endpoints of a backend");
    }
    if backends.len() > MAX_BACKENDS {
        let hint = format!("the most is {MAX_BACKENDS}");
        return broken(keys![here; "backends"], "too many backends", hint);
    }
    if backends.iter().all(|own| own.weight() == 0) {
        let cause = "no backend would get the calls that no `when` matches";
        return broken(keys![here; "backends"], cause, "give one a `weight` above 0");
    }
    let mut names = HashSet::new();
    for (at, backend) in backends.iter().enumerate() {
        let here = keys![here; "backends", at];
        plain_name(keys![here; "name"], &backend.name)?;
        if !names.insert(&backend.name) {
            let cause = format!("two backends are named `{}`", backend.name);
            return broken(keys![here; "name"], cause, "give each a name of its own");
        }
        if backend.endpoints.is_empty() {
            return broken(keys![here; "endpoints"], "`endpoints` is empty", "list at least one");
        }
        if backend.when.as_ref().is_some_and(|own| own.headers.is_empty()) {
            let hint = "write it like `headers: { x-canary: \"1\" }`";
            return broken(keys![here; "when"], "every call would meet this", hint);
        }
        mesh::service(&here, &service.as_backend(backend), config)?;
    }
    Ok(())
}
