//! Holds entries within a size in bytes, and finds the variant that fits a request.

use std::sync::Arc;
use std::time::Duration;

use http::header::ACCEPT_LANGUAGE;
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::entry::Entry;
use super::index::Validity;
use super::language;
use crate::http::{Digest, Variant};

/// What moka and the index keep for each slot, and the entry's own fields.
const SLOT_OVERHEAD: usize = 1200;

pub struct Store(moka::sync::Cache<Digest, Slot, foldhash::fast::RandomState>);

#[derive(Clone)]
enum Slot {
    Entry(Arc<Entry>),
    /// The answers are in slots of their own, by these request headers.
    Varies {
        names: Arc<[HeaderName]>,
        until: Instant,
    },
    /// The response to a request sent at `asked` was not stored.
    Empty {
        asked: Instant,
        until: Instant,
        is_unshareable: bool,
    },
}

#[derive(Clone)]
pub enum Found {
    Entry(Arc<Entry>),
    Unshareable,
    Nothing,
}

impl Store {
    pub fn new(max_size: u64, previous: Option<&Self>) -> Self {
        if let Some(same) = previous.filter(|old| old.0.policy().max_capacity() == Some(max_size)) {
            return Self(same.0.clone());
        }
        let slots = moka::sync::Cache::builder()
            .max_capacity(max_size)
            .weigher(|_, slot: &Slot| slot.weight().try_into().unwrap_or(u32::MAX))
            .expire_after(FreeWhenUseless)
            .build_with_hasher(foldhash::fast::RandomState::default());
        for (key, slot) in previous.into_iter().flat_map(|old| &old.0) {
            slots.insert(*key, slot);
        }
        Self(slots)
    }

    /// Also says which slot the request's answer belongs in. `vary` is what the caller has just
    /// learnt that the answers vary by, which the store may not know.
    pub fn find(
        &self,
        key: Digest,
        vary: Option<&[HeaderName]>,
        request: &HeaderMap,
        now: Instant,
    ) -> (Digest, Found) {
        let live = |key: Digest| (key, self.0.get(&key).filter(|slot| now < slot.until()));
        let variant = |names: &[HeaderName]| {
            let slot_of = |request: &HeaderMap| live(key.and(Variant::values_of(names, request)));
            let own = slot_of(request);
            let may_widen = own.1.is_none() && names.contains(&ACCEPT_LANGUAGE);
            let narrowed = may_widen.then(|| language::narrowed_to_first_choice(request)).flatten();
            let is_in_that_language = |(_, slot): &(Digest, Option<Slot>)| match (slot, &narrowed) {
                (Some(Slot::Entry(entry)), Some(narrowed)) => {
                    language::is_of(narrowed, &entry.stored)
                }
                _ => false,
            };
            narrowed.as_ref().map(slot_of).filter(is_in_that_language).unwrap_or(own)
        };
        // moka frees slots by a clock of its own; `now` decides what is found.
        let (key, slot) = match (vary, live(key)) {
            (Some(names), _) => variant(names),
            (None, (_, Some(Slot::Varies { names, .. }))) => variant(&names),
            (None, primary) => primary,
        };
        let found = match slot {
            Some(Slot::Entry(entry)) => Found::Entry(entry),
            Some(Slot::Empty { is_unshareable: true, .. }) => Found::Unshareable,
            Some(Slot::Empty { .. } | Slot::Varies { .. }) | None => Found::Nothing,
        };
        (key, found)
    }

    pub fn varies_by(&self, key: Digest) -> Option<Arc<[HeaderName]>> {
        match self.0.get(&key)? {
            Slot::Varies { names, .. } => Some(names),
            Slot::Entry(_) | Slot::Empty { .. } => None,
        }
    }

