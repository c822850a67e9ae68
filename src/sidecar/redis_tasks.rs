//! Runs what this sidecar shares with others through Redis, for as long as `cluster` is set.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::snapshot::Snapshot;
use crate::cache::{self, Publisher, Subscriptions};
use crate::net::{Task, spawn_owned};
use crate::redis::RedisLink;
use crate::telemetry::METRICS;

#[derive(Default)]
pub struct RedisTasks {
    pub link: Rc<RedisLink>,
    pub publisher: Arc<Publisher>,
    running: Option<(watch::Sender<Subscriptions>, [Task; 2])>,
}

impl RedisTasks {
    pub fn apply(&mut self, snapshot: &Snapshot) {
        self.link.configure(snapshot.config().cluster.as_ref());
        let services = snapshot.directory.cached_services();
        let subscriptions = Subscriptions { cache: Arc::clone(&snapshot.common.cache), services };
        match (&snapshot.config().cluster, &self.running) {
            (None, _) => {
                self.running = None;
                METRICS.invalidation_subscriptions.set(0);
            }
            (Some(_), Some((current, _))) => drop(current.send_replace(subscriptions)),
            (Some(_), None) => {
                let (current, changes) = watch::channel(subscriptions);
                let listener = spawn_owned(cache::subscribe(Rc::clone(&self.link), changes));
                let publisher = spawn_owned(Arc::clone(&self.publisher).run(Rc::clone(&self.link)));
                self.running = Some((current, [listener, publisher]));
            }
        }
    }

    /// The last writes before an exit must still reach the others.
    pub async fn finish(&self) {
        if self.running.is_some() && !self.publisher.flush().await {
            tracing::warn!("Redis is away, so other sidecars were not told of the last writes");
        }
    }
}
