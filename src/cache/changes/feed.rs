//! What one sidecar has heard of one service's changes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::command::{FeedCommand, FeedMessage, FeedReply, micros};
use super::{BEAT, LEASE};
use crate::cache::index::Validity;
use crate::http::{Change, ChangeStamp, ServiceRead, Subject};

/// An answer whose fetch took longer keeps only its `ttl`, if its service has changed meanwhile.
const KEEP_MESSAGES: Duration = Duration::from_secs(30);
/// How long a service has no lease after it has answered through no member.
const VETO_FOR: Duration = Duration::from_secs(10);
/// A waiting answer's `Validity` may be kept by the feed alone.
const WAITING_BYTES: usize = 160;

pub struct ChangeFeed {
    pub lease: Arc<FeedLease>,
    /// While an answer that rests on it may be in a cache, here or further up.
    pub wanted_until: Instant,
    /// The stamp before the first of `heard`. No message has been missed since.
    start: Option<ChangeStamp>,
    started: Instant,
    heard: VecDeque<HeardChange>,
    heard_bytes: usize,
    /// Answers with a stamp that has not been heard yet.
    waiting: Vec<(ChangeStamp, Arc<Validity>)>,
    /// A reply whose stamp had not been heard, and when it was asked for.
    due: Option<(FeedReply, Instant)>,
    veto_until: Instant,
    /// The most that it has had since Redis was last told. A pod may come and go in an outage.
    replicas: usize,
}

struct HeardChange {
    stamp: ChangeStamp,
    change: Change,
    at: Instant,
}

/// Until when a service's answers may outlast their `ttl`. Hits read it without a lock.
#[derive(Debug)]
pub struct FeedLease {
    origin: Instant,
    micros: AtomicU64,
}

/// What the messages since a read's stamp say of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FeedVerdict {
    /// None concerns it, or its stamp is yet to come and it waits for that.
    Clear,
    /// Not all of them are known.
    Unheard,
    Doubtful(Instant),
    Outdated(Instant),
}

impl ChangeFeed {
    pub fn new(now: Instant) -> Self {
        Self {
            lease: Arc::new(FeedLease { origin: now - LEASE, micros: AtomicU64::new(0) }),
            wanted_until: now,
            start: None,
            started: now,
            heard: VecDeque::new(),
            heard_bytes: 0,
            waiting: Vec::new(),
            due: None,
            veto_until: now,
            replicas: 0,
        }
    }

    pub fn position(&self) -> Option<ChangeStamp> {
        self.heard.back().map(|last| last.stamp).or(self.start)
    }

    /// `room` is the bytes that this feed may take.
    pub fn admit(
        &mut self,
        read: &ServiceRead,
        validity: &Arc<Validity>,
        room: usize,
        now: Instant,
    ) -> FeedVerdict {
        if self.position().is_none_or(|position| position < read.stamp) {
            if self.waiting.len() * WAITING_BYTES > room / 2 {
                return FeedVerdict::Unheard;
            }
            validity.await_stamp();
            self.waiting.push((read.stamp, Arc::clone(validity)));
            return FeedVerdict::Clear;
        }
        let first = self.heard.partition_point(|own| own.stamp <= read.stamp);
        let concerns = |named: &[Subject]| read.subjects().any(|own| named.contains(&own));
        let judge = |heard: &HeardChange| match &heard.change {
            Change::Of(named) => concerns(named).then_some(FeedVerdict::Outdated(heard.at)),
            Change::Everything => Some(FeedVerdict::Outdated(heard.at)),
            Change::Unknown => Some(FeedVerdict::Doubtful(heard.at)),
        };
        let otherwise = match self.has(read.stamp) {
            true => FeedVerdict::Clear,
            // It only just came too early, and the next fetch will not.
            false if now < self.started + BEAT => FeedVerdict::Doubtful(self.started),
            false => FeedVerdict::Unheard,
        };
        self.heard.range(first..).find_map(judge).unwrap_or(otherwise)
    }