    pub fn insert(&self, key: Digest, request: &HeaderMap, entry: &Arc<Entry>) {
        let (Variant { names, values }, slot) = (&entry.variant, Slot::Entry(Arc::clone(entry)));
        // moka evicts only after dozens of writes, whatever their size.
        if entry.stored.size() as u64 > self.0.policy().max_capacity().unwrap_or(0) / 1024 {
            self.0.run_pending_tasks();
        }
        let put = |key: Digest, slot: Slot| {
            entry.source.ticket.validity.slots().lock().push(key);
            self.0.insert(key, slot);
        };
        if names.is_empty() {
            return put(key, slot);
        }
        let until = self.0.get(&key).map_or(slot.until(), |old| old.until().max(slot.until()));
        self.0.insert(key, Slot::Varies { names: names.clone().into(), until });
        if names.contains(&ACCEPT_LANGUAGE)
            && let Some(narrowed) = language::narrowed_to_answer(request, &entry.stored)
        {
            put(key.and(Variant::values_of(names, &narrowed)), slot.clone());
        }
        put(key.and(*values), slot);
    }

    /// Whether the slot was filled by a request that was sent after `asked`.
    pub fn knows_better(&self, slot: Digest, asked: Instant) -> bool {
        match self.0.get(&slot) {
            Some(Slot::Entry(entry)) => entry.source.asked > asked,
            Some(Slot::Empty { asked: other, .. }) => other > asked,
            Some(Slot::Varies { .. }) | None => false,
        }
    }

    pub fn mark_empty(&self, slot: Digest, asked: Instant, until: Instant, is_unshareable: bool) {
        if !self.knows_better(slot, asked) {
            self.0.insert(slot, Slot::Empty { asked, until, is_unshareable });
        }
    }

    /// Gives the slots that its entry was still in.
    pub fn remove(&self, validity: &Arc<Validity>) -> Vec<Digest> {
        let is_own = |key: &Digest| match self.0.get(key) {
            Some(Slot::Entry(entry)) => Arc::ptr_eq(&entry.source.ticket.validity, validity),
            _ => false,
        };
        let slots: Vec<_> = validity.slots().lock().iter().copied().filter(is_own).collect();
        for key in &slots {
            self.0.invalidate(key);
        }
        slots
    }

    /// Says how many slots and bytes are in use.
    pub fn tidy(&self) -> (u64, u64) {
        self.0.run_pending_tasks();
        (self.0.entry_count(), self.0.weighted_size())
    }
}

impl Slot {
    fn until(&self) -> Instant {
        match self {
            Self::Entry(entry) => entry.longest_lifetime().keep_until(),
            Self::Varies { until, .. } | Self::Empty { until, .. } => *until,
        }
    }

    fn weight(&self) -> usize {
        let of_names = |names: &[HeaderName]| -> usize {
            names.iter().map(|name| size_of::<HeaderName>() + name.as_str().len()).sum()
        };
        SLOT_OVERHEAD
            + match self {
                Self::Entry(entry) => {
                    allocated_for(entry.stored.size())
                        + entry.source.ticket.validity.target().len()
                        + entry.source.ticket.weight()
                        + entry.tracking.as_ref().map_or(0, |own| own.weight())
                        + of_names(&entry.variant.names)
                }
                Self::Varies { names, .. } => of_names(names),
                Self::Empty { .. } => 0,
            }
    }
}

/// The allocator keeps large blocks in pages of a few each, which eviction leaves partly empty.
fn allocated_for(bytes: usize) -> usize {
    const LARGE: usize = 128 << 10;
    let block = mimalloc::good_size(bytes);
    if block > LARGE { block + block / 5 } else { block }
}

struct FreeWhenUseless;

impl moka::Expiry<Digest, Slot> for FreeWhenUseless {
    fn expire_after_create(
        &self,
        _: &Digest,
        slot: &Slot,
        _: std::time::Instant,
    ) -> Option<Duration> {
        Some(slot.until().saturating_duration_since(Instant::now()))
    }

    fn expire_after_update(
        &self,
        key: &Digest,
        slot: &Slot,
        at: std::time::Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        self.expire_after_create(key, slot, at)
    }
}
