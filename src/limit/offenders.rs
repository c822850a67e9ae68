//! The callers that a limit refuses most, in fixed memory (the Space-Saving algorithm).

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::table::Id;

const MAX_SLOTS: usize = 16;

#[derive(Default)]
pub struct Offenders(Mutex<Vec<OffenderSlot>>);

struct OffenderSlot {
    id: Id,
    name: String,
    count: u64,
    /// The count inherited from the caller that this one evicted.
    inherited: u64,
}

#[derive(Debug, Clone, Deserialize, Serialize)]
pub struct Offender {
    pub limit: String,
    pub name: String,
    /// A lower bound.
    pub refusals: u64,
    pub is_observed: bool,
}

impl Offenders {
    pub fn note(&self, id: Id, name: impl FnOnce() -> String) {
        let mut slots = self.0.lock();
        if let Some(slot) = slots.iter_mut().find(|slot| slot.id == id) {
            slot.count += 1;
        } else if slots.len() < MAX_SLOTS {
            slots.push(OffenderSlot { id, name: name(), count: 1, inherited: 0 });
        } else if let Some(least) = slots.iter_mut().min_by_key(|slot| slot.count) {
            *least =
                OffenderSlot { id, name: name(), count: least.count + 1, inherited: least.count };
        }
    }

    pub fn list(&self, limit: &str, is_observed: bool) -> Vec<Offender> {
        let offender = |slot: &OffenderSlot| Offender {
            limit: limit.to_owned(),
            name: slot.name.clone(),
            refusals: slot.count - slot.inherited,
            is_observed,
        };
        self.0.lock().iter().map(offender).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heavy_caller_stays_listed_among_any_number_of_light_ones() {
        let offenders = Offenders::default();
        for light in 10..10_000 {
            offenders.note(Id(light), String::new);
            offenders.note(Id(2), || "heavy".to_owned());
        }
        let list = offenders.list("a", false);
        let worst = list.iter().max_by_key(|one| one.refusals).unwrap();
        assert_eq!((list.len(), &*worst.name, worst.refusals), (MAX_SLOTS, "heavy", 9990));
    }
}
