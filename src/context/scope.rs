//! What is known of each request being served, found by a random token.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::carried::Carried;
use super::marks::WriteMarks;
use super::message::UnscopedWrites;
use super::state::ScopeState;
use crate::http::{ReadCollector, ReadsQuery, StrayCalls};
use crate::telemetry::METRICS;

const SHARDS: usize = 16;
/// Further requests are served without a scope.
const MAX_SCOPES: usize = 65_536;

pub type Token = u128;

pub struct Scope {
    pub carried: Carried,
    pub query: Option<ReadsQuery>,
    /// The sealed `ContextOrigin`, once the app has been shown one.
    pub origin: OnceLock<Option<Bytes>>,
    /// Set on the scope of a single call: the marks that it began with.
    pub brought_marks: Option<WriteMarks>,
    deadline: Mutex<Option<Instant>>,
    state: Mutex<ScopeState>,
}

impl Scope {
    pub fn new(carried: Carried, deadline: Option<Instant>, state: ScopeState) -> Self {
        Self {
            carried,
            query: None,
            origin: OnceLock::new(),
            brought_marks: None,
            deadline: deadline.into(),
            state: state.into(),
        }
    }

    /// For a call that names no request. `origin` is that of its message, if it has one.
    pub fn of_one_call(mut self, origin: Option<Bytes>) -> Self {
        self.brought_marks = Some(self.state.get_mut().marks.clone());
        Self { origin: origin.map(|own| Some(own).into()).unwrap_or_default(), ..self }
    }

    pub fn asked(self, query: Option<ReadsQuery>) -> Self {
        Self { query, ..self }
    }

    pub fn deadline(&self) -> Option<Instant> {
        *self.deadline.lock()
    }

    pub fn lift_deadline(&self) {
        *self.deadline.lock() = None;
    }

    pub fn state(&self) -> MutexGuard<'_, ScopeState> {
        self.state.lock()
    }
}

/// Shared by the workers, since a request's calls can come in on any of them.
#[derive(Default)]
pub struct Scopes {
    shards: [Mutex<HashMap<Token, Arc<Scope>>>; SHARDS],
    asked: AtomicUsize,
    /// While any scope was asked.
    pub stray_calls: Mutex<StrayCalls>,
    pub unscoped_writes: UnscopedWrites,
    /// The first service that the app has opened a tunnel to.
    tunnelled: OnceLock<Arc<str>>,
}

impl Scopes {
    pub fn register(self: &Arc<Self>, scope: &Arc<Scope>) -> Option<Registration> {
        let token = rand::random();
        let mut shard = self.shard(token).lock();
        if shard.len() >= MAX_SCOPES / SHARDS {
            return None;
        }
        shard.insert(token, Arc::clone(scope));
        METRICS.context_scopes.inc();
        Some(Registration { scopes: Arc::clone(self), token })
    }

    pub fn find(&self, token: Token) -> Option<Arc<Scope>> {
        self.shard(token).lock().get(&token).cloned()
    }

    /// For a scope whose caller has a query about its calls.
    pub fn begin_asked(self: &Arc<Self>) -> AskedScope {
        self.asked.fetch_add(1, Ordering::SeqCst);
        AskedScope { scopes: Arc::clone(self), stray_calls: self.stray_calls.lock().count() }
    }

    pub fn are_asked(&self) -> bool {
        self.asked.load(Ordering::SeqCst) > 0
    }

    pub fn note_tunnel(&self, service: &Arc<str>) {
        self.tunnelled.get_or_init(|| Arc::clone(service));
    }

    fn shard(&self, token: Token) -> &Mutex<HashMap<Token, Arc<Scope>>> {
        &self.shards[usize::from(token.to_le_bytes()[0]) % SHARDS]
    }
}

pub struct AskedScope {
    scopes: Arc<Scopes>,
    stray_calls: u64,
}

impl AskedScope {
    /// Says whether there were any.
    pub fn charge_stray_calls(&self, reads: &mut ReadCollector) -> bool {
        self.scopes.stray_calls.lock().charge(self.stray_calls, reads)
    }

    pub fn tunnelled_service(&self) -> Option<&str> {
        self.scopes.tunnelled.get().map(|name| &**name)
    }
}

impl Drop for AskedScope {
    fn drop(&mut self) {
        self.scopes.asked.fetch_sub(1, Ordering::SeqCst);
    }
}

/// The token means nothing once this is dropped.
pub struct Registration {
    scopes: Arc<Scopes>,
    token: Token,
}

impl Registration {
    pub fn token(&self) -> Token {
        self.token
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.scopes.shard(self.token).lock().remove(&self.token);
        METRICS.context_scopes.dec();
    }
}
