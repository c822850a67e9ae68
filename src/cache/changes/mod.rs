//! Answers that last until they change: `until_changed`.
//!
//! Each service has a feed of changes in Redis. Its own sidecars `announce` its writes there, and
//! `stamp` each read with the feed's last message. A caller's `tracker` keeps an answer beyond its
//! `ttl` while it has heard every message since each stamp, and each feed's lease holds.
//!
//! `tracker`, `feed` and `membership` decide, and take the time as an argument. `announce` and
//! `follow` carry their decisions to and from Redis, whose part is `keep_feed.lua`.

pub(super) mod announce;
mod command;
mod feed;
pub(super) mod follow;
pub(super) mod lasting;
pub(super) mod membership;
#[cfg(any(test, fuzzing))]
pub mod properties;
#[cfg(test)]
mod simulation;
pub mod stamp;
mod token;
pub(super) mod tracker;

use std::time::Duration;

/// How long after a service was last confirmed its answers may outlast their `ttl`.
pub(super) const LEASE: Duration = Duration::from_secs(2);
/// Of a provider's heartbeats, and of a caller's questions.
const BEAT: Duration = Duration::from_millis(500);
/// Redis forgets a provider's sidecar that has been silent for this long.
const EVICT_AFTER: Duration = Duration::from_secs(10);
