//! Reads with a body: unary gRPC, GraphQL queries, POST searches, GET with a body, and QUERY.
//!
//! Two stages stand on either side of the facts and the cache, and make such a call look to them
//! like a GET: `request` puts its body in the key, and `answer` puts its result in the status.

pub mod answer;
mod held;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod request;

use crate::config;

/// One route's settings.
pub struct ReadPolicy {
    graphql: Option<config::Graphql>,
    /// Whether the route has a cache, facts or a batch. Without them, only GraphQL's class matters.
    shares_answers: bool,
    shares_posts: bool,
    shares_safe_bodies: bool,
    max_body: usize,
    max_answer: usize,
}

impl ReadPolicy {
    /// `None` for a route that never looks at a body.
    pub fn new(route: &config::Route, cache: &config::CacheStore) -> Option<Self> {
        let policy = Self {
            graphql: route.graphql.clone(),
            shares_answers: route.shares_answers(),
            shares_posts: route.shares_posts() && route.shares_answers(),
            shares_safe_bodies: route.shares_safe_bodies(),
            max_body: route.max_body.map_or(config::Route::DEFAULT_MAX_BODY, config::Size::bytes),
            max_answer: cache.max_entry.bytes(),
        };
        (policy.graphql.is_some() || policy.shares_posts || policy.shares_safe_bodies)
            .then_some(policy)
    }
}
