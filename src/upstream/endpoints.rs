//! A service's endpoints. Every source replaces the whole set at once.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::balance::Choice;
use super::failure;
use super::health::{Health, HealthSample};
use crate::http::{Destination, Problem, ProxyError, ResponseClass, stable_hash};
use crate::route::Address;
use crate::telemetry::{Counter, Gauge, METRICS};

const MAX_ENDPOINTS: usize = 4096;
const WARM_UP: Duration = Duration::from_secs(10);
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Endpoints {
    current: ArcSwap<Vec<Arc<Endpoint>>>,
    /// Names that have not had their first lookup.
    pending: AtomicU32,
    /// Whether any endpoint is given as a DNS name.
    has_names: AtomicBool,
    /// It outlasts a reload, as the endpoints do.
    pub(super) answered: Arc<super::discovery::AnsweredQueries>,
    changed: Notify,
    warm_up: Duration,
    ejections: Arc<Counter>,
    counts: [Arc<Gauge>; 2],
}

pub struct Endpoint {
    pub address: Address,
    pub(super) hash: u64,
    pub(super) health: Mutex<Health>,
    in_flight: AtomicU32,
    /// The last call could not connect.
    is_down: AtomicBool,
}

/// A request at a service's only endpoint, which is counted but not timed.
pub struct OnlyEndpointCall(Arc<Endpoint>);

#[derive(Clone, Deserialize, Serialize)]
pub struct EndpointState {
    address: String,
    is_out: bool,
    #[serde(default)]
    is_down: bool,
    in_flight: u32,
    /// In seconds. A service's only endpoint is not timed.
    latency: Option<f64>,
}

/// One request at an endpoint, until its response begins.
pub struct EndpointCall<'a> {
    endpoints: &'a Endpoints,
    pub endpoint: Arc<Endpoint>,
    began: Instant,
    pub sample: HealthSample,
    /// A call dropped after this time counts as the endpoint's failure, not as a hang-up.
    pub times_out_at: Option<Instant>,
}

impl Endpoints {
    /// Endpoints that `previous` also has keep their health and warm-up state.
    pub fn new(
        labels: &[(&'static str, &str)],
        warm_up: Option<Duration>,
        previous: Option<&Self>,
    ) -> Self {
        let count =
            |state| METRICS.upstream_endpoints.series(&[labels, &[("state", state)]].concat());
        Self {
            current: previous.map(|old| old.current.load_full()).unwrap_or_default().into(),
            pending: AtomicU32::new(0),
            has_names: AtomicBool::new(false),
            answered: previous.map(|old| Arc::clone(&old.answered)).unwrap_or_default(),
            changed: Notify::new(),
            warm_up: warm_up.unwrap_or(WARM_UP),
            ejections: METRICS.upstream_ejections.series(labels),
            counts: ["in_use", "out"].map(count),
        }
    }

    pub fn set(&self, addresses: impl IntoIterator<Item = Address>, now: Instant) {
        let before = self.current.load();
        let known: HashMap<_, _> = before.iter().map(|one| (&one.address, one)).collect();
        let is_first = before.is_empty() || self.pending.load(Ordering::Acquire) > 0;
        let endpoint = |address: Address| {
            known.get(&address).map_or_else(
                || Endpoint::new(address.clone(), (!is_first).then_some(now)),
                |&old| Arc::clone(old),
            )
        };
        let mut seen = HashSet::new();
        let distinct = addresses.into_iter().filter(|address| seen.insert(address.clone()));
        self.current.store(Arc::new(distinct.take(MAX_ENDPOINTS).map(endpoint).collect()));
        self.changed.notify_waiters();
    }

    pub(super) fn set_pending(&self, names: usize) {
        self.has_names.store(true, Ordering::Release);
        self.pending.store(names.try_into().unwrap_or(u32::MAX), Ordering::Release);
        self.changed.notify_waiters();
    }

    /// At the least, since one pod may have an address in each family.
    pub fn count_pods<'a>(sets: impl Iterator<Item = &'a Arc<Self>>) -> usize {
        let all: HashSet<_> = sets.flat_map(|own| own.addresses()).collect();
        let is_v6 = |own: &&Address| matches!(own, Address::Ip(SocketAddr::V6(_)));
        let over_v6 = all.iter().filter(is_v6).count();
        over_v6.max(all.len() - over_v6)
    }

    pub(super) fn count(&self) -> usize {
        self.current.load().len()
    }

    /// Why there is no endpoint to send a call to.
    pub(super) fn why_none(&self, destination: &Destination) -> Problem {
        if self.has_names.load(Ordering::Acquire) {
            failure::unresolved()
        } else if destination.backend().is_some() {
            // Gateway API asks for a 503.
            Problem::unavailable("the backend has no endpoint that is ready")
        } else {
            failure::none_ready()
        }
    }

    /// A call right after the start waits for the first lookup.
    pub(super) async fn first_lookup(&self) {
        let _ = timeout(FIRST_LOOKUP_TIMEOUT, async {
            loop {
                let changed = self.changed.notified();
                if self.count() > 0 || self.pending.load(Ordering::Acquire) == 0 {
                    return;
                }
                changed.await;
            }
        })
        .await;
    }

    pub(super) fn begin_call(
        &self,
        affinity: Option<u64>,
        tried: &[u64],
        now: Instant,
    ) -> Option<EndpointCall<'_>> {
        let endpoints = self.current.load();
        let endpoint = Arc::clone(
            Choice { endpoints: &endpoints, tried, warm_up: self.warm_up, now }.make(affinity)?,
        );
        Some(self.begin_call_at(endpoint, now))
    }

