//! The pipeline of a call from this pod's app to another service.
//!
//! A call goes down the list, and its answer comes back up. Each line names the module of one
//! stage, under `src/`. The call has its route already (`sidecar/routing/`), and a stage that
//! has no policy on that route passes it straight on.
//!
//! There is no other way down. In observe mode the facts, the cache and the batch decide as ever,
//! record the decision and pass the call on. A shared fetch, a refresh and a bulk call start at the
//! stage that makes them, and go through all the stages below it.

use tower::ServiceBuilder;

use crate::http::Stage;
use crate::{
    backends, batch, cache, caller, context, http, reads, shed, survey, telemetry, upstream,
};

pub fn pipeline() -> impl Stage {
    ServiceBuilder::new()
        // Counts, times, traces and logs what the app asked for.
        .layer_fn(telemetry::request::layer)
        // Notes what each call has read, for the cache of the request's own caller. Above the stages
        // that refuse, since an answer that was built on a refusal must not last.
        .layer_fn(context::collect::layer)
        // 503 when the container's memory limit is very near.
        .layer_fn(shed::memory::layer)
        // 508 for a call that has come back to this sidecar.
        .layer_fn(http::loops::layer)
        // CONNECT ends here, as a tunnel. With `connect: inspect`, only the calls inside it come down.
        .layer_fn(upstream::tunnel::layer)
        // Names the customer and user that the call states.
        .layer_fn(caller::layer)
        // Finds the scope of the request being served. The call inherits its caller, headers and
        // deadline, so this comes before every stage that makes a key.
        .layer_fn(context::join::layer)
        // A read, a write or a stream. Only reads are shared by the stages below. It also notices
        // a login that is bound to the connection, such as NTLM.
        .layer_fn(http::classify::layer)
        // Notes what has decided the backends, here or further down, for the request being served.
        .layer_fn(context::vary::note_layer)
        // Chooses the backend, which is part of every key.
        .layer_fn(backends::layer)
        // Hashes the call, if its service is balanced by hash.
        .layer_fn(upstream::affinity::layer)
        // Notes repeats for `nearside advise`. Above all that could save a call.
        .layer_fn(survey::layer)
        // Reads a body for the key, and a GraphQL document for its class. Unfolds gRPC's answers.
        .layer_fn(reads::request::layer)
        // A write marks its service in the scope, so that the request reads its own writes.
        .layer_fn(context::writes::layer)
        // Answers a read from the scope's facts. Above the cache, so that a hit becomes a fact too.
        .layer_fn(context::facts::layer)
        // A write outdates cached answers.
        .layer_fn(cache::invalidation::layer)
        // Answers a read from the cache, or joins it to a fetch that is under way.
        .layer_fn(cache::lookup::layer)
        // Merges lookups into a bulk call. Below the cache, so that only misses are merged.
        .layer_fn(batch::layer)
        // Counts why the call was not saved. Below all that could have saved it.
        .layer_fn(telemetry::unsaved::layer)
        // Folds a unary gRPC answer into a plain one, which the stages above can keep, and marks
        // GraphQL's errors and gRPC's streams as not to be kept.
        .layer_fn(reads::answer::layer)
        // Adds the scope's facts, writes and deadline, which shared work has left behind, and the
        // cache's query to the provider's sidecar.
        .layer_fn(context::attach::layer)
        // 504 if no answer begins in time. Above the retries, so that it covers them all.
        .layer_fn(upstream::timeout::layer)
        // Tries an idempotent call again.
        .layer_fn(upstream::retry::layer)
        // Counts each try that leaves the pod, and times it for its backend.
        .layer_fn(telemetry::sent::layer)
        // Chooses an endpoint, and sends it there on a pooled connection. A call that no app has
        // seen goes on to another endpoint, within the same try.
        .service(upstream::send::service())
}
