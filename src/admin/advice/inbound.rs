//! Suggestions about one sidecar's own app and callers.

use serde_json::{Value as Json, json};

use super::words::{count, share};
use super::{ConfigChange, Suggestion, name_of};
use crate::survey::view::{LOOP_PER_MINUTE, Loop, View};

const ENOUGH_REQUESTS: u64 = 100;
const ENOUGH_CALLS: u64 = 20;
/// A loop is this many times as busy as the usual caller on the usual path.
const STANDS_OUT: u64 = 10;

pub fn suggest(views: &[View]) -> Vec<Suggestion> {
    let mut all = Vec::new();
    for (at, view) in views.iter().enumerate() {
        // A limit counts for each pod, so the busiest replica speaks for all.
        let replicas =
            views.iter().enumerate().filter(|(_, other)| name_of(other) == name_of(view));
        if replicas
            .max_by_key(|(_, other)| other.traffic.peak)
            .is_some_and(|(busiest, _)| busiest == at)
        {
            all.extend(forwarding(view));
            all.extend(limits(at, view));
        }
        all.extend(loops(at, view));
    }
    all
}

fn forwarding(view: &View) -> Option<Suggestion> {
    let seen = view.forwarding;
    let is_lacking = seen.calls >= ENOUGH_CALLS
        && view.traffic.requests >= ENOUGH_CALLS
        && seen.with_state * 2 < seen.calls;
    is_lacking.then(|| Suggestion {
        title: format!("{} does not forward `tracestate`", name_of(view)),
        evidence: vec![
            format!(
                "Of its {} calls, {} had a `traceparent`, and {} the `tracestate` of a request that it was serving.",
                count(seen.calls),
                share(seen.with_trace, seen.calls),
                share(seen.with_state, seen.calls),
            ),
            "Context ends there, until the app copies both from each request to its calls, as OpenTelemetry does.".to_owned(),
        ],
        ..Suggestion::default()
    })
}

fn loops(at: usize, view: &View) -> Option<Suggestion> {
    let traffic = &view.traffic;
    let worst = traffic.loops.iter().max_by_key(|own| own.per_minute)?;
    let usual =
        traffic.named.saturating_sub(worst.requests) / traffic.pairs.saturating_sub(1).max(1);
    let loops: Vec<_> =
        traffic.loops.iter().filter(|own| own.per_minute >= STANDS_OUT * usual).collect();
    let others = if usual == 0 { String::new() } else { format!(", where {usual} is usual") };
    let line = |own: &&Loop| {
        format!(
            "{:?} asked for one {} {} times in a minute{others}.",
            own.who,
            own.path,
            count(own.per_minute)
        )
    };
    let (who, rate) =
        (if worst.is_user { "user" } else { "customer" }, (LOOP_PER_MINUTE / 2).max(5 * usual));
    let limit = json!({ "name": "loop", "per": [who, "path"], "rate": format!("{rate}/m"), "mode": "observe" });
    (!loops.is_empty() && !has_limit(view, &limit)).then(|| Suggestion {
        saves: loops
            .iter()
            .map(|own| own.requests - own.requests * rate.min(own.per_minute) / own.per_minute)
            .sum(),
        title: format!("A {who} of {} is looping on one path", name_of(view)),
        evidence: loops.iter().map(line).collect(),
        change: ConfigChange::Limits { view: at, limits: vec![limit] },
    })
}

fn limits(at: usize, view: &View) -> Option<Suggestion> {
    let traffic = &view.traffic;
    let (mut limits, mut evidence) = (Vec::new(), Vec::new());
    for (name, peak) in [
        ("user", traffic.peak_of_user),
        ("customer", traffic.peak_of_customer),
        ("total", traffic.peak),
    ] {
        let rate = format!("{}/s", rounded_up(2 * peak));
        // Only those who were measured are limited.
        let limit = match name {
            "total" => json!({ "name": name, "per": [], "rate": rate, "mode": "observe" }),
            _ => {
                json!({ "name": name, "per": [name], "rate": rate, "missing": "unlimited", "mode": "observe" })
            }
        };
        if peak > 0 && !has_limit(view, &limit) {
            evidence.push(format!("{name}: {rate}, since the busiest second had {}", count(peak)));
            limits.push(limit);
        }
    }
    (traffic.requests >= ENOUGH_REQUESTS && !limits.is_empty()).then(|| Suggestion {
        saves: 0,
        title: format!("Try limits on {}, in observe mode", name_of(view)),
        evidence,
        change: ConfigChange::Limits { view: at, limits },
    })
}

fn has_limit(view: &View, limit: &Json) -> bool {
    let mut own = view.config["inbound"]["limits"].as_array().into_iter().flatten();
    own.any(|own| own["name"] == limit["name"] || own["per"] == limit["per"])
}

/// To 10, 20, 50, 100 and so on.
fn rounded_up(number: u64) -> u64 {
    let steps = (1..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
    steps.clone().find(|step| *step >= number).or(steps.last()).unwrap_or_default()
}
