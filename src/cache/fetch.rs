//! Fetches an answer for its first caller, for those who wait, and for the store.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::coalesce::{FetchLeader, FetchOutcome, JOIN_WINDOW};
use super::entry::{Entry, EntrySource};
use super::first_caller::{Delivery, FirstCaller};
use super::history::AnswerFate;
use super::index::Standing;
use super::rules::{self, OriginExchange, Reuse};
use super::status::Fetched;
use super::store::Found;
use super::{CachePolicy, revalidate};
use crate::http::reuse::Unshareable;
use crate::http::{
    Body, BodyError, Content, Digest, Key, Problem, Reason, Request, Response, Stage, backend_vary,
    fields, timeouts,
};
use crate::memory::{self, HeldBytes, OptionalWork};

/// A body that takes longer streams to its first caller while it is collected.
const HOLD_CALLER: Duration = Duration::from_millis(50);
/// A body of unknown length may be endless, so those who wait are let go after this.
const HOLD_WAITERS: Duration = Duration::from_secs(1);
/// How long requests go without waiting for each other, after an answer that could not be shared.
const UNSHAREABLE_FOR: Duration = Duration::from_mins(1);
const UNSHAREABLE_AFTER_ERROR_FOR: Duration = Duration::from_secs(5);

pub struct Fetch {
    pub policy: Arc<CachePolicy>,
    pub key: Key,
    pub slot: Digest,
    pub source: EntrySource,
    /// What the slot held.
    pub found: Found,
    pub leader: Option<FetchLeader>,
    /// How long it may go on with nobody waiting.
    pub linger: Duration,
}

/// Every way that reading a body can end.
enum Collected {
    Whole,
    /// Too large, or it has trailers: the frame that showed it.
    Unfit(Frame<Bytes>),
    /// In the budget.
    NoRoom,
    Broken(BodyError),
    Unwanted,
}

impl Fetch {
    /// Runs as a task of its own, so that the first caller's hang-up costs the others nothing.
    pub fn start(
        mut self: Box<Self>,
        mut request: Request,
        next: impl Stage,
    ) -> oneshot::Receiver<(Fetched, Delivery)> {
        request.detach();
        request.hints_mut().query = self.policy.query();
        // Those who join may have more time than the first caller, whose client keeps its own.
        if self.leader.is_some() && request.is_grpc() {
            self.linger =
                self.linger.min(timeouts::time_left(request.headers()).unwrap_or(Duration::MAX));
            fields::set(request.headers_mut(), timeouts::GRPC_TIMEOUT, None);
        }
        let (caller, delivery) = FirstCaller::new();
        tokio::task::spawn_local(self.run(request, next, caller));
        delivery
    }

    async fn run(
        mut self: Box<Self>,
        mut request: Request,
        next: impl Stage,
        mut caller: FirstCaller,
    ) {
        let (sent, asked) = (Instant::now(), request.headers().clone());
        // On a POST, a condition asks for a 412 and not a 304.
        let may_validate = !self.policy.is_batched && *request.content() == Content::Unread;
        let to_validate = match &self.found {
            Found::Entry(entry) if entry.lifetime.has_validator && may_validate => {
                Some(Arc::clone(&entry.stored))
            }
            _ => None,
        };
        if !matches!(self.found, Found::Unshareable) {
            revalidate::replace_conditions(request.headers_mut(), to_validate.as_deref());
        }
        let outcome = tokio::select! {
            outcome = next.send(request) => outcome,
            () = self.unwanted(&mut caller, sent) => return,
        };
        let mut response = match outcome {
            Ok(response) => response,
            Err(problem) => return self.fail(caller, problem),
        };
        if let Some(stored) = to_validate.filter(|_| response.status() == StatusCode::NOT_MODIFIED)
        {
            let is_other = revalidate::is_other_version(&stored, response.headers());
            response = revalidate::renewed(&stored, response.headers());
            // RFC 9111 section 4.3.4. The origin has still said that this request may have the old body.
            if let (true, Found::Entry(entry)) = (is_other, &self.found) {
                entry.retire();
                response.extensions_mut().insert(Unshareable(Reason::Response));
            }
            caller.fetched.was_validated = true;
        }

        let (head, body) = response.into_parts();
        match self.assess(&asked, sent, &head, &body) {
            Some(reuse) => {
                self.share(caller, &asked, Response::from_parts(head, body), reuse).await;
            }
            None => caller.deliver(Delivery::Own(Ok(Response::from_parts(head, body)))),
        }
    }

