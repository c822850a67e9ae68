//! The stage that limits the wait for the start of an answer.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tower::service_fn;

use crate::config::HumanDuration;
use crate::http::{
    BodyWatcher, Outcome, Problem, ProxyError, Request, Stage, StageVerdict, detour,
};

/// A route's or a port's `timeout`. It covers all tries together.
pub struct TimeoutPolicy(pub Duration);

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

pub fn explain(request: &Request) -> Option<StageVerdict> {
    let limit = limit_of(request)?;
    Some(StageVerdict::passes(format!(
        "504 if no answer begins in {}",
        crate::config::HumanDuration(limit)
    )))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match limit_of(&request) {
        Some(limit) => detour(within(limit, request, next)),
        None => next.pass_on(request),
    }
}

/// A Gateway API rule's timeout comes with the backend, and replaces the route's. Zero means none.
#[inline]
fn limit_of(request: &Request) -> Option<Duration> {
    match request.destination().backend().and_then(|own| own.policies.get::<TimeoutPolicy>()) {
        Some(of_rule) => Some(of_rule.0).filter(|limit| !limit.is_zero()),
        None => request.route().policy::<TimeoutPolicy>().map(|own| own.0),
    }
}

/// The wait starts anew with each piece of the request's body, so a long upload is not cut.
pub(super) async fn within(limit: Duration, mut request: Request, next: impl Stage) -> Outcome {
    let progress = Rc::new(Cell::new(Instant::now()));
    let (hints, end) = (request.hints_mut(), progress.get() + limit);
    hints.times_out_at = Some(hints.times_out_at.map_or(end, |outer| outer.min(end)));
    if !request.body().is_empty() {
        request.body_mut().watch(UploadProgress(Rc::clone(&progress)));
    }
    let mut answer = pin!(next.send(request));
    loop {
        let since = progress.get();
        match timeout_at(since + limit, &mut answer).await {
            Ok(outcome) => return outcome,
            Err(_) if progress.get() > since => {}
            Err(_) => {
                let detail = format!("the upstream did not answer within {}", HumanDuration(limit));
                return Err(Problem::new(ProxyError::ResponseTimeout, detail));
            }
        }
    }
}

struct UploadProgress(Rc<Cell<Instant>>);

impl BodyWatcher for UploadProgress {
    fn polled(&mut self, gave_frame: bool) {
        if gave_frame {
            self.0.set(Instant::now());
        }
    }
}
