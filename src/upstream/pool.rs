//! One worker's connections, by address.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::backend::Backend;
use super::links::Links;
use super::{failure, h1, h2};
use crate::config::{self, HumanDuration};
use crate::http::{Problem, ProxyError, Request};
use crate::net::tls::{Alpn, Connector};
use crate::net::{AddressSource, DialError, Dialer, Stream, dial_in_mesh, secure};
use crate::route::Address;

/// Well under the idle timeouts of load balancers and NAT, which drop a connection silently.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// A server may close an idle connection just as a request is written to it. A request that
/// cannot be sent twice avoids that race: no server gives up on a connection this soon.
const MAX_IDLE_TIME_FOR_ONE_TRY: Duration = Duration::from_millis(750);
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// Further addresses get a connection for each request.
const MAX_POOLS: usize = 4096;
const MAX_PRIVATE_POOLS: usize = 16;
/// A server that used to keep connections open is draining if it closes this many new ones in a
/// row.
const CLOSES_OF_A_DRAIN: u8 = 2;

thread_local!(static OF_THIS_WORKER: OnceCell<Rc<Pools>> = const { OnceCell::new() });

#[derive(Default)]
pub struct Pools {
    pub(super) dialer: Arc<Dialer>,
    /// An address has a pool for each address source and TLS identity, so that a request never gets
    /// a connection that only another request was allowed to open.
    by_address: RefCell<HashMap<Address, Vec<Rc<Pool>>>>,
    is_swept: Cell<bool>,
    is_private: bool,
}

pub struct Pool {
    pub address: Address,
    pub source: AddressSource,
    dialer: Arc<Dialer>,
    tls: Option<Arc<Connector>>,
    limits: config::Pool,
    /// A private pool serves one caller's connection, and has no idle timeout.
    pub is_private: bool,
    pub idle: h1::IdleConnections,
    pub http2: RefCell<Vec<Rc<h2::Http2Connection>>>,
    links: Links,
    pub capacity: Rc<PoolCapacity>,
    /// How many new connections in a row the server closed at once. `None` until it keeps one open.
    closes: Cell<Option<u8>>,
}

#[derive(Default)]
pub struct PoolCapacity {
    open: Cell<usize>,
    waiting: Cell<usize>,
    freed: Notify,
}

/// Counts a connection against its pool's cap.
pub struct Permit(Rc<PoolCapacity>);

struct QueuedCall<'a>(&'a PoolCapacity);

impl Pools {
    /// Each worker calls this before its first request.
    pub fn install(dialer: Arc<Dialer>) {
        OF_THIS_WORKER.with(|own| _ = own.set(Rc::new(Self { dialer, ..Self::default() })));
    }

    pub(super) fn of_this_worker() -> Rc<Self> {
        OF_THIS_WORKER.with(|own| Rc::clone(own.get_or_init(Rc::default)))
    }

    /// The worker's pools, or the private pools of the caller's connection if a login is bound to
    /// it.
    pub(super) fn for_request(request: &Request) -> Rc<Self> {
        let shared = Self::of_this_worker();
        if !request.hints().is_connection_bound {
            return shared;
        }
        let create =
            || Self { dialer: Arc::clone(&shared.dialer), is_private: true, ..Self::default() };
        let kept = request.downstream().and_then(|own| own.private_pools(create));
        kept.unwrap_or_else(|| Rc::new(create()))
    }

    /// Whether a private connection to the address is open, and so may hold the caller's login.
    pub(super) fn is_pinned_to(&self, address: &Address) -> bool {
        let is_open = |all: &Vec<Rc<Pool>>| all.iter().any(|pool| pool.connections() > 0);
        self.is_private && self.by_address.borrow().get(address).is_some_and(is_open)
    }

    pub(super) fn of(self: &Rc<Self>, address: &Address, backend: Backend<'_>) -> Rc<Pool> {
        let (source, tls, limits) =
            (backend.source(), backend.tls_for(address), backend.pool_limits());
        let fingerprint = |tls: Option<&Arc<Connector>>| tls.map(|tls| tls.fingerprint);
        let is_same = |pool: &&Rc<Pool>| {
            pool.source == source
                && pool.limits == limits
                && fingerprint(pool.tls.as_ref()) == fingerprint(tls)
        };
        let mut pools = self.by_address.borrow_mut();
        if let Some(pool) = pools.get(address).and_then(|all| all.iter().find(is_same)) {
            return Rc::clone(pool);
        }
        let pool = Rc::new(Pool {
            address: address.clone(),
            source,
            dialer: Arc::clone(&self.dialer),
            tls: tls.cloned(),
            limits,
            is_private: self.is_private,
            idle: h1::IdleConnections::default(),
            http2: RefCell::default(),
            links: Links::default(),
            capacity: Rc::default(),
            closes: Cell::default(),
        });
        let max_pools = match source {
            _ if self.is_private => MAX_PRIVATE_POOLS,
            // Addresses taken from requests must not crowd out the app and the endpoints.
            AddressSource::Asked => MAX_POOLS,
            AddressSource::App | AddressSource::Endpoint | AddressSource::Own => 4 * MAX_POOLS,
        };
        if pools.len() < max_pools {
            pools.entry(address.clone()).or_default().push(Rc::clone(&pool));
        }
        if !self.is_swept.replace(true) {
            tokio::task::spawn_local(sweep_until_empty(Rc::downgrade(self)));
        }
        pool
    }
}

