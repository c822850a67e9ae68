//! What `mode` leaves of a config.

use super::{Caller, Config, Context, Deny, KeySource, List, Mode, Secret, Unlisted};

impl Config {
    /// With every `mode` filled in, and without what is not to run.
    pub fn in_effect(&self) -> Self {
        let mut config = self.clone();
        let settle = |own: &mut Option<Mode>| {
            *own.insert(own.filter(|_| self.mode != Mode::Bypass).unwrap_or(self.mode))
        };
        let inbound = &mut config.inbound;
        for (rule, place) in inbound.deny.0.iter_mut().zip(1..) {
            rule.name.get_or_insert_with(|| u32::to_string(&place));
        }
        inbound.deny.0.retain_mut(|rule| settle(&mut rule.mode) != Mode::Bypass);
        inbound.limits.0.retain_mut(|limit| settle(&mut limit.mode) != Mode::Bypass);
        for route in &mut inbound.routes.0 {
            route.events = route.events.take().filter(|_| settle(&mut route.mode) == Mode::Enforce);
        }
        for service in config.services.values_mut().chain([&mut config.service_defaults]) {
            let is_settled = self.mode == Mode::Enforce
                && service.routes().iter().all(|route| route.mode != Some(Mode::Bypass));
            for route in if is_settled { &mut [] } else { service.routes_mut() } {
                if settle(&mut route.mode) == Mode::Bypass {
                    (route.cache, route.propagate, route.batch) = (None, None, None);
                }
            }
            if self.mode == Mode::Bypass {
                service.send_context = None;
            }
        }
        match self.mode {
            Mode::Enforce => return config,
            // Scopes show whether the app forwards `tracestate`. Nothing is sealed with this key.
            Mode::Observe => drop(config.context.get_or_insert_with(|| Context {
                keys: List(vec![KeySource {
                    file: None,
                    env: None,
                    secret: Secret::new(&rand::random::<[u8; 32]>()),
                }]),
                headers: List::default(),
                deadline: None,
                max_header: super::Size(1 << 10),
            })),
            Mode::Bypass => config.context = None,
        }
        config.inbound.shed = None;
        config.inbound.patience = config.inbound.patience.for_head_only();
        config.outbound.iter_mut().for_each(|outbound| outbound.unlisted = Unlisted::Pass);
        config
    }

    pub fn has_rules_for_http(&self) -> bool {
        let inbound = &self.inbound;
        self.caller != Caller::default()
            || !inbound.limits.is_empty()
            || !inbound.authorize.is_empty()
            || !inbound.deny.iter().all(Deny::is_about_peers)
    }

    /// For a config that is `in_effect`.
    pub fn observes_calls(&self) -> bool {
        let services = self.services.values().chain([&self.service_defaults]);
        let mut routes = services.flat_map(super::Service::routes);
        self.mode == Mode::Observe || routes.any(|route| route.mode == Some(Mode::Observe))
    }
}
