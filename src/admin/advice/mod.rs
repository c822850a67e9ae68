//! Turns what sidecars have seen into a config, with the evidence in comments.

mod allow;
mod batches;
mod caching;
mod confirmed;
mod descriptors;
mod graphql;
mod inbound;
mod invalidation;
mod lookups;
mod passing;
mod routes;
mod savings;
mod seen;
mod splits;
mod traces;
mod until_changed;
mod words;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

pub use self::confirmed::Confirmed;
pub use self::descriptors::Descriptors;
use self::words::count;
use crate::survey::view::{Shape, View};

/// Fewer cases than this prove nothing.
const ENOUGH: u64 = 20;
const MAX_NAMES: usize = 20;

pub struct Advice {
    views: Vec<View>,
    /// Of the sidecars that have made no call, which may still serve those of the others.
    idle_configs: Vec<Json>,
    confirmed: Confirmed,
    /// The one that saves most is first.
    suggestions: Vec<Suggestion>,
    /// The queries of one GraphQL endpoint are one shape.
    shapes: Vec<Shape>,
    /// By shape: the only queries that may be shared.
    operations: BTreeMap<usize, Vec<String>>,
    calls: u64,
    saved: u64,
    /// Set if it is about one service.
    only: Option<String>,
    /// The sidecars that it lacks, or has only a part of, each with the reason.
    gaps: Vec<String>,
}

#[derive(Default)]
struct Suggestion {
    saves: u64,
    title: String,
    evidence: Vec<String>,
    change: ConfigChange,
}

#[derive(Default)]
enum ConfigChange {
    /// It is for a person to act on.
    #[default]
    None,
    Route(RouteChange),
    Limits {
        view: usize,
        limits: Vec<Json>,
    },
    Allow {
        view: usize,
        entries: Vec<Json>,
    },
}

#[derive(Default)]
struct RouteChange {
    shape: usize,
    keys: Vec<(&'static str, Json)>,
    send_context: BTreeSet<String>,
    /// Beyond what the shape's other changes do.
    saves: u64,
}

impl Advice {
    pub fn new(views: Vec<View>, idle_configs: Vec<Json>, confirmed: Confirmed) -> Self {
        let moved = views
            .iter()
            .flat_map(|view| shapes_of(view).filter(|own| routes::has_moved(view, own)));
        let calls: u64 = views.iter().map(|view| view.forwarding.calls).sum();
        let mut advice = Self {
            calls: calls.saturating_sub(moved.map(|own| own.counts.calls).sum()),
            shapes: merged_shapes(&views),
            views,
            idle_configs,
            confirmed,
            operations: BTreeMap::new(),
            suggestions: Vec::new(),
            saved: 0,
            only: None,
            gaps: Vec::new(),
        };
        advice.join_queries();
        let traces = traces::findings(&advice);
        for at in 0..advice.shapes.len() {
            let suggestions = lookups::suggest(&advice, at, &traces);
            advice.suggestions.extend(suggestions);
        }
        advice.suggestions.extend(invalidation::suggest(&advice));
        advice.saved = advice.route_changes().map(|change| change.saves).sum();
        advice.suggestions.extend(seen::tunnels(&advice.views));
        advice.suggestions.extend(inbound::suggest(&advice.views));
        advice.suggestions.extend(allow::suggest(&advice.views));
        advice.suggestions.sort_by_key(|one| std::cmp::Reverse(one.saves));
        advice
    }

    pub fn lacking(self, gaps: Vec<String>) -> Self {
        Self { gaps, ..self }
    }

    /// Keeps only what is about calls to this service.
    pub fn about(mut self, service: &str) -> Self {
        let mention = format!(" of {service}");
        let is_about = |one: &Suggestion| match &one.change {
            ConfigChange::Route(change) => self.shapes[change.shape].service == service,
            ConfigChange::None => one
                .title
                .split(&mention)
                .skip(1)
                .any(|rest| rest.is_empty() || rest.starts_with([' ', ':', ',', '?'])),
            ConfigChange::Limits { .. } | ConfigChange::Allow { .. } => false,
        };
        self.suggestions =
            std::mem::take(&mut self.suggestions).into_iter().filter(is_about).collect();
        self.saved = self.route_changes().map(|change| change.saves).sum();
        self.only = Some(service.to_owned());
        self
    }

