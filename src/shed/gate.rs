//! Decides who goes to the app, who waits and who is refused. Times are in seconds.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::capacity::{Capacity, Sample};
use super::kind::Kind;

const MAX_WAITING: usize = 4096;
/// In an overload, the queue is only long enough to keep the app busy.
const WAITING_IN_OVERLOAD: std::ops::RangeInclusive<usize> = 8..=256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Admit,
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// `W` is how a waiting request is told its verdict.
pub struct Gate<W> {
    capacity: Capacity,
    max_wait: f64,
    is_overloaded: bool,
    issued: u64,
    waiting: BTreeMap<Ticket, QueuedRequest<W>>,
    admitted: HashMap<Ticket, Admitted>,
    /// Those of `admitted` that count against the limit, by turn.
    counted: BTreeMap<u64, (f64, u64)>,
    customers: HashMap<u64, Customer>,
    queued: HashSet<u64>,
}

struct QueuedRequest<W> {
    customer: u64,
    since: f64,
    waiter: W,
}

struct Admitted {
    turn: u64,
    since: f64,
}

#[derive(Default)]
struct Customer {
    in_app: usize,
    waiting: BTreeSet<Ticket>,
}

impl<W> Gate<W> {
    pub fn new(min: u32, max_wait: f64) -> Self {
        Self {
            capacity: Capacity::new(min),
            max_wait,
            is_overloaded: false,
            issued: 0,
            waiting: BTreeMap::new(),
            admitted: HashMap::default(),
            counted: BTreeMap::new(),
            customers: HashMap::default(),
            queued: HashSet::default(),
        }
    }

    pub fn limit(&self) -> Option<u32> {
        self.capacity.limit()
    }

    pub fn arrive(&mut self, customer: u64, waiter: W, now: f64) -> Ticket {
        self.issued += 1;
        let ticket = Ticket(self.issued);
        self.waiting.insert(ticket, QueuedRequest { customer, since: now, waiter });
        self.customers.entry(customer).or_default().waiting.insert(ticket);
        self.queued.insert(customer);
        ticket
    }

    pub fn leave(&mut self, ticket: Ticket, timed_as: Option<Kind>, now: f64) {
        self.take(ticket);
        let Some(Admitted { turn, since }) = self.admitted.remove(&ticket) else { return };
        self.stop_counting(turn);
        self.capacity.finish(turn, timed_as.map(|kind| Sample { kind, took: now - since }), now);
    }

    /// Call it after every change, and now and then while anyone waits.
    pub fn decide(&mut self, now: f64, mut tell: impl FnMut(W, Verdict)) {
        self.capacity.advance(now);
        // What takes far longer than the rest is a stream or a long poll, which holds no worker.
        let long_ago = now - (4.0 * self.capacity.latency()).max(1.0);
        while let Some((&turn, _)) =
            self.counted.first_key_value().filter(|(_, own)| own.0 < long_ago)
        {
            self.stop_counting(turn);
        }

        let limit = self.limit().map_or(usize::MAX, |limit| limit as usize);
        while self.counted.len() < limit {
            let Some((ticket, waiting)) =
                self.lightest().and_then(|ticket| Some((ticket, self.take(ticket)?)))
            else {
                self.is_overloaded = false;
                return;
            };
            let turn = self.capacity.begin();
            self.admitted.insert(ticket, Admitted { turn, since: now });
            self.counted.insert(turn, (now, waiting.customer));
            self.customers.entry(waiting.customer).or_default().in_app += 1;
            tell(waiting.waiter, Verdict::Admit);
        }
        if !self.waiting.is_empty() {
            self.capacity.note_waiting(now);
        }
        while let Some(waiting) = self.excess(limit, now).and_then(|ticket| self.take(ticket)) {
            tell(waiting.waiter, Verdict::Refuse);
        }
    }

    /// A burst may wait. Only a standing queue is cut, and only when the app is known to be full.
    fn excess(&mut self, limit: usize, now: f64) -> Option<Ticket> {
        let (&oldest, waiting) = self.waiting.first_key_value()?;
        let allowed_wait = self.max_wait.max(2.0 * self.capacity.latency());
        let is_overdue = now - waiting.since > allowed_wait && self.capacity.is_confirmed();
        self.is_overloaded |= is_overdue;
        let room = if self.is_overloaded {
            limit.clamp(*WAITING_IN_OVERLOAD.start(), *WAITING_IN_OVERLOAD.end())
        } else {
            MAX_WAITING
        };
        if self.waiting.len() > room {
            self.heaviest(is_overdue)
        } else {
            is_overdue.then_some(oldest)
        }
    }

    fn lightest(&self) -> Option<Ticket> {
        let oldest = self.waiting.first_key_value()?;
        if self.customers.get(&oldest.1.customer)?.in_app == 0 {
            return Some(*oldest.0);
        }
        let next = |own: &Customer| Some((own.in_app, *own.waiting.first()?));
        self.queued_customers().filter_map(next).min().map(|(_, ticket)| ticket)
    }

    /// Its newest request, which is refused before it has waited, unless its oldest are past saving.
    fn heaviest(&self, takes_oldest: bool) -> Option<Ticket> {
        let weight =
            |own: &&Customer| (own.in_app + own.waiting.len(), own.waiting.last().copied());
        let waiting = &self.queued_customers().max_by_key(weight)?.waiting;
        if takes_oldest { waiting.first() } else { waiting.last() }.copied()
    }

    fn queued_customers(&self) -> impl Iterator<Item = &Customer> {
        self.queued.iter().filter_map(|customer| self.customers.get(customer))
    }

    fn take(&mut self, ticket: Ticket) -> Option<QueuedRequest<W>> {
        let waiting = self.waiting.remove(&ticket)?;
        self.update(waiting.customer, |own| _ = own.waiting.remove(&ticket));
        Some(waiting)
    }

    fn stop_counting(&mut self, turn: u64) {
        if let Some((_, customer)) = self.counted.remove(&turn) {
            self.update(customer, |own| own.in_app -= 1);
        }
    }

    fn update(&mut self, customer: u64, change: impl FnOnce(&mut Customer)) {
        let Entry::Occupied(mut own) = self.customers.entry(customer) else { return };
        change(own.get_mut());
        if own.get().waiting.is_empty() {
            self.queued.remove(&customer);
            if own.get().in_app == 0 {
                own.remove();
            }
        }
    }
}
