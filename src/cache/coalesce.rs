//! Fetches in progress, which other requests for the same answer can wait for.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::entry::Entry;
use super::index::Validity;
use crate::http::{Digest, Problem, SpanHandle};

/// An older fetch takes no new waiters, so that one that hangs cannot block its key.
pub const JOIN_WINDOW: Duration = Duration::from_secs(10);
/// The longest wait on a route with no timeout.
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_SHARED_FETCHES: usize = 10_000;

#[derive(Default)]
pub struct SharedFetches(Mutex<HashMap<Digest, SharedFetch>>);

struct SharedFetch {
    /// Set before its request is sent.
    validity: Arc<OnceLock<Arc<Validity>>>,
    began: Instant,
    span: Option<Arc<SpanHandle>>,
    outcome: watch::Sender<Option<FetchOutcome>>,
}

/// Every way that a wait can end.
#[derive(Clone)]
pub enum FetchOutcome {
    Shared(Arc<Entry>),
    /// The upstream could not be asked, or broke off.
    Failed(Problem),
    /// The answer is for its own caller only, too large, or a stream.
    Unshareable,
    /// The fetch was cancelled, for example because the answer appeared in the store.
    Retry,
    /// The waiter's own time has run out.
    Overdue,
}

pub enum FetchRole {
    Leader(FetchLeader),
    Waiter(FetchWaiter),
    Alone,
}

impl SharedFetches {
    pub fn join(
        self: &Arc<Self>,
        slot: Digest,
        span: Option<&Arc<SpanHandle>>,
        now: Instant,
    ) -> FetchRole {
        let mut fetches = self.0.lock();
        if let Some(open) = fetches.get(&slot)
            && open.validity.get().is_none_or(|own| own.is_untouched())
            && now < open.began + JOIN_WINDOW
        {
            if let Some((own, fetch)) = span.zip(open.span.as_ref()) {
                own.link_with(fetch);
            }
            return FetchRole::Waiter(FetchWaiter(open.outcome.subscribe()));
        }
        if fetches.len() >= MAX_SHARED_FETCHES {
            return FetchRole::Alone;
        }
        let (outcome, validity) = (watch::Sender::new(None), Arc::default());
        fetches.insert(
            slot,
            SharedFetch {
                validity: Arc::clone(&validity),
                began: now,
                span: span.cloned(),
                outcome: outcome.clone(),
            },
        );
        FetchRole::Leader(FetchLeader { fetches: Arc::clone(self), slot, outcome, validity })
    }
}

pub struct FetchLeader {
    fetches: Arc<SharedFetches>,
    slot: Digest,
    outcome: watch::Sender<Option<FetchOutcome>>,
    validity: Arc<OnceLock<Arc<Validity>>>,
}

impl FetchLeader {
    /// After a write or a purge of what it fetches, nobody else joins.
    pub fn watch(&self, validity: &Arc<Validity>) {
        self.validity.get_or_init(|| Arc::clone(validity));
    }

    pub fn finish(self, outcome: FetchOutcome) {
        self.outcome.send_replace(Some(outcome));
    }

    pub async fn unwatched(&self) {
        self.outcome.closed().await;
    }
}

impl Drop for FetchLeader {
    fn drop(&mut self) {
        let mut fetches = self.fetches.0.lock();
        if fetches.get(&self.slot).is_some_and(|open| open.outcome.same_channel(&self.outcome)) {
            fetches.remove(&self.slot);
        }
    }
}

pub struct FetchWaiter(watch::Receiver<Option<FetchOutcome>>);

impl FetchWaiter {
    pub async fn outcome(mut self, limit: Option<Duration>) -> FetchOutcome {
        // Wait a little longer than the fetch's own timeout, whose error is more specific.
        let limit = limit.map_or(MAX_WAIT, |own| own + own / 10);
        match timeout(limit, self.0.wait_for(Option::is_some)).await {
            Ok(ended) => ended.ok().and_then(|ended| ended.clone()).unwrap_or(FetchOutcome::Retry),
            Err(_) => FetchOutcome::Overdue,
        }
    }
}
