//! Plays each lookup against caches of several TTLs, and notices what kept it from being a hit.

use super::digest;
use super::view::{Counts, Replay, Shape, TTL_SECONDS};
use crate::http::Digest;
use crate::http::splits::{KeyParts, SplitFinder};
use crate::slots::Slots;

/// The mean of what the default jitter leaves of a TTL.
const PERCENT_OF_TTL: u64 = 95;
const MAX_SPLITTERS: usize = 16;
/// In microseconds, as all times here.
const BURST_GAP: u64 = 5000;
const UNTIL_CHANGED: u64 = 3_600_000_000;

#[derive(Default)]
pub struct Repeats {
    by_slot: Slots<Played, 16_384>,
    last_answers: Slots<u64, 4096>,
    splits: SplitFinder,
    writes: Slots<[Writes; 2], 4096>,
    of_services: Slots<Writes, 1024>,
    bursts: Slots<Burst, 1024>,
}

/// What the caches would hold for one key, and what the service last said.
#[derive(Default)]
struct Played {
    kept: [Kept; TTL_SECONDS.len()],
    last: Kept,
}

#[derive(Clone, Copy, Default)]
struct Kept {
    answer: u64,
    sent: u64,
}

/// A POST may turn out to be a read, so those are counted apart.
#[derive(Clone, Copy)]
pub enum WriteKind {
    Other,
    Post,
}

/// To one path, or to one service.
#[derive(Clone, Copy, Default)]
struct Writes {
    open: u32,
    ended: u64,
}

#[derive(Default)]
struct Burst {
    resource: Digest,
    sent: u64,
    ended: u64,
    size: u64,
    /// A bit for each TTL at which a member would have missed.
    misses: u8,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct SeenLookup {
    pub key: Digest,
    pub slot: u64,
    /// As it would be without its analytics cookies. So are the `parts`.
    pub lean_slot: u64,
    pub parts: KeyParts,
    pub analytics: Vec<&'static str>,
    pub resource: Digest,
    pub service: u64,
    pub path: u64,
    /// If it is a read, so are the other POSTs to its path.
    pub outlasts_posts: bool,
    pub is_write: bool,
    pub has_query: bool,
    pub answer: u64,
    pub is_shareable: bool,
    pub says_no_store: bool,
    pub sent: u64,
    pub ended: u64,
}

impl Repeats {
    pub fn begin_write(&mut self, service: u64, path: u64, kind: WriteKind) {
        self.of_services.of(service).open += 1;
        self.writes.of(path)[kind as usize].open += 1;
    }

    pub fn end_write(&mut self, service: u64, path: u64, kind: WriteKind, now: u64) {
        for writes in [self.of_services.of(service), &mut self.writes.of(path)[kind as usize]] {
            *writes = Writes { open: writes.open.saturating_sub(1), ended: now };
        }
    }

    /// Gives a bit for each TTL at which it would have been a hit. Writes before `resumed` may have
    /// gone unseen.
    pub fn note_lookup(&mut self, lookup: SeenLookup, resumed: u64, shape: &mut Shape) -> u8 {
        let kinds = &self.writes.of(lookup.path)[..if lookup.outlasts_posts { 1 } else { 2 }];
        let ended = kinds.iter().map(|own| own.ended).max().filter(|ended| *ended > 0);
        let writes = Writes {
            open: kinds.iter().map(|own| own.open).sum(),
            ended: ended.map_or(0, |ended| ended.max(resumed)),
        };
        let Writes { open, ended } = *self.of_services.of(lookup.service);
        // A POST that no route declares a read is still open as a write itself.
        let open = open.saturating_sub(lookup.is_write.into());
        let writes = [writes, Writes { open, ended: ended.max(resumed) }];
        let counts = &mut shape.counts;
        counts.answered += 1;
        counts.unshareable += u64::from(!lookup.is_shareable);
        counts.no_store += u64::from(lookup.says_no_store);
        counts.analytics.extend(lookup.analytics.iter().map(|&name| name.to_owned()));

        let played = self.by_slot.of(lookup.slot);
        let during = [played.last.sent.min(lookup.sent), lookup.ended];
        let exact = played.play(&lookup, writes);
        if during[0] > resumed && exact.unchanged + exact.changed + exact.rewritten > 0 {
            counts.latest.note_repeat(during, exact.unchanged == 0);
        }
        // The two would be the same so far, and this halves the slots that they need.
        let lean = if counts.analytics.is_empty() {
            exact
        } else {
            self.by_slot.of(!lookup.lean_slot).play(&lookup, writes)
        };
        counts.exact += &exact;
        counts.lean += &lean;
        let hits = lean.hits.iter().rev().fold(0, |bits, &hit| bits << 1 | u8::from(hit > 0));
        if lookup.is_shareable {
            self.note_burst(&lookup, hits, shape);
            if hits == 0 {
                self.note_miss(lookup, &mut shape.counts);
            }
        }
        hits
    }

    fn note_miss(&mut self, lookup: SeenLookup, counts: &mut Counts) {
        let resource = lookup.resource.short();
        let last = std::mem::replace(self.last_answers.of(resource), lookup.answer);
        counts.split_rightly += u64::from(last != 0 && last != lookup.answer);
        // Only among calls that got the same answer, so that a header which matters is never blamed.
        let names = self.splits.blame(resource ^ lookup.answer, lookup.parts);
        counts.split += u64::from(!names.is_empty());
        for name in names {
            if counts.split_by.len() < MAX_SPLITTERS || counts.split_by.contains_key(&*name) {
                *counts.split_by.entry(name.into()).or_default() += 1;
            }
        }
    }

