//! The connection to the Redis that sidecars share. No request ever waits for it.

mod connection;
mod meshed;
mod subscription;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use backon::{BackoffBuilder, ConstantBuilder};
use rand::seq::IndexedRandom;
use redis::aio::PubSub;
use redis::{ConnectionAddr, FromRedisValue, RedisError, RedisResult, Script, ScriptInvocation};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use self::connection::RedisConnection;
pub use self::subscription::{AT_ONCE, RedisChannels, Subscription, closed};
use crate::config;
use crate::net::{Task, spawn_owned};
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

/// The format version of the keys and messages that every release reads.
const FORMAT: u32 = 1;
/// That of those which the first release does not know.
const LATER_FORMAT: u32 = 2;
/// Redis counts as unavailable when a reply takes longer.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The jitter adds up to as much again, so that sidecars do not all come back at once.
const BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(350)).with_jitter().without_max_times();

/// A script that writes, since a replica or a full server would pass a plain PING.
static CHECK: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('SET', KEYS[1], 1, 'PX', 5000)"));

/// Outlives every config, and follows the one in force.
#[derive(Default)]
pub struct RedisLink {
    configured: RefCell<Option<(config::Cluster, Task)>>,
    session: watch::Sender<Option<Rc<RedisSession>>>,
}

/// One connection, until its first failure.
pub struct RedisSession {
    config: config::Cluster,
    /// The one server, or all nodes of a Redis Cluster.
    nodes: Vec<ConnectionAddr>,
    connection: RedisConnection,
    failure: RefCell<Option<RedisError>>,
    failed: Notify,
    commands: Arc<Counter>,
}

impl RedisLink {
    pub fn configure(&self, config: Option<&config::Cluster>) {
        if self.configured.borrow().as_ref().map(|(own, _)| own) == config {
            return;
        }
        self.session.send_replace(None);
        self.configured.replace(config.map(|config| {
            (config.clone(), spawn_owned(stay_connected(config.clone(), self.session.clone())))
        }));
    }

    /// `None` while Redis is unavailable.
    pub fn session(&self) -> Option<Rc<RedisSession>> {
        self.session.borrow().clone().filter(|session| session.failure.borrow().is_none())
    }

    pub async fn connected(&self) -> Rc<RedisSession> {
        let mut changes = self.session.subscribe();
        loop {
            if let Some(session) = self.session() {
                return session;
            }
            // The sender is right here, so this cannot fail.
            let _ = changes.changed().await;
        }
    }

    pub async fn ended(&self, session: &Rc<RedisSession>) {
        let is_another = |now: &Option<Rc<RedisSession>>| {
            !now.as_ref().is_some_and(|now| Rc::ptr_eq(now, session))
        };
        let _ = self.session.subscribe().wait_for(is_another).await;
    }
}

async fn stay_connected(config: config::Cluster, current: watch::Sender<Option<Rc<RedisSession>>>) {
    static THROTTLE: Throttle = Throttle::new();
    let (up, commands) = (METRICS.redis_up.series(&[]), METRICS.redis_commands.series(&[]));
    let configured = config.redis.info.addr();
    let mut others: Vec<ConnectionAddr> = Vec::new();
    for (pause, attempt) in BACKOFF.build().zip((0..2).cycle()) {
        up.set(0);
        // The configured node may be the one that has died, or the only one that is left.
        let other = others.choose(&mut rand::rng()).filter(|_| attempt == 1);
        let node = other.unwrap_or(configured).clone();
        let error = match RedisSession::open(&config, node, Arc::clone(&commands)).await {
            Ok(session) => {
                others = session.nodes.iter().filter(|own| *own != configured).cloned().collect();
                let session = Rc::new(session);
                tracing::info!(redis = %config.redis, "connected to Redis");
                current.send_replace(Some(Rc::clone(&session)));
                up.set(1);
                let error = session.failure().await;
                current.send_replace(None);
                up.set(0);
                error
            }
            Err(error) => error,
        };
        if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            tracing::warn!(redis = %config.redis, %error, left_out, "Redis is away");
        }
        sleep(pause).await;
    }
}

impl RedisSession {
    async fn open(
        config: &config::Cluster,
        node: ConnectionAddr,
        commands: Arc<Counter>,
    ) -> RedisResult<Self> {
        let (connection, nodes) = within(3 * REPLY_TIMEOUT, connection::open(config, node)).await?;
        let session = Self {
            config: config.clone(),
            nodes,
            connection,
            failure: None.into(),
            failed: Notify::new(),
            commands,
        };
        session.check().await;
        session.failure.take().map_or(Ok(session), Err)
    }

    /// Each script names one such key, so a Redis Cluster can spread them as it likes.
    pub fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}:{FORMAT}:{name}", self.config.prefix)
    }

    /// A key that a Redis Cluster keeps on the same node as `key`, so that one script can use both.
    pub fn key_beside(&self, key: &str, name: &str) -> String {
        format!("{}:{LATER_FORMAT}:{{{key}}}:{name}", self.config.prefix)
    }

    /// A refusal, as by an ACL, concerns only this script. Any other failure ends the session.
    pub async fn run<T: FromRedisValue>(&self, script: ScriptInvocation<'_>) -> Option<T> {
        static THROTTLE: Throttle = Throttle::new();
        let error = match self.send(&script).await {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        let is_unseen_cluster = matches!(self.connection, RedisConnection::Single(_))
            && matches!(error.code(), Some("MOVED" | "ASK"));
        if is_unseen_cluster {
            let cause = "this is a Redis Cluster, and the user lacks `+cluster|slots`";
            self.fail((redis::ErrorKind::InvalidClientConfig, cause).into());
        } else if error.code().is_none() {
            self.fail(error);
        } else if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            tracing::warn!(%error, left_out, "Redis refused a script");
        }
        None
    }

    async fn send<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.commands.inc();
        within(REPLY_TIMEOUT, self.connection.run(script)).await
    }

    /// Every node of a Redis Cluster gets every message.
    async fn subscriber(&self) -> RedisResult<PubSub> {
        let node = self.nodes.choose(&mut rand::rng()).ok_or_else(closed)?.clone();
        let client = connection::client(&self.config, node)?;
        within(3 * REPLY_TIMEOUT, meshed::subscriber(&client)).await
    }

    /// Even a refusal ends the session, since after a failover only a new connection helps.
    async fn check(&self) {
        self.send(&CHECK.key(self.key("check"))).await.unwrap_or_else(|error| self.fail(error));
    }

    fn fail(&self, error: RedisError) {
        self.failure.borrow_mut().get_or_insert(error);
        self.failed.notify_one();
    }

    async fn failure(&self) -> RedisError {
        loop {
            if let Some(error) = self.failure.borrow().clone() {
                return error;
            }
            if timeout(CHECK_EVERY, self.failed.notified()).await.is_err() {
                self.check().await;
            }
        }
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(limit, work).await.map_err(std::io::Error::from)?
}
