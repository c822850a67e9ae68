//! An allowance that is kept in Redis, as one replica knows it.
//!
//! A request spends a token that the replica has leased. With none, it spends on credit, which is
//! reported afterwards and paid back by everyone waiting longer. Credit also comes back by itself,
//! at this replica's share of the rate, and that alone is what it lives on while Redis is away.

use std::time::Duration;

/// An account is settled this often while it is in use.
pub const TICK: Duration = Duration::from_millis(100);
/// A lease covers this many seconds, so that it lasts until the next.
const HORIZON: f64 = 2.0 * TICK.as_secs_f64();
/// A burst never spreads evenly, so each replica's credit is more than its share.
const SHARES_OF_CREDIT: f64 = 2.0;
const MIN_CREDIT: f64 = 8.0;
/// All replicas spend an empty bucket's refill, so each reports after this many seconds' worth.
const CONTESTED: f64 = 0.02;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SharedRate {
    pub per_second: f64,
    pub burst: f64,
}

impl SharedRate {
    /// A smaller burst could not hold what is earned between two settlements.
    pub fn new(per_second: f64, burst: f64) -> Self {
        Self { per_second, burst: burst.max(per_second * HORIZON) }
    }

    fn credit(self, replicas: f64) -> f64 {
        (SHARES_OF_CREDIT * self.burst / replicas).max(MIN_CREDIT).min(self.burst)
    }
}

/// Times are in seconds, and amounts in requests.
#[derive(Debug)]
pub struct Account {
    rate: SharedRate,
    updated: f64,
    /// The most that the shared bucket can hold now. Below zero, it is in debt.
    estimate: f64,
    credit_used: f64,
    unreported: f64,
    leased: f64,
    demand: f64,
    last_report: f64,
    turn: SettleTime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SettleTime {
    None,
    NextTick,
    Now,
    Underway,
}

/// What a replica tells Redis.
#[derive(Debug, Clone, Copy)]
pub struct UsageReport {
    pub rate: SharedRate,
    /// What to start from if Redis has lost the bucket.
    pub estimate: f64,
    /// Below zero when a lease is given back.
    pub spent: f64,
    pub wanted: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct SettleReply {
    pub granted: f64,
    pub left: f64,
}

impl Account {
    pub fn new(rate: SharedRate, now: f64) -> Self {
        Self {
            rate,
            updated: now,
            estimate: rate.burst,
            credit_used: 0.0,
            unreported: 0.0,
            leased: 0.0,
            demand: 0.0,
            last_report: f64::NEG_INFINITY,
            turn: SettleTime::None,
        }
    }

    pub fn spend(&mut self, rate: SharedRate, replicas: f64, now: f64) -> Result<(), Duration> {
        let wait = self.wait(rate, replicas, now);
        self.demand += 1.0;
        if !wait.is_zero() {
            return Err(wait);
        }
        if self.leased >= 1.0 {
            self.leased -= 1.0;
        } else {
            self.estimate -= 1.0;
            self.credit_used += 1.0;
            self.unreported += 1.0;
        }
        Ok(())
    }

    /// The token has been paid for, so it is as good as a leased one.
    pub fn refund(&mut self) {
        self.leased += 1.0;
        self.demand = (self.demand - 1.0).max(0.0);
    }

    pub fn wait(&mut self, rate: SharedRate, replicas: f64, now: f64) -> Duration {
        self.refill(replicas, now);
        self.rate = rate;
        self.estimate = self.estimate.min(rate.burst);
        if self.leased >= 1.0 {
            return Duration::ZERO;
        }
        let short_of_credit = (self.credit_used + 1.0 - rate.credit(replicas)) * replicas;
        let seconds = (1.0 - self.estimate).max(short_of_credit) / rate.per_second;
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }

    /// The queue that the account must be added to, if it is not in that one already.
    pub fn take_turn(&mut self, replicas: f64, now: f64) -> Option<SettleTime> {
        let is_contested =
            self.estimate < 1.0 && self.unreported >= (self.rate.per_second * CONTESTED).max(2.0);
        let is_urgent = is_contested || self.unreported >= self.rate.credit(replicas) / 2.0;
        let turn = match self.turn {
            _ if self.unreported == 0.0 && self.leased == 0.0 => return None,
            SettleTime::None if now >= self.last_report + TICK.as_secs_f64() => SettleTime::Now,
            SettleTime::None | SettleTime::NextTick if is_urgent => SettleTime::Now,
            SettleTime::None => SettleTime::NextTick,
            SettleTime::NextTick | SettleTime::Now | SettleTime::Underway => return None,
        };
        self.turn = turn;
        Some(turn)
    }

    /// `None` when the account is no longer waiting in that queue.
    pub fn report(&mut self, queue: SettleTime, replicas: f64, now: f64) -> Option<UsageReport> {
        if self.turn != queue {
            return None;
        }
        self.refill(replicas, now);
        let per_second = self.demand / (now - self.last_report).max(HORIZON / 20.0);
        let needed = (per_second.min(self.rate.per_second) * HORIZON).floor();
        let given_back = (self.leased - needed).max(0.0);
        let report = UsageReport {
            rate: self.rate,
            estimate: self.estimate + self.unreported,
            spent: self.unreported - given_back,
            wanted: (needed - self.leased).max(0.0),
        };
        self.leased -= given_back;
        (self.unreported, self.demand, self.last_report) = (0.0, 0.0, now);
        self.turn = SettleTime::Underway;
        Some(report)
    }

