//! A fixed-size table, in which a new key evicts the least recently used of four.

const WAYS: usize = 4;

pub struct Slots<T, const COUNT: usize>(Vec<(u64, T)>);

impl<T, const COUNT: usize> Default for Slots<T, COUNT> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default, const COUNT: usize> Slots<T, COUNT> {
    /// `key` is a digest. A new one starts from the default.
    pub fn of(&mut self, key: u64) -> &mut T {
        // Only now, so that a sidecar that makes no calls pays for no table of them.
        self.0.resize_with(COUNT, Default::default);
        let start = usize::try_from(key % (COUNT / WAYS) as u64).unwrap_or_default() * WAYS;
        let set = &mut self.0[start..start + WAYS];
        let at = set.iter().position(|slot| slot.0 == key).unwrap_or_else(|| {
            set[WAYS - 1] = (key, T::default());
            WAYS - 1
        });
        set[..=at].rotate_right(1);
        &mut set[0].1
    }
}
