//! Names the headers and cookies that keep equal calls from sharing an answer.

use std::collections::BTreeMap;

use super::lookups::Lookups;
use super::words::{quoted, share};
use super::{Suggestion, is_worth_it};
use crate::http::splits::{COOKIE, is_credential};

pub fn across_requests(lookups: &Lookups<'_>) -> Option<Suggestion> {
    let counts = lookups.counts;
    let names = culprits(&counts.split_by, counts.split, counts.calls)?;
    let mut evidence = vec![format!(
        "{} of the calls would miss although another had just got the same answer, and {} got another answer.",
        share(counts.split, counts.calls),
        share(counts.split_rightly, counts.calls),
    )];
    evidence.extend(remedy(lookups, &names));
    if counts.split_rightly == 0 {
        evidence.extend([
            "They would hit with a wider `share`, but equal answers so far do not prove that they are public,".to_owned(),
            "and a hit skips the service's own authorisation. Only its owners can choose `user`, `customer` or `everyone`.".to_owned(),
        ]);
    }
    let title = format!("{} splits the cache key of {}", subject(&names), lookups.what);
    Some(Suggestion::remark(counts.split, title, evidence))
}

pub fn within_traces(lookups: &Lookups<'_>) -> Option<Suggestion> {
    let traced = lookups.traced;
    let names = culprits(&traced.split_by, traced.split, traced.calls)?;
    let mut evidence = vec![format!(
        "{} of the calls repeated a lookup made earlier in their trace, and got the same answer, but could not have shared it.",
        share(traced.split, traced.calls),
    )];
    evidence.extend(remedy(lookups, &names));
    let title = format!("{} splits the key of {} within a trace", subject(&names), lookups.what);
    Some(Suggestion::remark(lookups.of_all(traced.split), title, evidence))
}

/// Those that had a part in at least half of the splits.
fn culprits(by_name: &BTreeMap<String, u64>, splits: u64, calls: u64) -> Option<Vec<&str>> {
    let names = by_name.iter().filter(|(_, times)| **times * 2 >= splits);
    let names: Vec<_> = names.map(|(name, _)| name.as_str()).collect();
    (!names.is_empty() && is_worth_it(splits, calls)).then_some(names)
}

fn subject(names: &[&str]) -> String {
    let spelled = |name: &&str| match name.strip_prefix(COOKIE) {
        Some(cookie) => format!("The cookie `{cookie}`"),
        None => format!("`{name}`"),
    };
    names.iter().map(spelled).collect::<Vec<_>>().join(" with ").replace("with The", "with the")
}

fn remedy(lookups: &Lookups<'_>, names: &[&str]) -> Vec<String> {
    let (credentials, others): (Vec<&str>, Vec<_>) =
        names.iter().partition(|name| is_credential(name));
    let mut lines = Vec::new();
    if !credentials.is_empty() {
        lines.push(format!(
            "{} seems to say who is asking, so it has to stay.",
            quoted(credentials, " and ")
        ));
    }
    if !others.is_empty() {
        let cookies = others.iter().filter_map(|name| name.strip_prefix(COOKIE));
        let cookies = cookies.chain(lookups.counts.analytics.iter().map(String::as_str));
        let headers = others.iter().copied().filter(|name| !name.starts_with(COOKIE));
        let key = |key, names: Vec<&str>| {
            (!names.is_empty()).then(|| format!("{key}: {}", serde_json::json!(names)))
        };
        let headers = key("ignore_headers", lookups.ignored("ignore_headers", headers));
        let cookies = key("ignore_cookies", lookups.ignored("ignore_cookies", cookies));
        let keys: Vec<_> = headers.into_iter().chain(cookies).collect();
        let declared = match lookups.shape {
            _ if lookups.is_graphql() => {
                format!(" graphql: {},", lookups.advice.graphql_key(lookups.at))
            }
            shape if shape.is_post() => " read_only: true,".to_owned(),
            _ => String::new(),
        };
        lines.extend([
            "If it names no caller and never changes the answer, leave it out of the key. This route measures that:".to_owned(),
            format!(
                "  {{ match: \"{}\",{declared} {}, cache: {{ ttl: 10s }}, mode: observe }}",
                lookups.shape.pattern,
                keys.join(", ")
            ),
        ]);
    }
    lines
}
