//! A fixed-size table, in which a new key evicts the least recently used of four.

const WAYS: usize = 4;

/// A set is allocated on first use, so that a quiet sidecar does not pay for the whole table.
pub struct Slots<T, const COUNT: usize>(Vec<Option<Box<SlotSet<T>>>>);

type SlotSet<T> = [(u64, T); WAYS];

impl<T, const COUNT: usize> Default for Slots<T, COUNT> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default, const COUNT: usize> Slots<T, COUNT> {
    /// `key` is a digest. A new one starts from the default.
    pub fn of(&mut self, key: u64) -> &mut T {
        self.0.resize_with(COUNT / WAYS, || None);
        let index = usize::try_from(key % (COUNT / WAYS) as u64).unwrap_or_default();
        let set = self.0[index].get_or_insert_default();
        let at = set.iter().position(|slot| slot.0 == key).unwrap_or_else(|| {
            set[WAYS - 1] = (key, T::default());
            WAYS - 1
        });
        set[..=at].rotate_right(1);
        &mut set[0].1
    }
}
