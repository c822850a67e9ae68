//! Reads and writes, as they go through caches and apps.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rand::RngExt;

use super::pods::PodKind;
use super::scenario::{AskedPage, Caching, Fault, HiddenPod, MILLI, Safeguard};
use super::world::{CUSTOMERS, EDGE, World, Write};
use crate::cache::changes::lasting::Lasting;
use crate::cache::changes::tracker::{LastingTerms, Tracking};
use crate::cache::index::{EntryTicket, Standing};
use crate::config::{Share, WritesAffect};
use crate::http::{Caller, Change, ReadCollector, ReadSet, ReturnedReads, ServiceRead, Subject};

/// For each customer: what its reads are about, and what its writes change.
static SUBJECTS: LazyLock<[([Subject; 2], Change); CUSTOMERS]> = LazyLock::new(|| {
    std::array::from_fn(|customer| {
        let caller = Caller { customer: Some(customer.into()), ..Caller::default() };
        (Subject::of_reader(&caller, Share::Customer), Change::by(&caller, WritesAffect::Customer))
    })
});

pub type Answer = Rc<[AnswerPart]>;

/// What one app read of its own data.
#[derive(Debug, Clone, Copy)]
pub struct AnswerPart {
    pub service: usize,
    /// How many of the writes it includes.
    pub version: usize,
    pub build: usize,
    /// When it last came through a call with no cache, or leaves a plain one. Its age was checked there,
    /// and the caches above add their own, as they would without `until_changed`.
    pub untracked_at: u64,
}

/// A cache's entry. One of a plain route has no tracking.
pub struct SimulatedEntry {
    page: AskedPage,
    answer: Answer,
    asked: u64,
    received: u64,
    tracked: Option<(EntryTicket, Tracking)>,
}

/// Is given a call's answer and read set, or nothing if it failed.
type Then = Box<dyn FnOnce(&mut World, Option<(Answer, Option<ReadSet>)>)>;
/// The same for a provider's response, whose read set is still encoded.
type Respond = Box<dyn FnOnce(&mut World, Option<(Answer, Option<Vec<u8>>)>)>;

/// A request that an app is serving.
struct ServedRequest {
    pod: usize,
    page: AskedPage,
    arrived: u64,
    own: Option<ServiceRead>,
    parts: Vec<AnswerPart>,
    reads: ReadCollector,
    calls_made: usize,
    stray_calls: u64,
    /// Its head has gone after so many calls, and its body takes long.
    head_after: usize,
    respond: Respond,
}

impl World {
    pub fn visit(&mut self, page: AskedPage) {
        self.call(EDGE, page, Box::new(|_, _| {}));
    }

    pub fn write(&mut self, service: usize, customer: usize) {
        let Some(pod) = self.any_pod_of(service) else { return };
        self.write_at(pod, customer);
        let is_witnessed = self.scenario.hidden_pod == Some(HiddenPod::WithNoSidecar);
        if is_witnessed && self.pods[pod].kind == PodKind::Bare {
            self.after(20 * MILLI, move |world| world.witness(EDGE, service));
        }
    }

    pub fn write_at(&mut self, pod: usize, customer: usize) {
        let (service, settle) = (self.pods[pod].service.unwrap(), self.scenario.settle);
        let (visible_at, takes) = (self.now + self.up_to(settle), self.up_to(20 * MILLI));
        self.writes[service][customer].push(Write { visible_at, answered_at: self.now + takes });
        let repeats = settle > 0 && self.scenario.keeps(Safeguard::Settle);
        self.after(takes, move |world| world.tell(pod, customer));
        if repeats && self.pods[pod].kind == PodKind::Current {
            self.after(takes + settle, move |world| world.tell(pod, customer));
        }
    }

    fn tell(&mut self, pod: usize, customer: usize) {
        let own = &self.pods[pod];
        let service = own.service.unwrap();
        match own.kind {
            _ if own.stopped.is_some() => {}
            PodKind::Current if self.scenario.services[service].affects_customer => {
                self.announce(pod, SUBJECTS[customer].1.clone());
            }
            PodKind::Current => self.announce(pod, Change::Everything),
            PodKind::Old if self.now >= own.cut_off_until => {
                self.redis.feeds[service].old_writes += 1;
            }
            PodKind::Old | PodKind::Bare => {}
        }
    }

    fn witness(&mut self, pod: usize, service: usize) {
        if self.scenario.keeps(Safeguard::Witness) {
            self.pods[pod].changes.veto(&self.names[service], self.instant());
            self.follow(pod, [service].into_iter());
        }
    }

