//! Bytes that count against the budget for as long as they are held.

use std::ops::Deref;

use bytes::Bytes;

use super::{OptionalWork, Reservation, SMALL_BYTES};

/// A body that is being collected. It copies each piece, since a small one can keep the whole of a
/// connection's buffer alive.
#[derive(Debug, Default)]
pub struct HeldBytes {
    bytes: Vec<u8>,
    granted: usize,
    reservation: Reservation,
}

impl HeldBytes {
    /// Call this before each piece, with the bytes that are known to be still to come. It makes
    /// room for those, unless the budget wants the work skipped. A body that has been given room for
    /// all of its stated length is never refused later.
    pub fn try_reserve(&mut self, more: usize, work: OptionalWork) -> bool {
        let wanted = self.bytes.len().saturating_add(more);
        if wanted > self.granted.max(SMALL_BYTES) && !self.reservation.may_grow(work) {
            return false;
        }
        self.granted = self.granted.max(wanted);
        self.bytes.reserve(more);
        self.reservation.resize(self.bytes.capacity());
        true
    }

    /// For work that a request cannot do without, and so may use all of the budget.
    pub fn may_grow_for_needed_work(&self) -> bool {
        self.bytes.len() < SMALL_BYTES || !self.reservation.is_budget_spent()
    }

    pub fn extend(&mut self, piece: &[u8]) {
        self.bytes.extend_from_slice(piece);
        self.reservation.resize(self.bytes.capacity());
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

/// Reserves the bytes until the last slice of them is dropped.
pub fn reserved(bytes: Vec<u8>) -> Bytes {
    HeldBytes { reservation: Reservation::of(bytes.capacity()), granted: 0, bytes }.freeze()
}

impl Deref for HeldBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for HeldBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
