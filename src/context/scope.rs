//! What is known of each request being served, found by a random token.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::carried::Carried;
use super::state::ScopeState;
use crate::telemetry::METRICS;

const SHARDS: usize = 16;
/// Further requests are served without a scope.
const MAX_SCOPES: usize = 65_536;

pub type Token = u128;

pub struct Scope {
    pub carried: Carried,
    deadline: Mutex<Option<Instant>>,
    state: Mutex<ScopeState>,
}

impl Scope {
    pub fn new(carried: Carried, deadline: Option<Instant>, state: ScopeState) -> Self {
        Self { carried, deadline: deadline.into(), state: state.into() }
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
pub struct Scopes([Mutex<HashMap<Token, Arc<Scope>>>; SHARDS]);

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

    fn shard(&self, token: Token) -> &Mutex<HashMap<Token, Arc<Scope>>> {
        &self.0[usize::from(token.to_le_bytes()[0]) % SHARDS]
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
