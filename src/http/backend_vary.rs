//! `nearside-vary`: what decided the backends that an answer came from, or was built from.
//!
//! It is to backends what `Vary` is to headers. An answer that has it is shared only by callers who
//! would have got the same backends. Its members are the names of headers, and the three below.

use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Body, Key, Outcome, fields};

pub const NEARSIDE_VARY: HeaderName = HeaderName::from_static("nearside-vary");
/// A backend was drawn by its weight, so nobody else is sure to get it.
pub const BY_CHANCE: &str = "*";
pub const BY_CUSTOMER: &str = "(customer)";
pub const BY_USER: &str = "(user)";

/// More members, or a longer one, count as `BY_CHANCE`.
pub const MAX_MEMBERS: usize = 16;
const MAX_MEMBER_BYTES: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct BackendVary(Vec<Bytes>);

impl BackendVary {
    /// `None` for nearly every outcome.
    #[inline]
    pub fn of(outcome: &Outcome) -> Option<Self> {
        let (headers, stored) = match outcome {
            Ok(response) => match response.body() {
                Body::Stored(stored) => (Some(response.headers()), Some(&**stored)),
                _ => (Some(response.headers()), None),
            },
            Err(problem) => (None, Some(problem.as_json())),
        };
        let headers = headers.filter(|own| fields::has(own, &NEARSIDE_VARY));
        let stored = stored.filter(|own| own.has_backend_vary);
        (headers.is_some() || stored.is_some()).then(|| {
            let stored = stored.map(super::StoredResponse::headers);
            let all = headers.into_iter().chain(&stored);
            all.flat_map(|own| fields::members(own, &NEARSIDE_VARY)).collect()
        })
    }

    pub fn members(&self) -> impl Iterator<Item = &Bytes> {
        self.0.iter()
    }

    pub fn to_header(&self) -> Option<HeaderValue> {
        let line = Some(self.0.join(&b", "[..])).filter(|line| !line.is_empty())?;
        line.try_into().ok()
    }

    /// Unites it with what the headers say already.
    #[inline]
    pub fn add_to(&self, headers: &mut HeaderMap) {
        if !self.0.is_empty() {
            let mut all = self.clone();
            all.extend(fields::members(headers, &NEARSIDE_VARY));
            fields::set(headers, NEARSIDE_VARY, all.to_header());
        }
    }
}

impl<T: AsRef<[u8]>> Extend<T> for BackendVary {
    fn extend<I: IntoIterator<Item = T>>(&mut self, members: I) {
        for member in members {
            let member = member.as_ref();
            if self.0.iter().any(|own| own == member || own == BY_CHANCE) {
                continue;
            }
            let is_too_much = self.0.len() == MAX_MEMBERS || member.len() > MAX_MEMBER_BYTES;
            if is_too_much || member == BY_CHANCE.as_bytes() {
                self.0 = vec![BY_CHANCE.into()];
            } else {
                self.0.push(Bytes::copy_from_slice(member));
            }
        }
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for BackendVary {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        let mut all = Self::default();
        all.extend(members);
        all
    }
}

/// A request's headers, without their text. They show whether an app has passed one on unchanged.
pub struct HeaderDigests(Vec<(HeaderName, u64)>);

/// Set once calls are split, here or further down. Until then it would be waste.
static TAKES_DIGESTS: AtomicBool = AtomicBool::new(false);

impl HeaderDigests {
    pub fn start_taking() {
        TAKES_DIGESTS.store(true, Ordering::Relaxed);
    }

    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let digest = |(name, line): (&HeaderName, &HeaderValue)| {
            (name.clone(), super::stable_hash(&[line.as_bytes()]))
        };
        TAKES_DIGESTS.load(Ordering::Relaxed).then(|| Self(headers.iter().map(digest).collect()))
    }

    pub fn agree(&self, other: &Self, name: &[u8]) -> bool {
        let [own, other] = [self, other].map(|all| {
            all.0.iter().filter(|own| own.0.as_str().as_bytes().eq_ignore_ascii_case(name))
        });
        own.eq(other)
    }
}

/// The request headers that decided, which count as if `Vary` named them.
pub fn header_names(response: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    fields::members(response, &NEARSIDE_VARY).filter(|member| !member.starts_with(b"("))
}

/// Whether all of the key's audience gets the same backends, if it sends the same headers.
pub fn fits_audience(key: Key, response: &HeaderMap) -> bool {
    fields::members(response, &NEARSIDE_VARY).all(|member| match str::from_utf8(member) {
        Ok(BY_CUSTOMER) => key.is_of_one_customer,
        Ok(BY_USER) => key.is_private,
        Ok(BY_CHANCE) | Err(_) => false,
        Ok(other) => !other.starts_with('('),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_united_and_too_many_count_as_chance() {
        let mut headers = fields::from_lines(&["nearside-vary: x-a, (user)"]);
        BackendVary::from_iter(["x-b", "x-a"]).add_to(&mut headers);
        assert_eq!(headers[NEARSIDE_VARY], "x-b, x-a, (user)");

        (0..MAX_MEMBERS)
            .map(|own| format!("x-{own}"))
            .collect::<BackendVary>()
            .add_to(&mut headers);
        assert_eq!(headers[NEARSIDE_VARY], BY_CHANCE);
    }
}
