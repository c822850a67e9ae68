//! Applies other sidecars' writes and purges, and invalidates whatever a lost message may have
//! covered.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use redis::aio::PubSubSink;
use redis::{Msg, RedisResult, Script};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::publish::{self, InvalidationMessage, Topic};
use crate::cache::Cache;
use crate::net::THIS_SIDECAR;
use crate::redis::{REPLY_TIMEOUT, RedisLink, RedisSession, within};
use crate::route::Extent;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

const PING_EVERY: Duration = Duration::from_millis(500);
/// A Redis Cluster can lose a message between its nodes, with every connection in good health.
const COMPARE_EVERY: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(250);

static COUNT: LazyLock<Script> =
    LazyLock::new(|| Script::new("return tonumber(redis.call('GET', KEYS[1])) or 0"));

/// The cache in force, and the services that it holds answers of.
#[derive(Clone)]
pub struct Subscriptions {
    pub cache: Arc<Cache>,
    pub services: BTreeSet<Arc<str>>,
}

struct Subscriber {
    subscriptions: watch::Receiver<Subscriptions>,
    channels: HashMap<String, SubscribedChannel>,
    received: Arc<Counter>,
    missed: Arc<Counter>,
}

struct SubscribedChannel {
    topic: Topic,
    last_seen: u64,
    /// The count at the last comparison. Its message has had time to arrive since.
    due: u64,
}

pub async fn subscribe(link: Rc<RedisLink>, subscriptions: watch::Receiver<Subscriptions>) {
    static THROTTLE: Throttle = Throttle::new();
    let count = |event| METRICS.invalidations.series(&[("event", event)]);
    let (received, missed) = (count("received"), count("missed"));
    let mut subscriber = Subscriber { subscriptions, channels: HashMap::new(), received, missed };
    while subscriber.subscriptions.wait_for(|wanted| !wanted.services.is_empty()).await.is_ok() {
        let session = link.connected().await;
        let ended = tokio::select! {
            ended = subscriber.follow(&session) => ended,
            () = link.ended(&session) => Ok(()),
        };
        if !std::mem::take(&mut subscriber.channels).is_empty() {
            subscriber.miss(&None);
        }
        METRICS.invalidation_subscriptions.set(0);
        if let Err(error) = ended
            && let Some(left_out) = THROTTLE.admit(Instant::now())
        {
            tracing::warn!(%error, left_out, "cannot hear of other sidecars' writes");
        }
        sleep(PAUSE).await;
    }
}

impl Subscriber {
    async fn follow(&mut self, session: &RedisSession) -> RedisResult<()> {
        let (mut requests, mut messages) = session.subscriber().await?.split();
        let [mut pings, mut comparisons] = [PING_EVERY, COMPARE_EVERY].map(interval);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        comparisons.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.subscriptions.mark_changed();
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.subscriptions.changed() => self.subscribe(session, &mut requests).await?,
                message = messages.next() => self.receive(&message.ok_or_else(closed)?),
                _ = pings.tick() => within(REPLY_TIMEOUT, requests.ping::<()>()).await?,
                _ = comparisons.tick() => self.compare(session).await,
            }
        }
    }

    async fn subscribe(
        &mut self,
        session: &RedisSession,
        requests: &mut PubSubSink,
    ) -> RedisResult<()> {
        let services = self.subscriptions.borrow().services.clone();
        let topics = services.iter().cloned().map(Some).chain([None]);
        let wanted: HashMap<_, _> =
            topics.map(|topic| (publish::channel(session, &topic), topic)).collect();
        for (name, _) in self.channels.extract_if(|name, _| !wanted.contains_key(name)) {
            within(REPLY_TIMEOUT, requests.unsubscribe(name)).await?;
        }
        for (name, topic) in wanted {
            if !self.channels.contains_key(&name) {
                within(REPLY_TIMEOUT, requests.subscribe(&name)).await?;
                let last_seen = session.run(COUNT.key(&name)).await.ok_or_else(closed)?;
                self.outdate(&topic);
                self.channels.insert(name, SubscribedChannel { topic, last_seen, due: last_seen });
            }
        }
        METRICS.invalidation_subscriptions.set(services.len().try_into().unwrap_or(i64::MAX));
        Ok(())
    }

    fn receive(&mut self, message: &Msg) {
        let Some(channel) = self.channels.get_mut(message.get_channel_name()) else { return };
        let text = str::from_utf8(message.get_payload_bytes()).unwrap_or_default();
        let (number, json) = text.split_once(' ').unwrap_or_default();
        let number: u64 = number.parse().unwrap_or(channel.last_seen);
        let has_gap = number > channel.last_seen.saturating_add(1);
        // The count starts again when Redis has been emptied.
        *channel = SubscribedChannel {
            topic: channel.topic.take(),
            last_seen: number,
            due: channel.due.min(number),
        };
        let topic = channel.topic.clone();
        match serde_json::from_str::<InvalidationMessage>(json) {
            Ok(invalidation) if !has_gap && invalidation.from == *THIS_SIDECAR => {}
            Ok(invalidation) if !has_gap => self.apply(&topic, &invalidation),
            _ => self.miss(&topic),
        }
    }

    fn apply(&self, topic: &Topic, invalidation: &InvalidationMessage) {
        let cache = Arc::clone(&self.subscriptions.borrow().cache);
        if invalidation.everything {
            self.outdate(topic);
        }
        for extent in &invalidation.writes {
            cache.generations.count_write(topic.as_deref().unwrap_or_default(), extent);
        }
        for selection in &invalidation.purges {
            cache.remove(selection);
        }
        self.received.inc();
    }

    async fn compare(&mut self, session: &RedisSession) {
        let behind = self.channels.iter_mut().map(async |(name, channel)| {
            let count = session.run(COUNT.key(name)).await?;
            let is_behind =
                channel.last_seen < std::mem::replace(&mut channel.due, count).min(count);
            channel.last_seen = if is_behind { count } else { channel.last_seen.min(count) };
            is_behind.then(|| channel.topic.clone())
        });
        join_all(behind).await.iter().flatten().for_each(|topic| self.miss(topic));
    }

    fn miss(&self, topic: &Topic) {
        self.outdate(topic);
        self.missed.inc();
    }

    fn outdate(&self, topic: &Topic) {
        let Subscriptions { cache, services } = &*self.subscriptions.borrow();
        for service in
            services.iter().filter(|&own| topic.as_ref().is_none_or(|topic| topic == own))
        {
            cache.generations.count_write(service, &Extent::Tree(String::new()));
        }
    }
}

fn closed() -> std::io::Error {
    std::io::ErrorKind::ConnectionAborted.into()
}
