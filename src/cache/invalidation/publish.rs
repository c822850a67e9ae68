//! Tells the other sidecars of this one's writes and purges.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::Script;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::cache::Selection;
use crate::net::THIS_SIDECAR;
use crate::redis::{REPLY_TIMEOUT, RedisLink, RedisSession};
use crate::route::Extent;
use crate::telemetry::METRICS;

/// A message larger than this is replaced by one that invalidates the whole service.
const MAX_BYTES: usize = 64 << 10;
const ITEM_OVERHEAD: usize = 32;
/// Lets a run of writes share a message.
const PAUSE: Duration = Duration::from_millis(5);
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Numbers each message, so that a subscriber can tell when it has missed one. The second count
/// lets a service's feed notice the messages of sidecars that know no feeds. The last
/// sender tells a number that was given twice, by a Redis that has lost its last moments.
static PUBLISH: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local number = (redis.call('GET', KEYS[1]) or 0) + 1
         redis.call('PUBLISH', KEYS[1], string.format('%d ', number) .. ARGV[1])
         redis.call('INCR', KEYS[1])
         redis.call('INCR', KEYS[2])
         redis.call('SET', KEYS[3], string.format('%d ', number) .. ARGV[2])",
    )
});

/// A service, or `None` for a purge of them all.
pub type Topic = Option<Arc<str>>;

/// The name of a topic's channel, and of the key that counts its messages.
pub fn channel(session: &RedisSession, topic: Option<&str>) -> String {
    match topic {
        Some(service) => session.key(format_args!("changes:{service}")),
        None => session.key("changes"),
    }
}

pub fn covered_key(session: &RedisSession, channel: &str) -> String {
    session.key_beside(channel, "covered")
}

/// A subscriber treats a message with an unknown field as a lost one.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct InvalidationMessage {
    /// The sender, and a random number that tells its messages apart.
    pub from: String,
    pub everything: bool,
    pub writes: BTreeSet<Extent>,
    pub purges: Vec<Selection>,
    #[serde(skip)]
    bytes: usize,
}

impl InvalidationMessage {
    fn add_write(&mut self, extent: Extent) {
        let (Extent::Path(path) | Extent::Tree(path)) = &extent;
        if !self.writes.contains(&extent) && self.has_room(path.len()) {
            self.writes.insert(extent);
        }
    }

    fn add_purge(&mut self, selection: Selection) {
        if self.has_room(serde_json::to_string(&selection).map_or(MAX_BYTES, |text| text.len())) {
            self.purges.push(selection);
        }
    }

    fn has_room(&mut self, bytes: usize) -> bool {
        self.bytes += bytes + ITEM_OVERHEAD;
        if self.bytes > MAX_BYTES {
            *self = Self { everything: true, ..Self::default() };
        }
        !self.everything
    }
}

/// The messages that are still to be sent. The config's services bound the number of topics.
#[derive(Default)]
pub struct Publisher {
    unsent: Mutex<HashMap<Topic, InvalidationMessage>>,
    is_busy: watch::Sender<bool>,
}

impl Publisher {
    pub fn write(&self, service: &str, extent: Extent) {
        self.add(Some(service.into()), |message| message.add_write(extent));
    }

    pub fn purge(&self, selection: Selection) {
        self.add(selection.service.as_deref().map(Arc::from), |message| {
            message.add_purge(selection);
        });
    }

    fn add(&self, topic: Topic, change: impl FnOnce(&mut InvalidationMessage)) {
        let mut unsent = self.unsent.lock();
        change(unsent.entry(topic).or_default());
        self.is_busy.send_if_modified(|is_busy| !std::mem::replace(is_busy, true));
    }

    /// Waits briefly for all messages to reach Redis, and returns whether they did.
    pub async fn flush(&self) -> bool {
        let mut is_busy = self.is_busy.subscribe();
        timeout(REPLY_TIMEOUT, is_busy.wait_for(|is_busy| !is_busy)).await.is_ok()
    }

    pub async fn run(self: Arc<Self>, link: Rc<RedisLink>) {
        let sent = METRICS.invalidations.series(&[("event", "sent")]);
        let mut is_busy = self.is_busy.subscribe();
        while is_busy.wait_for(|is_busy| *is_busy).await.is_ok() {
            let session = link.connected().await;
            let taken = std::mem::take(&mut *self.unsent.lock());
            let sending = taken.into_iter().map(async |(topic, message)| {
                let from = format!("{} {:x}", *THIS_SIDECAR, rand::random::<u32>());
                let message = InvalidationMessage { from, ..message };
                let channel = channel(&session, topic.as_deref());
                let mut script = PUBLISH.key(&channel);
                script
                    .key(covered_key(&session, &channel))
                    .key(session.key_beside(&channel, "last"));
                script.arg(serde_json::to_string(&message).unwrap_or_default()).arg(&message.from);
                if let Some(()) = session.run::<()>(script).await {
                    sent.inc();
                } else {
                    self.put_back(topic, message);
                    sleep(RETRY_AFTER).await;
                }
            });
            join_all(sending).await;
            {
                let unsent = self.unsent.lock();
                self.is_busy.send_replace(!unsent.is_empty());
            }
            sleep(PAUSE).await;
        }
    }

    fn put_back(
        &self,
        topic: Topic,
        InvalidationMessage { everything, writes, purges, .. }: InvalidationMessage,
    ) {
        self.add(topic, |message| {
            message.everything |= everything;
            for extent in writes {
                message.add_write(extent);
            }
            for selection in purges {
                message.add_purge(selection);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_message_invalidates_everything() {
        let mut message = InvalidationMessage::default();
        (0..100_000).for_each(|id| message.add_write(Extent::Path(format!("/users/{id}"))));
        assert!(message.everything && message.writes.is_empty());
    }

    #[test]
    fn the_first_format_is_read() {
        let text = r#"{"from":"1f","everything":false,"writes":[{"path":"/a"},{"tree":"/b"}],
            "purges":[{"service":"users","targets":{"starting_with":"/c"},"tag":null}]}"#;
        let message: InvalidationMessage = serde_json::from_str(text).unwrap();
        assert_eq!(message.writes, [Extent::Path("/a".into()), Extent::Tree("/b".into())].into());
        assert_eq!(message.purges[0].service.as_deref(), Some("users"));
    }
}
