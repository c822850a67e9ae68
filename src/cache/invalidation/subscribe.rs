//! Applies other sidecars' writes and purges, and doubts whatever a lost message may have covered.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::join_all;
use redis::{RedisResult, Script};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::publish::{self, InvalidationMessage, Topic};
use crate::cache::{Cache, Selection};
use crate::http::Change;
use crate::net::THIS_SIDECAR;
use crate::redis::{AT_ONCE, RedisChannels, RedisLink, RedisSession, Subscription, closed};
use crate::telemetry::{Counter, METRICS};

/// A Redis Cluster can lose a message between its nodes, with every connection in good health.
const COMPARE_EVERY: Duration = Duration::from_secs(2);

/// The epoch tells a count that has stayed the same from one that has started again.
static COUNT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local epoch = redis.call('GET', KEYS[2])
         if not epoch then redis.call('SET', KEYS[2], ARGV[1]) end
         return { epoch or ARGV[1], tonumber(redis.call('GET', KEYS[1])) or 0,
                  redis.call('GET', KEYS[3]) or '' }",
    )
});

/// The cache in force, and what is known of the services that it holds answers of.
#[derive(Clone)]
pub struct Subscriptions {
    pub cache: Arc<Cache>,
    pub services: BTreeSet<Arc<str>>,
    pub expected: Rc<dyn Fn(&str) -> ExpectedProvider>,
}

/// What this sidecar's config says of a service, which its own sidecars must bear out.
#[derive(Default)]
pub struct ExpectedProvider {
    /// How many pods it has, at the least.
    pub replicas: usize,
    pub settle: Duration,
}

struct Subscriber {
    subscriptions: watch::Receiver<Subscriptions>,
    /// It outlasts a connection, so that the next can tell whether anything was missed.
    channels: RefCell<HashMap<String, SubscribedChannel>>,
    received: Arc<Counter>,
    missed: Arc<Counter>,
}

struct SubscribedChannel {
    topic: Topic,
    /// Absent until it has been counted.
    epoch: Option<u64>,
    last_seen: u64,
    /// That message's number and sender, as Redis keeps them.
    last_sender: String,
    /// The count at the last comparison. Its message has had time to arrive since.
    due: u64,
}

pub async fn subscribe(link: Rc<RedisLink>, mut subscriptions: watch::Receiver<Subscriptions>) {
    let count = |event| METRICS.invalidations.series(&[("event", event)]);
    let (received, missed) = (count("received"), count("missed"));
    // A provider hears the purges of every service, to announce them for its own.
    let is_wanted = |own: &Subscriptions| {
        !own.services.is_empty()
            || own.cache.outlets().is_some_and(|own| own.announcer.is_provider())
    };
    if subscriptions.wait_for(is_wanted).await.is_ok() {
        let subscriber =
            Subscriber { subscriptions, channels: RefCell::default(), received, missed };
        link.stay_subscribed("invalidations", &subscriber).await;
    }
}

impl Subscriptions {
    pub fn replicas_of(&self, service: &str) -> usize {
        (self.expected)(service).replicas
    }
}

impl Subscription for Subscriber {
    async fn maintain(&self, session: &RedisSession, requests: RedisChannels) -> RedisResult<()> {
        let (mut changes, mut subscribed) = (self.subscriptions.clone(), BTreeSet::new());
        let mut next_comparison = Instant::now() + COMPARE_EVERY;
        changes.mark_changed();
        loop {
            if timeout_at(next_comparison, changes.changed()).await.is_ok_and(|own| own.is_ok()) {
                subscribed = self.subscribe(session, &requests, &subscribed).await?;
            } else {
                self.compare(session, &self.channels_in_use(), false).await?;
                next_comparison = Instant::now() + COMPARE_EVERY;
                tokio::task::yield_now().await;
            }
        }
    }

    fn receive(&self, channel: &str, payload: &[u8]) {
        let mut channels = self.channels.borrow_mut();
        let Some(channel) = channels.get_mut(channel) else { return };
        let (number, json) =
            str::from_utf8(payload).unwrap_or_default().split_once(' ').unwrap_or_default();
        let number: u64 = number.parse().unwrap_or(channel.last_seen);
        let has_gap = channel.epoch.is_some() && number > channel.last_seen.saturating_add(1);
        // The count starts again when Redis has been emptied.
        (channel.last_seen, channel.due) = (number, channel.due.min(number));
        let message = serde_json::from_str::<InvalidationMessage>(json);
        channel.last_sender =
            message.as_ref().map(|own| format!("{number} {:.200}", own.from)).unwrap_or_default();
        if has_gap || message.is_err() {
            self.miss(&channel.topic);
        }
        if let Some(message) = message.ok().filter(|own| !own.from.starts_with(&*THIS_SIDECAR)) {
            self.apply(&channel.topic, &message);
        }
    }