async fn sweep_until_empty(pools: Weak<Pools>) {
    loop {
        sleep(SWEEP_EVERY).await;
        let Some(pools) = pools.upgrade() else { return };
        let now = Instant::now();
        let mut table = pools.by_address.borrow_mut();
        table.retain(|_, all| {
            all.retain(|pool| {
                pool.idle.close_expired(now, pool.max_idle_time(true));
                pool.http2.borrow_mut().retain(|connection| {
                    connection.is_worth_keeping(now, pool.max_idle_time(true))
                });
                pool.connections() > 0 || Rc::strong_count(pool) > 1
            });
            !all.is_empty()
        });
        if table.is_empty() {
            return pools.is_swept.set(false);
        }
    }
}

impl Pool {
    pub fn connections(&self) -> usize {
        self.capacity.open.get()
    }

    /// How long a connection may have been idle and still be used.
    pub fn max_idle_time(&self, can_repeat: bool) -> Duration {
        match can_repeat {
            _ if self.is_private => Duration::MAX,
            // A sidecar keeps an idle connection for over an hour.
            false if !self.is_mesh() => MAX_IDLE_TIME_FOR_ONE_TRY,
            _ => MAX_IDLE_TIME,
        }
    }

    pub fn is_full(&self) -> bool {
        self.connections() >= self.limits.max_connections.get() as usize
    }

    pub fn has_queue(&self) -> bool {
        self.capacity.waiting.get() > 0
    }

    pub fn is_mesh(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.is_mesh)
    }

    /// Waits until `take` returns a value, calling it whenever a connection or a stream is freed. A
    /// request that can go to another endpoint does not wait.
    pub async fn wait_for<T>(
        &self,
        has_choice: bool,
        mut take: impl FnMut() -> Option<T>,
    ) -> Result<T, Problem> {
        let config::Pool { max_connections, max_waiting, max_wait: HumanDuration(max_wait) } =
            self.limits;
        if let Some(taken) = (!self.has_queue()).then(&mut take).flatten() {
            return Ok(taken);
        }
        if !has_choice && self.capacity.waiting.get() < max_waiting as usize {
            let (_waiting, until) =
                (QueuedCall::enqueue(&self.capacity), Instant::now() + max_wait);
            while timeout_at(until, self.capacity.freed.notified()).await.is_ok() {
                if let Some(taken) = take() {
                    // There may be room for the next queued call too.
                    if !self.is_full() || !self.idle.is_empty() {
                        self.capacity.freed.notify_one();
                    }
                    return Ok(taken);
                }
            }
        }
        let detail = format!("all {max_connections} connections to the upstream are busy");
        Err(Problem::new(ProxyError::ConnectionLimit, detail))
    }

    pub async fn dial_by<T>(
        &self,
        end: Option<Instant>,
        connecting: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let Some(end) = end else { return connecting.await };
        let late = |_| Err(failure::of_dial(&self.address, &DialError::TimedOut));
        timeout_at(end, connecting).await.unwrap_or_else(late)
    }

    /// To another sidecar, an HTTP/1 connection is a channel of a link, if that sidecar knows them.
    pub async fn dial(&self, alpn: Alpn) -> Result<(Stream, Permit), Problem> {
        self.capacity.open.update(|count| count + 1);
        let permit = Permit(Rc::clone(&self.capacity));
        let dial =
            |alpn| self.dialer.dial_with(&self.address, self.source, self.tls.as_deref(), alpn);
        let dialled = match alpn {
            Alpn::Http1 if self.is_mesh() && !self.is_private => {
                Box::pin(self.links.connect(dial(Alpn::LinkOrHttp1))).await
            }
            _ if self.source == AddressSource::Own => match Box::pin(dial_in_mesh(&self.address))
                .await
            {
                Ok(Some(stream)) => secure(stream, &self.address, self.tls.as_deref(), alpn).await,
                Ok(None) => dial(alpn).await,
                Err(error) => Err(error),
            },
            _ => dial(alpn).await,
        };
        dialled
            .map(|stream| (stream, permit))
            .map_err(|error| failure::of_dial(&self.address, &error))
    }

    /// Only a connection's first response counts, since servers also close connections after many
    /// requests.
    pub fn note_first_answer(&self, closes: bool) {
        self.closes.update(|count| {
            if closes { count.map(|count| count.saturating_add(1)) } else { Some(0) }
        });
    }

    /// Returns true only once, so that a server that has turned keep-alive off is not avoided for
    /// ever.
    pub fn keeps_closing(&self) -> bool {
        let is_draining = self.closes.get() >= Some(CLOSES_OF_A_DRAIN);
        self.closes.update(|count| count.filter(|_| !is_draining));
        is_draining
    }
}

impl PoolCapacity {
    pub fn note_freed(&self) {
        if self.waiting.get() > 0 {
            self.freed.notify_one();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.open.update(|count| count - 1);
        self.0.note_freed();
    }
}

impl<'a> QueuedCall<'a> {
    fn enqueue(capacity: &'a PoolCapacity) -> Self {
        capacity.waiting.update(|count| count + 1);
        Self(capacity)
    }
}

impl Drop for QueuedCall<'_> {
    fn drop(&mut self) {
        self.0.waiting.update(|count| count - 1);
    }
}
