//! How fast callers send, and who asks for one path again and again.

use super::digest;
use super::shapes::is_word;
use super::view::{LOOP_PER_MINUTE, Loop, Traffic};
use crate::http::{Caller, CallerNames};
use crate::slots::Slots;

const MAX_LOOPS: usize = 16;

#[derive(Default)]
pub struct CallerStats {
    traffic: Traffic,
    all: Tally,
    by_caller: Slots<Tally, 8192>,
    by_path: Slots<Tally, 8192>,
    loops: Vec<(u64, Loop)>,
}

#[derive(Default)]
struct Tally {
    period: u64,
    count: u64,
}

impl Tally {
    fn add(&mut self, period: u64) -> u64 {
        *self = Self { period, count: if self.period == period { self.count + 1 } else { 1 } };
        self.count
    }
}

impl CallerStats {
    pub fn note(&mut self, path: &str, caller: &Caller, names: CallerNames, second: u64) {
        let (traffic, Caller { customer, user, .. }) = (&mut self.traffic, caller);
        traffic.requests += 1;
        traffic.peak = traffic.peak.max(self.all.add(second));
        if customer.is_some() {
            traffic.peak_of_customer =
                traffic.peak_of_customer.max(self.by_caller.of(digest(customer)).add(second));
        }
        if user.is_some() {
            traffic.peak_of_user =
                traffic.peak_of_user.max(self.by_caller.of(digest(&(customer, user))).add(second));
        }
        if customer.is_none() && user.is_none() {
            return;
        }
        let pair = digest(&(customer, user, path));
        let per_minute = self.by_path.of(pair).add(second / 60);
        traffic.named += 1;
        traffic.pairs += u64::from(per_minute == 1);
        if per_minute < LOOP_PER_MINUTE {
            return;
        }
        if let Some((_, known)) = self.loops.iter_mut().find(|(own, _)| *own == pair) {
            known.per_minute = known.per_minute.max(per_minute);
            known.requests += if per_minute == LOOP_PER_MINUTE { per_minute } else { 1 };
            return;
        }
        self.loops.sort_by_key(|(_, known)| std::cmp::Reverse(known.per_minute));
        if self.loops.get(MAX_LOOPS - 1).is_none_or(|(_, least)| least.per_minute < per_minute) {
            let segments = path
                .split('/')
                .take(12)
                .map(|segment| if is_word(segment) { segment } else { "{id}" });
            let (who, path) = (names.of(caller, true), segments.collect::<Vec<_>>().join("/"));
            self.loops.truncate(MAX_LOOPS - 1);
            self.loops.push((
                pair,
                Loop { who, is_user: user.is_some(), path, per_minute, requests: per_minute },
            ));
        }
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            loops: self.loops.iter().map(|(_, own)| own.clone()).collect(),
            ..self.traffic.clone()
        }
    }
}
