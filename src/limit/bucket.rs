//! An allowance that one pod counts alone.

use std::time::Duration;

use super::allowance::Allowance;

/// Times are in nanoseconds. A bucket that is absent is full.
#[derive(Debug, Clone, Copy, Default)]
pub struct Bucket {
    full_at: u64,
    /// The interval of the allowance that `full_at` was computed with.
    interval: u64,
    max_debt: u64,
}

impl Bucket {
    pub fn spend(&mut self, allowance: Allowance, now: u64) -> Result<(), Duration> {
        self.full_at = now + allowance.spend(self.debt(allowance, now))?;
        Ok(())
    }

    pub fn refund(&mut self) {
        self.full_at = self.full_at.saturating_sub(self.interval);
    }

    /// How long until `spend` would succeed.
    pub fn wait(&mut self, allowance: Allowance, now: u64) -> Duration {
        allowance.spend(self.debt(allowance, now)).err().unwrap_or_default()
    }

    pub fn is_full(&self, now: u64) -> bool {
        self.full_at <= now
    }

    /// Under a new rate or burst, a bucket in use has no more requests left than it had.
    fn debt(&mut self, allowance: Allowance, now: u64) -> u64 {
        let (interval, max_debt) = (allowance.interval(), allowance.max_debt());
        let mut debt = self.full_at.saturating_sub(now);
        if (self.interval, self.max_debt) != (interval, max_debt) {
            if debt > 0 {
                let left = u128::from(self.max_debt.saturating_sub(debt)) * u128::from(interval)
                    / u128::from(self.interval);
                debt = max_debt.saturating_sub(left.try_into().unwrap_or(u64::MAX));
            }
            *self = Self { full_at: now + debt, interval, max_debt };
        }
        debt
    }
}
