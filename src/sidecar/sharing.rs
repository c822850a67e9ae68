//! Runs what this sidecar shares with others through Redis, for as long as `cluster` is set.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::snapshot::Snapshot;
use crate::cache::{self, Announcer, Interest};
use crate::cluster::Link;
use crate::net::Task;
use crate::telemetry::METRICS;

#[derive(Default)]
pub struct Sharing {
    pub link: Rc<Link>,
    pub announcer: Arc<Announcer>,
    running: Option<(watch::Sender<Interest>, [Task; 2])>,
}

impl Sharing {
    pub fn apply(&mut self, snapshot: &Snapshot) {
        self.link.configure(snapshot.config().cluster.as_ref());
        let services = snapshot.directory.cached_services();
        let interest = Interest { cache: Arc::clone(&snapshot.common.cache), services };
        match (&snapshot.config().cluster, &self.running) {
            (None, _) => {
                self.running = None;
                METRICS.invalidation_subscriptions.set(0);
            }
            (Some(_), Some((current, _))) => drop(current.send_replace(interest)),
            (Some(_), None) => {
                let (current, changes) = watch::channel(interest);
                let listener = Task::spawn(cache::listen(Rc::clone(&self.link), changes));
                let announcer = Task::spawn(Arc::clone(&self.announcer).run(Rc::clone(&self.link)));
                self.running = Some((current, [listener, announcer]));
            }
        }
    }

    /// The last writes before an exit must still reach the others.
    pub async fn finish(&self) {
        if self.running.is_some() && !self.announcer.flush().await {
            tracing::warn!("Redis is away, so other sidecars were not told of the last writes");
        }
    }
}
