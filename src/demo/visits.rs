//! The mixed traffic: many customers, a few of them busy, and some writes. Every run gets the same.

use std::time::Duration;

use crate::http::Digest;

pub const WRITES_PERCENT: u8 = 5;
const USERS_OF_A_CUSTOMER: usize = 3;

pub struct Visit {
    /// From the start of the run.
    pub at: Duration,
    pub customer: usize,
    pub user: usize,
    pub is_write: bool,
}

/// They arrive at random, and the nth customer is an nth as busy as the first (Zipf's law).
pub fn plan(customers: usize, a_second: u32, duration: Duration) -> Vec<Visit> {
    let running_sum = |sum: &mut f64, rank: u32| {
        *sum += 1.0 / f64::from(rank);
        Some(*sum)
    };
    let sums: Vec<_> = (1..).take(customers).scan(0.0, running_sum).collect();
    let total = sums[customers - 1];
    let mut at = Duration::ZERO;
    let visit = |number: u64| {
        let [gap, customer, kind] = [0, 1, 2].map(|draw| chance(number, draw));
        at += Duration::from_secs_f64(-(1.0 - gap).ln() / f64::from(a_second));
        let customer = sums.partition_point(|sum| *sum < customer * total);
        let user = customer * USERS_OF_A_CUSTOMER
            + usize::try_from(number).unwrap_or_default() % USERS_OF_A_CUSTOMER;
        Visit { at, customer, user, is_write: kind * 100.0 < WRITES_PERCENT.into() }
    };
    (0..u64::from(a_second) * duration.as_secs()).map(visit).collect()
}

/// From 0 up to 1, and the same each time.
fn chance(number: u64, draw: u64) -> f64 {
    let hash = blake3::hash([number, draw].map(u64::to_be_bytes).as_flattened());
    f64::from(u32::try_from(Digest(hash.into()).short() >> 32).unwrap_or_default()) / 2_f64.powi(32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_its_rate_its_writes_and_its_skew() {
        let visits = plan(10_000, 1000, Duration::from_secs(20));
        let count = |holds: fn(&Visit) -> bool| visits.iter().filter(|one| holds(one)).count();
        assert!((19..=20).contains(&visits.last().unwrap().at.as_secs()));
        assert!((900..1100).contains(&count(|one| one.is_write)));
        // A tenth for the first customer, and nearly a quarter for the last 9,000.
        assert!((1900..2200).contains(&count(|one| one.customer == 0)));
        assert!((4500..4900).contains(&count(|one| one.customer >= 1000)));
    }
}
