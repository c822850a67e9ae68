//! The scope of a call that names no request, such as one that a queue's consumer makes.
//!
//! A consumer sends its message's `nearside-context` with every call. That says whose work it is,
//! and brings the facts. It never changes, so the sidecar itself remembers the consumer's writes.

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;

use super::carried::Carried;
use super::fact::{MAX_CLOCK_SKEW, WallTime, wall_time};
use super::marks::{ServiceId, WriteMarks};
use super::scope::Scope;
use super::state::ScopeState;
use super::{Context, deadline};
use crate::http::Request;
use crate::http::fields::{self, NEARSIDE_CONTEXT};
use crate::route::Peers;

/// A context that does not say how old it is counts as made this many milliseconds ago.
const ASSUMED_AGE: WallTime = 60_000;
/// The writes to further services count as writes to all.
const MAX_SERVICES: usize = 64;

/// Whose request a context was shown to, and when.
pub struct ContextOrigin {
    pub shown: WallTime,
    pub carried: Carried,
    pub sealed: Bytes,
}

/// When each service was last written to by a call that named no request. The oldest comes first.
#[derive(Default)]
pub struct UnscopedWrites(Mutex<Vec<(ServiceId, WallTime)>>);

pub fn scope_of(context: &Context, request: &Request) -> Scope {
    let (headers, mut state) = (request.headers(), ScopeState::default());
    let received = context.codec.read_into(&mut state, headers);
    if fields::has(headers, &NEARSIDE_CONTEXT) {
        let times = [received.origin.as_ref().map(|own| own.shown), received.oldest_fact];
        let made = times.into_iter().flatten().min();
        let made = made.unwrap_or_else(|| wall_time().saturating_sub(ASSUMED_AGE));
        context.scopes.unscoped_writes.mark_since(made, &mut state.marks);
    }
    // Only the pod's own app may say for whom it calls.
    let origin = received.origin.filter(|_| request.peer().is_among(&[Peers::Loopback]));
    let (carried, sealed) = match origin {
        Some(own) => (own.carried.named_like(request.caller()), Some(own.sealed)),
        None => (Carried::of(request.caller().clone()), None),
    };
    Scope::new(carried, deadline::stated(headers, request.now()), state).of_one_call(sealed)
}

impl ContextOrigin {
    pub fn encode(shown: WallTime, carried: &Carried, output: &mut Vec<u8>) -> Option<()> {
        output.put_u64(shown);
        carried.encode(output)
    }

    pub fn decode(mut input: Bytes, sealed: &[u8]) -> Option<Self> {
        let shown = input.try_get_u64().ok()?;
        Some(Self {
            shown,
            carried: Carried::decode(input)?,
            sealed: Bytes::copy_from_slice(sealed),
        })
    }
}

impl UnscopedWrites {
    pub fn note(&self, services: impl Iterator<Item = ServiceId>, now: WallTime) {
        let mut all = self.0.lock();
        for service in services {
            all.retain(|(own, _)| *own != service);
            all.push((service, now));
            if all.len() > MAX_SERVICES {
                all.remove(0);
                all[0].0 = ServiceId::ANY;
            }
        }
    }

    /// `made` is by another pod's clock.
    fn mark_since(&self, made: WallTime, marks: &mut WriteMarks) {
        let all = self.0.lock();
        let later = all.iter().filter(|(_, written)| written + MAX_CLOCK_SKEW >= made);
        later.for_each(|&(service, _)| marks.write(service));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_marked(writes: &UnscopedWrites, service: &str, made: WallTime) -> bool {
        let mut marks = WriteMarks::default();
        writes.mark_since(made, &mut marks);
        marks.of(ServiceId::of(service)).is_some()
    }

    #[test]
    fn a_write_counts_for_the_contexts_that_may_have_been_made_before_it() {
        let writes = UnscopedWrites::default();
        writes.note([ServiceId::of("users")].into_iter(), 5000);
        assert_eq!(
            [0, 6000, 6001].map(|made| is_marked(&writes, "users", made)),
            [true, true, false]
        );
        assert!(!is_marked(&writes, "deals", 0));
    }

    #[test]
    fn a_full_table_forgets_no_write() {
        let writes = UnscopedWrites::default();
        for number in 0..3 * MAX_SERVICES as u64 {
            writes.note([ServiceId::of(&number.to_string())].into_iter(), number * 10_000);
        }
        assert_eq!(writes.0.lock().len(), MAX_SERVICES);
        assert!(is_marked(&writes, "7", 70_000) && !is_marked(&writes, "7", 1_900_000));
    }
}
