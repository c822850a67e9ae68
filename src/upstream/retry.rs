//! The stage that tries an idempotent call again, within its deadline and the service's budget.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use http::header::{EXPECT, RETRY_AFTER, UPGRADE};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::service_fn;

use super::backend::Backend;
use super::replay::ReplayableRequest;
use super::timeout;
use crate::config;
use crate::http::{
    Outcome, ProxyError, Request, RequestClass, ResponseClass, Stage, StageVerdict, detour,
    timeouts,
};
use crate::telemetry::{Counter, METRICS};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// In hundredths of a retry. The reserve is for a service that is seldom called.
const RESERVE: i32 = 1000;
const COST: i32 = 100;
/// The extra cost of a retry that also fails, so that an outage soon makes up for the reserve.
const PENALTY: i32 = 50;

/// One service's retries.
pub struct RetryPolicy {
    pub config: config::Retry,
    pub budget: Arc<RetryBudget>,
}

/// Each call to a service earns a share of a retry.
///
/// tower's `TpsBudget` has a reserve for each second, and no way to charge a failed retry more. With
/// it an outage of a seldom-called service would add more than `budget`.
pub struct RetryBudget {
    balance: Mutex<i32>,
    sent: Arc<Counter>,
    withheld: Arc<Counter>,
}

impl RetryBudget {
    pub fn new(service: &str) -> Self {
        let count =
            |result| METRICS.upstream_retries.series(&[("service", service), ("result", result)]);
        Self { balance: RESERVE.into(), sent: count("sent"), withheld: count("over_budget") }
    }

    fn change(&self, by: i32) {
        let mut balance = self.balance.lock();
        *balance = (*balance + by).min(RESERVE);
    }

    fn spend(&self) -> bool {
        let mut balance = self.balance.lock();
        let can_pay = *balance >= COST;
        *balance -= if can_pay { COST } else { 0 };
        if can_pay { &self.sent } else { &self.withheld }.inc();
        can_pay
    }
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

pub fn explain(request: &Request) -> Option<StageVerdict> {
    let attempts = request.route().policy::<RetryPolicy>()?.config.attempts;
    Some(StageVerdict::passes(format!(
        "if it is idempotent and fails, up to {attempts} more tries"
    )))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.policy::<RetryPolicy>() {
        Some(policy) => detour(policy.send(request, next)),
        None => next.pass_on(request),
    }
}

impl RetryPolicy {
    async fn send(self: Arc<Self>, mut request: Request, next: impl Stage) -> Outcome {
        self.budget.change(self.config.budget.0.into());
        if !may_repeat(&request) {
            return next.send(request).await;
        }
        let (hints, backend) = (request.hints(), Backend::of(&request));
        let stated = timeouts::time_left(request.headers()).filter(|_| request.is_grpc());
        let ends = [hints.times_out_at, hints.deadline, stated.map(|left| request.now() + left)];
        let give_up_at = ends.into_iter().flatten().min();
        let has_choice = backend.endpoints().is_some_and(|all| all.count() > 1);
        // Made before the first copy, so that all tries share it.
        request.tried_endpoints();
        let mut pauses = backoff().with_max_times(self.config.attempts as usize).build();
        let mut is_retry = false;
        loop {
            let (replay, began) = (ReplayableRequest::of(&mut request), request.now());
            let outcome = match self.config.timeout.and_then(|own| own.0) {
                Some(limit) => timeout::within(limit, request, next).await,
                None => next.send(request).await,
            };
            if !is_worth_retrying(&outcome, has_choice) {
                return outcome;
            }
            self.budget.change(if is_retry { -PENALTY } else { 0 });
            // Full jitter, from nothing up to the pause. backon's own jitter only adds to it.
            let pause = pauses.next().map(|most| most.mul_f64(rand::random())).filter(|pause| {
                self.config.budget.0 > 0
                    && give_up_at.is_none_or(|end| Instant::now() + *pause < end)
                    && replay.is_whole()
                    && self.budget.spend()
            });
            let Some(pause) = pause else { return outcome };
            let Some(mut again) = replay.into_request() else { return outcome };
            drop(outcome);
            sleep(pause).await;
            timeouts::deduct(again.headers_mut(), began.elapsed());
            again.hints_mut().arrived = None;
            (request, is_retry) = (again, true);
        }
    }
}

fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE)
}

fn may_repeat(request: &Request) -> bool {
    let (method, headers) = (request.method(), request.headers());
    // On a GraphQL route the document says what a request does, whatever its method.
    let is_idempotent = method.is_idempotent() && !request.route().is_graphql;
    (request.class() != RequestClass::Write || is_idempotent)
        && !(headers.contains_key(EXPECT) || headers.contains_key(UPGRADE))
        // A login is good on one connection only, so its steps cannot be sent elsewhere.
        && !request.hints().is_connection_bound
}

fn is_worth_retrying(outcome: &Outcome, has_choice: bool) -> bool {
    let may_pass =
        matches!(ResponseClass::of(outcome), ResponseClass::NotSent | ResponseClass::Unknown);
    may_pass
        && match outcome {
            // The server has said when to try again, or not to, and a gRPC client obeys that.
            Ok(response) if response.headers().contains_key("grpc-retry-pushback-ms") => false,
            // Respect `Retry-After`, unless the retry can go to another endpoint.
            Ok(response) => has_choice || !response.headers().contains_key(RETRY_AFTER),
            Err(problem) => {
                use ProxyError::{ConnectionLimit, HeadTooLarge, Loop};
                !matches!(problem.error(), ConnectionLimit | HeadTooLarge | Loop)
            }
        }
}
