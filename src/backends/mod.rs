//! The stage that chooses which of a service's backends a call goes to.
//!
//! It comes before every stage that makes a key, and the backend is part of the key.

mod draw;
mod filters;
mod matching;

use std::sync::Arc;

use http::{HeaderValue, StatusCode};
use tower::service_fn;

use crate::config::{RoutingRule, Sticky, WeightedBackend};
use crate::http::backend_vary::{
    BY_CHANCE, BY_CUSTOMER, BY_USER, BackendVary, HeaderDigests, NEARSIDE_VARY,
};
use crate::http::grpc::Code;
use crate::http::{
    BackendTarget, Destination, Outcome, Problem, ProxyError, Request, Stage, StageVerdict, detour,
};
use crate::telemetry::backend::BackendMeter;

/// One service's rules.
pub struct BackendPolicy {
    /// The same for all ports of a Kubernetes Service, so that a customer has one version on all.
    service: String,
    rules: Vec<BackendRule>,
    sticky: Sticky,
    /// For a call that no rule matches.
    unmatched_vary: Option<HeaderValue>,
}

struct BackendRule {
    config: RoutingRule,
    /// Those with a weight.
    shares: Vec<BackendShare>,
    /// The `nearside-vary` of a call that draws its backend, and of one that sticks to it.
    vary: [Option<HeaderValue>; 2],
}

struct BackendShare {
    config: WeightedBackend,
    /// Absent if the route names a backend that cannot be used.
    target: Option<Arc<BackendTarget>>,
    seed: u64,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match policy_for(&request) {
        Some(policy) => detour(Arc::clone(policy).send(request, next)),
        None => next.pass_on(request),
    }
}

/// A call to one pod's address goes to that pod.
fn policy_for(request: &Request) -> Option<&Arc<BackendPolicy>> {
    let policy = request.route().policy::<BackendPolicy>()?;
    matches!(request.destination(), Destination::Endpoints).then_some(policy)
}

pub fn explain(request: &Request) -> Option<StageVerdict> {
    let policy = policy_for(request)?;
    let Some(rule) = policy.rule_for(request) else {
        return Some(StageVerdict::refuses(&unmatched()));
    };
    let source = &rule.config.source;
    if let Some(redirect) = &rule.config.redirect {
        return Some(StageVerdict::answers("redirect", format!("{} by {source}", redirect.status)));
    }
    let key = policy.sticky_key(request);
    let Some(chosen) = rule.choose(key, request).and_then(|own| own.target.as_ref()) else {
        return Some(StageVerdict::refuses(&unusable()));
    };
    let total: f64 = rule.shares.iter().map(|own| f64::from(own.config.weight)).sum();
    let share = |own: &BackendShare| {
        let name = own.config.name.as_deref().unwrap_or("(invalid)");
        format!("{name} {:.1}%", 100.0 * f64::from(own.config.weight) / total).replace(".0%", "%")
    };
    let (name, shares) =
        (&chosen.name, rule.shares.iter().map(share).collect::<Vec<_>>().join(", "));
    Some(StageVerdict::passes(match key {
        _ if rule.shares.len() == 1 => format!("`{name}`, by {source}"),
        Some(_) => format!("`{name}`, which this caller sticks to, by {source}: {shares}"),
        None => format!("drawn for each call, by {source}: {shares}; what follows is for `{name}`"),
    }))
}

impl BackendPolicy {
    pub fn new(
        service: &str,
        rules: Vec<RoutingRule>,
        sticky: Sticky,
        target: impl Fn(&RoutingRule, &WeightedBackend) -> Option<BackendTarget>,
    ) -> Self {
        // A call reaches a rule by not matching those before it, so their headers count too.
        let mut headers = BackendVary::default();
        let rule = |config: RoutingRule| {
            headers.extend(config.matches.headers.iter().map(|(name, _)| name.0.as_str()));
            let mut shares = Vec::<BackendShare>::new();
            for own in config.backends.iter().filter(|own| own.weight > 0) {
                let target = target(&config, own).map(Arc::new);
                let mut seed = target.as_ref().map_or(0, |own| own.seed);
                // A rule may name one Service twice, and each must draw its own share.
                while shares.iter().any(|other| other.seed == seed) {
                    seed = seed.wrapping_add(1);
                }
                shares.push(BackendShare { config: own.clone(), target, seed });
            }
            let by_caller = if sticky == Sticky::User { BY_USER } else { BY_CUSTOMER };
            let vary = [BY_CHANCE, by_caller].map(|by| {
                let mut all = headers.clone();
                all.extend((shares.len() > 1).then_some(by));
                all.to_header()
            });
            BackendRule { config, shares, vary }
        };
        let rules = rules.into_iter().map(rule).collect();
        let unmatched_vary = headers.to_header();
        if unmatched_vary.is_some() {
            HeaderDigests::start_taking();
        }
        Self { service: service.to_owned(), rules, sticky, unmatched_vary }
    }

