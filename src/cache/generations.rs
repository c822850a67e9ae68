//! Knows, in fixed memory, whether a path was written to since an answer was asked for.
//!
//! One counter covers a path's entries for every audience, query and variant, and its fetches in
//! progress. Another covers each tree of paths. Paths share counters, which can only cost a miss.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::RwLock;
use smallvec::SmallVec;

use crate::route::Extent;

const COUNTS: usize = 1 << 16;
/// A deeper tree counts as its ancestor at this depth.
const MAX_DEPTH: usize = 6;

pub struct Generations {
    hasher: RandomState,
    paths: Box<[AtomicU32]>,
    /// Apart from the paths, so that an ordinary write cannot outdate a whole service by chance.
    trees: Box<[AtomicU32]>,
    /// Held for reading while an entry is stored, so that none slips in behind a purge.
    purges: RwLock<u32>,
}

/// The counts that concern a path, at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Generation {
    path: u16,
    trees: SmallVec<[u16; MAX_DEPTH + 2]>,
    writes: u32,
    purges: u32,
}

impl Default for Generations {
    fn default() -> Self {
        let counts = |length| (0..length).map(|_| AtomicU32::new(0)).collect();
        Self {
            hasher: RandomState::new(),
            paths: counts(COUNTS),
            trees: counts(COUNTS / 4),
            purges: RwLock::new(0),
        }
    }
}

impl Generations {
    pub fn generation(&self, service: &str, path: &str) -> Generation {
        let trees = trees_of(path).map(|tree| self.index(service, tree)).collect();
        let mut generation = Generation {
            path: self.index(service, path),
            trees,
            writes: 0,
            purges: *self.purges.read(),
        };
        generation.writes = self.writes(&generation);
        generation
    }

    /// Purges do not matter here, since they remove the entries themselves.
    pub fn is_current(&self, generation: &Generation) -> bool {
        self.writes(generation) == generation.writes
    }

    /// Runs `store` unless there has been a write to the path, or any purge, since `generation`.
    pub fn unless_outdated(&self, generation: &Generation, store: impl FnOnce()) -> bool {
        let purges = self.purges.read();
        (*purges == generation.purges && self.is_current(generation)).then(store).is_some()
    }

    pub fn count_write(&self, service: &str, extent: &Extent) {
        let count = match extent {
            Extent::Path(path) => &self.paths[usize::from(self.index(service, path))],
            Extent::Tree(root) => {
                self.tree(self.index(service, trees_of(root).last().unwrap_or_default()))
            }
        };
        count.fetch_add(1, Ordering::AcqRel);
    }

    pub fn purges(&self) -> u32 {
        *self.purges.read()
    }

    pub fn count_purge(&self) {
        let mut purges = self.purges.write();
        *purges = purges.wrapping_add(1);
    }

    fn writes(&self, generation: &Generation) -> u32 {
        let trees = generation.trees.iter().map(|&index| self.tree(index));
        let counts = trees.chain([&self.paths[usize::from(generation.path)]]);
        counts.fold(0, |sum, count| sum.wrapping_add(count.load(Ordering::Acquire)))
    }

    fn tree(&self, index: u16) -> &AtomicU32 {
        &self.trees[usize::from(index) % self.trees.len()]
    }

    fn index(&self, service: &str, path: &str) -> u16 {
        let [low, high, ..] = self.hasher.hash_one((service, path)).to_le_bytes();
        u16::from_le_bytes([low, high])
    }
}

impl Generation {
    /// The generation after exactly one more write to the path.
    pub fn after_own_write(self) -> Self {
        Self { writes: self.writes.wrapping_add(1), ..self }
    }
}

/// For `/a/b`: the empty root, `/a` and `/a/b`.
fn trees_of(path: &str) -> impl Iterator<Item = &str> {
    let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
    ends.take(MAX_DEPTH + 1).map(|end| &path[..end])
}
