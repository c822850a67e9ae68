//! In observe mode, batches form and are counted, and no lookup waits for one.

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::window::Window;
use super::{Batcher, MAX_GROUPS};
use crate::http::{Caller, Digest, Origin, Remedy, Request};

#[derive(Default)]
pub struct Shadow(Mutex<HashMap<Digest, Window>>);

impl Batcher {
    pub fn observe(&self, origin: Origin<'_>, caller: &Caller, request: &Request, now: Instant) {
        let Some(lookup) = self.plan.lookup(request) else { return };
        let group = self.sharing.key_for(origin, &lookup.group(), request, caller).digest;
        let mut windows = self.shadow.0.lock();
        if windows.len() >= windows.capacity().min(MAX_GROUPS) {
            windows.retain(|_, window| now < window.leaves_at());
        }
        let is_open =
            |own: &&mut Window| now < own.leaves_at() && !own.is_full() && own.has_room(&lookup.id);
        if let Some(window) = windows.get_mut(&group).filter(is_open) {
            window.add(&lookup.id, now);
            self.calls.count_observed(Remedy::Batch, None);
        } else if windows.len() < MAX_GROUPS {
            let mut window = Window::new(self.plan.caps(&lookup), now);
            window.add(&lookup.id, now);
            windows.insert(group, window);
        }
    }
}
