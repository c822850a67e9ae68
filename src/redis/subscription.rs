//! Keeps a connection for messages open, on whichever node answers.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use redis::RedisResult;
use redis::aio::PubSubSink;
use tokio::time::{Instant, sleep};

use super::{REPLY_TIMEOUT, RedisLink, RedisSession, within};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Gauge, METRICS};

const PING_EVERY: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(250);
/// How many commands are sent before their replies are waited for.
pub const AT_ONCE: usize = 256;

/// What listens on a connection. Messages keep coming while `maintain` waits.
pub trait Subscription {
    /// Subscribes, and does its regular work, for as long as the connection lasts.
    async fn maintain(&self, session: &RedisSession, channels: RedisChannels) -> RedisResult<()>;

    fn receive(&self, channel: &str, payload: &[u8]);

    fn note_loss(&self) {}
}

#[derive(Clone)]
pub struct RedisChannels(PubSubSink);

impl RedisLink {
    /// `purpose` names the connection in logs and metrics.
    pub async fn stay_subscribed(&self, purpose: &'static str, subscription: &impl Subscription) {
        static THROTTLE: Throttle = Throttle::new();
        let is_open = METRICS.redis_subscribed.series(&[("to", purpose)]);
        loop {
            let session = self.connected().await;
            let ended = tokio::select! {
                ended = listen(&session, subscription, &is_open) => ended,
                () = self.ended(&session) => Ok(()),
            };
            is_open.set(0);
            subscription.note_loss();
            if let Err(error) = ended
                && let Some(left_out) = THROTTLE.admit(Instant::now())
            {
                tracing::warn!(%error, purpose, left_out, "cannot hear of other sidecars' writes");
            }
            sleep(PAUSE).await;
        }
    }
}

async fn listen(
    session: &RedisSession,
    subscription: &impl Subscription,
    is_open: &Gauge,
) -> RedisResult<()> {
    let (mut requests, mut messages) = session.subscriber().await?.split();
    let maintaining = subscription.maintain(session, RedisChannels(requests.clone()));
    let receiving = async {
        while let Some(message) = messages.next().await {
            subscription.receive(message.get_channel_name(), message.get_payload_bytes());
        }
        Err(closed())
    };
    let pinging = async {
        loop {
            sleep(PING_EVERY).await;
            within(REPLY_TIMEOUT, requests.ping::<()>()).await?;
            // Not sooner, so that a subscription that is refused each time never looks open.
            is_open.set(1);
        }
    };
    tokio::select! {
        biased;
        ended = receiving => ended,
        ended = maintaining => ended,
        ended = pinging => ended,
    }
}

impl RedisChannels {
    pub async fn add(&self, names: impl Iterator<Item = &String>) -> RedisResult<()> {
        self.each(names, async |mut sink, name| sink.subscribe(name).await).await
    }

    pub async fn remove(&self, names: impl Iterator<Item = &String>) -> RedisResult<()> {
        self.each(names, async |mut sink, name| sink.unsubscribe(name).await).await
    }

    async fn each(
        &self,
        names: impl Iterator<Item = &String>,
        command: impl AsyncFn(PubSubSink, &str) -> RedisResult<()>,
    ) -> RedisResult<()> {
        for chunk in names.collect::<Vec<_>>().chunks(AT_ONCE) {
            let sending = chunk.iter().map(|name| command(self.0.clone(), name));
            within(REPLY_TIMEOUT, try_join_all(sending)).await?;
        }
        Ok(())
    }
}

pub fn closed() -> redis::RedisError {
    std::io::Error::from(std::io::ErrorKind::ConnectionAborted).into()
}
