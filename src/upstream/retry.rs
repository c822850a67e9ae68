//! Tries an idempotent call again, within its deadline and the service's budget.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::header::{EXPECT, RETRY_AFTER, UPGRADE};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::failure;
use super::tape::Spare;
use crate::config;
use crate::http::fields::NEARSIDE_DEADLINE;
use crate::http::{Outcome, ProxyError, Request};
use crate::telemetry::{CallMeter, Counter, METRICS};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// In hundredths of a retry. The reserve is for a service that is seldom called.
const RESERVE: i32 = 1000;
const COST: i32 = 100;
/// On top, for a retry that fails too. So an outage soon pays the reserve back.
const PENALTY: i32 = 50;

/// One route's retries.
pub struct Retrier {
    pub config: config::Retry,
    pub budget: Arc<Budget>,
    pub is_read_only: bool,
    pub calls: Arc<CallMeter>,
}

/// Each call to a service earns a share of a retry.
pub struct Budget {
    balance: Mutex<i32>,
    sent: Arc<Counter>,
    withheld: Arc<Counter>,
}

impl Budget {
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

impl Retrier {
    /// `give_up_at` is when the call's own timeout ends. `has_choice` is whether it can go elsewhere.
    pub async fn send(
        &self,
        mut request: Request,
        give_up_at: Option<Instant>,
        has_choice: bool,
        mut try_once: impl AsyncFnMut(Request, Option<Duration>) -> Outcome,
    ) -> Outcome {
        self.budget.change(self.config.budget.0.into());
        let headers = request.headers();
        let may_repeat = (request.method().is_idempotent() || self.is_read_only)
            && !(headers.contains_key(EXPECT) || headers.contains_key(UPGRADE));
        if !may_repeat {
            return try_once(request, None).await;
        }
        let deadline = request.hints().deadline;
        let give_up_at = give_up_at.into_iter().chain(deadline).min();
        let mut retries = 0;
        loop {
            let spare = Spare::of(&mut request);
            let outcome = try_once(request, self.config.timeout.and_then(|own| own.0)).await;
            if !is_worth_retrying(&outcome, has_choice) {
                return outcome;
            }
            self.budget.change(if retries > 0 { -PENALTY } else { 0 });
            let pause = (FIRST_PAUSE * (1 << retries)).min(LONGEST_PAUSE).mul_f64(rand::random());
            let may_go_on = retries < self.config.attempts
                && self.config.budget.0 > 0
                && give_up_at.is_none_or(|end| Instant::now() + pause < end)
                && spare.is_whole()
                && self.budget.spend();
            if !may_go_on {
                return outcome;
            }
            let Some(mut again) = spare.into_request() else { return outcome };
            drop(outcome);
            sleep(pause).await;
            if let Some((stated, deadline)) =
                again.headers_mut().get_mut(NEARSIDE_DEADLINE).zip(deadline)
            {
                let left = deadline.saturating_duration_since(Instant::now());
                *stated = u64::try_from(left.as_millis()).unwrap_or_default().into();
            }
            self.calls.count_sent();
            (request, retries) = (again, retries + 1);
        }
    }
}

fn is_worth_retrying(outcome: &Outcome, has_choice: bool) -> bool {
    match outcome {
        // An endpoint that has asked for a pause gets one.
        Ok(response) => {
            failure::is_outage(response)
                && (has_choice || !response.headers().contains_key(RETRY_AFTER))
        }
        Err(problem) => {
            matches!(problem.status(), StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT)
                && problem.error() != ProxyError::HeadTooLarge
        }
    }
}