    /// `text` is the advice as a config or as policies.
    pub fn as_json(&self, text: &str) -> Json {
        let suggestion = |one: &Suggestion| {
            let is_in_text = !matches!(one.change, ConfigChange::None);
            serde_json::json!({ "title": one.title, "saves": one.saves, "evidence": one.evidence, "is_in_text": is_in_text })
        };
        let suggestions: Json = self.suggestions.iter().map(suggestion).collect();
        serde_json::json!({ "calls": self.calls, "savings": self.savings(), "suggestions": suggestions, "text": text })
    }

    fn route_changes(&self) -> impl Iterator<Item = &RouteChange> {
        self.suggestions.iter().filter_map(|one| match &one.change {
            ConfigChange::Route(change) => Some(change),
            ConfigChange::None | ConfigChange::Limits { .. } | ConfigChange::Allow { .. } => None,
        })
    }

    fn has_changes(&self) -> bool {
        self.suggestions.iter().any(|one| !matches!(one.change, ConfigChange::None))
    }

    fn seconds(&self) -> u64 {
        self.views.iter().map(|view| view.seconds).max().unwrap_or_default()
    }

    fn summary(&self) -> Vec<String> {
        let seconds = self.seconds();
        let names: BTreeSet<_> = self.views.iter().map(name_of).collect();
        let more =
            names.len().checked_sub(MAX_NAMES + 1).map(|more| format!("and {} more", more + 1));
        let names = names.into_iter().take(MAX_NAMES).chain(more.as_deref());
        let mut lines = vec![
            format!(
                "Advice from {} calls in {seconds}s, seen by: {}",
                count(self.calls),
                names.collect::<Vec<_>>().join(", ")
            ),
            self.savings().sentence(),
        ];
        lines.extend(seen::caveats(self));
        if self.suggestions.is_empty() {
            lines.push("Nothing to suggest yet.".to_owned());
        }
        for (one, rank) in self.suggestions.iter().zip(1..) {
            let saves = match one.saves {
                0 => String::new(),
                1 => " (1 call)".to_owned(),
                saves => format!(" ({} calls)", count(saves)),
            };
            lines.extend([String::new(), format!("{rank}. {}{saves}", one.title)]);
            lines.extend(one.evidence.iter().map(|line| format!("   {line}")));
        }
        lines.extend(seen::remainder(self));
        lines
    }
}

impl Suggestion {
    fn remark(saves: u64, title: String, evidence: Vec<String>) -> Self {
        Self { saves, title, evidence, change: ConfigChange::None }
    }
}

fn shapes_of(view: &View) -> impl Iterator<Item = &Shape> {
    view.shapes.iter().chain(&view.other_shapes)
}

fn merged_shapes(views: &[View]) -> Vec<Shape> {
    let mut shapes: Vec<Shape> = Vec::new();
    for shape in
        views.iter().flat_map(|view| shapes_of(view).filter(|own| !routes::has_moved(view, own)))
    {
        match shapes.iter_mut().find(|own| is_same_place(own, shape) && own.kind == shape.kind) {
            Some(own) => {
                own.counts += &shape.counts;
                own.is_guessed |= shape.is_guessed;
            }
            None => shapes.push(shape.clone()),
        }
    }
    shapes
}

fn is_same_place(one: &Shape, other: &Shape) -> bool {
    (&one.service, &one.pattern, &one.route) == (&other.service, &other.pattern, &other.route)
}

fn is_worth_it(saved: u64, calls: u64) -> bool {
    saved >= ENOUGH && saved * 10 >= calls
}

fn name_of(view: &View) -> &str {
    view.config["name"].as_str().unwrap_or("a sidecar with no name")
}
