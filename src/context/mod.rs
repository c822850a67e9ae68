//! Context propagation: what one service has looked up travels with the request to the next.
//!
//! `open` starts a scope for each inbound request. On outbound, `join` finds a call's scope,
//! `writes` and `facts` use it, and `attach` sends it on. `collect` notes what the calls have read,
//! and `reply` returns that to the caller's cache.

pub mod attach;
mod carried;
pub mod collect;
mod deadline;
mod fact;
pub mod facts;
mod header;
pub mod join;
mod marks;
mod message;
pub mod open;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reply;
mod scope;
mod seal;
mod state;
mod trace;
pub mod vary;
pub mod writes;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};

use self::header::Codec;
use self::marks::ServiceId;
use self::scope::{Scope, Scopes};
use crate::config;
use crate::http::Request;
use crate::http::fields::{self, NEARSIDE_CONTEXT, NEARSIDE_DEADLINE, NEARSIDE_PEER};

/// The sidecar's `context` settings, and its open scopes.
pub struct Context {
    codec: Codec,
    scopes: Arc<Scopes>,
    carried: carried::CarriedNames,
    default_deadline: Option<Duration>,
}

/// How context applies to the calls to one service.
pub struct ContextPolicy {
    context: Arc<Context>,
    service: ServiceId,
    /// Whether a write outdates anything that the app may have been shown.
    has_facts: bool,
}

/// An outbound call's view of the scope that it was made in.
struct CallScope {
    policy: Arc<ContextPolicy>,
    scope: Arc<Scope>,
}

impl Context {
    /// Requests that `previous` is serving keep their scopes.
    pub fn new(config: &config::Context, caller: &config::Caller, previous: Option<&Self>) -> Self {
        Self {
            codec: Codec::new(config),
            scopes: previous.map(|old| Arc::clone(&old.scopes)).unwrap_or_default(),
            carried: carried::CarriedNames::new(config, caller),
            default_deadline: config.deadline.and_then(|deadline| deadline.0),
        }
    }
}

impl ContextPolicy {
    pub fn new(context: &Arc<Context>, service: &str, routes: &[config::Route]) -> Self {
        Self {
            context: Arc::clone(context),
            service: ServiceId::of(service),
            has_facts: routes.iter().any(|route| route.propagate.is_some()),
        }
    }
}

impl CallScope {
    /// `None` without `context`, and for work that has been detached from its request.
    fn of(request: &Request) -> Option<Self> {
        Some(Self { scope: request.scope()?, policy: request.policy()? })
    }

    fn codec(&self) -> &Codec {
        &self.policy.context.codec
    }

    /// Shows the app its context, so that it can put it on a message.
    fn show(&self, headers: &mut HeaderMap) {
        let Scope { origin, carried, .. } = &*self.scope;
        let origin = origin.get_or_init(|| self.codec().seal_origin(carried));
        let header = self.codec().write_for_app(&self.scope.state(), origin.as_deref());
        fields::set(headers, NEARSIDE_CONTEXT, header);
    }

    fn mark_written(&self, service: ServiceId) {
        let marks = &mut self.scope.state().marks;
        marks.write(service);
        if let Some(brought) = &self.scope.brought_marks {
            let writes = &self.policy.context.scopes.unscoped_writes;
            writes.note(marks.changed_since(brought), fact::wall_time());
        }
    }

    /// Takes what another sidecar, or the app, has put in the headers, and removes it from them.
    fn absorb(&self, headers: &mut HeaderMap) {
        self.codec().read_into(&mut self.scope.state(), headers);
        remove_mesh_headers(headers);
    }
}

/// These go only where the sidecar itself puts them.
fn remove_mesh_headers(headers: &mut HeaderMap) {
    fields::remove_where(headers, |name: &HeaderName| {
        name == NEARSIDE_CONTEXT || name == NEARSIDE_DEADLINE || name == NEARSIDE_PEER
    });
}