    /// With no reply, what was spent stays on this replica's own share and is not reported again.
    pub fn settle(&mut self, reply: Option<SettleReply>, replicas: f64, now: f64) {
        self.refill(replicas, now);
        self.turn = SettleTime::None;
        if let Some(SettleReply { granted, left }) = reply {
            self.leased += granted;
            self.estimate = left - self.unreported;
            self.credit_used = self.credit_used.min(self.unreported);
        }
    }

    pub fn is_as_new(&mut self, replicas: f64, now: f64) -> bool {
        self.refill(replicas, now);
        self.turn == SettleTime::None && self.estimate >= self.rate.burst && self.credit_used == 0.0
    }

    fn refill(&mut self, replicas: f64, now: f64) {
        let earned = (now - self.updated).max(0.0) * self.rate.per_second;
        self.estimate = (self.estimate + earned).min(self.rate.burst);
        self.credit_used = (self.credit_used - earned / replicas).max(0.0);
        self.updated = self.updated.max(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Replicas and a stand-in for the script, a millisecond at a time.
    struct Fleet {
        rate: SharedRate,
        accounts: Vec<(Account, Option<Result<SettleReply, ()>>)>,
        tokens: Option<f64>,
        is_redis_up: bool,
        millis: u32,
        reports: u32,
    }

    impl Fleet {
        fn new(replicas: u32, per_second: f64, burst: f64) -> Self {
            let rate = SharedRate::new(per_second, burst);
            let accounts = (0..replicas).map(|_| (Account::new(rate, 0.0), None)).collect();
            Self { rate, accounts, tokens: None, is_redis_up: true, millis: 0, reports: 0 }
        }

        /// How many are admitted in a second, when each replica is sent `load` of its number.
        fn second(&mut self, load: impl Fn(u32) -> u32) -> u32 {
            (0..1000).map(|_| self.step(&load)).sum()
        }

        fn step(&mut self, load: &impl Fn(u32) -> u32) -> u32 {
            self.millis += 1;
            let replicas = f64::from(u32::try_from(self.accounts.len()).unwrap());
            let (now, SharedRate { per_second, burst }) =
                (f64::from(self.millis) / 1000.0, self.rate);
            self.tokens = self.tokens.map(|tokens| (tokens + per_second / 1000.0).min(burst));
            let mut admitted = 0;
            for ((account, underway), number) in self.accounts.iter_mut().zip(0..) {
                let millis = self.millis + 37 * number;
                for _ in (millis - 1) * load(number) / 1000..millis * load(number) / 1000 {
                    admitted += u32::from(account.spend(self.rate, replicas, now).is_ok());
                }
                if let Some(reply) = underway.take() {
                    account.settle(reply.ok(), replicas, now);
                }
                account.take_turn(replicas, now);
                let queues = [
                    Some(SettleTime::Now),
                    millis.is_multiple_of(100).then_some(SettleTime::NextTick),
                ];
                let report =
                    queues.into_iter().find_map(|queue| account.report(queue?, replicas, now));
                *underway = report.map(|report| {
                    self.is_redis_up.then_some(()).ok_or(())?;
                    self.reports += 1;
                    let tokens = (self.tokens.unwrap_or(report.estimate) - report.spent).min(burst);
                    let granted = report.wanted.min(tokens.floor()).max(0.0);
                    Ok(SettleReply { granted, left: *self.tokens.insert(tokens - granted) })
                });
            }
            admitted
        }
    }

    #[test]
    fn unevenly_loaded_replicas_admit_the_rate_every_second() {
        for (rate, burst) in [(100, 100.0), (100, 1.0), (5000, 5000.0)] {
            for replicas in [1, 3, 10] {
                let mut fleet = Fleet::new(replicas, rate.into(), burst);
                let load = |number| (4 * rate) >> number;
                let seconds: Vec<_> = (0..12).map(|_| fleet.second(load)).skip(3).collect();
                let is_near = |&count| (rate * 9 / 10..=rate * 11 / 10).contains(&count);
                assert!(seconds.iter().all(is_near), "{replicas} at {rate}/s: {seconds:?}");
            }
        }
    }

    #[test]
    fn a_caller_within_the_limit_is_never_refused_even_on_one_replica_of_many() {
        for rate in [100, 5000] {
            let mut fleet = Fleet::new(10, rate.into(), rate.into());
            let load = |number| if number == 0 { rate * 9 / 10 } else { 0 };
            assert!((0..10).all(|_| fleet.second(load) == rate * 9 / 10));
            assert!(fleet.reports <= 120, "{}", fleet.reports);
        }
    }

    #[test]
    fn first_requests_overshoot_by_the_credit_at_most_and_pay_it_back() {
        let mut fleet = Fleet::new(10, 1.0, 100.0);
        let first = fleet.second(|_| 100_000);
        assert!((100..=100 + 10 * 20).contains(&first), "{first}");
        let later: u32 = (0..299).map(|_| fleet.second(|_| 20)).sum();
        assert!((395..=410).contains(&(first + later)), "{first} + {later}");
    }

    #[test]
    fn with_redis_away_each_replica_has_its_share_and_an_empty_one_gives_no_new_burst() {
        let mut fleet = Fleet::new(4, 100.0, 100.0);
        fleet.is_redis_up = false;
        fleet.second(|_| 1000);
        assert!((99..=101).contains(&fleet.second(|_| 1000)));

        let mut fleet = Fleet::new(1, 100.0, 100.0);
        fleet.second(|_| 1000);
        fleet.tokens = None;
        assert!((90..=110).contains(&fleet.second(|_| 1000)));
    }
}
