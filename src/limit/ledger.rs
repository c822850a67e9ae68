//! One shared limit's accounts, and the task that settles them with Redis.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::Script;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::account::{Account, SettleReply, SettleTime, SharedRate, TICK, UsageReport};
use super::table::{Id, ShardedTable};
use crate::net::THIS_SIDECAR;
use crate::redis::{RedisLink, RedisSession};

const REPORTS_AT_ONCE: usize = 256;
/// Lets the reports of a busy moment share a write.
const PAUSE: Duration = Duration::from_millis(1);
const COUNT_REPLICAS_EVERY: Duration = Duration::from_secs(1);
/// The replica count is the largest of this many, since a Redis that restarts empty counts too few.
const REPLICA_COUNTS_KEPT: usize = 3;

static SETTLE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("settle.lua")));
static ROLL_CALL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("roll_call.lua")));

pub struct Ledger {
    /// The same in every sidecar that counts together with this one.
    name: String,
    epoch: Instant,
    accounts: ShardedTable<Row>,
    replicas: AtomicU32,
    /// An account is in each queue at most once, so the table's cap bounds the queues.
    now: Mutex<Vec<Id>>,
    next_tick: Mutex<Vec<Id>>,
    wanted: Notify,
}

struct Row {
    digest: u128,
    account: Account,
}

impl Ledger {
    pub fn new(name: String) -> Self {
        Self {
            name,
            epoch: Instant::now(),
            accounts: ShardedTable::default(),
            replicas: AtomicU32::new(1),
            now: Mutex::default(),
            next_tick: Mutex::default(),
            wanted: Notify::new(),
        }
    }

    /// Says which account was charged, or how long to wait. `digest` names it in Redis.
    pub fn spend(
        &self,
        id: Id,
        digest: impl FnOnce() -> u128,
        rate: SharedRate,
        now: Instant,
    ) -> Result<Id, Duration> {
        let (replicas, now) = (self.replicas(), self.seconds(now));
        let create = |id: Id| Row {
            digest: if id.0 > Id::OVERFLOW.0 { digest() } else { id.0.into() },
            account: Account::new(rate, now),
        };
        let (id, turn) = self.accounts.update(id, create, |id, Row { account, .. }| {
            account.spend(rate, replicas, now).map(|()| (id, account.take_turn(replicas, now)))
        })?;
        self.enqueue(id, turn);
        Ok(id)
    }

    pub fn refund(&self, id: Id) {
        self.accounts.if_present(id, |row| row.account.refund());
    }

    pub fn wait(&self, id: Id, rate: SharedRate, now: Instant) -> Duration {
        let wait = |row: &mut Row| row.account.wait(rate, self.replicas(), self.seconds(now));
        self.accounts.if_present(id, wait).unwrap_or_default()
    }

    /// Says how many accounts are left.
    pub fn forget_full(&self, now: Instant) -> usize {
        let (replicas, now) = (self.replicas(), self.seconds(now));
        self.accounts.retain(|row| !row.account.is_as_new(replicas, now))
    }

    pub fn replica_count(&self) -> u32 {
        self.replicas.load(Ordering::Relaxed)
    }

    pub async fn run(self: Arc<Self>, link: Rc<RedisLink>) {
        tokio::join!(self.settle_for_ever(&link), self.count_replicas(&link));
    }

    async fn settle_for_ever(&self, link: &RedisLink) {
        let mut tick = Instant::now();
        loop {
            if self.next_tick.lock().is_empty() {
                self.wanted.notified().await;
                tick = tick.max(Instant::now() + TICK / 2);
            } else {
                let _ = timeout_at(tick, self.wanted.notified()).await;
            }
            self.settle_all(SettleTime::Now, link).await;
            if Instant::now() >= tick {
                tick = Instant::now() + TICK;
                self.settle_all(SettleTime::NextTick, link).await;
            }
            sleep(PAUSE).await;
        }
    }

    async fn settle_all(&self, queue: SettleTime, link: &RedisLink) {
        let waiting = std::mem::take(&mut *self.queue(queue).lock());
        for some in waiting.chunks(REPORTS_AT_ONCE) {
            let session = link.session();
            join_all(some.iter().map(|&id| self.settle(id, queue, session.as_deref()))).await;
        }
    }

    async fn settle(&self, id: Id, queue: SettleTime, session: Option<&RedisSession>) {
        let report = self.accounts.if_present(id, |Row { digest, account }| {
            Some((*digest, account.report(queue, self.replicas(), self.seconds(Instant::now()))?))
        });
        let Some((digest, report)) = report.flatten() else { return };
        let reply = match session {
            Some(session) => self.send(session, digest, report).await,
            None => None,
        };
        let (replicas, now) = (self.replicas(), self.seconds(Instant::now()));
        let turn = self.accounts.if_present(id, |Row { account, .. }| {
            account.settle(reply, replicas, now);
            account.take_turn(replicas, now)
        });
        self.enqueue(id, turn.flatten());
    }

    async fn send(
        &self,
        session: &RedisSession,
        digest: u128,
        report: UsageReport,
    ) -> Option<SettleReply> {
        let UsageReport { rate, estimate, spent, wanted } = report;
        let mut script = SETTLE.key(session.key(format_args!("limit:{}:{digest:032x}", self.name)));
        script.arg(&[rate.per_second, rate.burst, estimate, spent, wanted]);
        let (granted, left): (f64, f64) = session.run(script).await?;
        (granted.is_finite() && left.is_finite()).then_some(SettleReply { granted, left })
    }

    async fn count_replicas(&self, link: &RedisLink) {
        let mut counts = VecDeque::new();
        loop {
            let session = link.connected().await;
            let mut script = ROLL_CALL.key(session.key(format_args!("replicas:{}", self.name)));
            script.arg(&*THIS_SIDECAR);
            if let Some(count) = session.run::<u32>(script).await {
                counts.truncate(REPLICA_COUNTS_KEPT - 1);
                counts.push_front(count);
                self.replicas.store(counts.iter().copied().fold(1, Ord::max), Ordering::Relaxed);
            }
            let _ = timeout(COUNT_REPLICAS_EVERY, link.ended(&session)).await;
        }
    }

    fn enqueue(&self, id: Id, turn: Option<SettleTime>) {
        let Some(turn) = turn else { return };
        let mut queue = self.queue(turn).lock();
        queue.push(id);
        if queue.len() == 1 {
            self.wanted.notify_one();
        }
    }

    fn queue(&self, turn: SettleTime) -> &Mutex<Vec<Id>> {
        if turn == SettleTime::Now { &self.now } else { &self.next_tick }
    }

    fn replicas(&self) -> f64 {
        self.replica_count().into()
    }

    fn seconds(&self, now: Instant) -> f64 {
        now.saturating_duration_since(self.epoch).as_secs_f64()
    }
}
