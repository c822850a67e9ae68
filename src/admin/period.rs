//! Keeps what has happened apart from what would have: the figures start again when a mode changes.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use tokio::time::Instant;

use super::figures::{Figures, RouteFigures};
use crate::config::{Config, Mode};

pub struct CountingPeriod {
    id: String,
    began: Instant,
    is_first: bool,
    /// What the metrics, which never start again, stood at then.
    baseline: Figures,
    name: Option<String>,
    /// Of the sidecar and each of its parts, by a hash of their names.
    modes: HashMap<u64, Mode>,
}

impl CountingPeriod {
    /// `last` goes on, unless the config has another name, or another mode for something.
    pub fn after(last: Option<Self>, config: &Config, counts: impl FnOnce() -> Figures) -> Self {
        let (modes, name) = (modes_of(config), config.name.clone());
        let goes_on = |last: &Self| {
            last.name == name
                && modes
                    .iter()
                    .all(|(part, mode)| last.modes.get(part).is_none_or(|old| old == mode))
        };
        let is_first = last.is_none();
        let baseline = match last {
            Some(last) if goes_on(&last) => return Self { modes, ..last },
            Some(_) => counts(),
            None => Figures::default(),
        };
        Self {
            id: format!("{:016x}", rand::random::<u64>()),
            began: Instant::now(),
            is_first,
            baseline,
            name,
            modes,
        }
    }

    pub fn has_restarted(&self) -> bool {
        !self.is_first
    }

    pub fn of(&mut self, counts: Figures) -> Figures {
        let routes = since(&counts.routes, &mut self.baseline.routes);
        let backends = since(&counts.backends, &mut self.baseline.backends);
        let rules = counts.rules.iter().map(|own| own.since(&self.baseline.rules)).collect();
        Figures {
            period: self.id.clone(),
            seconds: self.began.elapsed().as_secs_f64(),
            routes,
            backends,
            rules,
            ..counts
        }
    }
}

fn since(counts: &[RouteFigures], baseline: &mut Vec<RouteFigures>) -> Vec<RouteFigures> {
    let current: HashMap<_, _> = counts.iter().map(|own| (own.key(), own.requests)).collect();
    // A series that has gone, and come back, counts from zero.
    baseline.retain(|old| current.get(&old.key()).is_some_and(|own| *own >= old.requests));
    let before: HashMap<_, _> = baseline.iter().map(|old| (old.key(), old)).collect();
    counts.iter().map(|own| own.since(before.get(&own.key()).copied())).collect()
}

fn modes_of(config: &Config) -> HashMap<u64, Mode> {
    fn part(name: impl Hash, mode: Mode) -> (u64, Mode) {
        (BuildHasherDefault::<DefaultHasher>::default().hash_one(name), mode)
    }
    let own = |mode: Option<Mode>| mode.unwrap_or(config.mode);
    let routes = config.services.iter().flat_map(|(name, service)| {
        let listed = service.routes.as_ref().or(config.service_defaults.routes.as_ref());
        listed
            .into_iter()
            .flat_map(|all| all.iter())
            .map(move |route| part((name, route.label()), own(route.mode)))
    });
    let limits = config.inbound.limits.iter().map(|limit| part(&limit.name, own(limit.mode)));
    routes.chain(limits).chain([part((), config.mode)]).collect()
}
