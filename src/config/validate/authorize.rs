//! Rules for `inbound.authorize`.

use std::collections::HashSet;

use super::{Checked, all_listeners, broken, leads_to, plain_name};
use crate::config::Config;

const MAX_BODY_BYTES: u64 = 16 << 20;

pub fn check(config: &Config) -> Checked {
    let (listeners, mut names) = (all_listeners(config), HashSet::new());
    for (at, rule) in config.inbound.authorize.iter().enumerate() {
        let here = keys!["inbound", "authorize", at];
        let refuse = |key: &str, cause: &str, hint: &str| broken(keys![here; key], cause, hint);
        plain_name(keys![here; "name"], &rule.name)?;
        if !names.insert(&rule.name) {
            let cause = format!("two rules are named `{}`", rule.name);
            return refuse("name", &cause, "give each rule a name of its own");
        }
        if rule.url.uri.query().is_some() {
            return refuse("url", "the URL has a query", "remove it; the request's own is sent");
        }
        if let Some((own, _)) = listeners.iter().find(|own| leads_to(&rule.url.address, own.1)) {
            let cause = format!("this is the sidecar's own `{}`", own.join("."));
            return refuse("url", &cause, "give the address of the server that decides");
        }
        if rule.body.is_some_and(|size| !(1..=MAX_BODY_BYTES).contains(&size.0)) {
            return refuse("body", "`body` is out of range", "give up to 16MiB, or remove the key");
        }
        if rule.body.is_none() && rule.on_large_body.is_some() {
            let cause = "`on_large_body` would do nothing here";
            return refuse("on_large_body", cause, "add `body: 64KiB`");
        }
        if rule.timeout().is_zero() {
            return refuse("timeout", "no answer could come in time", "try `200ms`");
        }
        if let Some(at) = rule.headers.iter().position(|name| name.0.as_str().contains('*')) {
            return broken(
                keys![here; "headers", at],
                "`*` is no wildcard here",
                "list each header",
            );
        }
        if let Some(at) = rule.headers.iter().position(crate::config::FieldName::is_reserved) {
            let cause = "this header belongs to each request itself";
            return broken(keys![here; "headers", at], cause, "remove it");
        }
    }
    Ok(())
}