    fn untracked(&self, answer: &Answer, kept_for: u64) -> Answer {
        let dated = |part: &AnswerPart| AnswerPart {
            untracked_at: part.untracked_at.max(self.now + kept_for),
            ..*part
        };
        answer.iter().map(dated).collect()
    }

    fn token_of(&self, pod: usize, page: AskedPage) -> Option<u64> {
        self.token_expires.filter(|_| pod == EDGE && page.customer == 0)
    }

    fn call(&mut self, pod: usize, page: AskedPage, then: Then) {
        let asked = self.now;
        if let Some(kept) =
            self.pods[pod].cache.iter().find(|kept| kept.page == page && self.is_fresh(kept))
        {
            let (mut answer, set) = (Rc::clone(&kept.answer), self.export(pod, kept));
            // In the moment that a new subscription takes, its first answers have only their `ttl`.
            let is_unconfirmed =
                kept.tracked.as_ref().is_some_and(|own| !own.0.validity.is_confirmed());
            if is_unconfirmed && self.scenario.is_calm() && asked < kept.received + 10 * MILLI {
                answer = self.untracked(&answer, 0);
            }
            self.tally.beyond_ttl += u64::from(asked > kept.received + self.scenario.ttl);
            if kept.tracked.is_some() && self.token_of(pod, page).is_some_and(|end| end <= asked) {
                self.tally.breach = Some(format!("{page:?} outlived its token"));
            }
            self.check(page, &answer, asked);
            return then(self, Some((answer, Some(set))));
        }
        let Some(provider) = self.any_pod_of(page.service) else { return then(self, None) };
        let (own, name) = (&self.pods[pod], &self.names[page.service]);
        let caching = match own.kind {
            PodKind::Current => self.scenario.services[page.service].caching,
            PodKind::Old | PodKind::Bare => Caching::Off,
        };
        let ticket = (caching == Caching::UntilChanged)
            .then(|| (own.changes.position(name), own.index.ticket(name, "/", true)));
        let respond: Respond = Box::new(move |world, response| {
            let Some((answer, encoded)) = response.filter(|_| world.pods[pod].stopped.is_none())
            else {
                return then(world, None);
            };
            world.check(page, &answer, asked);
            if caching == Caching::Off {
                return then(world, Some((answer, None)));
            }
            let answer = if caching == Caching::Plain {
                world.untracked(&answer, world.scenario.ttl)
            } else {
                answer
            };
            let mut kept = SimulatedEntry {
                page,
                answer: Rc::clone(&answer),
                asked,
                received: world.now,
                tracked: None,
            };
            if let Some((heard, ticket)) = ticket {
                let tracking = world.admit(pod, &kept, &ticket, heard, encoded.as_deref());
                kept.tracked = Some((ticket, tracking));
            }
            let (set, is_fresh) = (world.export(pod, &kept), world.is_fresh(&kept));
            let cache = &mut world.pods[pod].cache;
            if is_fresh && cache.iter().all(|old| old.page != page || old.asked < asked) {
                cache.retain(|old| old.page != page);
                cache.push(kept);
            }
            then(world, Some((answer, Some(set))));
        });
        let delay = self.hop();
        self.after(delay, move |world| world.serve(provider, page, respond));
    }

    fn admit(
        &mut self,
        pod: usize,
        kept: &SimulatedEntry,
        ticket: &EntryTicket,
        heard: Option<u64>,
        encoded: Option<&[u8]>,
    ) -> Tracking {
        let (asked, changes) = (self.instant_at(kept.asked), &self.pods[pod].changes);
        let lasting = Lasting {
            provider: Arc::clone(&self.names[kept.page.service]),
            until_changed: Duration::from_hours(1),
            share: Share::Customer,
            has_fixed_paths: true,
            distrust: Arc::default(),
        };
        let returned = encoded.and_then(|bytes| ReturnedReads::decode(bytes, asked));
        let (mut set, is_stamped) = lasting.read_set("/", heard, asked, returned.as_ref());
        if !self.scenario.keeps(Safeguard::Admission) {
            for read in &mut set.reads {
                read.stamp = changes.position(&read.service).unwrap_or(read.stamp);
            }
        }
        if !self.scenario.keeps(Safeguard::InheritedAge) {
            set.verified = asked;
        }
        let token =
            self.token_of(pod, kept.page).filter(|_| self.scenario.keeps(Safeguard::TokenExpiry));
        let terms = LastingTerms {
            asked,
            received: self.instant(),
            ttl: Duration::from_micros(self.scenario.ttl),
            until_changed: lasting.until_changed,
            token_expires: token.map(|end| self.instant_at(end)),
            is_stamped,
        };
        let services: Vec<usize> =
            set.reads.iter().map(|read| read.service.parse().unwrap()).collect();
        let tracking = changes.admit(ticket, &[], set, terms);
        self.follow(pod, services.into_iter());
        if !is_stamped {
            self.witness(pod, kept.page.service);
        }
        tracking
    }

