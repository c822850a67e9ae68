//! The near cache: remembers answers, and makes one fetch for callers who ask at the same time.

mod answer;
mod changes;
mod enforce;
mod entry;
mod feed;
mod fetch;
mod flight;
pub mod invalidate;
mod language;
mod lifetime;
mod listener;
pub mod lookup;
mod news;
mod observe;
mod policy;
mod purge;
mod revalidate;
mod rules;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod wish;

use std::sync::Arc;

use self::changes::Changes;
use self::flight::Flights;
pub use self::listener::{Interest, listen};
pub use self::news::Announcer;
pub use self::policy::Policy;
pub use self::purge::{Selection, Targets};
use self::store::Store;
use crate::config;
use crate::telemetry::METRICS;

pub struct Cache {
    store: Store,
    max_entry: usize,
    changes: Arc<Changes>,
    flights: Arc<Flights>,
    /// Set when other sidecars are told of writes and purges.
    announcer: Option<Arc<Announcer>>,
}

impl Cache {
    /// Keeps what `previous` holds, as far as it fits.
    pub fn new(config: &config::CacheStore, previous: Option<&Self>) -> Self {
        Self {
            store: Store::new(config.max_size.0, previous.map(|old| &old.store)),
            max_entry: config.max_entry.min(config.max_size).bytes(),
            changes: previous.map(|old| Arc::clone(&old.changes)).unwrap_or_default(),
            flights: previous.map(|old| Arc::clone(&old.flights)).unwrap_or_default(),
            announcer: None,
        }
    }

    pub fn announcing_to(self, announcer: Option<Arc<Announcer>>) -> Self {
        Self { announcer, ..self }
    }

    pub fn announcer(&self) -> Option<&Announcer> {
        self.announcer.as_deref()
    }

    /// Frees what has expired, and brings the gauges up to date.
    pub fn tidy(&self) {
        let (entries, bytes) = self.store.tidy();
        METRICS.cache_entries.set(entries.try_into().unwrap_or(i64::MAX));
        METRICS.cache_size_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
    }
}
