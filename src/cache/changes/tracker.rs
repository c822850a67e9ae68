//! Decides how long an answer may be kept, from its read set and the feeds of its services.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::LEASE;
use super::command::{FeedCommand, FeedMessage, FeedReply};
use super::feed::{ChangeFeed, FeedLease, FeedVerdict};
use crate::cache::index::{EntryIndex, EntryTicket, Standing, Validity};
use crate::http::{Change, ChangeStamp, ReadSet, Reason, ServiceRead, Subject};

const MAX_FEEDS: usize = 1024;
/// An answer that would leave each feed less than this keeps only its `ttl`.
const MIN_FEED_BYTES: usize = 2 << 10;
/// A feed stays subscribed for a while after its last answer, so that the next need not wait.
const LINGER: Duration = Duration::from_secs(30);

pub struct ChangeTracker {
    index: Arc<EntryIndex>,
    /// Held while a message is applied and while an answer is admitted, so neither overtakes.
    feeds: Mutex<HashMap<Arc<str>, ChangeFeed>>,
    /// What all feeds together may take.
    room: AtomicUsize,
    /// A feed is wanted that was not.
    pub wanted: Notify,
}

/// What the route allows one answer.
#[derive(Debug, Clone, Copy)]
pub struct LastingTerms {
    pub asked: Instant,
    pub received: Instant,
    pub ttl: Duration,
    pub until_changed: Duration,
    pub token_expires: Option<Instant>,
    /// The provider's sidecar has vouched for it.
    pub is_stamped: bool,
}

/// What an answer on an `until_changed` route rests on.
#[derive(Debug)]
pub struct Tracking {
    reads: Box<[ServiceRead]>,
    leases: Box<[Arc<FeedLease>]>,
    verified: Instant,
    ttl_ends: Instant,
    /// How long it may last if nothing changes.
    until: Instant,
    pub token_expires: Option<Instant>,
    is_stamped: bool,
    pub has_plain_part: bool,
    /// Why it cannot outlast its `ttl`, if it cannot.
    obstacle: Option<Reason>,
    /// A request that came later must not get it by joining its fetch.
    pub joinable_until: Instant,
}

impl ChangeTracker {
    pub fn new(index: Arc<EntryIndex>) -> Self {
        Self { index, feeds: Mutex::default(), room: AtomicUsize::new(0), wanted: Notify::new() }
    }

    pub fn set_room(&self, bytes: usize) {
        self.room.store(bytes, Ordering::Relaxed);
    }

    /// The last message heard. An answer that is asked for from now on includes its change.
    pub fn position(&self, service: &str) -> Option<ChangeStamp> {
        self.feeds.lock().get(service)?.position()
    }

    pub fn admit(
        &self,
        ticket: &EntryTicket,
        tags: &[Subject],
        set: ReadSet,
        terms: LastingTerms,
    ) -> Tracking {
        let LastingTerms { asked, received, ttl, token_expires, is_stamped, .. } = terms;
        let verified = set.verified.min(asked);
        let within_token = |at: Instant| token_expires.map_or(at, |own| own.min(at));
        // Counted from its oldest part, so that the `ttl`s of a chain of caches do not add up.
        let ttl_ends = within_token(received.min(verified + LEASE) + ttl);
        let longest = within_token(received + terms.until_changed);
        let until = set.expires.map_or(longest, |own| own.min(longest));
        let mut tracking = Tracking {
            leases: Box::default(),
            has_plain_part: set.has_plain_part,
            reads: set.reads.into(),
            verified,
            ttl_ends,
            until,
            token_expires,
            is_stamped,
            obstacle: (until < longest && until <= ttl_ends).then_some(Reason::UntrackedRead),
            joinable_until: verified + LEASE + ttl,
        };
        if !is_stamped {
            tracking.keep_to_ttl(Reason::NoStamp);
        }

        let (mut feeds, validity) = (self.feeds.lock(), &ticket.validity);
        let mut changed_at = ticket.list(tags, &tracking.reads, asked);
        let (mut leases, mut has_heard_all) = (Vec::with_capacity(tracking.reads.len()), true);
        for read in &tracking.reads {
            let room = self.room_of_each(&feeds);
            let Some(feed) = self.want(&mut feeds, &read.service, received) else {
                has_heard_all = false;
                continue;
            };
            feed.wanted_until = feed.wanted_until.max(tracking.longest());
            leases.push(Arc::clone(&feed.lease));
            let (mark, at): (fn(&Validity), _) = match feed.admit(read, validity, room, received) {
                FeedVerdict::Clear => continue,
                FeedVerdict::Unheard => {
                    has_heard_all = false;
                    continue;
                }
                FeedVerdict::Doubtful(at) => (Validity::doubt, at),
                FeedVerdict::Outdated(at) => (Validity::outdate, at),
            };
            mark(validity);
            changed_at = Some(changed_at.map_or(at, |other| other.min(at)));
        }
        if !has_heard_all {
            validity.await_stamp();
            tracking.keep_to_ttl(Reason::NoLease);
        }
        tracking.leases = leases.into();
        tracking.joinable_until =
            tracking.joinable_until.min(changed_at.unwrap_or(tracking.joinable_until));
        tracking
    }