    fn is_fresh(&self, kept: &SimulatedEntry) -> bool {
        let (Some((EntryTicket { validity, .. }, tracking)), now) = (&kept.tracked, self.instant())
        else {
            return self.now < kept.received + self.scenario.ttl;
        };
        let has_lease = self.scenario.keeps(Safeguard::Lease);
        let end = if has_lease { tracking.fresh_until(validity, now) } else { tracking.longest() };
        now < end && validity.standing(|| tracking.after_write(validity, now)) == Standing::Current
    }

    fn export(&self, pod: usize, kept: &SimulatedEntry) -> ReadSet {
        let (now, expires) = (self.instant(), self.instant_at(kept.received + self.scenario.ttl));
        match &kept.tracked {
            Some((ticket, tracking)) => {
                self.pods[pod].changes.export(tracking, &ticket.validity, now)
            }
            None => ReadSet {
                expires: self.scenario.keeps(Safeguard::PlainExpiry).then_some(expires),
                ..ReadSet::empty(now)
            },
        }
    }

    fn serve(&mut self, pod: usize, page: AskedPage, respond: Respond) {
        let stamped = self.pods[pod].announcer.stamp(self.instant());
        let callers = SUBJECTS[page.customer].0.to_vec();
        let writes = &self.writes[page.service][page.customer];
        let version = writes.iter().take_while(|write| write.visible_at <= self.now).count();
        let serving = ServedRequest {
            pod,
            page,
            arrived: self.now,
            own: stamped.map(|(service, stamp)| ServiceRead {
                service,
                stamp,
                callers,
                names: Vec::new(),
            }),
            parts: vec![AnswerPart {
                service: page.service,
                version,
                build: self.pods[pod].build,
                untracked_at: 0,
            }],
            reads: ReadCollector::new(self.instant()),
            calls_made: 0,
            stray_calls: self.pods[pod].stray_calls.count(),
            head_after: if self.strikes(Fault::StreamsHead, 0.3) {
                self.random.random_range(0..2)
            } else {
                usize::MAX
            },
            respond,
        };
        self.go_on(Box::new(serving));
    }

    fn go_on(&mut self, mut serving: Box<ServedRequest>) {
        let ServedRequest { pod, page, calls_made, .. } = *serving;
        let calls = &self.scenario.services[page.service].calls;
        let Some(&(service, is_composed)) = calls.get(calls_made).filter(|_| page.is_composed)
        else {
            let work = self.up_to(30 * MILLI);
            return self.after(work, |world| world.finish(*serving));
        };
        let is_stray = self.strikes(Fault::DropsTracestate, 0.3);
        let is_seen = !is_stray && calls_made < serving.head_after;
        if is_stray {
            self.pods[pod].stray_calls.begin_call();
        }
        serving.calls_made += 1;
        if is_seen {
            serving.reads.begin_call();
        }
        let then: Then = Box::new(move |world, outcome| {
            let Some((answer, set)) = outcome else { return (serving.respond)(world, None) };
            let is_dated = set.is_some()
                && world.scenario.services[service].caching == Caching::UntilChanged
                && calls_made < serving.head_after;
            serving
                .parts
                .extend(if is_dated { answer } else { world.untracked(&answer, 0) }.iter());
            if is_stray {
                world.pods[pod].stray_calls.end_call(set.as_ref());
            }
            if is_seen {
                serving.reads.end_call(set.as_ref());
            }
            world.go_on(serving);
        });
        self.call(pod, AskedPage { service, is_composed, ..page }, then);
    }

    fn finish(&mut self, serving: ServedRequest) {
        let ServedRequest {
            pod,
            arrived,
            own,
            parts,
            mut reads,
            stray_calls,
            head_after,
            respond,
            ..
        } = serving;
        let (provider, scenario) = (&self.pods[pod], &self.scenario);
        let is_whole = (!provider.stray_calls.charge(stray_calls, &mut reads)
            || !scenario.keeps(Safeguard::StrayCalls))
            && (head_after == usize::MAX || !scenario.keeps(Safeguard::WholeAnswer));
        let mut encoded = Vec::new();
        let returned = ReturnedReads { own, below: reads.finish(is_whole) };
        returned.encode(self.instant_at(arrived), &mut encoded).unwrap();
        let encoded = (provider.kind == PodKind::Current).then_some(encoded);
        let response = provider.stopped.is_none().then(|| (parts.into(), encoded));
        let delay = self.hop();
        self.after(delay, |world| respond(world, response));
    }
}
