//! The clock, what is planned to happen, and the checker.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use super::calls::Answer;
use super::pods::{PodKind, SimulatedPod};
use super::redis::SimulatedRedis;
use super::scenario::{AskedPage, Fault, HiddenPod, MILLI, SECOND, Scenario};

pub const CUSTOMERS: usize = 2;
/// The pod that outside requests come to. It provides no service.
pub const EDGE: usize = 0;

type Event = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub scenario: Scenario,
    pub random: SmallRng,
    pub now: u64,
    origin: Instant,
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<Option<Event>>,
    pub names: Vec<Arc<str>>,
    pub pods: Vec<SimulatedPod>,
    pub redis: SimulatedRedis,
    /// By service and customer, oldest first.
    pub writes: Vec<[Vec<Write>; CUSTOMERS]>,
    /// That of the first customer, at the edge.
    pub token_expires: Option<u64>,
    pub tally: HistoryOutcome,
}

pub struct Write {
    pub visible_at: u64,
    pub answered_at: u64,
}

#[derive(Default)]
pub struct HistoryOutcome {
    pub answers: u64,
    pub beyond_ttl: u64,
    pub breach: Option<String>,
}

impl World {
    pub fn play(scenario: Scenario) -> HistoryOutcome {
        let count = scenario.services.len();
        let mut world = Self {
            random: SmallRng::seed_from_u64(!scenario.seed),
            now: 0,
            origin: Instant::now() + Duration::from_hours(1),
            queue: BinaryHeap::new(),
            events: Vec::with_capacity(2048),
            names: (0..count).map(|service| service.to_string().into()).collect(),
            pods: Vec::new(),
            redis: SimulatedRedis::new(count),
            writes: (0..count).map(|_| Default::default()).collect(),
            token_expires: None,
            tally: HistoryOutcome::default(),
            scenario,
        };
        world.plan_pods();
        world.plan_traffic();
        world.scenario.faults.clone().into_iter().for_each(|fault| world.plan_fault(fault));
        while let Some(Reverse((at, number))) = world.queue.pop()
            && at < world.scenario.lasts
            && world.tally.breach.is_none()
        {
            world.now = at;
            world.events[number].take().unwrap()(&mut world);
        }
        world.tally
    }

    pub fn after(&mut self, delay: u64, event: impl FnOnce(&mut Self) + 'static) {
        self.queue.push(Reverse((self.now + delay, self.events.len())));
        self.events.push(Some(Box::new(event)));
    }

    pub fn instant(&self) -> Instant {
        self.instant_at(self.now)
    }

    pub fn instant_at(&self, time: u64) -> Instant {
        self.origin + Duration::from_micros(time)
    }

    pub fn up_to(&mut self, most: u64) -> u64 {
        self.random.random_range(0..=most)
    }

    pub fn hop(&mut self) -> u64 {
        100 + self.up_to(2 * MILLI)
    }

    /// Whether it happens this time, in a history that has it.
    pub fn strikes(&mut self, fault: Fault, odds: f64) -> bool {
        self.scenario.has(fault) && self.random.random_bool(odds)
    }

    pub fn check(&mut self, page: AskedPage, answer: &Answer, asked: u64) {
        self.tally.answers += 1;
        for part in answer.iter() {
            let missed = self.writes[part.service][page.customer][part.version..].iter();
            let written = missed.map(|write| write.answered_at).min();
            let outdated =
                written.into_iter().chain(self.retirement(part.service, part.build)).min();
            if let Some(age) = outdated.and_then(|at| asked.checked_sub(at.max(part.untracked_at)))
                && age > self.scenario.promise()
            {
                let (age, at) = (age / MILLI, asked / MILLI);
                self.tally.breach =
                    Some(format!("at {at} ms, {page:?} had {part:?}, {age} ms stale"));
            }
        }
    }

    fn plan_pods(&mut self) {
        self.start_pod(None, PodKind::Current, 0);
        for service in 0..self.names.len() {
            for _ in 0..self.scenario.services[service].pods {
                self.start_pod(Some(service), PodKind::Current, 0);
            }
        }
        if let Some(hidden) = self.scenario.hidden_pod {
            let kind =
                if hidden == HiddenPod::WithOldSidecar { PodKind::Old } else { PodKind::Bare };
            let (service, at) = (self.any_service(), self.up_to(3 * SECOND));
            self.after(at, move |world| world.start_pod(Some(service), kind, 0));
        }
    }

    fn plan_traffic(&mut self) {
        let (lasts, start) = (self.scenario.lasts, 20 * MILLI);
        for _ in 0..lasts / (400 * MILLI) {
            let (at, customer) =
                (start + self.up_to(lasts), self.random.random_range(0..CUSTOMERS));
            let service = if self.random.random_bool(0.7) { 0 } else { self.any_service() };
            self.after(at, move |world| {
                world.visit(AskedPage { service, is_composed: true, customer });
            });
        }
        for _ in 0..self.random.random_range(1..=5) {
            let (at, service) = (start + self.up_to(lasts * 2 / 3), self.any_service());
            let customer = self.random.random_range(0..CUSTOMERS);
            self.after(at, move |world| world.write(service, customer));
            // So that news and fetches race.
            let soon = (at + self.up_to(60 * MILLI)).saturating_sub(40 * MILLI).max(start);
            self.after(soon, move |world| {
                world.visit(AskedPage { service: 0, is_composed: true, customer });
            });
        }
    }

    fn plan_fault(&mut self, fault: Fault) {
        let lasts = self.scenario.lasts;
        for _ in 0..self.random.random_range(1..=2) {
            let (at, span, service) =
                (self.up_to(lasts / 2), self.up_to(lasts * 2 / 3), self.any_service());
            self.after(at, move |world| match fault {
                Fault::RedisRestarts => world.redis.restart(),
                Fault::RedisFailsOver => world.fail_over(service),
                Fault::RedisHangs => world.redis.hangs_until = world.now + span,
                Fault::Partitions => {
                    let pod = world.random.random_range(0..world.pods.len());
                    world.pods[pod].cut_off_until = world.now + span;
                }
                Fault::Kills => world.kill_after_write(service),
                Fault::Spares => world.cut_off_beside_a_spare(service),
                Fault::Rollouts => world.roll_out(service),
                Fault::Strangers => {
                    let kind = if world.random.random() { PodKind::Old } else { PodKind::Bare };
                    let pod = world.pods.len();
                    world.start_pod(Some(service), kind, world.newest_build(service));
                    world.after(2 * SECOND + span, move |world| world.stop_pod(pod, false));
                }
                _ => {}
            });
            if fault == Fault::Tokens {
                self.token_expires = Some(at + span);
            }
        }
    }

    fn any_service(&mut self) -> usize {
        self.random.random_range(0..self.names.len())
    }
}
