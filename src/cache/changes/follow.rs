//! Hears the feeds that the cache's answers rest on, and renews their leases.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::RedisResult;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::BEAT;
use super::command::{self, FeedCommand, FeedMessage};
use super::tracker::ChangeTracker;
use crate::cache::Subscriptions;
use crate::redis::{RedisChannels, RedisLink, RedisSession, Subscription};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

/// How soon a feed that has been dropped is unsubscribed.
const TIDY_EVERY: Duration = Duration::from_secs(5);

struct FeedFollower {
    changes: Arc<ChangeTracker>,
    known: watch::Receiver<Subscriptions>,
    /// The service of each channel that is subscribed.
    channels: RefCell<HashMap<String, Arc<str>>>,
    received: Arc<Counter>,
    missed: Arc<Counter>,
}

pub async fn follow(link: Rc<RedisLink>, known: watch::Receiver<Subscriptions>) {
    let count = |event| METRICS.change_messages.series(&[("event", event)]);
    let changes = Arc::clone(&known.borrow().cache.changes);
    let (received, missed) = (count("received"), count("missed"));
    let follower = FeedFollower { changes, known, channels: RefCell::default(), received, missed };
    if !follower.changes.has_feeds() {
        follower.changes.wanted.notified().await;
    }
    // Apart from the subscription, since other sidecars' leases rest on what this one tells Redis.
    let renewing = async {
        loop {
            sleep(BEAT).await;
            let feeds = follower.followed();
            if let Some(session) = link.session() {
                follower.ask_all(&session, feeds.iter()).await;
            }
        }
    };
    tokio::join!(link.stay_subscribed("changes", &follower), renewing, follower.count_leases());
}

impl Subscription for FeedFollower {
    async fn maintain(&self, session: &RedisSession, requests: RedisChannels) -> RedisResult<()> {
        self.channels.borrow_mut().clear();
        loop {
            let followed = self.followed();
            let name = |(service, _): &(Arc<str>, _)| {
                (command::channel(session, service), Arc::clone(service))
            };
            let wanted: HashMap<_, _> = followed.iter().map(name).collect();
            let before = self.channels.replace(wanted.clone());
            requests.remove(before.keys().filter(|name| !wanted.contains_key(*name))).await?;
            requests.add(wanted.keys().filter(|name| !before.contains_key(*name))).await?;
            let is_new = |own: &&(Arc<str>, _)| {
                self.changes.position(&own.0).is_none() || !before.contains_key(&name(own).0)
            };
            self.ask_all(session, followed.iter().filter(is_new)).await;
            let _ = timeout(TIDY_EVERY, self.changes.wanted.notified()).await;
        }
    }

    fn receive(&self, channel: &str, payload: &[u8]) {
        let channels = self.channels.borrow();
        // The next message or reply shows the gap that an unreadable one leaves.
        if let Some((service, message)) = channels.get(channel).zip(FeedMessage::parse(payload)) {
            self.missed.inc_by(self.changes.hear(service, message, Instant::now()).into());
            self.received.inc();
        }
    }
}

impl FeedFollower {
    fn followed(&self) -> Vec<(Arc<str>, FeedCommand)> {
        self.changes.followed(|service| self.known.borrow().replicas_of(service), Instant::now())
    }

    async fn ask_all(
        &self,
        session: &RedisSession,
        feeds: impl Iterator<Item = &(Arc<str>, FeedCommand)>,
    ) {
        join_all(feeds.map(|(service, command)| self.ask(session, service, command))).await;
    }

    async fn ask(&self, session: &RedisSession, service: &Arc<str>, command: &FeedCommand) {
        static THROTTLE: Throttle = Throttle::new();
        let asked = Instant::now();
        let Some(reply) = command.send(session, service).await else { return };
        self.missed.inc_by(self.changes.confirm(service, reply, asked).into());
        let cause = if reply.members < command.replicas {
            "not all its endpoints announce their writes, to this Redis and with this `prefix`"
        } else if reply.members > 0 && reply.settle < (self.known.borrow().expected)(service).settle
        {
            self.changes.veto(service, asked);
            "its own sidecars lack the `settle` that it has here"
        } else {
            return;
        };
        if let Some(left_out) = THROTTLE.admit(asked) {
            let (service, sidecars) = (&**service, reply.members);
            tracing::warn!(
                service,
                cause,
                sidecars,
                left_out,
                "a service's answers keep only their `ttl`"
            );
        }
    }

    async fn count_leases(&self) {
        let gauges = ["held", "lapsed"].map(|own| METRICS.change_leases.series(&[("state", own)]));
        loop {
            for (gauge, count) in gauges.iter().zip(self.changes.count_leases(Instant::now())) {
                gauge.set(count.try_into().unwrap_or(i64::MAX));
            }
            sleep(BEAT).await;
        }
    }
}
