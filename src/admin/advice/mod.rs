//! Turns what sidecars have seen into a config, with the evidence in comments.

mod inbound;
mod lookups;
mod traces;
mod words;
mod write;

use std::collections::BTreeSet;

use serde_json::Value as Json;

use self::words::{count, share};
use crate::survey::view::{Shape, View};

pub struct Advice {
    views: Vec<View>,
    /// The one that saves most is first.
    suggestions: Vec<Suggestion>,
    shapes: Vec<Shape>,
    calls: u64,
    saved: u64,
}

#[derive(Default)]
struct Suggestion {
    saves: u64,
    title: String,
    evidence: Vec<String>,
    change: Change,
}

#[derive(Default)]
enum Change {
    /// It is for a person to act on.
    #[default]
    None,
    Route {
        shape: usize,
        key: &'static str,
        value: Json,
        send_context: BTreeSet<String>,
    },
    Limits {
        view: usize,
        limits: Vec<Json>,
    },
}

impl Advice {
    pub fn new(views: Vec<View>) -> Self {
        let mut shapes: Vec<Shape> = Vec::new();
        for shape in views.iter().flat_map(|view| &view.shapes) {
            match shapes
                .iter_mut()
                .find(|own| own.service == shape.service && own.pattern == shape.pattern)
            {
                Some(own) => own.counts += &shape.counts,
                None => shapes.push(shape.clone()),
            }
        }
        let mut advice = Self {
            calls: views.iter().map(|view| view.forwarding.calls).sum(),
            views,
            shapes,
            suggestions: Vec::new(),
            saved: 0,
        };
        let repeats = traces::repeats(&advice.views);
        for at in 0..advice.shapes.len() {
            let (suggestions, saved) = lookups::suggest(&advice, at, &repeats);
            advice.suggestions.extend(suggestions);
            advice.saved += saved;
        }
        advice.suggestions.extend(inbound::suggest(&advice.views));
        advice.suggestions.sort_by_key(|one| std::cmp::Reverse(one.saves));
        advice
    }

    fn seconds(&self) -> u64 {
        self.views.iter().map(|view| view.seconds).max().unwrap_or_default()
    }

    fn summary(&self) -> Vec<String> {
        let seconds = self.seconds();
        let names: BTreeSet<_> = self.views.iter().map(name_of).collect();
        let mut lines = vec![
            format!(
                "Advice from {} calls in {seconds}s, seen by: {}",
                count(self.calls),
                Vec::from_iter(names).join(", ")
            ),
            format!("Predicted saving: {} of the calls.", share(self.saved, self.calls)),
        ];
        if self.suggestions.is_empty() {
            lines.push("Nothing to suggest yet.".to_owned());
        }
        for (one, rank) in self.suggestions.iter().zip(1..) {
            let saves = if one.saves == 0 {
                String::new()
            } else {
                format!(" ({} calls)", count(one.saves))
            };
            lines.extend([String::new(), format!("{rank}. {}{saves}", one.title)]);
            lines.extend(one.evidence.iter().map(|line| format!("   {line}")));
        }
        lines
    }

    /// A service as the first sidecar that lists it has it.
    fn service(&self, name: &str) -> &Json {
        let mut listed = self.views.iter().map(|view| &view.config["services"][name]);
        listed.find(|own| own.is_object()).unwrap_or(&Json::Null)
    }

    /// The route in the config that a shape's calls were on.
    fn route(&self, shape: &Shape) -> &Json {
        let own = self.service(&shape.service).get("routes");
        let routes =
            own.or_else(|| self.section("service_defaults").get("routes")).and_then(Json::as_array);
        routes
            .into_iter()
            .flatten()
            .find(|route| label(route) == shape.route)
            .unwrap_or(&Json::Null)
    }

    fn section(&self, key: &str) -> &Json {
        self.views.iter().find_map(|view| view.config.get(key)).unwrap_or(&Json::Null)
    }
}

fn label(route: &Json) -> &str {
    [&route["name"], &route["match"][0], &route["match"]]
        .into_iter()
        .find_map(Json::as_str)
        .unwrap_or_default()
}

fn name_of(view: &View) -> &str {
    view.config["name"].as_str().unwrap_or("a sidecar with no name")
}