    fn note_loss(&self) {
        METRICS.invalidation_subscriptions.set(0);
    }
}

impl Subscriber {
    /// Gives the channels that are subscribed now.
    async fn subscribe(
        &self,
        session: &RedisSession,
        requests: &RedisChannels,
        before: &BTreeSet<String>,
    ) -> RedisResult<BTreeSet<String>> {
        let services = self.subscriptions.borrow().services.clone();
        let mut wanted = BTreeSet::new();
        for topic in services.iter().cloned().map(Some).chain([None]) {
            let name = publish::channel(session, topic.as_deref());
            let new = SubscribedChannel {
                topic,
                epoch: None,
                last_seen: 0,
                last_sender: String::new(),
                due: 0,
            };
            self.channels.borrow_mut().entry(name.clone()).or_insert(new);
            wanted.insert(name);
        }
        self.channels.borrow_mut().retain(|name, _| wanted.contains(name));
        let added: Vec<_> = wanted.difference(before).cloned().collect();
        requests.remove(before.difference(&wanted)).await?;
        requests.add(added.iter()).await?;
        self.compare(session, &added, true).await?;
        METRICS.invalidation_subscriptions.set(services.len().try_into().unwrap_or(i64::MAX));
        Ok(wanted)
    }

    /// Those of services that have nothing in the cache can miss nothing that matters.
    fn channels_in_use(&self) -> Vec<String> {
        let (cache, channels) = (self.cache(), self.channels.borrow());
        let is_in_use =
            |topic: &Topic| topic.as_ref().is_none_or(|own| cache.index.holds_answers_of(own));
        channels
            .iter()
            .filter(|(_, own)| is_in_use(&own.topic))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// On channels that `are_new` to the connection, no message can still be on its way.
    async fn compare(
        &self,
        session: &RedisSession,
        names: &[String],
        are_new: bool,
    ) -> RedisResult<()> {
        let compare_one = async |name: &String| {
            let mut script = COUNT.key(name);
            script.key(session.key_beside(name, "epoch")).key(session.key_beside(name, "last"));
            script.arg(rand::random::<u64>());
            let (epoch, count, last): (u64, u64, String) = session.run(script).await?;
            let mut channels = self.channels.borrow_mut();
            let own = channels.get_mut(name)?;
            // A sidecar of the first release leaves `last` at an earlier number.
            let is_reused = own.last_seen == count
                && last.starts_with(&format!("{count} "))
                && last != own.last_sender;
            let has_missed = own.epoch != Some(epoch)
                || is_reused
                || if are_new {
                    own.last_seen != count
                } else {
                    own.last_seen < own.due.min(count)
                };
            match own.epoch {
                None => self.cache().index.doubt(own.topic.as_deref()),
                Some(_) if has_missed => self.miss(&own.topic),
                Some(_) => {}
            }
            if has_missed {
                (own.last_seen, own.last_sender) = (count, last);
            }
            (own.epoch, own.due) = (Some(epoch), count);
            Some(())
        };
        for chunk in names.chunks(AT_ONCE) {
            if join_all(chunk.iter().map(compare_one)).await.contains(&None) && are_new {
                return Err(closed());
            }
        }
        Ok(())
    }

    fn apply(&self, topic: &Topic, message: &InvalidationMessage) {
        let cache = self.cache();
        if message.everything {
            let service = topic.as_deref().map(str::to_owned);
            cache.remove(&Selection { service, ..Selection::default() });
        }
        for extent in &message.writes {
            cache.index.write(topic.as_deref().unwrap_or_default(), extent, None);
        }
        for selection in &message.purges {
            cache.remove(selection);
        }
        self.received.inc();
    }

    fn miss(&self, topic: &Topic) {
        let cache = self.cache();
        cache.index.doubt(topic.as_deref());
        if let Some(outlets) = cache.outlets().filter(|_| topic.is_none()) {
            outlets.announcer.announce_own(Change::Unknown);
        }
        self.missed.inc();
    }

    fn cache(&self) -> Arc<Cache> {
        Arc::clone(&self.subscriptions.borrow().cache)
    }
}
