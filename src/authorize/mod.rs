//! The stage that asks another server, such as a firewall or an auth service, whether a request may
//! reach the app. It speaks the HTTP form of Envoy's ext_authz.

mod check;
mod upload;
mod vouched;

use std::sync::Arc;

use http::{HeaderMap, HeaderName, StatusCode};
use tokio::time::Instant;
use tower::service_fn;

use self::check::CheckResult;
use self::upload::HeldUpload;
use self::vouched::VouchedHeaders;
use crate::config::{self, Mode, OnAuthorizeError};
use crate::http::{Outcome, Problem, Request, Route, Stage, StageVerdict, detour, fields};
use crate::route::PathReadings;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, Histogram, METRICS};

pub struct AuthorizePolicy {
    /// In the order in which they are asked.
    rules: Vec<Authorizer>,
    vouched: Arc<VouchedHeaders>,
}

pub struct Authorizer {
    config: config::Authorize,
    /// Says how its server is connected to.
    route: Arc<Route>,
    results: [Arc<Counter>; CheckResult::NAMES.len()],
    duration: Arc<Histogram>,
    refusals: Arc<Counter>,
}

/// `client` sends a request to its destination.
pub fn layer(next: impl Stage, client: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next, client))
}

fn serve(request: Request, next: impl Stage, client: impl Stage) -> impl Future<Output = Outcome> {
    match request.policy::<AuthorizePolicy>() {
        Some(policy) => detour(async move {
            let mut request = request;
            policy.judge(&mut request, client).await?;
            let mut response = next.send(request).await?;
            policy.vouched.keep_from_shared_caches(response.headers_mut());
            Ok(response)
        }),
        None => next.pass_on(request),
    }
}

pub fn explain(request: &Request) -> Option<StageVerdict> {
    let describe = |rule: &Authorizer| {
        let observed = if rule.config.is_observed() { " (only observed)" } else { "" };
        format!("`{}`{observed}", rule.config.name)
    };
    let asked = request.route().policy::<AuthorizePolicy>()?.matching(request);
    Some(StageVerdict::passes(match &asked.into_iter().map(describe).collect::<Vec<_>>()[..] {
        [] => "no rule applies".to_owned(),
        all => format!("it goes on only if {} lets it, which was not asked now", all.join(" and ")),
    }))
}

impl AuthorizePolicy {
    pub fn new(rules: Vec<Authorizer>, caller: &config::Caller) -> Self {
        let names = rules.iter().flat_map(Authorizer::vouched_names).cloned().collect();
        Self { rules, vouched: Arc::new(VouchedHeaders::new(names, caller)) }
    }

    fn matching(&self, request: &Request) -> Vec<&Authorizer> {
        let path = PathReadings::of(request.method(), request.uri().path());
        let applies = |own: &&Authorizer| path.is_within(&own.config.patterns, &own.config.except);
        self.rules.iter().filter(applies).collect()
    }

    async fn judge(&self, request: &mut Request, client: impl Stage) -> Result<(), Problem> {
        let asked = self.matching(request);
        self.vouched.forget_claimed_caller(request);
        self.vouched.remove_forgeries(request, |name| {
            asked.iter().flat_map(|own| own.vouched_names()).any(|own| own == name)
        });
        if asked.is_empty() {
            return Ok(());
        }
        let upload = HeldUpload::read(request, asked.iter().map(|own| &own.config)).await?;
        for rule in asked {
            let result = rule.check(request, &upload, client).await;
            rule.apply(result, request)?;
        }
        self.vouched.name_caller(request);
        request.hints_mut().arrived = None;
        Ok(())
    }
}

impl Authorizer {
    pub fn new(config: &config::Authorize, route: Route) -> Self {
        let (rule, mode) =
            (("rule", config.name.as_str()), config.is_observed().then_some(Mode::Observe));
        Self {
            route: Arc::new(route),
            results: CheckResult::NAMES
                .map(|result| METRICS.authorize_checks.series(&[rule, ("result", result)])),
            duration: METRICS.authorize_duration_seconds.of_seconds(&[rule]),
            refusals: METRICS.refusals("authorize", &config.name, mode),
            config: config.clone(),
        }
    }

    /// The headers that only its server may give the app. An observed rule changes no request.
    fn vouched_names(&self) -> impl Iterator<Item = &HeaderName> {
        self.config.headers.iter().filter(|_| !self.config.is_observed()).map(|name| &name.0)
    }

    fn apply(&self, result: CheckResult, request: &mut Request) -> Result<(), Problem> {
        self.results[result.index()].inc();
        let name = &self.config.name;
        let refusal = match result {
            CheckResult::Allowed(answer) => {
                self.vouch(&answer, request);
                return Ok(());
            }
            CheckResult::Denied(refusal) => refusal,
            CheckResult::TooLarge => {
                let max = self.config.body.unwrap_or(config::Size(0));
                let detail = format!(
                    "the rule `{name}` takes only a whole body of up to {max}; list a stream in its `except`"
                );
                Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, detail)
            }
            CheckResult::Failed(cause) => {
                self.log_failure(&cause);
                if self.config.on_error == OnAuthorizeError::Pass {
                    self.vouch(&HeaderMap::new(), request);
                    return Ok(());
                }
                Problem::unavailable(&format!("the rule `{name}` got no verdict: {cause}"))
            }
        };
        self.refusals.inc();
        if self.config.is_observed() { Ok(()) } else { Err(refusal.by("authorize", name)) }
    }

    fn vouch(&self, answer: &HeaderMap, request: &mut Request) {
        fields::remove_where(request.headers_mut(), |name| {
            self.vouched_names().any(|own| own == name)
        });
        for (name, line) in
            answer.iter().filter(|line| self.vouched_names().any(|own| own == line.0))
        {
            request.headers_mut().append(name, line.clone());
        }
    }

    fn log_failure(&self, cause: &str) {
        static THROTTLE: Throttle = Throttle::new();
        if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            let (rule, url) = (&self.config.name, &self.config.url);
            tracing::warn!(rule, %url, cause, left_out, "an authorization server gave no verdict");
        }
    }
}
