//! The near cache: remembers answers, and makes one fetch for callers who ask at the same time.

mod answer;
mod coalesce;
mod enforce;
mod entry;
mod fetch;
mod first_caller;
mod generations;
mod history;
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

use std::sync::Arc;

use self::coalesce::SharedFetches;
use self::generations::Generations;
use self::history::History;
pub use self::invalidation::publish::Publisher;
pub use self::invalidation::subscribe::{Subscriptions, subscribe};
pub use self::policy::CachePolicy;
pub use self::purge::{Selection, Targets};
use self::store::Store;
use crate::config;
use crate::telemetry::METRICS;

pub struct Cache {
    store: Store,
    max_entry: usize,
    generations: Arc<Generations>,
    fetches: Arc<SharedFetches>,
    history: Arc<History>,
    /// Set when other sidecars are told of writes and purges.
    publisher: Option<Arc<Publisher>>,
}

impl Cache {
    /// Keeps what `previous` holds, as far as it fits.
    pub fn new(config: &config::CacheStore, previous: Option<&Self>) -> Self {
        Self {
            store: Store::new(config.max_size.0, previous.map(|old| &old.store)),
            max_entry: config.max_entry.min(config.max_size).bytes(),
            generations: previous.map(|old| Arc::clone(&old.generations)).unwrap_or_default(),
            fetches: previous.map(|old| Arc::clone(&old.fetches)).unwrap_or_default(),
            history: previous.map(|old| Arc::clone(&old.history)).unwrap_or_default(),
            publisher: None,
        }
    }

    pub fn publishing_to(self, publisher: Option<Arc<Publisher>>) -> Self {
        Self { publisher, ..self }
    }

    pub fn publisher(&self) -> Option<&Publisher> {
        self.publisher.as_deref()
    }

    /// Frees what has expired, and brings the gauges up to date.
    pub fn tidy(&self) {
        let (entries, bytes) = self.store.tidy();
        METRICS.cache_entries.set(entries.try_into().unwrap_or(i64::MAX));
        METRICS.cache_size_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }
}
