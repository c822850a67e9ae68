//! Pods, and their sidecars' traffic with Redis.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::seq::IteratorRandom;

use super::calls::SimulatedEntry;
use super::scenario::{Fault, MILLI, SECOND, Safeguard};
use super::world::World;
use crate::cache::changes::BEAT;
use crate::cache::changes::command::{FeedCommand, FeedMessage, FeedReply, micros};
use crate::cache::changes::tracker::ChangeTracker;
use crate::cache::index::EntryIndex;
use crate::cache::{Announcer, ProvidedService};
use crate::http::{Change, StrayCalls};

/// A reply that takes longer is given up, though its command may still run.
const TIMEOUT: u64 = SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PodKind {
    Current,
    Old,
    Bare,
}

#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct SimulatedPod {
    pub service: Option<usize>,
    pub kind: PodKind,
    /// The version of its app.
    pub build: usize,
    started: u64,
    pub stopped: Option<u64>,
    is_spare: bool,
    is_leaving: bool,
    pub cut_off_until: u64,
    /// Its commands reach Redis in order.
    last_command_at: u64,
    pub index: Arc<EntryIndex>,
    pub changes: ChangeTracker,
    pub announcer: Announcer,
    /// Counts the announcer's rounds, so that a heartbeat that has been overtaken is not sent.
    round: u64,
    is_sending: bool,
    has_news: bool,
    is_polling: bool,
    subscribed: Vec<usize>,
    pub cache: Vec<SimulatedEntry>,
    pub stray_calls: StrayCalls,
}

impl SimulatedPod {
    fn is_endpoint_of(&self, service: usize) -> bool {
        self.service == Some(service) && self.stopped.is_none() && !self.is_spare
    }
}

impl World {
    pub fn start_pod(&mut self, service: Option<usize>, kind: PodKind, build: usize) {
        let (index, pod) = (Arc::<EntryIndex>::default(), self.pods.len());
        let (changes, announcer) = (ChangeTracker::new(Arc::clone(&index)), Announcer::default());
        // Now and then so little that it keeps only a few messages.
        changes.set_room(if self.strikes(Fault::Messages, 0.2) { 8 << 10 } else { 1 << 20 });

        let provided = service.filter(|_| kind == PodKind::Current);
        announcer.provide(provided.map(|own| self.provided(own, false)));
        self.pods.push(SimulatedPod {
            service,
            kind,
            build,
            started: self.now,
            stopped: None,
            is_spare: false,
            is_leaving: false,
            cut_off_until: 0,
            last_command_at: 0,
            index,
            changes,
            announcer,
            round: 0,
            is_sending: false,
            has_news: false,
            is_polling: false,
            subscribed: Vec::new(),
            cache: Vec::new(),
            stray_calls: StrayCalls::default(),
        });
        if provided.is_some() {
            self.send_news(pod);
        }
    }

    fn provided(&self, service: usize, is_spare: bool) -> ProvidedService {
        let settle = if self.scenario.keeps(Safeguard::Settle) { self.scenario.settle } else { 0 };
        let is_spare = is_spare && self.scenario.keeps(Safeguard::SparesApart);
        ProvidedService {
            name: Arc::clone(&self.names[service]),
            settle: Duration::from_micros(settle),
            is_spare,
        }
    }

    pub fn cut_off_beside_a_spare(&mut self, service: usize) {
        let Some(pod) = self.any_pod_of(service) else { return };
        let spare = self.pods.len();
        self.start_pod(Some(service), PodKind::Current, self.pods[pod].build);
        self.pods[spare].is_spare = true;
        self.pods[spare].announcer.provide(Some(self.provided(service, true)));
        self.pods[pod].cut_off_until = u64::MAX;
        self.after(14 * SECOND, move |world| {
            if world.pods[pod].stopped.is_none() {
                world.write_at(pod, 0);
            }
        });
    }

    pub fn stop_pod(&mut self, pod: usize, is_graceful: bool) {
        self.pods[pod].stopped.get_or_insert(self.now);
        if is_graceful {
            self.pods[pod].is_leaving = true;
            self.pods[pod].announcer.leave();
            self.send_news(pod);
            self.after(TIMEOUT, move |world| world.pods[pod].is_leaving = false);
        }
    }

