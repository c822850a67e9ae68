//! Turns what sidecars have seen into a config, with the evidence in comments.

mod inbound;
mod lookups;
mod traces;
mod words;
mod write;

use std::collections::BTreeSet;

use serde_json::Value as Json;

use self::words::{count, share};
use crate::route::Pattern;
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
            match shapes.iter_mut().find(|own| {
                (&own.service, &own.pattern, &own.route)
                    == (&shape.service, &shape.pattern, &shape.route)
            }) {
                Some(own) => {
                    own.counts += &shape.counts;
                    own.is_guessed |= shape.is_guessed;
                }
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

    /// Why a route for this shape could reach further than its evidence does.
    fn obstacle(&self, shape: &Shape) -> Option<&'static str> {
        let patterns = self.route(shape)["match"].as_array();
        let is_covered = patterns.is_none_or(|all| {
            all.iter().filter_map(Json::as_str).any(|own| covers(own, &shape.pattern))
        });
        let listed =
            self.views.iter().filter_map(|view| view.config["services"].get(&shape.service));
        let mut routes = listed.map(|service| &service["routes"]);
        let has_defaults =
            self.section("service_defaults").as_object().is_some_and(|own| !own.is_empty());
        match routes.next() {
            _ if shape.is_guessed => {
                Some("its parameter stands for many words, which may be different endpoints")
            }
            _ if !is_covered => {
                Some("its calls were on a route that is narrower than this pattern")
            }
            Some(first) if routes.any(|other| other != first) => {
                Some("the sidecars have different routes for this service")
            }
            None if has_defaults => {
                Some("listing this host would bring it under `service_defaults`")
            }
            _ => None,
        }
    }

    fn section(&self, key: &str) -> &Json {
        self.views.iter().find_map(|view| view.config.get(key)).unwrap_or(&Json::Null)
    }
}

/// Whether `wide` matches every GET that `narrow` does.
fn covers(wide: &str, narrow: &str) -> bool {
    let both = wide.parse::<Pattern>().ok().zip(narrow.strip_prefix("GET "));
    both.is_some_and(|(wide, path)| wide.matches(&http::Method::GET, path))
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
