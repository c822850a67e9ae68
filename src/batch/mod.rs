//! Batching: lookups made at the same time become one bulk call, and each gets its own answer.

mod bulk;
mod items;
mod plan;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod shadow;
mod window;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use self::bulk::Landing;
use self::plan::{Lookup, Plan};
use self::window::{Habits, Window};
use crate::config;
use crate::http::{
    Caller, Digest, Key, MAX_LINKS, Next, Origin, Outcome, Remedy, Request, Sharing, Trail,
};
use crate::telemetry::{CallMeter, Counter, METRICS};

/// Lookups of further audiences go singly.
const MAX_GROUPS: usize = 10_000;

/// One route's batches.
pub struct Batcher {
    plan: Plan,
    sharing: Sharing,
    state: Mutex<State>,
    shadow: shadow::Shadow,
    batched: Arc<Counter>,
    single: Arc<Counter>,
    fallen_back: Arc<Counter>,
    bulk_calls: Arc<Counter>,
    calls: Arc<CallMeter>,
}

#[derive(Default)]
struct State {
    groups: HashMap<Digest, Group>,
    habits: Habits,
}

/// The lookups that may go together: one audience, and one value for each other parameter.
#[derive(Default)]
struct Group {
    forming: Option<Arc<Batch>>,
    has_eager_call: bool,
}

struct Batch {
    window: Mutex<Window>,
    /// Of the lookups that have spans.
    trails: Mutex<Vec<Arc<Trail>>>,
    full: Notify,
    landing: watch::Sender<Option<Landing>>,
}

enum Seat {
    Wait {
        landing: watch::Receiver<Option<Landing>>,
        is_repeat: bool,
        opened: Option<Arc<Batch>>,
    },
    /// Goes at once, because its caller has a habit of asking one at a time.
    Eager,
    None,
}

impl Batcher {
    pub fn new(
        service: &str,
        route: &config::Route,
        config: &config::Batch,
        calls: &Arc<CallMeter>,
    ) -> Self {
        let label = route.label();
        let labels = [("service", service), ("route", label.as_str())];
        let count =
            |result| METRICS.batch_lookups.series(&[labels[0], labels[1], ("result", result)]);
        Self {
            plan: Plan::new(route, config),
            sharing: Sharing::new(route.share, &route.key_headers),
            state: Mutex::default(),
            shadow: shadow::Shadow::default(),
            batched: count("batched"),
            single: count("single"),
            fallen_back: count("fallback"),
            calls: Arc::clone(calls),
            bulk_calls: METRICS.batch_calls.series(&labels),
        }
    }

    pub fn may_take(&self, request: &Request) -> bool {
        self.plan.lookup(request).is_some()
    }

    pub async fn look_up(
        self: &Arc<Self>,
        origin: Origin<'_>,
        caller: &Caller,
        request: Request,
        next: &impl Next,
    ) -> Outcome {
        let Some(lookup) = self.plan.lookup(&request) else {
            return self.send_singly(&self.single, request, next).await;
        };
        let key = self.sharing.key_for(origin, &lookup.group(), &request, caller);
        let (mut landing, is_repeat, opened) =
            match self.seat(&lookup, key, request.trail(), Instant::now()) {
                Seat::Wait { landing, is_repeat, opened } => (landing, is_repeat, opened),
                Seat::Eager => {
                    let _in_flight = EagerCall { batcher: self, group: key.digest };
                    return self.send_singly(&self.single, request, next).await;
                }
                Seat::None => return self.send_singly(&self.single, request, next).await,
            };
        let is_first = opened.is_some();
        if let Some(batch) = opened {
            let first = (lookup.clone(), key, request.copy_head());
            tokio::task::spawn_local(Arc::clone(self).fly(batch, first, next.clone()));
        }
        let landed = landing.wait_for(Option::is_some).await.ok().and_then(|landed| landed.clone());
        let count = match landed.unwrap_or(Landing::Unusable) {
            Landing::Alone => &self.single,
            landed => match landed.answer(&self.plan, &lookup.id, is_repeat, request.headers()) {
                Some(outcome) => {
                    self.batched.inc();
                    // The bulk call itself stands for the first lookup, which so saves nothing.
                    if is_first {
                        request.note(Remedy::Batch);
                    } else {
                        self.calls.count_saved(Remedy::Batch, &request);
                    }
                    return outcome;
                }
                None => &self.fallen_back,
            },
        };
        self.send_singly(count, request, next).await
    }