    pub fn any_pod_of(&mut self, service: usize) -> Option<usize> {
        let pods = &self.pods;
        let is_up = |pod: &usize| pods[*pod].is_endpoint_of(service);
        (0..pods.len()).filter(is_up).choose(&mut self.random)
    }

    /// So that its news is often unsent.
    pub fn kill_after_write(&mut self, service: usize) {
        let Some(pod) = self.any_pod_of(service) else { return };
        let (customer, build) = (self.random.random_range(0..2), self.pods[pod].build);
        // A pod that dies before any sidecar has counted it cannot be known of.
        if self.now < self.pods[pod].started + SECOND {
            return;
        }
        self.write_at(pod, customer);
        let (soon, later) = (self.up_to(20 * MILLI), self.up_to(self.scenario.lasts));
        self.after(soon, move |world| world.stop_pod(pod, false));
        if self.random.random() {
            self.after(later, move |world| world.start_pod(Some(service), PodKind::Current, build));
        }
    }

    pub fn roll_out(&mut self, service: usize) {
        let build = self.newest_build(service) + 1;
        for pod in 0..self.pods.len() {
            if self.pods[pod].service == Some(service) && self.pods[pod].stopped.is_none() {
                let (start, overlap) = (self.up_to(SECOND), self.up_to(SECOND));
                self.after(start, move |world| {
                    world.start_pod(Some(service), PodKind::Current, build);
                });
                self.after(start + overlap + SECOND, move |world| world.stop_pod(pod, true));
            }
        }
    }

    pub fn newest_build(&self, service: usize) -> usize {
        let own = self.pods.iter().filter(|pod| pod.service == Some(service));
        own.map(|pod| pod.build).max().unwrap()
    }

    /// When the last pod of a build that has been replaced stopped.
    pub fn retirement(&self, service: usize, build: usize) -> Option<u64> {
        let own = || self.pods.iter().filter(|pod| pod.service == Some(service));
        let replaced = own().filter(|pod| pod.build > build).map(|pod| pod.started).min()?;
        own()
            .filter(|pod| pod.build == build)
            .try_fold(replaced, |last, pod| Some(last.max(pod.stopped?)))
    }

    pub fn announce(&mut self, pod: usize, change: Change) {
        self.pods[pod].announcer.announce_own(change);
        self.send_news(pod);
    }

    fn is_running(&self, pod: usize) -> bool {
        self.pods[pod].stopped.is_none() || self.pods[pod].is_leaving
    }

    fn send_news(&mut self, pod: usize) {
        let (now, is_running) = (self.instant(), self.is_running(pod));
        let own = &mut self.pods[pod];
        own.has_news = own.is_sending;
        if own.is_sending || !is_running {
            return;
        }
        let Some((name, command)) = own.announcer.take_commands(now).into_iter().next() else {
            return;
        };
        (own.is_sending, own.round) = (true, own.round + 1);
        let (service, round) = (own.service.unwrap(), own.round);
        self.send(pod, service, command.clone(), move |world, reply| {
            let now = world.instant();
            let own = &mut world.pods[pod];
            let pause = match own.announcer.conclude(&name, command, reply, now) {
                _ if reply.is_none() => micros(BEAT),
                true if !own.has_news => micros(BEAT),
                _ => MILLI,
            };
            own.is_sending = false;
            world.after(pause, move |world| {
                if world.pods[pod].round == round {
                    world.send_news(pod);
                }
            });
        });
    }

    /// Subscribes to the feeds that have become wanted.
    pub fn follow(&mut self, pod: usize, services: impl Iterator<Item = usize>) {
        for service in services {
            if !self.pods[pod].subscribed.contains(&service) {
                let delay = self.hop();
                self.after(delay, move |world| {
                    if !world.pods[pod].subscribed.contains(&service) {
                        world.pods[pod].subscribed.push(service);
                        world.poll(pod, Some(service));
                    }
                });
            }
        }
        if !std::mem::replace(&mut self.pods[pod].is_polling, true) {
            self.renew_leases(pod);
        }
    }

