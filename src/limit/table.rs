//! What a limit knows of each caller, in capped memory.

use foldhash::HashMap;
use parking_lot::Mutex;

const SHARDS: usize = 16;
/// As many as a hash table of 2^14 slots holds.
const MAX_PER_SHARD: usize = 14_336;
#[cfg(test)]
pub const MAX_ROWS: usize = SHARDS * MAX_PER_SHARD;

/// A keyed hash of a caller, so that a long name costs nothing and none can be made to collide.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

impl Id {
    /// For requests that all count together.
    pub const SHARED: Self = Self(0);
    /// For new callers while the table is full. Evicting a spent bucket would forgive its owner.
    pub const OVERFLOW: Self = Self(1);
}

pub struct ShardedTable<T>([Mutex<HashMap<Id, T>>; SHARDS]);

impl<T> Default for ShardedTable<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl<T> ShardedTable<T> {
    /// Also tells `change` which row it was given.
    pub fn update<R>(
        &self,
        id: Id,
        create: impl FnOnce(Id) -> T,
        change: impl FnOnce(Id, &mut T) -> R,
    ) -> R {
        let (mut id, mut shard) = (id, self.shard(id).lock());
        if shard.len() >= MAX_PER_SHARD - 1 && id.0 > Id::OVERFLOW.0 && !shard.contains_key(&id) {
            drop(shard);
            (id, shard) = (Id::OVERFLOW, self.shard(Id::OVERFLOW).lock());
        }
        change(id, shard.entry(id).or_insert_with(|| create(id)))
    }

    pub fn if_present<R>(&self, id: Id, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.shard(id).lock().get_mut(&id).map(change)
    }

    /// Says how many rows are left.
    pub fn retain(&self, mut is_needed: impl FnMut(&mut T) -> bool) -> usize {
        let tidy = |shard: &Mutex<HashMap<Id, T>>| {
            let mut shard = shard.lock();
            let recently_used = shard.len();
            shard.retain(|_, row| is_needed(row));
            shard.shrink_to(recently_used * 2);
            shard.len()
        };
        self.0.iter().map(tidy).sum()
    }

    fn shard(&self, id: Id) -> &Mutex<HashMap<Id, T>> {
        &self.0[usize::from(id.0.to_le_bytes()[0]) % SHARDS]
    }
}
