//! Which answers the cache shares, and for how long it keeps them.

use std::time::{Duration, SystemTime};

use http::header::{AGE, AUTHORIZATION, DATE, ETAG, EXPIRES, LAST_MODIFIED, RANGE};
use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

use super::lifetime::Lifetime;
use crate::config::{HumanDuration, RouteCache};
use crate::http::directives::{self, Directives, FOR_EVER};
use crate::http::{Key, ResponseClass, Variant, fields, reuse};

const DEFAULT_JITTER_PERCENT: u8 = 10;
const LONGEST_GUESS: Duration = Duration::from_hours(24);

/// A request and the head of its response.
pub struct OriginExchange<'a> {
    pub key: Key,
    pub request: &'a HeaderMap,
    pub status: StatusCode,
    pub response: &'a HeaderMap,
    pub sent: Instant,
    pub received: Instant,
    /// The time of day at `received`.
    pub clock: SystemTime,
}

/// How an answer may be given to others.
pub struct Reuse {
    pub variant: Variant,
    pub lifetime: Lifetime,
    /// Whether it may go to those who waited for it. One that must be validated each time may not.
    pub is_for_waiters: bool,
}

/// A stale answer may stand in for these, and for no other status.
pub fn is_outage(status: StatusCode) -> bool {
    status == StatusCode::INTERNAL_SERVER_ERROR
        || ResponseClass::of_status(status) == ResponseClass::Unknown
}

/// Whether the status shows that what is stored is no longer the answer.
pub fn supersedes(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..=303 | 305..=399 | 401 | 403 | 404 | 410)
}