    pub(super) fn begin_call_at(&self, endpoint: Arc<Endpoint>, now: Instant) -> EndpointCall<'_> {
        endpoint.in_flight.fetch_add(1, Ordering::Relaxed);
        EndpointCall {
            endpoints: self,
            endpoint,
            began: now,
            sample: HealthSample::Abandoned,
            times_out_at: None,
        }
    }

    pub(super) fn find(&self, is_wanted: impl Fn(&Address) -> bool) -> Option<Arc<Endpoint>> {
        self.current.load().iter().find(|one| is_wanted(&one.address)).cloned()
    }

    /// `None` unless there is exactly one endpoint, which needs no balancing or health tracking.
    pub(super) fn begin_call_at_only(&self) -> Option<OnlyEndpointCall> {
        let [only] = &self.current.load()[..] else { return None };
        only.in_flight.fetch_add(1, Ordering::Relaxed);
        Some(OnlyEndpointCall(Arc::clone(only)))
    }

    pub(super) fn addresses(&self) -> Vec<Address> {
        self.current.load().iter().map(|one| one.address.clone()).collect()
    }

    pub fn states(&self, now: Instant) -> Vec<EndpointState> {
        let state = |one: &Arc<Endpoint>| {
            let health = one.health.lock();
            EndpointState {
                address: one.address.to_string(),
                is_out: health.out_until(now).is_some(),
                is_down: one.is_down.load(Ordering::Relaxed),
                in_flight: one.in_flight.load(Ordering::Relaxed),
                latency: health.latency(now),
            }
        };
        self.current.load().iter().map(state).collect()
    }

    pub fn tidy(&self, now: Instant) {
        let out = self.out(now);
        for (gauge, count) in self.counts.iter().zip([self.count().saturating_sub(out), out]) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    fn out(&self, now: Instant) -> usize {
        self.current.load().iter().filter(|one| one.health.lock().out_until(now).is_some()).count()
    }

    /// Failed responses eject at most half of the endpoints, since all may share the cause. Failed
    /// connections can eject all but one.
    pub(super) fn record(
        &self,
        endpoint: &Endpoint,
        sample: HealthSample,
        took: Option<Duration>,
        now: Instant,
    ) {
        if sample != HealthSample::Abandoned {
            endpoint.is_down.store(sample == HealthSample::Unreachable, Ordering::Relaxed);
        }
        if sample == HealthSample::SeemsDraining && self.out(now) < self.count() / 2 {
            endpoint.health.lock().mark_draining(now);
        }
        if !endpoint.health.lock().record(sample, took, now) {
            return;
        }
        let most = if sample == HealthSample::Unreachable {
            self.count().saturating_sub(1)
        } else {
            self.count() / 2
        };
        if self.out(now) < most {
            endpoint.health.lock().eject(now);
            self.ejections.inc();
        }
    }
}

impl Endpoint {
    fn new(address: Address, warming_since: Option<Instant>) -> Arc<Self> {
        let hash = stable_hash(&[address.to_string().as_bytes()]);
        Arc::new(Self {
            address,
            hash,
            health: Health::new(warming_since).into(),
            in_flight: AtomicU32::new(0),
            is_down: AtomicBool::new(false),
        })
    }

    pub(super) fn load(&self) -> f64 {
        self.in_flight.load(Ordering::Relaxed).into()
    }
}