    /// Whether two calls to one path can go to different backends.
    pub fn is_split(&self) -> bool {
        self.rules.iter().any(|rule| rule.vary[0].is_some())
    }

    /// A tunnel has no headers and no caller, so only the weights of the last rule apply.
    pub fn draw_for_tunnel(&self) -> Option<Destination> {
        let share = draw::winner(&self.rules.last()?.shares, rand::random())?;
        share.target.clone().map(Destination::Backend)
    }

    async fn send(self: Arc<Self>, request: Request, next: impl Stage) -> Outcome {
        let Some(rule) = self.rule_for(&request) else {
            return marked(Err(unmatched()), self.unmatched_vary.as_ref());
        };
        let key = self.sticky_key(&request);
        let mut outcome = match &rule.config.redirect {
            Some(redirect) => filters::redirect(redirect, &rule.config.matches, &request),
            None => match rule.choose(key, &request) {
                Some(share) => share.send(request, next).await,
                None => Err(unusable()),
            },
        };
        filters::edit_response(&rule.config.response_edits, &mut outcome);
        marked(outcome, rule.vary[usize::from(key.is_some())].as_ref())
    }

    fn rule_for(&self, request: &Request) -> Option<&BackendRule> {
        self.rules.iter().find(|rule| matching::fits(&rule.config.matches, request))
    }

    /// `None` for a call that does not name whom `sticky` asks for.
    fn sticky_key(&self, request: &Request) -> Option<u64> {
        let caller = request.caller();
        let customer = caller.customer.as_ref().map(HeaderValue::as_bytes);
        let [customer, user] = match self.sticky {
            Sticky::None => return None,
            Sticky::Customer => [customer?, b""],
            Sticky::User => [customer.unwrap_or_default(), caller.user.as_ref()?.as_bytes()],
        };
        Some(crate::http::stable_hash(&[self.service.as_bytes(), customer, user]))
    }
}

impl BackendRule {
    fn choose(&self, sticky_key: Option<u64>, request: &Request) -> Option<&BackendShare> {
        // A login that is bound to the connection is known to one backend only.
        let of_connection = request.downstream().filter(|_| request.hints().is_connection_bound);
        match (&self.shares[..], sticky_key.or(of_connection.map(|own| own.id))) {
            ([only], _) => Some(only),
            (all, Some(key)) => draw::winner(all, key),
            (all, None) if request.hints().is_imagined => {
                all.iter().rev().max_by_key(|own| (own.target.is_some(), own.config.weight))
            }
            (all, None) => draw::winner(all, rand::random()),
        }
    }
}

impl BackendShare {
    async fn send(&self, mut request: Request, next: impl Stage) -> Outcome {
        let target = self.target.as_ref().ok_or_else(unusable)?;
        if !request.hints().is_imagined {
            target.policies.get::<BackendMeter>().inspect(|own| own.count_asked());
        }
        request.write_notes(|notes| notes.backend = Some(Arc::clone(&target.name)));
        request.set_destination(Destination::Backend(Arc::clone(target)));
        filters::edit(&self.config.request_edits, request.headers_mut());
        let mut outcome = next.send(request).await;
        filters::edit_response(&self.config.response_edits, &mut outcome);
        outcome
    }
}

/// A failure is marked too, since the app may build an answer on it.
fn marked(outcome: Outcome, vary: Option<&HeaderValue>) -> Outcome {
    let Some(vary) = vary else { return outcome };
    let mut response = outcome.map_err(|problem| {
        problem.with(&[(NEARSIDE_VARY.as_str(), vary.to_str().unwrap_or(BY_CHANCE))])
    })?;
    response.headers_mut().append(NEARSIDE_VARY, vary.clone());
    Ok(response)
}

fn unmatched() -> Problem {
    Problem::refusal(StatusCode::NOT_FOUND, "no rule of the service's routes matches this call")
        .with_grpc_code(Code::Unimplemented)
}

fn unusable() -> Problem {
    let detail = "the route has no usable backend for this call; its status says why";
    Problem::new(ProxyError::Configuration, detail).with_grpc_code(Code::Unavailable)
}
