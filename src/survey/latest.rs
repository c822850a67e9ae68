//! When a shape's latest writes and repeats took place, so that the advice can hold one sidecar's
//! repeats against the writes of all.

use serde::{Deserialize, Serialize};

const MAX_WRITES: usize = 64;
const MAX_UNCHANGED: usize = 64;
const MAX_CHANGED: usize = 16;

/// From and until, in microseconds: of the survey while it holds them, and since 1970 in a view.
pub type Interval = [u64; 2];

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Latest {
    /// The first stands for all that came before it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub writes: Vec<Interval>,
    /// Each from one lookup to the next of its key, which got the same answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchanged: Vec<Interval>,
    /// Or another.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changed: Vec<Interval>,
}

impl Latest {
    pub fn note_write(&mut self, during: Interval) {
        let first = self.writes.iter().map(|[from, _]| *from).min();
        push(&mut self.writes, during, MAX_WRITES);
        self.writes[0][0] = first.unwrap_or(during[0]);
    }

    pub fn note_repeat(&mut self, during: Interval, has_changed: bool) {
        if has_changed {
            push(&mut self.changed, during, MAX_CHANGED);
        } else {
            push(&mut self.unchanged, during, MAX_UNCHANGED);
        }
    }

    pub fn extend(&mut self, other: &Self) {
        self.writes.extend(&other.writes);
        self.unchanged.extend(&other.unchanged);
        self.changed.extend(&other.changed);
    }

    /// `began` is when the survey did, since 1970.
    pub fn prepare_for_view(&mut self, began: u64) {
        // They would be most of the view, and an answer that never changes does not need them.
        if self.changed.is_empty() {
            self.unchanged = Vec::new();
        }
        let all = [&mut self.writes, &mut self.unchanged, &mut self.changed];
        all.into_iter().flatten().flatten().for_each(|time| *time += began);
    }
}

fn push(all: &mut Vec<Interval>, one: Interval, most: usize) {
    all.drain(..(all.len() + 1).saturating_sub(most));
    all.push(one);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_writes_that_are_dropped_stay_covered_by_the_first() {
        let mut latest = Latest::default();
        (1..=100).for_each(|at| latest.note_write([10 * at, 10 * at + 1]));
        assert_eq!(latest.writes.len(), MAX_WRITES);
        assert_eq!(latest.writes[..2], [[10, 371], [380, 381]]);
    }
}
