//! The pipeline of a request from a caller to this pod's app.
//!
//! A request goes down the list, and its answer comes back up. Each line names the module of one
//! stage, under `src/`. The request has its route already (`sidecar/routing/`), and a stage that
//! has no policy on that route passes it straight on.

use tower::ServiceBuilder;

use crate::http::Stage;
use crate::{allow, authorize, cache, caller, context, cors, deny, events, http, limit};
use crate::{reads, shed, survey, telemetry, upstream};

pub fn pipeline() -> impl Stage {
    ServiceBuilder::new()
        // Says where the request came from. First, since spans, rules and limits all need that.
        .layer_fn(caller::peer::layer)
        // Counts, times, traces and logs. Above the stages that refuse, so that those are recorded.
        .layer_fn(telemetry::request::layer)
        // Lets pages of other origins read what the stages below refuse.
        .layer_fn(cors::layer)
        // 403 for whom `allow` does not name. Before any stage that waits, so that a request is
        // judged by the policy in force, and by any later one.
        .layer_fn(allow::layer)
        // 503 when the container's memory limit is near.
        .layer_fn(shed::memory::layer)
        // 403 or 413 by rule. Before the caller is named, so a denied request costs no signature check.
        .layer_fn(deny::layer)
        // Names the customer, user and plan, or answers 401.
        .layer_fn(caller::layer)
        // A read, a write or a stream. It also notices a login that is bound to the connection.
        .layer_fn(http::classify::layer)
        // In observe mode, notes who asks for what. Before the limits, to see the whole demand.
        .layer_fn(survey::layer)
        // 429 by caller. Before shedding, so that one caller's flood never fills the queue.
        .layer_fn(limit::layer)
        // 413 for a body of unknown length. It holds bodies back, so only for admitted callers.
        .layer_fn(deny::size::layer)
        // Asks a firewall or an auth service. After the limits, so that a flood never reaches it.
        .layer_fn(|next| authorize::layer(next, upstream::send::service()))
        // Queues what the app cannot take at once, and answers 503 in an overload.
        .layer_fn(shed::layer)
        // Shapes the WebSocket or event stream that the app answers with.
        .layer_fn(events::layer)
        // Marks an answer that was built on a canary, so that callers' caches keep it apart.
        .layer_fn(context::vary::mark_layer)
        // Opens the scope that the app's own calls will join.
        .layer_fn(context::open::layer)
        // Tells a GraphQL query from a mutation, for the next stage.
        .layer_fn(reads::request::layer)
        // Says as of which change of this service a read is answered, if the caller's cache asks.
        .layer_fn(cache::changes::stamp::layer)
        // Tells other sidecars' caches of a write to this service.
        .layer_fn(cache::invalidation::layer)
        // 504 if the app is too slow to start its answer. Time in the queue does not count.
        .layer_fn(upstream::timeout::layer)
        // Sends it to the app, on a pooled connection.
        .service(upstream::send::service())
}