    fn renew_leases(&mut self, pod: usize) {
        self.after(micros(BEAT), move |world| {
            if world.pods[pod].stopped.is_none() {
                world.poll(pod, None);
                world.renew_leases(pod);
            }
        });
    }

    fn poll(&mut self, pod: usize, only: Option<usize>) {
        let asked = self.instant();
        let replicas = |name: &str| self.replicas_known(pod, name.parse().unwrap());
        let mut followed = self.pods[pod].changes.followed(replicas, asked);
        followed.sort_by(|a, b| a.0.cmp(&b.0));
        for (name, command) in followed {
            let service = name.parse().unwrap();
            if only.is_some_and(|only| only != service) {
                continue;
            }
            self.send(pod, service, command, move |world, reply| {
                let (Some(mut reply), changes) = (reply, &world.pods[pod].changes) else { return };
                if !world.scenario.keeps(Safeguard::LeaseReadsStamp) {
                    reply.stamp = changes.position(&name).unwrap_or(reply.stamp);
                }
                changes.confirm(&name, reply, asked);
            });
        }
    }

    /// A sidecar knows the endpoints of only those services that its app calls.
    fn replicas_known(&self, pod: usize, service: usize) -> usize {
        let calls =
            |own: usize| self.scenario.services[own].calls.iter().any(|call| call.0 == service);
        if !(self.pods[pod].service.is_none_or(calls)
            && self.scenario.keeps(Safeguard::ReplicaCount))
        {
            return 0;
        }
        let up = self.pods.iter().filter(|own| own.is_endpoint_of(service));
        if self.scenario.hidden_pod.is_some() { 1 } else { up.count() }
    }

    fn send(
        &mut self,
        pod: usize,
        service: usize,
        command: FeedCommand,
        replied: impl FnOnce(&mut Self, Option<FeedReply>) + 'static,
    ) {
        if self.now < self.pods[pod].cut_off_until {
            return self.after(MILLI, |world| replied(world, None));
        }
        let delay =
            if self.strikes(Fault::Messages, 0.03) { self.up_to(SECOND) } else { self.hop() };
        let runs_at =
            (self.now + delay).max(self.redis.hangs_until).max(self.pods[pod].last_command_at);
        self.pods[pod].last_command_at = runs_at;
        let (there, back) = (runs_at - self.now, self.hop());
        if there + back > TIMEOUT {
            self.after(there, move |world| _ = world.run(pod, service, &command));
            return self.after(TIMEOUT, |world| replied(world, None));
        }
        self.after(there, move |world| {
            let reply = world.run(pod, service, &command);
            world.after(back, move |world| replied(world, Some(reply)));
        });
    }

    fn run(&mut self, member: usize, service: usize, command: &FeedCommand) -> FeedReply {
        let feed = &mut self.redis.feeds[service];
        let (reply, message) = feed.run(command, member, self.now, self.scenario.without);
        let Some(message) = message.filter(|_| self.now >= self.redis.mute_until) else {
            return reply;
        };
        for pod in 0..self.pods.len() {
            let own = &self.pods[pod];
            if own.subscribed.contains(&service)
                && self.now >= own.cut_off_until
                && !self.strikes(Fault::Messages, 0.2)
            {
                let is_late = self.strikes(Fault::Messages, 0.2);
                let (delay, message) =
                    (if is_late { self.up_to(4 * SECOND) } else { 500 }, message.clone());
                self.after(delay, move |world| world.hear(pod, service, message));
            }
        }
        reply
    }

    fn hear(&mut self, pod: usize, service: usize, mut message: FeedMessage) {
        let (changes, name) = (&self.pods[pod].changes, &self.names[service]);
        if !self.scenario.keeps(Safeguard::GapCheck) {
            message.previous = changes.position(name).unwrap_or(message.previous);
        }
        changes.hear(name, message, self.instant());
    }

    /// The old primary takes a write that its replica never gets, and its messages may be lost.
    pub fn fail_over(&mut self, service: usize) {
        let (replica, behind) = (self.redis.feeds.clone(), 30 * MILLI + self.up_to(SECOND));
        if self.random.random() {
            self.redis.mute_until = self.now + behind;
        }
        let customer = self.random.random_range(0..2);
        self.write(service, customer);
        self.after(behind, move |world| world.redis.feeds = replica);
    }
}
