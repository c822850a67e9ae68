//! The two stages that mark an app's answer with what decided the backends of its calls, so that no
//! cache further up gives an answer that was built on a canary to a caller of the stable version.
//!
//! A call that names no scope counts against every request that is being served.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use parking_lot::Mutex;
use tower::service_fn;

use super::scope::Scope;
use super::state::ScopeState;
use crate::http::backend_vary::{BY_CHANCE, BackendVary, HeaderDigests, MAX_MEMBERS};
use crate::http::{Outcome, Request, Route, Stage};

/// How many answers to calls with no scope have had a `BackendVary`.
static STRAY_COUNT: AtomicU64 = AtomicU64::new(0);
/// Their members, each with the count at which it was last seen.
static STRAY_MEMBERS: Mutex<Vec<(Bytes, u64)>> = Mutex::new(Vec::new());

/// Outbound.
pub fn note_layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| note(request, next))
}

/// Inbound. What a scope has noted is added when it closes.
pub fn mark_layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| mark(request, next))
}

fn note(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let mut call = OpenCall::new(&request);
    next.send(request).inspect(move |outcome| call.end(outcome))
}

/// An app that gives up on a canary may answer with a fallback, and that rests on the canary too.
struct OpenCall {
    route: Arc<Route>,
    scope: Option<Arc<Scope>>,
    sent: Option<HeaderDigests>,
    is_open_and_split: bool,
}

impl OpenCall {
    fn new(request: &Request) -> Self {
        let scope = request.hints().has_scope_token.then(|| request.scope::<Scope>()).flatten();
        let is_split = request.route().is_split.load(Ordering::Relaxed);
        let sent = scope.as_ref().filter(|_| is_split).and_then(|scope| {
            scope.state().open_split_calls += 1;
            HeaderDigests::of(request.headers())
        });
        Self { route: Arc::clone(request.route()), scope, sent, is_open_and_split: is_split }
    }

    fn end(&mut self, outcome: &Outcome) {
        if std::mem::take(&mut self.is_open_and_split) {
            self.scope.as_ref().inspect(|scope| scope.state().open_split_calls -= 1);
        }
        let Some(vary) = BackendVary::of(outcome) else { return };
        self.route.is_split.store(true, Ordering::Relaxed);
        HeaderDigests::start_taking();
        let Some(scope) = &self.scope else { return remember_stray(&vary) };
        let ScopeState { backend_vary, arrived, .. } = &mut *scope.state();
        for member in vary.members() {
            // A header's name tells a cache above nothing, unless the request came with that value.
            let is_header = !member.starts_with(b"(") && member != BY_CHANCE;
            let both = arrived.as_ref().zip(self.sent.as_ref());
            if is_header && !both.is_some_and(|(arrived, sent)| arrived.agree(sent, member)) {
                backend_vary.extend([BY_CHANCE]);
            }
            backend_vary.extend([member]);
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if self.is_open_and_split && self.scope.is_none() {
            remember_stray(&BackendVary::from_iter([BY_CHANCE]));
        }
    }
}

/// Adds what a scope has noted to its app's answer.
pub(super) fn mark_with(state: &mut ScopeState, response: &mut HeaderMap) {
    state.backend_vary.extend((state.open_split_calls > 0).then_some(BY_CHANCE));
    state.backend_vary.add_to(response);
}

fn remember_stray(vary: &BackendVary) {
    let mut seen = STRAY_MEMBERS.lock();
    let count = STRAY_COUNT.fetch_add(1, Ordering::SeqCst) + 1;
    for member in vary.members() {
        seen.retain(|(own, _)| own != member);
        seen.push((member.clone(), count));
    }
    // The oldest are forgotten, and a request that was open then is marked as if by chance.
    if let Some(last) = seen.len().checked_sub(2 * MAX_MEMBERS) {
        seen.drain(..last);
        seen[0].0 = BY_CHANCE.into();
    }
}

fn mark(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    let began = STRAY_COUNT.load(Ordering::SeqCst);
    next.send(request).map(move |mut outcome| {
        if STRAY_COUNT.load(Ordering::SeqCst) != began
            && let Ok(response) = &mut outcome
        {
            strays_since(began).add_to(response.headers_mut());
        }
        outcome
    })
}

#[cold]
fn strays_since(count: u64) -> BackendVary {
    let seen = STRAY_MEMBERS.lock();
    seen.iter().filter(|(_, last)| *last > count).map(|(member, _)| member).collect()
}
