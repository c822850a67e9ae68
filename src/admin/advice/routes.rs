//! What the sidecars' configs say of a shape's calls.

use serde_json::Value as Json;

use super::Advice;
use crate::route::Pattern;
use crate::survey::view::{Shape, View};

impl Advice {
    /// A service as the first sidecar that lists it has it.
    pub(super) fn service(&self, name: &str) -> &Json {
        let mut listed = self.views.iter().map(|view| &view.config["services"][name]);
        listed.find(|own| own.is_object()).unwrap_or(&Json::Null)
    }

    /// Its own, or else those of `service_defaults`.
    pub(super) fn routes_of<'a>(&'a self, service: &'a Json) -> &'a [Json] {
        let routes = service.get("routes").or(self.section("service_defaults").get("routes"));
        routes.and_then(Json::as_array).map_or(&[], Vec::as_slice)
    }

    /// The route in the config that a shape's calls were on.
    pub(super) fn route(&self, shape: &Shape) -> &Json {
        let mut routes = self.routes_of(self.service(&shape.service)).iter();
        routes.find(|route| label(route) == shape.route).unwrap_or(&Json::Null)
    }

    /// A route's `cache`, `propagate` or `batch`, if that applies to the shape's calls.
    pub(super) fn policy(&self, shape: &Shape, key: &str) -> &Json {
        let route = self.route(shape);
        if shape.is_post() && !shares_posts(route) { &Json::Null } else { &route[key] }
    }

    /// Why a route for this shape could reach further than its evidence does.
    pub(super) fn obstacle(&self, shape: &Shape) -> Option<&'static str> {
        let route = self.route(shape);
        let is_covered = route["match"].as_array().is_none_or(|all| {
            all.iter().filter_map(Json::as_str).any(|own| covers(own, &shape.pattern))
        });
        let is_wide = route["share"].as_str().is_some_and(|share| share != "exact");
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
            _ if shape.is_post() && is_wide && !is_for_posts(route) => {
                Some("its route's `share` was not chosen for POSTs; give them a route of their own")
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

    pub(super) fn section(&self, key: &str) -> &Json {
        self.views.iter().find_map(|view| view.config.get(key)).unwrap_or(&Json::Null)
    }
}

/// Whether a reload has put all of a shape's calls on another route, which leaves its counts behind.
pub fn has_moved(view: &View, shape: &Shape) -> bool {
    let own = view.config["services"][&shape.service]["routes"].as_array().into_iter().flatten();
    let patterns = own
        .take_while(|route| label(route) != shape.route)
        .filter_map(|route| route["match"].as_array());
    patterns.flatten().filter_map(Json::as_str).any(|own| covers(own, &shape.pattern))
}

/// Whether `wide` matches every call that `narrow` does, which has a method.
pub fn covers(wide: &str, narrow: &str) -> bool {
    let narrow =
        narrow.split_once(' ').and_then(|(method, path)| Some((method.parse().ok()?, path)));
    let both = wide.parse::<Pattern>().ok().zip(narrow);
    both.is_some_and(|(wide, (method, path))| wide.matches(&method, path))
}

pub fn is_only_for(route: &Json, pattern: &str) -> bool {
    let own = match route["match"].as_array().map(Vec::as_slice) {
        Some([only]) => only.as_str(),
        _ => route["match"].as_str(),
    };
    own.is_some_and(|own| covers(own, pattern) && covers(pattern, own) && !own.ends_with("**"))
}

pub fn label(route: &Json) -> &str {
    [&route["name"], &route["match"][0], &route["match"]]
        .into_iter()
        .find_map(Json::as_str)
        .unwrap_or_default()
}

pub fn shares_posts(route: &Json) -> bool {
    route["graphql"].is_object() || (route["read_only"] == true && only_posts(route))
}

fn is_for_posts(route: &Json) -> bool {
    route["graphql"].is_object() || only_posts(route)
}

fn only_posts(route: &Json) -> bool {
    let is_post = |pattern: &Json| pattern.as_str().is_some_and(|text| text.starts_with("POST "));
    route["match"].as_array().map_or(is_post(&route["match"]), |all| all.iter().all(is_post))
}
