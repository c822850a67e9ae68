//! The arithmetic of one bucket, apart from where buckets are kept and what time it is.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{NotKeyed, StateStore};
use governor::{Quota, RateLimiter};

use crate::config::Rate;

/// A bucket refills within this, so that governor's sums of nanoseconds cannot overflow.
const LONGEST_REFILL: Duration = Duration::from_hours(24 * 365 * 50);

#[derive(Debug, Clone, Copy)]
pub struct Allowance(Quota);

impl Allowance {
    pub fn new(rate: Rate, burst: Option<NonZeroU32>) -> Self {
        let interval = (rate.period / rate.count.max(1)).max(Duration::from_nanos(1));
        let most =
            u32::try_from(LONGEST_REFILL.as_nanos() / interval.as_nanos()).unwrap_or(u32::MAX);
        let burst = burst.map_or(rate.count, NonZeroU32::get).min(most);
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        Self(quota.allow_burst(NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN)))
    }

    /// Nanoseconds in which one request is earned back.
    pub fn interval(self) -> u64 {
        Nanos::from(self.0.replenish_interval()).as_u64()
    }

    /// The debt of an empty bucket.
    pub fn max_debt(self) -> u64 {
        self.interval() * u64::from(self.0.burst_size().get())
    }

    /// `debt` is the nanoseconds until a bucket is full. Returns the debt after one more request,
    /// or how long to wait.
    pub fn spend(self, debt: u64) -> Result<u64, Duration> {
        let debt = Debt(Cell::new(Nanos::new(debt)));
        RateLimiter::<_, _, _, NoOpMiddleware<Nanos>>::new(self.0, &debt, Present)
            .check()
            .map(|()| debt.0.get().as_u64())
            .map_err(|refused| refused.wait_time_from(Present.now()))
    }
}

/// Measuring from the present lets the caller own the clock and the state, and so peek and refund.
struct Present;

impl Clock for Present {
    type Instant = Nanos;

    fn now(&self) -> Nanos {
        Nanos::new(0)
    }
}

struct Debt(Cell<Nanos>);

impl StateStore for &Debt {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (outcome, debt) = decide(Some(self.0.get()))?;
        self.0.set(debt);
        Ok(outcome)
    }
}