    fn note_burst(&mut self, lookup: &SeenLookup, hits: u8, shape: &mut Shape) {
        let SeenLookup { resource, sent, ended, .. } = *lookup;
        let burst = self.bursts.of(digest(&(&shape.service, &shape.pattern, &lookup.parts.0)));
        // Lookups made one after another would never be in one batch.
        if sent.abs_diff(burst.sent) > BURST_GAP || sent >= burst.ended {
            (burst.size, burst.misses) = (1, 0);
        } else if burst.resource != resource && !lookup.has_query {
            let counts = &mut shape.counts;
            counts.bursts += u64::from(burst.size == 1);
            counts.siblings += 1;
            for (at, count) in counts.siblings_beyond_cache.iter_mut().enumerate() {
                *count += u64::from((burst.misses & !hits) >> at & 1);
            }
            burst.size += 1;
        }
        *burst = Burst { resource, sent, ended, size: burst.size, misses: burst.misses | !hits };
    }
}

impl Played {
    fn play(&mut self, lookup: &SeenLookup, [writes, of_service]: [Writes; 2]) -> Replay {
        let (mut replay, own) =
            (Replay::default(), Kept { answer: lookup.answer, sent: lookup.sent });
        for (at, kept) in self.kept.iter_mut().enumerate() {
            let expires = kept.sent + TTL_SECONDS[at] * 10_000 * PERCENT_OF_TTL;
            if kept.sent > writes.ended && own.sent < expires {
                replay.hits[at] = 1;
                replay.wrong[at] = u64::from(kept.answer != own.answer);
            } else if lookup.is_shareable {
                *kept = own;
            }
        }
        let last = std::mem::replace(
            &mut self.last,
            if lookup.is_shareable { own } else { Kept::default() },
        );
        let [is_explained, follows_write] =
            [writes, of_service].map(|all| all.open > 0 || all.ended >= last.sent.min(own.sent));
        if last.sent > 0 && last.answer != own.answer {
            (replay.rewritten, replay.changed) = (is_explained.into(), (!is_explained).into());
            replay.unexplained = (!follows_write).into();
        } else if last.sent > 0 && own.sent < last.sent + UNTIL_CHANGED {
            (replay.unchanged, replay.lasting) = (1, (!follows_write).into());
        }
        replay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a second, a header and an answer.
    fn played(lookups: &[(u64, &str, u64)], write_at: Option<u64>) -> Counts {
        let (mut repeats, mut shape) = (Repeats::default(), Shape::default());
        for &(second, line, answer) in lookups {
            let (mut parts, sent) = (KeyParts::default(), 1 + second * 1_000_000);
            let (name, value) = line.split_once(':').unwrap();
            parts.add(name, value.as_bytes(), KeyParts::local_digest);
            if write_at == Some(second) {
                repeats.end_write(0, 0, WriteKind::Other, sent);
            }
            let (slot, ended, is_shareable) = (digest(&line), sent, true);
            let lookup = SeenLookup {
                slot,
                parts,
                answer,
                is_shareable,
                sent,
                ended,
                ..SeenLookup::default()
            };
            repeats.note_lookup(lookup, 0, &mut shape);
        }
        shape.counts
    }

    #[test]
    fn a_longer_ttl_has_more_hits_and_more_wrong_answers() {
        let lookups = [(0, "a: 1", 1), (2, "a: 1", 1), (20, "a: 1", 2), (100, "a: 1", 2)];
        let replay = played(&lookups, None).exact;
        assert_eq!((replay.hits, replay.wrong, replay.changed), ([0, 1, 2, 3], [0, 0, 1, 2], 1));
        let replay = played(&lookups, Some(20)).exact;
        assert_eq!((replay.wrong, replay.changed, replay.rewritten), ([0; 4], 0, 1));
    }

    #[test]
    fn until_changed_hits_at_any_distance_but_not_across_a_write() {
        let lookups = [0, 600, 1200, 1800].map(|second| (second, "a: 1", second / 1800));
        let replay = played(&lookups, Some(1200)).exact;
        assert_eq!((replay.hits[3], replay.unchanged, replay.lasting), (0, 2, 1));
        let unexplained = |write_at| played(&lookups, write_at).exact.unexplained;
        assert_eq!([None, Some(1800)].map(unexplained), [1, 0]);
    }

    #[test]
    fn a_change_is_noticed_however_long_after() {
        let replay = played(&[(0, "a: 1", 1), (3600, "a: 1", 2)], None).exact;
        assert_eq!((replay.wrong, replay.changed), ([0; 4], 1));
    }

    #[test]
    fn a_header_is_blamed_only_if_the_answers_were_the_same() {
        let counts = played(&[(0, "nonce: 1", 1), (0, "nonce: 2", 1), (0, "tenant: 3", 2)], None);
        assert_eq!((counts.split, counts.split_rightly), (1, 1));
        assert_eq!(counts.split_by, [("nonce".to_owned(), 1)].into());
    }
}