    /// Whether it comes after all that was heard. Only then is it to be given to `hear`.
    pub fn is_news(&self, message: &FeedMessage) -> bool {
        self.position().is_none_or(|position| position < message.stamp)
    }

    pub fn shows_gap(&self, message: &FeedMessage) -> bool {
        self.position().is_some_and(|position| position != message.previous)
    }

    pub fn hear(&mut self, message: FeedMessage, room: usize, now: Instant) {
        let FeedMessage { previous, stamp, change } = message;
        if self.position() != Some(previous) {
            self.restart_at(previous, now);
        }
        let heard = HeardChange { stamp, change, at: now };
        self.heard_bytes += heard.size();
        self.heard.push_back(heard);
        self.resolve();
        self.trim(room, now);
    }

    /// Whether the last reply's stamp has had time to come, and has not.
    pub fn has_missed(&self, reply: &FeedReply, asked: Instant) -> bool {
        !self.has(reply.stamp) && self.due.is_some_and(|(_, before)| before + BEAT / 2 <= asked)
    }

    pub fn confirm(&mut self, reply: FeedReply, asked: Instant) {
        if self.position().is_none() || self.has_missed(&reply, asked) {
            self.restart_at(reply.stamp, asked);
        }
        self.replicas = 0;
        if self.due.is_none() || self.has(reply.stamp) {
            self.due = Some((reply, asked));
        }
        self.resolve();
    }

    pub fn veto(&mut self, now: Instant) {
        self.veto_until = now + VETO_FOR;
        self.wanted_until = self.wanted_until.max(self.veto_until);
    }

    /// What to ask Redis, for a service that has so many `replicas` now.
    pub fn question(&mut self, replicas: usize, now: Instant) -> FeedCommand {
        self.replicas = self.replicas.max(replicas);
        let veto_for = self.veto_until.saturating_duration_since(now);
        FeedCommand { replicas: self.replicas, veto_for, ..FeedCommand::default() }
    }

    pub fn trim(&mut self, room: usize, now: Instant) {
        while let Some(first) = self.heard.front()
            && (self.heard_bytes > room / 2 || first.at + KEEP_MESSAGES < now)
        {
            (self.start, self.heard_bytes) = (Some(first.stamp), self.heard_bytes - first.size());
            self.heard.pop_front();
        }
        self.heard.shrink_to(2 * self.heard.len());
    }

    fn has(&self, stamp: ChangeStamp) -> bool {
        self.start == Some(stamp)
            || self.heard.binary_search_by_key(&stamp, |own| own.stamp).is_ok()
    }

    fn restart_at(&mut self, stamp: ChangeStamp, now: Instant) {
        (self.start, self.started, self.due, self.heard_bytes) = (Some(stamp), now, None, 0);
        self.heard.clear();
        self.lease.micros.store(0, Ordering::Release);
    }

    /// Settles what was waiting for a stamp that has now come, or gone by.
    fn resolve(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        for (stamp, validity) in waiting.extract_if(.., |own| Some(own.0) <= self.position()) {
            if self.has(stamp) { validity.confirm_stamp() } else { validity.doubt() }
        }
        waiting.shrink_to(2 * waiting.len());
        self.waiting = waiting;
        if let Some((reply, asked)) = self.due.filter(|(reply, _)| self.has(reply.stamp)) {
            self.due = None;
            if let Some(left) = reply.lag.and_then(|lag| LEASE.checked_sub(lag)) {
                self.lease.extend_to(asked + left);
            }
        }
    }
}

impl HeardChange {
    fn size(&self) -> usize {
        let named = if let Change::Of(named) = &self.change { named.capacity() } else { 0 };
        2 * size_of::<Self>() + named * size_of::<Subject>()
    }
}

impl FeedLease {
    pub fn ends(&self) -> Instant {
        self.origin + Duration::from_micros(self.micros.load(Ordering::Acquire))
    }

    fn extend_to(&self, end: Instant) {
        self.micros.fetch_max(micros(end.saturating_duration_since(self.origin)), Ordering::AcqRel);
    }
}
