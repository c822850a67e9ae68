//! Runs what this sidecar shares with others through Redis, for as long as `cluster` is set.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::snapshot::Snapshot;
use crate::cache::{self, RedisOutlets, Subscriptions};
use crate::http::Change;
use crate::net::{Task, spawn_owned};
use crate::redis::RedisLink;
use crate::telemetry::METRICS;

#[derive(Default)]
pub struct RedisTasks {
    pub link: Rc<RedisLink>,
    pub outlets: RedisOutlets,
    running: Option<(watch::Sender<Subscriptions>, [Task; 4])>,
}

impl RedisTasks {
    pub fn apply(&mut self, snapshot: &Snapshot, previous: Option<&Snapshot>) {
        let RedisOutlets { publisher, announcer } = self.outlets.clone();
        self.link.configure(snapshot.config().cluster.as_ref());
        announcer.provide(snapshot.common.provided.clone());
        if previous.is_some_and(|old| !snapshot.upholds_answers_of(old)) {
            announcer.announce_own(Change::Unknown);
        }
        let directory = Arc::clone(&snapshot.directory);
        let subscriptions = Subscriptions {
            cache: Arc::clone(&snapshot.common.cache),
            services: directory.cached_services(),
            expected: Rc::new(move |service| directory.expected_of(service)),
        };
        match (&snapshot.config().cluster, &self.running) {
            (None, _) => {
                self.running = None;
                METRICS.invalidation_subscriptions.set(0);
            }
            (Some(_), Some((current, _))) => drop(current.send_replace(subscriptions)),
            (Some(_), None) => {
                let ((current, known), link) = (watch::channel(subscriptions), &self.link);
                let tasks = [
                    spawn_owned(cache::subscribe(Rc::clone(link), known.clone())),
                    spawn_owned(publisher.run(Rc::clone(link))),
                    spawn_owned(cache::follow(Rc::clone(link), known.clone())),
                    spawn_owned(announcer.run(Rc::clone(link), known)),
                ];
                self.running = Some((current, tasks));
            }
        }
    }

    /// The last writes before an exit must still reach the others.
    pub async fn finish(&self) {
        self.outlets.announcer.leave();
        if self.running.is_some() && !self.outlets.flush().await {
            tracing::warn!("Redis is away, so other sidecars were not told of the last writes");
        }
    }
}
