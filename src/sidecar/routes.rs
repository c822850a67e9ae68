//! Which of the inbound routes a request is on.

use std::sync::Arc;

use crate::config::{Config, InboundRoute, Readings};
use crate::events::{Shaper, Streams};
use crate::http::Request;
use crate::telemetry::{Direction, Naming, RouteMeter};

pub struct Routes {
    listed: Vec<Route>,
    pub other: Route,
}

pub struct Route {
    pub naming: Naming,
    pub label: String,
    pub meter: Arc<RouteMeter>,
    pub shaper: Option<Shaper>,
}

impl Routes {
    pub fn new(config: &Config, streams: &Arc<Streams>, previous: Option<&Self>) -> Self {
        let service = config.name.as_deref().unwrap_or_default();
        let route = |own: &InboundRoute| {
            let label = own.label();
            let old = previous.and_then(|old| old.shaper_named(&label));
            Route {
                naming: Naming { name: own.name.clone(), patterns: own.patterns.to_vec() },
                meter: RouteMeter::of(Direction::Inbound, service, &label),
                shaper: own.events.as_ref().map(|events| Shaper::new(&label, events, streams, old)),
                label,
            }
        };
        Self {
            listed: config.inbound.routes.iter().map(route).collect(),
            other: route(&InboundRoute::default()),
        }
    }

    pub fn shapers(&self) -> impl Iterator<Item = &Shaper> {
        self.listed.iter().filter_map(|route| route.shaper.as_ref())
    }

    fn shaper_named(&self, label: &str) -> Option<&Shaper> {
        self.listed
            .iter()
            .filter(|route| route.label == label)
            .find_map(|route| route.shaper.as_ref())
    }

    pub fn of(&self, request: &Request) -> &Route {
        let path = Readings::of(request.method(), request.uri().path());
        let likely = self.listed.iter().find(|route| path.is_likely(&route.naming.patterns));
        let possible = || self.listed.iter().find(|route| path.may_be(&route.naming.patterns));
        likely.or_else(possible).unwrap_or(&self.other)
    }
}
