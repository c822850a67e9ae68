//! The near cache: remembers answers, and makes one fetch for callers who ask at the same time.

mod answer;
pub mod changes;
mod coalesce;
mod enforce;
mod entry;
mod fetch;
mod first_caller;
mod history;
mod index;
pub mod invalidation;
mod language;
mod lifetime;
pub mod lookup;
mod observe;
mod policy;
mod purge;
mod request;
mod revalidate;
mod rules;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod verify;

#[cfg(any(test, fuzzing))]
pub use self::language::properties::accept_language;
use std::sync::Arc;

use tokio::sync::Semaphore;

pub use self::changes::announce::Announcer;
pub use self::changes::follow::follow;
pub use self::changes::membership::ProvidedService;
use self::changes::tracker::ChangeTracker;
use self::coalesce::SharedFetches;
use self::history::History;
use self::index::EntryIndex;
pub use self::invalidation::publish::Publisher;
use self::invalidation::repeat;
pub use self::invalidation::subscribe::{ExpectedProvider, Subscriptions, subscribe};
pub use self::policy::{CachePolicy, CachedRoute};
pub use self::purge::{Selection, Targets};
use self::store::Store;
use crate::config;
use crate::telemetry::METRICS;

/// With `until_changed`, the feeds take one part in this many of `max_size`.
const PARTS_FOR_FEEDS: u64 = 16;

pub struct Cache {
    store: Store,
    max_entry: usize,
    index: Arc<EntryIndex>,
    changes: Arc<ChangeTracker>,
    fetches: Arc<SharedFetches>,
    history: Arc<History>,
    room_for_repeats: Arc<Semaphore>,
    /// Set when other sidecars are told of writes and purges.
    outlets: Option<RedisOutlets>,
}

/// Where writes and purges wait for Redis.
#[derive(Clone, Default)]
pub struct RedisOutlets {
    /// By path, for every cache.
    pub publisher: Arc<Publisher>,
    /// As changes, for `until_changed`.
    pub announcer: Arc<Announcer>,
}

impl Cache {
    /// Keeps what `previous` holds, as far as it fits.
    pub fn new(config: &config::CacheStore, has_feeds: bool, previous: Option<&Self>) -> Self {
        let for_feeds = if has_feeds { config.max_size.0 / PARTS_FOR_FEEDS } else { 0 };
        let index = previous.map(|old| Arc::clone(&old.index)).unwrap_or_default();
        let changes = previous.map_or_else(
            || Arc::new(ChangeTracker::new(Arc::clone(&index))),
            |old| Arc::clone(&old.changes),
        );
        changes.set_room(config::Size(for_feeds).bytes());
        Self {
            store: Store::new(config.max_size.0 - for_feeds, previous.map(|old| &old.store)),
            max_entry: config.max_entry.min(config.max_size).bytes(),
            index,
            changes,
            fetches: previous.map(|old| Arc::clone(&old.fetches)).unwrap_or_default(),
            history: previous.map(|old| Arc::clone(&old.history)).unwrap_or_default(),
            room_for_repeats: previous.map_or_else(
                || Arc::new(Semaphore::new(repeat::MAX_BYTES)),
                |old| Arc::clone(&old.room_for_repeats),
            ),
            outlets: None,
        }
    }

    pub fn publishing_to(self, outlets: Option<RedisOutlets>) -> Self {
        Self { outlets, ..self }
    }

    pub fn outlets(&self) -> Option<&RedisOutlets> {
        self.outlets.as_ref()
    }

    /// Frees what has expired, and brings the gauges up to date.
    pub fn tidy(&self) {
        let (entries, bytes) = self.store.tidy();
        METRICS.cache_entries.set(entries.try_into().unwrap_or(i64::MAX));
        METRICS.cache_size_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }
}

impl RedisOutlets {
    /// Waits briefly for all that is unsent to reach Redis, and returns whether it did.
    pub async fn flush(&self) -> bool {
        tokio::join!(self.publisher.flush(), self.announcer.flush()) == (true, true)
    }
}
