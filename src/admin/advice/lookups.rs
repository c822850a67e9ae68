//! Suggestions for the calls of one shape.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::traces::{Repeated, TraceRepeats};
use super::words::{count, share};
use super::{Advice, Change, Suggestion};
use crate::config::{HumanDuration, may_be_secret};
use crate::route::Address;
use crate::survey::view::{Counts, Shape, TTL_SECONDS};

/// Fewer cases than this prove nothing.
const ENOUGH: u64 = 20;
/// Nothing is suggested that was wrong more than once in this many times.
const ONE_WRONG_IN: u64 = 1000;

/// Also gives the calls that they save together, if the config is taken as it is.
pub fn suggest(advice: &Advice, at: usize, repeats: &TraceRepeats) -> (Vec<Suggestion>, u64) {
    let shape = &advice.shapes[at];
    let (route, counts) = (advice.route(shape), &shape.counts);
    let what = format!("{} of {}", shape.pattern, shape.service);
    let (mut all, mut saved) = (Vec::new(), 0);
    if !matches!(Address::from_host(&shape.service, 80), Some(Address::Name(..) | Address::Ip(_))) {
        return (all, saved);
    }

    let ttl = best_ttl(counts).filter(|_| route["cache"].is_null());
    if let Some(ttl) = ttl {
        saved += counts.hits[ttl];
        all.push(Suggestion {
            saves: counts.hits[ttl],
            title: format!("Cache {what} for {}", span(ttl)),
            evidence: ttl_table(counts, advice.seconds()),
            change: Change::Route {
                shape: at,
                key: "cache",
                value: json!({ "ttl": span(ttl) }),
                send_context: BTreeSet::new(),
            },
        });
    } else if let at = tried_ttl(route)
        && is_worth_it(counts.hits[at], counts.calls)
        && !is_sound(counts, at)
    {
        let title =
            format!("Do not cache {what} for {}: it repeats, but its answers change", span(at));
        all.push(Suggestion {
            title,
            evidence: ttl_table(counts, advice.seconds()),
            ..Suggestion::default()
        });
    }

    let repeated = repeats.get(&(shape.service.clone(), shape.pattern.clone()));
    let holds = |own: &&Repeated| {
        is_worth_it(own.repeats, own.calls) && own.wrong * ONE_WRONG_IN <= own.repeats
    };
    if let Some(repeated) = repeated.filter(holds).filter(|_| route["propagate"].is_null()) {
        let of_all = |part: u64| part * counts.calls / repeated.calls;
        let more = of_all(ttl.map_or(repeated.repeats, |ttl| repeated.beyond_cache[ttl]));
        let mut suggestion = propagate(&what, repeated, of_all(repeated.repeats));
        suggestion
            .evidence
            .extend(ttl.map(|_| format!("Beside the cache it saves {} more.", count(more))));
        if advice.section("context").is_null() {
            suggestion.evidence.extend([
                "Not in the config below, since it needs a key that all sidecars share. Make one with".to_owned(),
                "`openssl rand -hex 32 > mesh.key`, add `context: { keys: [{ file: mesh.key }] }`, and ask again.".to_owned(),
            ]);
        } else {
            saved += more;
            let (value, send_context) = (json!({ "ttl": "10s" }), repeated.send_context.clone());
            suggestion.change = Change::Route { shape: at, key: "propagate", value, send_context };
        }
        all.push(suggestion);
    }
    if let Some(why) = advice.obstacle(shape) {
        saved = 0;
        for one in all.iter_mut().filter(|one| !matches!(one.change, Change::None)) {
            one.change = Change::None;
            one.evidence.push(format!("Not in the config below, since {why}."));
        }
    }
    all.extend(split(&what, counts));
    all.extend(bursts(&what, shape).filter(|_| route["batch"].is_null()));
    (all, saved)
}

fn is_worth_it(saved: u64, calls: u64) -> bool {
    saved >= ENOUGH && saved * 10 >= calls
}

fn is_sound(counts: &Counts, at: usize) -> bool {
    counts.wrong[at] * ONE_WRONG_IN <= counts.hits[at]
}

