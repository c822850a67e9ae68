//! A user's rate, which all of that user's connections draw on.
//!
//! A connection with something to send books the next free moment, and only one at a time. So busy
//! connections take turns, and an idle one takes nothing.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config;
use crate::http::Caller;

/// This much of a rate may go at once, unless `burst` says otherwise.
const USUAL_BURST: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EventRate {
    interval: Duration,
    /// How far ahead of the rate a burst may run.
    lead: Duration,
    bytes_a_second: Option<u64>,
}

/// A row lasts as long as one of its user's connections, so their cap bounds the table.
#[derive(Default)]
pub struct Budgets(Mutex<HashMap<blake3::Hash, Weak<EventBudget>>>);

pub struct EventBudget {
    /// When the booked events and the booked bytes will be paid for, and the rate they were booked
    /// at.
    paid_until: Mutex<(Instant, Instant, EventRate)>,
    row: Option<(Arc<Budgets>, blake3::Hash)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Booking {
    pub at: Instant,
    bytes: usize,
}

impl EventRate {
    pub fn new(config: &config::Events) -> Self {
        let interval = config.rate.map_or(Duration::ZERO, |rate| rate.period / rate.count);
        let burst = config.burst.map_or(USUAL_BURST, |burst| interval.saturating_mul(burst.get()));
        let lead = burst.saturating_sub(interval);
        Self { interval, lead, bytes_a_second: config.bytes.map(|bytes| bytes.0) }
    }

    fn time_for(self, bytes: usize) -> Duration {
        let nanos = |rate| (bytes as u64).saturating_mul(1_000_000_000) / rate;
        Duration::from_nanos(self.bytes_a_second.map_or(0, nanos))
    }
}

impl Budgets {
    /// A connection with no user has a budget of its own.
    pub fn of(self: &Arc<Self>, caller: &Caller, now: Instant) -> Arc<EventBudget> {
        let budget = |row| {
            Arc::new(EventBudget { paid_until: (now, now, EventRate::default()).into(), row })
        };
        let Some(user) = &caller.user else { return budget(None) };
        let customer = caller.customer.as_ref().map_or(&b""[..], AsRef::as_ref);
        let name = blake3::hash(&[customer, b"\n", user.as_bytes()].concat());
        let mut rows = self.0.lock();
        let row = rows.entry(name).or_default();
        row.upgrade().unwrap_or_else(|| {
            let budget = budget(Some((Arc::clone(self), name)));
            *row = Arc::downgrade(&budget);
            budget
        })
    }
}

impl EventBudget {
    pub fn book(&self, rate: EventRate, bytes: usize, now: Instant) -> Booking {
        let (events, volume, booked_at) = &mut *self.paid_until.lock();
        if std::mem::replace(booked_at, rate) != rate {
            (*events, *volume) = (now, now);
        }
        // The rest of a large event is paid when it is sent, which it may never be.
        let bytes = if rate.time_for(bytes) > USUAL_BURST { 0 } else { bytes };
        let beyond =
            |until: Instant, lead| until.saturating_duration_since(now).saturating_sub(lead);
        let at = now + beyond(*events, rate.lead).max(beyond(*volume, USUAL_BURST));
        *events = at.max(*events) + rate.interval;
        *volume = at.max(*volume) + rate.time_for(bytes);
        Booking { at, bytes }
    }

    /// Adjusts a booking to the size of the event sent, which may differ from the event booked.
    pub fn correct(&self, rate: EventRate, booking: Booking, bytes: usize) {
        if rate.bytes_a_second.is_some() && bytes != booking.bytes {
            let volume = &mut self.paid_until.lock().1;
            let corrected =
                (*volume + rate.time_for(bytes)).checked_sub(rate.time_for(booking.bytes));
            *volume = corrected.unwrap_or(*volume);
        }
    }
}

impl Drop for EventBudget {
    fn drop(&mut self) {
        let Some((table, name)) = &self.row else { return };
        let mut rows = table.0.lock();
        // The user may have connected again just now.
        if rows.get(name).is_some_and(|row| row.strong_count() == 0) {
            rows.remove(name);
        }
    }
}
