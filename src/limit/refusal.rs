//! Builds a 429. `RateLimit` and `RateLimit-Policy` follow draft-ietf-httpapi-ratelimit-headers-10.

use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;

use crate::config::{Per, Rate};
use crate::http::Problem;

#[derive(Debug, Clone, Copy)]
pub enum Quota {
    Rate(Rate),
    InFlight(u32),
}

/// Caches the last refusal, since a flood gets the same response many times.
#[derive(Default)]
pub struct CachedRefusal(Mutex<Option<(u64, Problem)>>);

impl CachedRefusal {
    pub fn problem(&self, limit: &str, per: &[Per], quota: Quota, wait: Duration) -> Problem {
        let seconds = whole_seconds(wait).max(1);
        let mut last = self.0.lock();
        last.take_if(|(worded_for, _)| *worded_for != seconds);
        last.get_or_insert_with(|| (seconds, build(limit, per, quota, seconds))).1.clone()
    }
}

fn build(limit: &str, per: &[Per], quota: Quota, seconds: u64) -> Problem {
    let (amount, policy) = match quota {
        Quota::Rate(rate) => {
            // The draft has no window shorter than a second.
            let window = whole_seconds(rate.period);
            let count = u128::from(rate.count) * Duration::from_secs(window).as_nanos();
            (rate.to_string(), format!("q={};w={window}", count / rate.period.as_nanos()))
        }
        Quota::InFlight(count) => {
            (format!("{count} at once"), format!("q={count};qu=\"concurrent-requests\""))
        }
    };
    let parts: Vec<_> = per.iter().map(|part| part.noun()).collect();
    let each = if parts.is_empty() { "" } else { " for each " };
    let detail = format!("over the limit `{limit}` of {amount}{each}{}", parts.join(" and "));
    Problem::refusal(StatusCode::TOO_MANY_REQUESTS, detail).by("limit", limit).with(&[
        ("Retry-After", &seconds.to_string()),
        ("RateLimit-Policy", &format!("\"{limit}\";{policy}")),
        ("RateLimit", &format!("\"{limit}\";r=0;t={seconds}")),
    ])
}

/// Rounded up, so that a caller who waits this long is admitted.
fn whole_seconds(span: Duration) -> u64 {
    span.as_secs() + u64::from(span.subsec_nanos() > 0)
}
