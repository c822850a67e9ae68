//! Says what was seen that led to no suggestion, and what would change that.

use std::collections::BTreeMap;

use super::caching::{best_replay, changes};
use super::confirmed::{Effect, matches};
use super::words::count;
use super::{Advice, ENOUGH, Suggestion};
use crate::route::Wildcard;
use crate::survey::view::{Shape, View};

const MAX_LISTED: usize = 10;

/// What a reader must know of the advice as a whole.
pub fn caveats(advice: &Advice) -> Vec<String> {
    let mut lines: Vec<_> =
        advice.gaps.iter().take(MAX_LISTED).map(|gap| format!("INCOMPLETE: {gap}")).collect();
    if advice.gaps.len() > MAX_LISTED {
        lines.push(format!("INCOMPLETE: and {} more", advice.gaps.len() - MAX_LISTED));
    }
    if advice.views.iter().any(|view| view.config["mode"] != "observe") {
        lines.push(
            "A sidecar that enforces counts only the calls that have no policy yet.".to_owned(),
        );
    }
    if advice.views.iter().any(|view| view.has_gaps) {
        lines.push("It was too busy to watch them all, so the saving may be greater, and changes unseen. `mode: observe` sees all.".to_owned());
    }
    if advice.views.iter().any(|view| view.config["mode"] == "observe") && advice.has_changes() {
        lines.push("A sidecar saves nothing until you remove its `mode: observe`.".to_owned());
    }
    let paths = || advice.shapes.iter().filter_map(|shape| shape.pattern.strip_prefix("POST "));
    let unused =
        advice.confirmed.read_only.iter().filter(|one| !paths().any(|path| matches(one, path)));
    lines.extend(unused.map(|one| format!("`--read-only '{one}'` matches no POST that was seen.")));
    let is_called = |one: &str| {
        advice.shapes.iter().any(|shape| Wildcard::matches_in_case(one, shape.service.as_bytes()))
    };
    let unused = advice.confirmed.until_changed.iter().filter(|one| !is_called(one));
    lines.extend(
        unused.map(|one| format!("`--until-changed '{one}'` matches no service that was called.")),
    );
    lines
}

pub fn tunnels(views: &[View]) -> Option<Suggestion> {
    let mut by_service: BTreeMap<&str, u64> = BTreeMap::new();
    for (service, tunnels) in views.iter().flat_map(|view| &view.tunnels) {
        *by_service.entry(service).or_default() += tunnels;
    }
    let line = |(service, tunnels): (&&str, &u64)| {
        let service = if service.is_empty() { "hosts that are not listed" } else { service };
        format!("{} to {service}", count(*tunnels))
    };
    let seen: Vec<_> = by_service.iter().map(line).take(MAX_LISTED).collect();
    let remedy = if views.iter().all(|view| view.config["outbound"]["connect"] == "inspect") {
        "They carry TLS or another protocol. Let the app speak plain HTTP, and give the service `tls`."
    } else {
        "If they carry plain HTTP or gRPC, set `outbound: { connect: inspect }`, let some traffic pass, and ask again."
    };
    let evidence = vec![format!("Tunnels opened: {}.", seen.join(", ")), remedy.to_owned()];
    (!seen.is_empty()).then(|| {
        Suggestion::remark(0, "The calls inside CONNECT were not seen".to_owned(), evidence)
    })
}

/// The busiest shapes that no suggestion is about.
pub fn remainder(advice: &Advice) -> Vec<String> {
    let is_mentioned = |shape: &Shape| {
        let what = format!("{} of {}", shape.pattern, shape.service);
        let is_in = |title: &str| {
            title
                .split_once(&what)
                .is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with([' ', ':']))
        };
        advice.effect(shape) != Effect::Write
            && advice.suggestions.iter().any(|one| is_in(&one.title))
    };
    let is_wanted = |shape: &&Shape| advice.only.as_ref().is_none_or(|only| *only == shape.service);
    let mut shapes: Vec<_> =
        advice.shapes.iter().filter(is_wanted).filter(|shape| !is_mentioned(shape)).collect();
    shapes.sort_by_key(|shape| std::cmp::Reverse(shape.counts.calls));
    let line = |shape: &&Shape| {
        let Shape { pattern, service, counts, .. } = shape;
        format!("   {} x {pattern} of {service}: {}", count(counts.calls), verdict(advice, shape))
    };
    let mut lines: Vec<_> = shapes.iter().take(MAX_LISTED).map(line).collect();
    if shapes.len() > MAX_LISTED {
        lines.push(format!("   and {} more", shapes.len() - MAX_LISTED));
    }
    if !lines.is_empty() {
        lines.splice(..0, [String::new(), "Also seen:".to_owned()]);
    } else if advice.calls == 0
        && advice.views.iter().all(|view| {
            view.tunnels.is_empty()
                && view.uncovered.is_empty()
                && view.present.is_none_or(|own| own.asked == 0)
        })
    {
        lines.push(
            "No call has passed. Send the app's calls through the sidecar's `outbound` port. Many clients skip their proxy for `localhost` and 127.0.0.1, so call each service by its name."
                .to_owned(),
        );
    }
    lines
}

fn verdict(advice: &Advice, shape: &Shape) -> &'static str {
    let (counts, effect) = (&shape.counts, advice.effect(shape));
    let is_most = |part: u64| part * 2 > counts.calls;
    let has = |key: &&str| !advice.policy(shape, key).is_null();
    match best_replay(counts).hits[3] {
        _ if effect == Effect::Write => "a write",
        _ if ["cache", "propagate", "batch"].iter().any(has) => "it has a policy",
        _ if effect == Effect::Unknown && is_most(counts.unshareable) => "it counts as a write",
        _ if is_most(counts.no_store) && is_most(counts.unshareable) => {
            "its answers say `no-store`, which only the service can change"
        }
        _ if is_most(counts.unshareable) => {
            "its answers are no plain success, set a cookie, are private or are over 1 MiB"
        }
        _ if is_most(counts.calls.saturating_sub(counts.answered)) => {
            "its calls fail, are streams, have a body over 64 KiB or ask for a fresh answer"
        }
        _ if counts.calls <= ENOUGH => "too few calls so far; let more traffic pass",
        _ if changes(&counts.lean) > 0 => "it repeats, but its answers change",
        _ if is_most(counts.split_rightly) => {
            "it repeats with other headers or cookies, and then gets another answer"
        }
        0 if counts.split + counts.split_rightly > 0 => {
            "it repeats only with other headers or cookies"
        }
        0 if effect == Effect::Unknown => "never the same call twice; it counts as a write",
        0 => "never the same call twice",
        _ => "too few of its calls repeat",
    }
}
