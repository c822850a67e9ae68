//! What a stored answer may be used for, at a given time.

use std::time::Duration;

use tokio::time::Instant;

use crate::http::directives::Directives;

/// How long an expired answer is kept so that a 304 can renew it, or `max-stale` can ask for it.
const KEEP_EXPIRED: Duration = Duration::from_mins(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Lifetime {
    pub received: Instant,
    /// How much of `fresh_for` was already used up then.
    pub initial_age: Duration,
    pub fresh_for: Duration,
    /// These three count from the end of `fresh_for`. The last bounds the staleness that a request
    /// may ask for.
    pub while_revalidating: Duration,
    pub if_error: Duration,
    pub on_request: Duration,
    /// How long before its expiry an answer in heavy use is refreshed.
    pub refresh_ahead: Duration,
    pub has_validator: bool,
    /// What the jitter has left of the route's times, up to 1.
    pub jitter: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    /// Serve it, and refresh it in the background if it is in heavy use.
    Aging,
    /// Serve it although it has expired, and refresh it in the background.
    Revalidate,
    /// Serve it only if the upstream fails.
    Fallback,
    /// Usable only for a conditional request.
    Expired,
}

impl Freshness {
    pub fn is_fresh(self) -> bool {
        matches!(self, Self::Fresh | Self::Aging)
    }

    /// Whether the answer can be served without waiting for the origin.
    pub fn is_servable(self) -> bool {
        matches!(self, Self::Fresh | Self::Aging | Self::Revalidate)
    }
}

impl Lifetime {
    /// For an answer that goes to those who are waiting, and no further.
    pub fn none(received: Instant) -> Self {
        let zero = Duration::ZERO;
        Self {
            received,
            initial_age: zero,
            fresh_for: zero,
            while_revalidating: zero,
            if_error: zero,
            on_request: zero,
            refresh_ahead: zero,
            has_validator: false,
            jitter: 1.0,
        }
    }

    /// The same, with its freshness ending at `end`.
    pub fn until(&self, end: Instant) -> Self {
        Self { fresh_for: end.saturating_duration_since(self.received), ..*self }
    }

    pub fn fresh_until(&self) -> Instant {
        self.received + self.fresh_for.saturating_sub(self.initial_age)
    }

    pub fn at(&self, now: Instant) -> Freshness {
        match self.age(now) {
            age if age + self.refresh_ahead < self.fresh_for => Freshness::Fresh,
            age if age < self.fresh_for => Freshness::Aging,
            age if age < self.fresh_for + self.while_revalidating => Freshness::Revalidate,
            age if age < self.fresh_for + self.if_error => Freshness::Fallback,
            _ => Freshness::Expired,
        }
    }

    /// The same, for a request that is stricter or laxer than the answer (RFC 9111 section 5.2.1).
    pub fn for_request(&self, now: Instant, request: &Directives) -> Freshness {
        let age = self.age(now);
        let is_too_old = request.no_cache
            || request.max_age.is_some_and(|most| age >= most)
            || request.min_fresh.is_some_and(|least| age + least > self.fresh_for);
        let tolerated = request.max_stale.map(|most| self.fresh_for + most.min(self.on_request));
        match self.at(now) {
            _ if is_too_old => Freshness::Expired,
            fresh @ (Freshness::Fresh | Freshness::Aging) => fresh,
            _ if tolerated.is_some_and(|most| age < most) => Freshness::Revalidate,
            // `max-age` alone says that no stale answer is wanted.
            _ if request.max_age.is_some() && request.max_stale.is_none() => Freshness::Expired,
            stale => stale,
        }
    }

    pub fn is_fresh_on_arrival(&self) -> bool {
        self.initial_age < self.fresh_for
    }

    /// After this the answer is of no use at all.
    pub fn keep_until(&self) -> Instant {
        let validation = if self.has_validator { KEEP_EXPIRED } else { Duration::ZERO };
        let may_be_asked_for = !self.fresh_for.is_zero() && !self.has_validator;
        let on_request = if may_be_asked_for { self.on_request } else { Duration::ZERO };
        let grace = self.while_revalidating.max(self.if_error).max(on_request.min(KEEP_EXPIRED));
        self.received + (self.fresh_for + grace).saturating_sub(self.initial_age) + validation
    }

    fn age(&self, now: Instant) -> Duration {
        self.initial_age + now.saturating_duration_since(self.received)
    }
}

#[cfg(test)]
mod tests {
    use super::Freshness::{Aging, Expired, Fallback, Fresh, Revalidate};
    use super::*;
    use crate::http::fields::from_lines;

    const SECOND: Duration = Duration::from_secs(1);

    fn lifetime() -> Lifetime {
        Lifetime {
            initial_age: 2 * SECOND,
            fresh_for: 12 * SECOND,
            while_revalidating: 5 * SECOND,
            if_error: 20 * SECOND,
            on_request: 100 * SECOND,
            refresh_ahead: 2 * SECOND,
            ..Lifetime::none(Instant::now())
        }
    }

    #[test]
    fn an_answer_goes_through_each_stage_and_its_age_on_arrival_counts() {
        let lifetime = lifetime();
        let stages = [0, 7, 8, 9, 10, 14, 15, 29, 30]
            .map(|after| lifetime.at(lifetime.received + after * SECOND));
        assert_eq!(
            stages,
            [Fresh, Fresh, Aging, Aging, Revalidate, Revalidate, Fallback, Fallback, Expired]
        );
        assert_eq!(lifetime.keep_until(), lifetime.received + 110 * SECOND);
        let strict = Lifetime { on_request: Duration::ZERO, ..lifetime };
        assert_eq!(strict.keep_until(), lifetime.received + 30 * SECOND);
    }

    #[test]
    fn a_request_can_be_stricter_or_laxer() {
        let lifetime = lifetime();
        for (directives, after, expected) in [
            ("no-cache", 0, Expired),
            ("max-age=5", 2, Fresh),
            ("max-age=5", 3, Expired),
            ("max-age=60", 11, Expired),
            ("min-fresh=6", 4, Fresh),
            ("min-fresh=6", 5, Expired),
            ("max-stale=40", 49, Revalidate),
            ("max-stale=40", 50, Expired),
            ("max-stale", 110, Expired),
        ] {
            let request = Directives::of(&from_lines(&[&format!("cache-control: {directives}")]));
            let now = lifetime.received + after * SECOND;
            assert_eq!(
                lifetime.for_request(now, &request),
                expected,
                "{directives} after {after}s"
            );
        }
    }
}