    /// Says how the answer may be reused. If it may not, those who wait are let go.
    pub fn assess(
        &mut self,
        asked: &HeaderMap,
        sent: Instant,
        head: &Parts,
        body: &Body,
    ) -> Option<Reuse> {
        let (key, status, received, clock) =
            (self.key, head.status, Instant::now(), SystemTime::now());
        let exchange = OriginExchange {
            key,
            request: asked,
            status,
            response: &head.headers,
            sent,
            received,
            clock,
        };
        if let Some(own) = self.policy.trusted().filter(|_| status.is_success()) {
            self.policy.cache.changes.witness(&own.provider, head.extensions.get(), received);
        }
        if status.is_client_error() {
            self.retire_found(status);
        }
        let is_too_large = body.size_hint().lower() > self.policy.cache.max_entry as u64;
        let marked = head.extensions.get::<Unshareable>().map(|mark| mark.0.clone());
        let is_split = !backend_vary::fits_audience(key, &head.headers);
        let obstacle = marked
            .or(is_too_large.then_some(Reason::TooLarge))
            .or(is_split.then_some(Reason::SplitBelow));
        let reuse = exchange.reuse(&self.policy.config).filter(|_| obstacle.is_none());
        if reuse.is_none() {
            self.give_up_sharing(status, obstacle.unwrap_or(Reason::Response));
        }
        reuse
    }

    /// Gives a whole answer to the store and to those who wait. Says whether it was stored.
    pub fn complete(&mut self, asked: &HeaderMap, entry: &Arc<Entry>) -> bool {
        let is_stored = self.store(asked, entry);
        self.note_fate(entry, is_stored);
        self.retire_found(entry.stored.status);
        let shared = entry.is_for_waiters.then(|| Arc::clone(entry));
        self.finish(shared.map_or(FetchOutcome::Unshareable, FetchOutcome::Shared));
        is_stored
    }

    async fn share(
        mut self,
        mut caller: FirstCaller,
        asked: &HeaderMap,
        response: Response,
        reuse: Reuse,
    ) {
        let (head, mut body) = response.into_parts();
        let mut collected = HeldBytes::default();
        match self.collect(&mut caller, &head, &mut body, &mut collected).await {
            Collected::Unwanted => {}
            Collected::Broken(error) => {
                caller.feed(Err(error));
                self.fail(caller, Problem::broken_off());
            }
            Collected::Unfit(frame) => {
                let is_too_large = frame.is_data() && !caller.has_fallen_behind();
                let reason = if is_too_large { Reason::TooLarge } else { Reason::Response };
                self.give_up_sharing(head.status, reason);
                caller.start_streaming(&head, &collected);
                caller.feed(Ok(frame));
                caller.hand_over(body);
            }
            Collected::NoRoom => {
                self.give_up_sharing(head.status, Reason::Evicted);
                if collected.is_empty() && !caller.is_streaming() {
                    return caller.deliver(Delivery::Own(Ok(Response::from_parts(head, body))));
                }
                caller.start_streaming(&head, &collected);
                caller.hand_over(body);
            }
            Collected::Whole => {
                let entry = self.policy.entry(self.source.clone(), asked, head, &collected, reuse);
                caller.fetched.is_stored = self.complete(asked, &entry);
                let loan = entry.stored.lend_body();
                caller.deliver(Delivery::Entry(entry, loan));
            }
        }
    }