    /// What an answer that is built from this one rests on.
    pub fn export(&self, tracking: &Tracking, validity: &Validity, now: Instant) -> ReadSet {
        let Tracking { verified, until, has_plain_part, .. } = *tracking;
        let mut set = ReadSet {
            reads: tracking.reads.to_vec(),
            verified,
            expires: Some(until),
            has_plain_part,
        };
        let feeds = self.feeds.lock();
        let is_clear =
            validity.is_confirmed() && validity.standing(|| Standing::Current) == Standing::Current;
        if is_clear {
            // No message heard so far concerns it, so a caller needs to have heard only later ones.
            for read in &mut set.reads {
                let position = feeds.get(&read.service).and_then(ChangeFeed::position);
                read.stamp = position.unwrap_or(read.stamp);
            }
            if let Some(end) = tracking.lease_end(validity).filter(|_| now < until) {
                set.verified = set.verified.max(end - LEASE);
            }
        }
        set
    }

    /// Says whether it shows that a message was missed.
    pub fn hear(&self, service: &str, message: FeedMessage, now: Instant) -> bool {
        let mut feeds = self.feeds.lock();
        let room = self.room_of_each(&feeds);
        let Some(feed) = feeds.get_mut(service).filter(|feed| feed.is_news(&message)) else {
            return false;
        };
        // First, so that no lease or confirmation is seen before the change that it covers.
        let has_gap = feed.shows_gap(&message);
        if has_gap {
            self.index.change(service, &Change::Unknown);
        }
        self.index.change(service, &message.change);
        feed.hear(message, room, now);
        has_gap
    }

    /// Says whether it shows that a message was missed.
    pub fn confirm(&self, service: &str, reply: FeedReply, asked: Instant) -> bool {
        let mut feeds = self.feeds.lock();
        let Some(feed) = feeds.get_mut(service) else { return false };
        let has_missed = feed.has_missed(&reply, asked);
        if has_missed {
            self.index.change(service, &Change::Unknown);
        }
        feed.confirm(reply, asked);
        has_missed
    }

    /// For a service that has answered through a pod whose writes nobody announces.
    pub fn veto(&self, service: &Arc<str>, now: Instant) {
        if let Some(feed) = self.want(&mut self.feeds.lock(), service, now) {
            feed.veto(now);
        }
    }

    /// The feeds to follow, each with what to ask of it. It drops those that are not wanted.
    pub fn followed(
        &self,
        replicas: impl Fn(&str) -> usize,
        now: Instant,
    ) -> Vec<(Arc<str>, FeedCommand)> {
        let mut feeds = self.feeds.lock();
        feeds.retain(|_, feed| now < feed.wanted_until + LINGER);
        let room = self.room_of_each(&feeds);
        let one = |(service, feed): (&Arc<str>, &mut ChangeFeed)| {
            feed.trim(room, now);
            (Arc::clone(service), feed.question(replicas(service), now))
        };
        feeds.iter_mut().map(one).collect()
    }

    pub fn has_feeds(&self) -> bool {
        !self.feeds.lock().is_empty()
    }

    /// How many feeds have a lease, and how many have none.
    pub fn count_leases(&self, now: Instant) -> [usize; 2] {
        let feeds = self.feeds.lock();
        let leased = feeds.values().filter(|feed| now < feed.lease.ends()).count();
        [leased, feeds.len() - leased]
    }

    fn want<'a>(
        &self,
        feeds: &'a mut HashMap<Arc<str>, ChangeFeed>,
        service: &Arc<str>,
        now: Instant,
    ) -> Option<&'a mut ChangeFeed> {
        let most = MAX_FEEDS.min(self.room.load(Ordering::Relaxed) / MIN_FEED_BYTES).max(1);
        if !feeds.contains_key(service) && feeds.len() < most {
            feeds.insert(Arc::clone(service), ChangeFeed::new(now));
            self.wanted.notify_one();
        }
        feeds.get_mut(service)
    }

    fn room_of_each(&self, feeds: &HashMap<Arc<str>, ChangeFeed>) -> usize {
        self.room.load(Ordering::Relaxed) / feeds.len().max(1)
    }
}

impl Tracking {
    /// The end of its freshness, as far as is known at `now`.
    pub fn fresh_until(&self, validity: &Validity, now: Instant) -> Instant {
        self.ttl_ends.max(match self.lease_end(validity) {
            Some(end) if now < end => self.until,
            Some(end) => self.until.min(end),
            None => self.ttl_ends,
        })
    }

    /// A write to its path may have been for others. The feed says so, while its lease holds.
    pub fn after_write(&self, validity: &Validity, now: Instant) -> Standing {
        match self.is_stamped {
            true if self.is_leased(validity, now) => Standing::Current,
            true => Standing::Doubtful,
            false => Standing::Outdated,
        }
    }

    pub fn is_leased(&self, validity: &Validity, now: Instant) -> bool {
        self.lease_end(validity).is_some_and(|end| now < end)
    }

    pub fn may_outlast_ttl(&self) -> bool {
        self.obstacle.is_none()
    }

    pub fn longest(&self) -> Instant {
        self.ttl_ends.max(self.until)
    }

    pub fn why_expired(&self, now: Instant) -> Reason {
        let otherwise = if now < self.until { Reason::NoLease } else { Reason::Expired };
        self.obstacle.clone().unwrap_or(otherwise)
    }

    pub fn weight(&self) -> usize {
        let of_read = |read: &ServiceRead| {
            let subjects = read.callers.capacity() + read.names.capacity();
            size_of_val(read) + 32 + read.service.len() + subjects * size_of::<Subject>()
        };
        size_of::<Self>() + self.reads.iter().map(of_read).sum::<usize>()
    }

    fn keep_to_ttl(&mut self, reason: Reason) {
        self.until = self.until.min(self.verified);
        self.obstacle = self.obstacle.take().filter(|_| reason != Reason::NoStamp).or(Some(reason));
    }

    fn lease_end(&self, validity: &Validity) -> Option<Instant> {
        self.leases.iter().map(|lease| lease.ends()).min().filter(|_| validity.is_confirmed())
    }
}