/// The nearest below the one that the route has, if it has one.
fn tried_ttl(route: &serde_json::Value) -> usize {
    let own = route["cache"]["ttl"]
        .as_str()
        .and_then(|text| text.parse::<HumanDuration>().ok())
        .unwrap_or_default();
    TTL_SECONDS.iter().rposition(|seconds| *seconds <= own.0.as_secs()).unwrap_or_default()
}

/// The shortest that gets nearly all that can be had.
fn best_ttl(counts: &Counts) -> Option<usize> {
    let sound = || (0..TTL_SECONDS.len()).take_while(|&at| is_sound(counts, at));
    let most =
        sound().map(|at| counts.hits[at]).max().filter(|&most| is_worth_it(most, counts.calls))?;
    sound().find(|&at| counts.hits[at] * 100 >= most * 98)
}

fn span(at: usize) -> String {
    HumanDuration(Duration::from_secs(TTL_SECONDS[at])).to_string()
}

fn ttl_table(counts: &Counts, watched: u64) -> Vec<String> {
    let row = |at: usize| {
        let doubt = if TTL_SECONDS[at] > watched { " (so far)" } else { "" };
        let (hits, wrong) =
            (share(counts.hits[at], counts.calls), share(counts.wrong[at], counts.hits[at]));
        format!(
            "ttl {:>3}: {hits:>6} of {} calls would hit, and {wrong} of the hits be out of date{doubt}",
            span(at),
            count(counts.calls)
        )
    };
    (0..TTL_SECONDS.len()).map(row).collect()
}

fn propagate(what: &str, repeated: &Repeated, saves: u64) -> Suggestion {
    let mut evidence = vec![format!(
        "{} of the last {} calls repeated a lookup made earlier in their trace, and {} of those got another answer.",
        share(repeated.repeats, repeated.calls),
        count(repeated.calls),
        share(repeated.wrong, repeated.repeats),
    )];
    if !repeated.send_context.is_empty() {
        evidence.push(format!(
            "It needs `send_context` on: {}",
            repeated.send_context.iter().cloned().collect::<Vec<_>>().join(", ")
        ));
    }
    Suggestion {
        saves,
        title: format!("Pass {what} on with the request"),
        evidence,
        change: Change::None,
    }
}

fn split(what: &str, counts: &Counts) -> Option<Suggestion> {
    let culprits = counts.split_by.iter().filter(|(_, times)| **times * 2 >= counts.split);
    let culprits: Vec<_> = culprits.map(|(name, _)| format!("`{name}`")).collect();
    if culprits.is_empty() || !is_worth_it(counts.split, counts.calls) {
        return None;
    }
    let mut evidence = vec![format!(
        "{} of the calls would miss although another had just got the same answer. {} more got a different one.",
        share(counts.split, counts.calls),
        count(counts.split_rightly),
    )];
    let is_credential = culprits.iter().any(|name| may_be_secret(name));
    evidence.push(
        if is_credential {
            "It looks like a credential, so it has to stay."
        } else {
            "If it names no caller, the app can leave it out, and they become hits."
        }
        .to_owned(),
    );
    if counts.split_rightly == 0 {
        evidence.extend([
            "They would hit with a wider `share`, but equal answers so far do not prove that they are public,".to_owned(),
            "and a hit skips the service's own authorisation. Only its owners can choose `user`, `customer` or `everyone`.".to_owned(),
        ]);
    }
    let title = format!("{} splits the cache key of {what}", culprits.join(" with "));
    Some(Suggestion { saves: counts.split, title, evidence, change: Change::None })
}

fn bursts(what: &str, Shape { pattern, counts, .. }: &Shape) -> Option<Suggestion> {
    let collection =
        pattern.strip_suffix("/{id}").filter(|_| is_worth_it(counts.siblings, counts.calls))?;
    let evidence = vec![
        format!(
            "{} of the calls came in {} bursts, of {} lookups on average.",
            share(counts.siblings + counts.bursts, counts.calls),
            count(counts.bursts),
            1 + counts.siblings / counts.bursts.max(1),
        ),
        format!(
            "If the service has a bulk endpoint, add something like `batch: {{ request: \"{collection}?ids={{ids}}\" }}`."
        ),
    ];
    Some(Suggestion {
        saves: counts.siblings,
        title: format!("Batch {what}"),
        evidence,
        change: Change::None,
    })
}