impl OriginExchange<'_> {
    pub fn reuse(&self, config: &RouteCache) -> Option<Reuse> {
        let variant = reuse::variant(self.key, self.request, self.response)?;
        if self.status == StatusCode::PARTIAL_CONTENT && !self.request.contains_key(RANGE) {
            return None;
        }
        let mut lifetime = match config.ttl {
            Some(HumanDuration(ttl)) => self.by_route(config, ttl)?,
            None => self.by_origin(config)?,
        };
        // Asking again at once after a failure would only multiply the trouble.
        let is_for_waiters =
            config.ttl.is_some() || lifetime.is_fresh_on_arrival() || self.status.is_server_error();
        // Early enough for a fetch as slow as this one, but never most of the lifetime.
        let remaining = lifetime.fresh_for.saturating_sub(lifetime.initial_age);
        lifetime.refresh_ahead =
            (remaining / 5).max(2 * (self.received - self.sent)).min(remaining / 2);
        Some(Reuse { variant, lifetime, is_for_waiters })
    }

    /// The route's word replaces the origin's.
    fn by_route(&self, config: &RouteCache, ttl: Duration) -> Option<Lifetime> {
        let jitter =
            f64::from(config.jitter.map_or(DEFAULT_JITTER_PERCENT, |percent| percent.0)) / 100.0;
        let jitter = 1.0 - jitter * rand::random::<f64>();
        let shortened = |ttl: Duration| ttl.mul_f64(jitter);
        let none = Lifetime { jitter, ..Lifetime::none(self.received) };
        match self.status.as_u16() {
            200 | 203 | 204 | 206 | 300 | 301 | 308 => Some(Lifetime {
                fresh_for: shortened(ttl),
                while_revalidating: window(config.stale_while_revalidate).unwrap_or_default(),
                if_error: window(config.stale_if_error).unwrap_or_default(),
                // A date is too coarse to renew an answer that was meant to last for seconds.
                // And an app may answer 304 without the calls that its answer was built from.
                has_validator: !ttl.is_zero()
                    && config.until_changed.is_none()
                    && self.response.contains_key(ETAG),
                ..none
            }),
            404 | 410 => Some(Lifetime {
                fresh_for: shortened(window(config.not_found_ttl).unwrap_or_default()),
                ..none
            }),
            500..=599 => Some(none),
            // A 401, a 429 or a redirect to a login is about the one who asked.
            _ => None,
        }
    }

    /// RFC 9111 sections 3 and 4.2, and RFC 5861.
    fn by_origin(&self, config: &RouteCache) -> Option<Lifetime> {
        let said = Directives::of(self.response);
        let is_vouched_for = said.public || said.must_revalidate || said.s_maxage.is_some();
        let is_about_the_caller = matches!(
            self.status.as_u16(),
            100..=199 | 304 | 401 | 403 | 407 | 412 | 416 | 428 | 429 | 431 | 511
        );
        if is_about_the_caller
            || (said.must_understand && self.status.canonical_reason().is_none())
            || (self.request.contains_key(AUTHORIZATION) && !self.key.is_private && !is_vouched_for)
        {
            return None;
        }

        let date = fields::date(self.response, &DATE).unwrap_or(self.clock);
        let may_guess = said.public
            || matches!(
                self.status.as_u16(),
                200 | 203 | 204 | 206 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501
            );
        let guess = || {
            let unchanged_for =
                date.duration_since(fields::date(self.response, &LAST_MODIFIED)?).ok()?;
            (config.heuristic && may_guess).then_some((unchanged_for / 10).min(LONGEST_GUESS))
        };
        let s_maxage = said.s_maxage.filter(|_| !said.private);
        let fresh_for =
            s_maxage.or(said.max_age).or_else(|| self.until_expires(date)).or_else(guess);
        if fresh_for.is_none() && !may_guess {
            return self.status.is_server_error().then(|| Lifetime::none(self.received));
        }

        let may_be_stale = !(said.no_cache || said.must_revalidate || said.proxy_revalidate);
        // `s-maxage` forbids stale answers too, unless the origin itself allows them beside it.
        let may_be_made_stale =
            may_be_stale && s_maxage.is_none() && !self.status.is_server_error();
        let grace = |configured: Option<HumanDuration>, stated: Option<Duration>| {
            let configured = window(configured).filter(|own| may_be_made_stale || own.is_zero());
            configured.or(stated.filter(|_| may_be_stale)).unwrap_or_default()
        };
        Some(Lifetime {
            initial_age: self.initial_age(date),
            fresh_for: fresh_for.filter(|_| !said.no_cache).unwrap_or_default(),
            while_revalidating: grace(config.stale_while_revalidate, said.stale_while_revalidate),
            if_error: grace(config.stale_if_error, said.stale_if_error),
            on_request: if may_be_made_stale { FOR_EVER } else { Duration::ZERO },
            has_validator: self.response.contains_key(ETAG)
                || self.response.contains_key(LAST_MODIFIED),
            ..Lifetime::none(self.received)
        })
    }

    /// An `Expires` that cannot be read has passed.
    fn until_expires(&self, date: SystemTime) -> Option<Duration> {
        let lines = self.response.get_all(EXPIRES).iter().count();
        let expires = fields::date(self.response, &EXPIRES).filter(|_| lines == 1);
        let left = expires.and_then(|expires| expires.duration_since(date).ok());
        (lines > 0).then(|| left.unwrap_or_default().min(FOR_EVER))
    }

    /// RFC 9111 section 4.2.3.
    fn initial_age(&self, date: SystemTime) -> Duration {
        let stated = stated_age(self.response).unwrap_or_default();
        // `Date` is rounded down to a second, which is not age.
        let apparent = self.clock.duration_since(date).unwrap_or_default().as_secs();
        Duration::from_secs(apparent).max(stated + (self.received - self.sent))
    }
}

/// RFC 9111 section 5.1: the first member counts, and an invalid one is ignored.
pub fn stated_age(response: &HeaderMap) -> Option<Duration> {
    directives::seconds(fields::members(response, &AGE).next()?)
}

fn window(configured: Option<HumanDuration>) -> Option<Duration> {
    configured.map(|span| span.0)
}
