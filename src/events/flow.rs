//! One stream's decisions: what goes to the client, what waits and what is dropped. No I/O.

use std::sync::Arc;

use bytes::BytesMut;
use tokio::time::Instant;

use super::Live;
use super::budget::{Booking, EventBudget};
use super::label::Label;
use super::lanes::{Lanes, QueuedEvent};
use super::memory::MemoryShare;
use super::notice::{Losses, NoticeFormat};
use super::policy::{CloseReason, EventFate, EventPolicy};
use crate::http::Caller;

/// Past this much unsent output, events stay in their lanes, where they can still be overtaken.
const MAX_OUTPUT: usize = 64 << 10;
/// A stream may always hold this much, however full the others have made the memory.
const FLOOR: usize = 8 << 10;

pub struct Flow {
    /// Whole messages, for the client.
    pub output: BytesMut,
    pub policy: Arc<EventPolicy>,
    pub notice_format: NoticeFormat,
    live: Arc<Live>,
    lanes: Lanes,
    budget: Arc<EventBudget>,
    booking: Option<Booking>,
    losses: Losses,
    share: MemoryShare,
    /// The bytes of a message that has not all arrived.
    partial: usize,
    is_closed: bool,
}

impl Flow {
    pub(super) fn new(live: &Arc<Live>, caller: &Caller, notice_format: NoticeFormat) -> Self {
        let policy = live.policy.load_full();
        policy.open.inc();
        Self {
            output: BytesMut::new(),
            policy,
            notice_format,
            live: Arc::clone(live),
            lanes: Lanes::default(),
            budget: live.budgets.of(caller, Instant::now()),
            booking: None,
            losses: Losses::default(),
            share: MemoryShare::of(&live.streams.memory),
            partial: 0,
            is_closed: false,
        }
    }

    pub fn departure(&self) -> impl Future<Output = ()> + use<> {
        self.live.streams.departures.turn()
    }