impl OnlyEndpointCall {
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    pub fn end(self, failure: Option<&Problem>) {
        let is_down = failure.is_some_and(|own| {
            own.error() != ProxyError::ConnectionLimit
                && ResponseClass::of_problem(own) == ResponseClass::NotSent
        });
        self.0.is_down.store(is_down, Ordering::Relaxed);
    }
}

impl Drop for OnlyEndpointCall {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for EndpointCall<'_> {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Ordering::Relaxed);
        let now = Instant::now();
        if self.sample == HealthSample::Abandoned && self.times_out_at.is_some_and(|end| end <= now)
        {
            self.sample = HealthSample::Failed;
        }
        self.endpoints.record(
            &self.endpoint,
            self.sample,
            Some(now.saturating_duration_since(self.began)),
            now,
        );
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn at(ports: impl IntoIterator<Item = u16>) -> impl Iterator<Item = Address> {
        ports.into_iter().map(|port| Address::Ip(([10, 0, 0, 1], port).into()))
    }

    fn three() -> Endpoints {
        let endpoints = Endpoints::new(&[], None, None);
        endpoints.set(at(0..3), Instant::now());
        endpoints
    }

    fn port(call: &EndpointCall<'_>) -> usize {
        let Address::Ip(address) = call.endpoint.address else { panic!() };
        address.port().into()
    }

    /// The calls that each port gets, of 3000 that take no time.
    fn spread(endpoints: &Endpoints, sample: impl Fn(usize) -> HealthSample) -> [u32; 4] {
        let mut counts = [0; 4];
        for _ in 0..3000 {
            let mut call = endpoints.begin_call(None, &[], Instant::now()).unwrap();
            counts[port(&call)] += 1;
            call.sample = sample(port(&call));
        }
        counts
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_endpoint_is_ejected_for_longer_each_time_and_comes_back_when_well() {
        let endpoints = three();
        let one_fails =
            |port| if port == 0 { HealthSample::Failed } else { HealthSample::Answered };
        for (pause, calls) in [(0, 5), (1, 1), (1, 0), (1, 1), (3, 0), (1, 1)] {
            advance(Duration::from_secs(pause)).await;
            assert_eq!(spread(&endpoints, one_fails)[0], calls);
        }
        advance(Duration::from_secs(20)).await;
        assert!(spread(&endpoints, |_| HealthSample::Answered)[0] > 800);
    }

    #[tokio::test(start_paused = true)]
    async fn an_endpoint_that_fails_every_other_call_gets_less_than_its_share_though_it_is_idle() {
        let (endpoints, fails) = (three(), std::cell::Cell::new(false));
        let busy =
            |port| endpoints.find(|address| Some(address) == at([port]).next().as_ref()).unwrap();
        let _in_flight = [1, 2].map(|port| endpoints.begin_call_at(busy(port), Instant::now()));
        let sample = |port| {
            if port == 0 && fails.replace(!fails.get()) {
                HealthSample::Failed
            } else {
                HealthSample::Answered
            }
        };

        let calls = spread(&endpoints, sample)[0];

        assert!((200..800).contains(&calls), "{calls}");
    }

    #[tokio::test(start_paused = true)]
    async fn never_are_all_ejected() {
        for (sample, out) in [(HealthSample::Failed, 1), (HealthSample::Unreachable, 2)] {
            let endpoints = three();
            spread(&endpoints, |_| sample);
            assert_eq!(endpoints.out(Instant::now()), out);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_endpoint_is_warmed_up() {
        let endpoints = three();
        endpoints.set(at(0..4), Instant::now());
        for (pause, share) in [(0, 25..150), (5, 280..480), (5, 620..880)] {
            advance(Duration::from_secs(pause)).await;
            let calls = spread(&endpoints, |_| HealthSample::Answered)[3];
            assert!(share.contains(&calls), "{calls}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_hash_moves_only_the_keys_of_an_endpoint_that_goes_and_bounds_the_load() {
        let endpoints = three();
        let call = |key: u32| {
            endpoints
                .begin_call(Some(stable_hash(&[&key.to_be_bytes()])), &[], Instant::now())
                .unwrap()
        };
        let held: Vec<_> = (0..90).map(|_| call(7)).collect();
        let at_home = held.iter().filter(|one| port(one) == port(&held[0])).count();
        assert!((31..=38).contains(&at_home), "{at_home}");
        drop(held);

        let homes = || (0..900).map(|key| port(&call(key))).collect::<Vec<_>>();
        let before = homes();
        assert!((250..350).contains(&before.iter().filter(|&&home| home == 2).count()));
        endpoints.set(at([1, 0]), Instant::now());
        assert!(before.iter().zip(homes()).all(|(&old, new)| old == new || old == 2));
    }
}