    async fn collect(
        &mut self,
        caller: &mut FirstCaller,
        head: &Parts,
        body: &mut Body,
        collected: &mut HeldBytes,
    ) -> Collected {
        let received = Instant::now();
        let may_be_endless = body.size_hint().exact().is_none();
        let hold_waiters = if may_be_endless { HOLD_WAITERS } else { JOIN_WINDOW };
        loop {
            if !collected.try_reserve(body.bytes_to_come(), OptionalWork::Store) {
                return Collected::NoRoom;
            }
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = sleep_until(received + HOLD_CALLER), if !caller.is_streaming() => {
                    caller.start_streaming(head, collected);
                    continue;
                }
                () = sleep_until(received + hold_waiters), if self.leader.is_some() => {
                    self.give_up_sharing(head.status, Reason::Stream);
                    continue;
                }
                () = self.unwanted(caller, received) => return Collected::Unwanted,
            };
            let piece = match frame.map(|frame| frame.map(Frame::into_data)) {
                None => return Collected::Whole,
                Some(Err(error)) => return Collected::Broken(error),
                Some(Ok(Err(trailers))) => return Collected::Unfit(trailers),
                Some(Ok(Ok(piece))) => piece,
            };
            if collected.len() + piece.len() > self.policy.cache.max_entry
                || caller.has_fallen_behind()
            {
                return Collected::Unfit(Frame::data(piece));
            }
            collected.extend(&piece);
            if caller.is_streaming() {
                caller.feed(Ok(Frame::data(memory::reserved(piece.to_vec()))));
            }
        }
    }

    /// A shared fetch goes on for a while with nobody waiting: it may be a refresh, and callers
    /// who are quicker to give up than the upstream is to answer should still get a warm cache.
    async fn unwanted(&self, caller: &mut FirstCaller, since: Instant) {
        caller.gone().await;
        if let Some(leader) = &self.leader {
            sleep_until(since + self.linger).await;
            leader.unwatched().await;
        }
    }

    fn store(&self, asked: &HeaderMap, entry: &Arc<Entry>) -> bool {
        let (status, lifetime) = (entry.stored.status, entry.longest_lifetime());
        // What is there may yet be needed to cover this very failure.
        let is_needed = rules::is_outage(status) && self.holds_answer();
        if is_needed || self.policy.cache.store.knows_better(self.slot, self.source.asked) {
            return false;
        }
        // `until_changed` lengthens a 404's life only if it has one.
        let is_unwanted =
            status.is_client_error() && entry.lifetime.keep_until() <= lifetime.received;
        if lifetime.keep_until() > lifetime.received && !is_unwanted {
            let is_current = entry.standing(Instant::now()) == Standing::Current;
            if is_current {
                self.policy.cache.store.insert(self.key.digest, asked, entry);
            }
            return is_current;
        }
        if !entry.is_for_waiters {
            self.mark_unshareable(status);
        } else if rules::supersedes(status) && (status.is_client_error() || self.holds_answer()) {
            self.policy.cache.store.mark_empty(
                self.slot,
                self.source.asked,
                Instant::now() + JOIN_WINDOW,
                false,
            );
        }
        false
    }

    fn note_fate(&self, entry: &Entry, is_stored: bool) {
        let (cache, lifetime) = (&self.policy.cache, &entry.lifetime);
        let fresh_until = entry.longest_lifetime().fresh_until();
        let then =
            entry.tracking.as_ref().map_or(Reason::Expired, |own| own.why_expired(fresh_until));
        let then = self.policy.blame_expiry(then);
        let fate = match self.policy.config.ttl {
            _ if is_stored => AnswerFate::Stored { fresh_until, then },
            _ if !entry.source.ticket.validity.is_untouched() => {
                AnswerFate::Dropped(Reason::Invalidated)
            }
            Some(_) if entry.stored.status.is_success() => AnswerFate::Dropped(then),
            _ if lifetime.is_fresh_on_arrival() => AnswerFate::Dropped(Reason::Invalidated),
            _ => AnswerFate::Dropped(Reason::Response),
        };
        // They differ when the answer is the first to say what it varies by.
        for slot in [self.slot, self.key.digest.and(entry.variant.values)] {
            cache.history.note(slot, fate.clone());
        }
    }

    pub fn give_up_sharing(&mut self, status: StatusCode, reason: Reason) {
        // A want of room says nothing about the next answer.
        if reason != Reason::Evicted {
            self.mark_unshareable(status);
        }
        self.policy.cache.history.note(self.slot, AnswerFate::Dropped(reason));
        self.retire_found(status);
        self.finish(FetchOutcome::Unshareable);
    }

    /// An answer that is still good stays, when the status is only about the one who asked.
    fn mark_unshareable(&self, status: StatusCode) {
        if status == StatusCode::NOT_MODIFIED || (self.holds_answer() && !rules::supersedes(status))
        {
            return;
        }
        let lasts =
            if status.as_u16() < 400 { UNSHAREABLE_FOR } else { UNSHAREABLE_AFTER_ERROR_FOR };
        self.policy.cache.store.mark_empty(
            self.slot,
            self.source.asked,
            Instant::now() + lasts,
            true,
        );
    }

    fn retire_found(&self, status: StatusCode) {
        if let (Found::Entry(entry), true) = (&self.found, rules::supersedes(status)) {
            entry.retire();
        }
    }

    fn holds_answer(&self) -> bool {
        matches!(&self.found, Found::Entry(entry) if !rules::is_outage(entry.stored.status))
    }

    fn fail(mut self, caller: FirstCaller, problem: Problem) {
        self.finish(FetchOutcome::Failed(problem.clone()));
        caller.deliver(Delivery::Own(Err(problem)));
    }

    pub fn finish(&mut self, outcome: FetchOutcome) {
        if let Some(leader) = self.leader.take() {
            leader.finish(outcome);
        }
    }
}