    /// All that will ever be sent is in `output`.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn has_waiting_events(&self) -> bool {
        self.lanes.oldest().is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.bytes() == 0 && self.output.is_empty()
    }

    pub fn push_protocol(&mut self, bytes: Box<[u8]>, now: Instant) {
        if !self.is_closed {
            self.lanes.push_urgent(bytes);
            self.sort_out(now);
        }
    }

    pub fn push_event(&mut self, bytes: Box<[u8]>, label: Label, now: Instant) {
        let Label { is_critical, subject, age, channel } = label;
        let expires = now + self.policy.config.max_age.0.saturating_sub(age);
        if self.is_closed {
            self.policy.count(EventFate::Closed);
        } else if is_critical {
            self.policy.count(EventFate::Critical);
            self.push_protocol(bytes, now);
        } else if expires == now {
            self.lose(Some(channel), EventFate::Expired, now);
        } else {
            if self.lanes.push(QueuedEvent { bytes, expires, subject, channel: Some(channel) }) {
                self.policy.count(EventFate::Superseded);
            }
            self.sort_out(now);
        }
    }

    /// Queues a change of position. It is not an event, but must not overtake one.
    pub fn push_position(&mut self, bytes: Box<[u8]>, now: Instant) {
        if !self.is_closed {
            let expires = now + self.policy.config.max_age.0;
            self.lanes.push(QueuedEvent { bytes, expires, subject: None, channel: None });
            self.sort_out(now);
        }
    }

    /// For a channel that is about to end, after which its client would ignore all of this.
    pub fn end_channel(&mut self, channel: u8, now: Instant) {
        self.release(usize::MAX, now);
        for event in std::iter::from_fn(|| self.lanes.pop()).collect::<Vec<_>>() {
            if event.channel == Some(channel) {
                self.lose(event.channel, EventFate::Closed, now);
            } else {
                self.lanes.push(event);
            }
        }
        self.give_notice(now);
    }

    pub fn hold_partial(&mut self, bytes: usize, now: Instant) {
        self.partial = bytes;
        self.advance(now);
    }

    /// Call it when `output` has been taken from, and at `next_deadline`.
    pub fn advance(&mut self, now: Instant) {
        let current = self.live.policy.load();
        if !Arc::ptr_eq(&current, &self.policy) {
            self.booking.take_if(|_| current.rate != self.policy.rate);
            self.policy = Arc::clone(&current);
        }
        if self.output.is_empty() {
            self.output = BytesMut::new();
        }
        if self.notice_due().is_some_and(|due| due <= now) && self.output.len() < self.max_output()
        {
            self.give_notice(now);
        }
        self.sort_out(now);
        self.share.set(self.held());
    }

    /// `None` while only the client's reading, or the app's writing, can change anything.
    pub fn next_deadline(&self) -> Option<Instant> {
        let oldest = self.lanes.oldest();
        let turn = self.booking.filter(|_| oldest.is_some()).map(|booking| booking.at);
        let sending =
            [turn, self.notice_due()].into_iter().filter(|_| self.output.len() < self.max_output());
        sending.chain([oldest.map(|event| event.expires)]).flatten().min()
    }

    pub fn close_for(&mut self, reason: CloseReason, now: Instant) {
        if !self.is_closed {
            self.policy.count_close(reason);
            self.close_with(&self.notice_format.close_message(reason), now);
        }
    }

    /// A close is not delayed, so events that the rate does not allow yet are lost.
    pub fn close_with(&mut self, last: &[u8], now: Instant) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        self.release(usize::MAX, now);
        while let Some(event) = self.lanes.pop() {
            self.lose(event.channel, EventFate::Closed, now);
        }
        self.give_notice(now);
        self.release(usize::MAX, now);
        self.output.extend_from_slice(last);
        self.partial = 0;
    }

    fn sort_out(&mut self, now: Instant) {
        self.release(self.max_output(), now);
        let max_queue = self.policy.config.max_queue.bytes();
        let fair = self.share.fair().max(FLOOR);
        while (self.lanes.bytes() > max_queue || self.held() > fair)
            && let Some(event) = self.lanes.pop()
        {
            self.lose(event.channel, EventFate::Overflow, now);
        }
        // One message may always wait.
        if self.lanes.bytes() > max_queue && self.lanes.urgent_count() > 1 {
            self.close_for(CloseReason::Undeliverable, now);
        } else if self.lanes.bytes() + self.partial > self.share.most().max(MAX_OUTPUT) {
            self.close_for(CloseReason::NoMemory, now);
        }
    }

    fn max_output(&self) -> usize {
        (self.share.fair() / 4).clamp(1, MAX_OUTPUT)
    }

    fn release(&mut self, max_output: usize, now: Instant) {
        while self.output.len() < max_output
            && let Some(bytes) = self.lanes.pop_urgent()
        {
            self.output.extend_from_slice(&bytes);
        }
        while let Some(oldest) = self.lanes.oldest() {
            let (is_expired, is_free) = (oldest.expires <= now, oldest.channel.is_none());
            let size = oldest.bytes.len();
            if !is_expired
                && (self.output.len() >= max_output || !(is_free || self.take_turn(size, now)))
            {
                return;
            }
            let Some(event) = self.lanes.pop() else { return };
            if is_expired {
                self.lose(event.channel, EventFate::Expired, now);
                continue;
            }
            if !is_free {
                self.policy.count(EventFate::Sent);
            }
            self.output.extend_from_slice(&event.bytes);
        }
    }

    fn take_turn(&mut self, bytes: usize, now: Instant) -> bool {
        let rate = self.policy.rate;
        self.booking.get_or_insert_with(|| self.budget.book(rate, bytes, now));
        let due = self.booking.take_if(|booking| booking.at <= now);
        due.map(|booking| self.budget.correct(rate, booking, bytes)).is_some()
    }

    fn lose(&mut self, channel: Option<u8>, fate: EventFate, now: Instant) {
        if let Some(channel) = channel {
            self.policy.count(fate);
            self.losses.add(channel, now);
        }
    }

    fn notice_due(&self) -> Option<Instant> {
        self.losses.due(self.policy.config.on_drop.as_ref()?.every.0)
    }

    fn give_notice(&mut self, now: Instant) {
        let Some(on_drop) = &self.policy.config.on_drop else { return };
        for (channel, count) in self.losses.take(now) {
            let name_at = &self.policy.labeller.name;
            self.lanes.push_urgent(self.notice_format.notice(
                &on_drop.emit,
                name_at,
                channel,
                count,
            ));
        }
    }

    fn held(&self) -> usize {
        self.lanes.bytes() + self.output.len() + self.partial
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.policy.open.dec();
        while let Some(event) = self.lanes.pop() {
            event.channel.inspect(|_| self.policy.count(EventFate::Closed));
        }
    }
}