    async fn send_singly(&self, count: &Counter, request: Request, next: &impl Next) -> Outcome {
        count.inc();
        Box::pin(next.send(request)).await
    }

    fn seat(&self, lookup: &Lookup, key: Key, trail: Option<&Arc<Trail>>, now: Instant) -> Seat {
        let State { groups, habits } = &mut *self.state.lock();
        if groups.len() >= MAX_GROUPS && !groups.contains_key(&key.digest) {
            return Seat::None;
        }
        let group = groups.entry(key.digest).or_default();
        if group.forming.is_some() || group.has_eager_call {
            habits.saw_company(key.digest);
        } else if habits.is_solitary(key.digest) {
            group.has_eager_call = true;
            return Seat::Eager;
        }

        let caps = self.plan.caps(lookup);
        if let Some(batch) =
            group.forming.take_if(|batch| !batch.window.lock().has_room(&lookup.id))
        {
            batch.full.notify_one();
        }
        let is_first = group.forming.is_none();
        let batch = Arc::clone(group.forming.get_or_insert_with(|| {
            let window = Window::new(caps, now).into();
            Arc::new(Batch {
                window,
                trails: Mutex::default(),
                full: Notify::new(),
                landing: watch::Sender::new(None),
            })
        }));
        if let Some(trail) = trail {
            let mut trails = batch.trails.lock();
            trails.push(Arc::clone(trail));
            trails.truncate(MAX_LINKS);
        }
        let mut window = batch.window.lock();
        let is_repeat = window.add(&lookup.id, now);
        if window.is_full() {
            group.forming = None;
            batch.full.notify_one();
        }
        let opened = is_first.then(|| Arc::clone(&batch));
        Seat::Wait { landing: batch.landing.subscribe(), is_repeat, opened }
    }

    /// A task of its own, so that no caller's hang-up harms another.
    async fn fly(
        self: Arc<Self>,
        batch: Arc<Batch>,
        first: (Lookup, Key, Request),
        next: impl Next,
    ) {
        let (lookup, key, mut request) = first;
        loop {
            let leaves_at = batch.window.lock().leaves_at();
            if Instant::now() >= leaves_at {
                break;
            }
            tokio::select! {
                () = sleep_until(leaves_at) => {}
                () = batch.full.notified() => break,
            }
        }
        self.update_group(key.digest, |group| {
            group.forming.take_if(|forming| Arc::ptr_eq(forming, &batch));
        });

        let (ids, lookups) = batch.window.lock().take();
        let landing = if lookups == 1 {
            self.state.lock().habits.saw_solitude(key.digest);
            Landing::Alone
        } else if batch.landing.is_closed() {
            return;
        } else {
            self.bulk_calls.inc();
            request.set_trail(Trail::shared_by(&batch.trails.lock()));
            tokio::select! {
                landing = bulk::call(&self.plan, &lookup, key, &ids, request, &next) => landing,
                () = batch.landing.closed() => return,
            }
        };
        batch.landing.send_replace(Some(landing));
    }

    fn update_group(&self, digest: Digest, change: impl FnOnce(&mut Group)) {
        let groups = &mut self.state.lock().groups;
        let Some(group) = groups.get_mut(&digest) else { return };
        change(group);
        if group.forming.is_none() && !group.has_eager_call {
            groups.remove(&digest);
        }
    }
}

struct EagerCall<'a> {
    batcher: &'a Batcher,
    group: Digest,
}

impl Drop for EagerCall<'_> {
    fn drop(&mut self) {
        self.batcher.update_group(self.group, |group| group.has_eager_call = false);
    }
}
