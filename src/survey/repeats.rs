//! Plays each lookup against caches of several TTLs, and notices what kept it from being a hit.

use http::HeaderMap;

use super::digest;
use super::slots::Slots;
use super::view::{Shape, TTL_SECONDS};
use crate::http::is_incidental;

/// The mean of what the default jitter leaves of a TTL.
const PERCENT_OF_TTL: u64 = 95;
const MAX_HEADERS: usize = 12;
const MAX_SPLITTERS: usize = 16;
/// In microseconds, as all times here.
const BURST_GAP: u64 = 5000;

#[derive(Default)]
pub struct Repeats {
    by_key: Slots<[Kept; TTL_SECONDS.len()], 16_384>,
    by_resource: Slots<Last, 4096>,
    writes: Slots<u64, 4096>,
    bursts: Slots<Burst, 1024>,
}

#[derive(Clone, Copy, Default)]
struct Kept {
    answer: u64,
    sent: u64,
}

/// The last lookup of a resource, by anyone.
#[derive(Default)]
struct Last {
    answer: u64,
    sent: u64,
    headers: [u32; MAX_HEADERS],
}

#[derive(Default)]
struct Burst {
    resource: u64,
    sent: u64,
    ended: u64,
    size: u64,
}

pub struct SeenLookup {
    key: u64,
    resource: u64,
    /// Of all headers that count, whatever their order.
    audience: u64,
    has_query: bool,
}

pub struct Seen {
    pub answer: u64,
    pub is_shareable: bool,
    /// A digest of the path alone, since a write invalidates every query of a path.
    pub path_digest: u64,
    pub sent: u64,
    pub ended: u64,
}

impl SeenLookup {
    pub fn new(key: u64, resource: u64, headers: &HeaderMap, has_query: bool) -> Self {
        let audience = fields(headers).fold(0, |sum: u64, (_, own)| sum.wrapping_add(own.into()));
        Self { key, resource, audience, has_query }
    }
}

impl Repeats {
    pub fn note_write(&mut self, path_digest: u64, now: u64) {
        *self.writes.of(path_digest) = now;
    }

    /// Gives a bit for each TTL at which it would have been a hit.
    pub fn note_lookup(
        &mut self,
        lookup: &SeenLookup,
        headers: &HeaderMap,
        seen: &Seen,
        shape: &mut Shape,
    ) -> u8 {
        let (counts, written) = (&mut shape.counts, *self.writes.of(seen.path_digest));
        let is_live = |sent: u64, ttl: u64| {
            sent > written && seen.sent < sent + ttl * 10_000 * PERCENT_OF_TTL
        };
        let mut hits = 0;
        for (at, kept) in self.by_key.of(lookup.key).iter_mut().enumerate() {
            if is_live(kept.sent, TTL_SECONDS[at]) {
                hits |= 1 << at;
                counts.hits[at] += 1;
                counts.wrong[at] += u64::from(kept.answer != seen.answer);
            } else if seen.is_shareable {
                *kept = Kept { answer: seen.answer, sent: seen.sent };
            }
        }
        if !seen.is_shareable {
            return hits;
        }

        let last = self.by_resource.of(lookup.resource);
        if hits == 0 && is_live(last.sent, TTL_SECONDS[TTL_SECONDS.len() - 1]) {
            counts.split += u64::from(last.answer == seen.answer);
            counts.split_rightly += u64::from(last.answer != seen.answer);
            let differing =
                fields(headers).take(MAX_HEADERS).filter(|(_, own)| !last.headers.contains(own));
            for (name, _) in
                differing.filter(|(name, _)| last.answer == seen.answer && name.len() <= 64)
            {
                if counts.split_by.len() < MAX_SPLITTERS || counts.split_by.contains_key(name) {
                    *counts.split_by.entry(name.to_owned()).or_default() += 1;
                }
            }
        }
        *last = Last { answer: seen.answer, sent: seen.sent, headers: [0; _] };
        last.headers.iter_mut().zip(fields(headers)).for_each(|(slot, (_, own))| *slot = own);

        let burst = self.bursts.of(digest(&(&shape.service, &shape.pattern, lookup.audience)));
        // Lookups made one after another would never be in one batch.
        let joins = seen.sent.abs_diff(burst.sent) <= BURST_GAP && seen.sent < burst.ended;
        if joins && burst.resource != lookup.resource && !lookup.has_query {
            counts.bursts += u64::from(burst.size == 1);
            counts.siblings += 1;
            burst.size += 1;
        } else if !joins {
            burst.size = 1;
        }
        *burst = Burst { resource: lookup.resource, sent: seen.sent, ended: seen.ended, ..*burst };
        hits
    }
}

fn fields(headers: &HeaderMap) -> impl Iterator<Item = (&str, u32)> {
    let counted = headers.iter().filter(|(name, _)| !is_incidental(name.as_str()));
    counted.map(|field| (field.0.as_str(), u32::try_from(digest(&field) >> 32).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    /// Each is a second, a header and an answer.
    fn played(lookups: &[(u64, &str, u64)], write_at: Option<u64>) -> Shape {
        let (mut repeats, mut shape) = (Repeats::default(), Shape::default());
        for &(second, line, answer) in lookups {
            let (headers, sent) = (from_lines(&[line]), 1 + second * 1_000_000);
            if write_at == Some(second) {
                repeats.note_write(7, sent);
            }
            let seen = Seen { answer, is_shareable: true, path_digest: 7, sent, ended: sent };
            repeats.note_lookup(
                &SeenLookup::new(digest(&line), 7, &headers, false),
                &headers,
                &seen,
                &mut shape,
            );
        }
        shape
    }

    #[test]
    fn a_longer_ttl_has_more_hits_and_more_wrong_answers() {
        let lookups = [(0, "a: 1", 1), (2, "a: 1", 1), (20, "a: 1", 2), (100, "a: 1", 2)];
        let counts = played(&lookups, None).counts;
        assert_eq!((counts.hits, counts.wrong), ([0, 1, 2, 3], [0, 0, 1, 2]));
        assert_eq!(played(&lookups, Some(20)).counts.wrong, [0; 4]);
    }

    #[test]
    fn a_header_is_blamed_only_if_the_answers_were_the_same() {
        let counts =
            played(&[(0, "nonce: 1", 1), (0, "nonce: 2", 1), (0, "tenant: 3", 2)], None).counts;
        assert_eq!((counts.split, counts.split_rightly), (1, 1));
        assert_eq!(counts.split_by, [("nonce".to_owned(), 1)].into());
    }
}
