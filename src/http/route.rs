//! The route that a request is on, and the policies that its stages find there.

use std::any::{Any, TypeId};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::fast::FixedState;

use super::{Request, Sharing, target};
use crate::config::Mode;
use crate::route::Pattern;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    #[default]
    Outbound,
}

/// One route of the config in force. A request holds it to its end, so a reload never changes
/// the rules in the middle of one.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Route {
    pub direction: Direction,
    /// The service that is called. Empty on inbound, and for a host that is not listed.
    pub service: Arc<str>,
    pub name: Option<String>,
    /// What metrics call it.
    pub label: String,
    /// Empty on the route of the requests that match no other.
    pub patterns: Vec<Pattern>,
    pub mode: Mode,
    pub sidecar_mode: Mode,
    pub sharing: Sharing,
    pub is_read_only: bool,
    pub is_graphql: bool,
    pub is_stream: bool,
    pub sends_context: bool,
    /// It has `until_changed`, and the sidecar has what that needs.
    pub is_lasting: bool,
    /// Its service has a cache or facts, so a caller may wonder why this route's calls get no hit.
    pub explains_bypass: bool,
    /// Its service has backends, or has given an answer that was built on one.
    pub is_split: AtomicBool,
    pub policies: Policies,
}

/// The settings and state of each stage that is on for a route, found by their type. This lets a
/// request carry them without knowing the features. A route has few, so a list is faster than a map.
#[derive(Default)]
pub struct Policies {
    /// A Bloom filter of the list, since most stages look for a policy that is not there.
    filter: u64,
    list: Vec<(TypeId, Box<dyn Any + Send + Sync>)>,
}

/// The compiler works it out.
#[inline]
fn filter_bit<T: Any>() -> u64 {
    1 << (FixedState::default().hash_one(TypeId::of::<T>()) % 64)
}

/// A service's routes, in the config's order.
#[derive(Clone)]
pub struct RouteTable {
    pub listed: Vec<Arc<Route>>,
    /// For the requests that match none of them.
    pub other: Arc<Route>,
}

/// On inbound routes: this pod's own service, as the sidecars of its callers know it.
pub struct OwnService(pub RouteTable);

impl Direction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Inbound => "inbound",
            Self::Outbound => "outbound",
        }
    }
}

impl Policies {
    pub fn attach<T: Any + Send + Sync>(&mut self, policy: Option<Arc<T>>) {
        if let Some(policy) = policy {
            self.filter |= filter_bit::<T>();
            self.list.push((TypeId::of::<T>(), Box::new(policy)));
        }
    }

    pub fn get<T: Any>(&self) -> Option<&Arc<T>> {
        if self.filter & filter_bit::<T>() == 0 {
            return None;
        }
        let (_, policy) = self.list.iter().find(|(kind, _)| *kind == TypeId::of::<T>())?;
        policy.downcast_ref()
    }
}

impl Route {
    /// Turns a stage on, unless `policy` is `None`.
    pub fn attach<T: Any + Send + Sync>(&mut self, policy: Option<Arc<T>>) {
        self.policies.attach(policy);
    }

    pub fn policy<T: Any>(&self) -> Option<&Arc<T>> {
        self.policies.get()
    }

    pub fn is_observed(&self) -> bool {
        self.mode == Mode::Observe
    }

    /// Whether its answers may be built from any other service's data.
    pub fn reads_others(&self) -> bool {
        self.sends_context || self.is_lasting
    }

    pub fn is_of_listed_service(&self) -> bool {
        !self.service.is_empty()
    }
}

impl RouteTable {
    /// The first route that the request matches exactly.
    pub fn find(&self, request: &Request) -> &Arc<Route> {
        let (method, path) = (request.method(), request.uri().path());
        let matches =
            |route: &&Arc<Route>| route.patterns.iter().any(|one| one.matches(method, path));
        // `/public/../me` is not the public page that its pattern takes it for.
        let found = self.listed.iter().find(matches).filter(|_| !target::has_dot_segment(path));
        found.unwrap_or(&self.other)
    }
}
