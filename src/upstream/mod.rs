//! Sends a request to an app or a service, over pooled connections.

mod balance;
mod destination;
mod discovery;
mod ending;
mod endpoints;
mod failure;
mod framing;
mod h1;
mod h2;
mod head;
mod health;
mod line;
mod marks;
mod pool;
mod retry;
mod tape;
mod timeout;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::Version;
use http::header::EXPECT;
use smallvec::SmallVec;
use tokio::time::Instant;

pub use self::balance::affinity;
pub use self::destination::{Destination, Terms};
pub use self::discovery::Discovery;
use self::ending::Ending;
use self::endpoints::{Endpoint, Visit};
pub use self::endpoints::{EndpointState, Endpoints};
use self::failure::Failure;
use self::health::Report;
pub use self::marks::Marks;
use self::pool::{Pool, Pools};
pub use self::retry::{Budget, Retrier};
use self::tape::Spare;
use crate::config::Address;
use crate::http::{Outcome, Problem, ProxyError, Request, Response, loops};
use crate::net::tls::Speaks;
use crate::net::{Dialer, Reach, Stream};

/// A request that was never written goes on to this many endpoints.
const MAX_ENDPOINTS_TRIED: usize = 8;

type Tried = SmallVec<[Arc<Endpoint>; 1]>;

/// One worker's connections to everything upstream.
pub struct Client {
    dialer: Arc<Dialer>,
    pools: Rc<Pools>,
}

impl Client {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, pools: Rc::default() }
    }

    /// Speaks the request's own version of HTTP. `timeout` is for the start of the answer.
    pub async fn send(
        &self,
        destination: &Destination,
        timeout: Option<Duration>,
        mut request: Request,
        now: Instant,
    ) -> Outcome {
        let terms = destination.terms();
        if let Some(tls) = terms.and_then(Terms::outside_tls) {
            destination::address_to_outside(&mut request, tls);
        }
        let retrier = terms.and_then(|terms| terms.retrier.as_ref());
        match (timeout, retrier) {
            (None, None) => {
                self.send_to_any(destination, request, &mut Tried::new(), None, now).await
            }
            _ => Box::pin(self.send_in_time(destination, retrier, timeout, request, now)).await,
        }
    }

    async fn send_in_time(
        &self,
        destination: &Destination,
        retrier: Option<&Retrier>,
        timeout: Option<Duration>,
        request: Request,
        now: Instant,
    ) -> Outcome {
        let give_up_at = timeout.map(|limit| now + limit);
        let send = async |request| match retrier {
            None => {
                self.send_to_any(destination, request, &mut Tried::new(), give_up_at, now).await
            }
            Some(retrier) => Box::pin(self.retry(retrier, destination, request, give_up_at)).await,
        };
        match timeout {
            None => send(request).await,
            Some(limit) => timeout::within(limit, request, send).await,
        }
    }

    /// A connection of its own, for a tunnel. To an outside service, TLS is then the app's to speak.
    pub async fn connect(&self, destination: &Destination) -> Result<Stream, Problem> {
        let dial = async |address: &Address| {
            let tls = destination.tls_for(address).map(Arc::as_ref).filter(|tls| tls.is_mesh);
            let dialled =
                self.dialer.dial_with(address, destination.reach(), tls, Speaks::Bytes).await;
            dialled.map_err(|error| failure::of_dial(address, &error))
        };
        let endpoints = match destination.place() {
            Ok(endpoints) => endpoints,
            Err(address) => return dial(address).await,
        };
        endpoints.first_lookup().await;
        let (mut tried, mut problem) = (Tried::new(), None);
        while let Some(mut visit) = next_visit(endpoints, None, &tried, Instant::now()) {
            match dial(&visit.endpoint.address).await {
                Ok(stream) => return Ok(stream),
                Err(failed) => (problem, visit.report) = (Some(failed), Report::Unreachable),
            }
            tried.push(Arc::clone(&visit.endpoint));
        }
        Err(problem.unwrap_or_else(failure::no_endpoints))
    }

    async fn retry(
        &self,
        retrier: &Retrier,
        destination: &Destination,
        request: Request,
        give_up_at: Option<Instant>,
    ) -> Outcome {
        let count = destination.place().map_or(1, Endpoints::count);
        let mut tried = Tried::new();
        let try_once = async |request, limit: Option<Duration>| {
            if tried.len() >= count.min(MAX_ENDPOINTS_TRIED) {
                tried.clear();
            }
            let (tried, now) = (&mut tried, Instant::now());
            let ends = limit.map(|limit| now + limit).into_iter().chain(give_up_at).min();
            let mut send =
                async move |request| self.send_to_any(destination, request, tried, ends, now).await;
            match limit {
                None => send(request).await,
                Some(limit) => timeout::within(limit, request, send).await,
            }
        };
        retrier.send(request, give_up_at, count > 1, try_once).await
    }

    async fn send_to_any(
        &self,
        destination: &Destination,
        mut request: Request,
        tried: &mut Tried,
        times_out_at: Option<Instant>,
        now: Instant,
    ) -> Outcome {
        if destination.reach() != Reach::Endpoint {
            loops::unmark(request.headers_mut());
        }
        let pools = self.pools_for(&request);
        let pool = match destination.place() {
            Err(address) => pools.of(address, destination),
            Ok(endpoints) => match endpoints.with_only(|only| pools.of(only, destination)) {
                Some(pool) => pool,
                None => {
                    return Box::pin(self.balance(
                        endpoints,
                        destination,
                        request,
                        tried,
                        times_out_at,
                    ))
                    .await;
                }
            },
        };
        let mut response =
            self.exchange(&pool, request, now).await.map_err(|failure| failure.problem)?;
        if pool.is_mesh() {
            Marks::take_from(&mut response);
        }
        Ok(response)
    }

    /// Goes on to another endpoint for as long as no app can have seen the request.
    async fn balance(
        &self,
        endpoints: &Endpoints,
        destination: &Destination,
        mut request: Request,
        tried: &mut Tried,
        times_out_at: Option<Instant>,
    ) -> Outcome {
        if endpoints.count() == 0 {
            endpoints.first_lookup().await;
        }
        let (affinity, mut last) = (request.hints().affinity, None);
        let pools = self.pools_for(&request);
        let mut pinned = request
            .hints()
            .is_connection_bound
            .then(|| endpoints.find(|address| pools.is_pinned_to(address)))
            .flatten();
        while let now = Instant::now()
            && let Some(mut visit) = pinned
                .take()
                .map(|own| endpoints.visit_at(own, now))
                .or_else(|| next_visit(endpoints, affinity, tried, now))
        {
            visit.times_out_at = times_out_at;
            tried.push(Arc::clone(&visit.endpoint));
            let has_choice = tried.len() < endpoints.count().min(MAX_ENDPOINTS_TRIED);
            let hints = request.hints_mut();
            hints.has_choice = has_choice && !hints.is_connection_bound;
            hints.dial_by = times_out_at
                .filter(|_| has_choice)
                .map(|end| now + end.saturating_duration_since(now) / 2);

            let pool = pools.of(&visit.endpoint.address, destination);
            // For when the other sidecar turns out not to have passed it on.
            let spare = (has_choice && pool.is_mesh() && is_copyable(&request))
                .then(|| Spare::of(&mut request));
            let mut sent = self.exchange(&pool, request, now).await;
            let marks = sent
                .as_mut()
                .ok()
                .filter(|_| pool.is_mesh())
                .map(Marks::take_from)
                .unwrap_or_default();
            visit.report = report(&sent, marks, &pool);
            let (outcome, again) = match sent {
                Ok(response) => (
                    Ok(response),
                    spare.filter(|_| marks.is_undelivered).and_then(Spare::into_request),
                ),
                Err(Failure { problem, unsent }) => {
                    let was_turned_away = problem.error() == ProxyError::TlsAlert;
                    (
                        Err(problem),
                        unsent.or_else(|| spare.filter(|_| was_turned_away)?.into_request()),
                    )
                }
            };
            let Some(again) = again else { return outcome };
            (request, last) = (again, Some(outcome));
        }
        last.unwrap_or_else(|| Err(failure::no_endpoints()))
    }

    fn pools_for(&self, request: &Request) -> Rc<Pools> {
        if !request.hints().is_connection_bound {
            return Rc::clone(&self.pools);
        }
        let own = request.downstream().and_then(|own| own.private_pools(Pools::private));
        own.unwrap_or_else(|| Rc::new(Pools::private()))
    }

    async fn exchange(
        &self,
        pool: &Rc<Pool>,
        request: Request,
        now: Instant,
    ) -> Result<Response, Failure> {
        match request.version() {
            Version::HTTP_2 => Box::pin(h2::send(pool, &self.dialer, request)).await,
            _ => h1::send(pool, &self.dialer, request, now).await,
        }
    }
}

/// Trailers would go to the first copy alone.
fn is_copyable(request: &Request) -> bool {
    request.extensions().get::<Ending>().is_none() && !request.headers().contains_key(EXPECT)
}

fn next_visit<'a>(
    endpoints: &'a Endpoints,
    affinity: Option<u64>,
    tried: &Tried,
    now: Instant,
) -> Option<Visit<'a>> {
    (tried.len() < MAX_ENDPOINTS_TRIED).then(|| endpoints.visit(affinity, tried, now))?
}

fn report(sent: &Result<Response, Failure>, marks: Marks, pool: &Pool) -> Report {
    match sent {
        Ok(_) if marks.is_draining => Report::Leaving,
        Ok(_) if marks.is_undelivered => Report::Unreachable,
        Ok(_) if !pool.is_mesh() && pool.keeps_closing() => Report::SeemsLeaving,
        Ok(response) if failure::is_outage(response) => Report::Failed,
        Ok(_) => Report::Answered,
        Err(failure) => match failure.problem.error() {
            ProxyError::BadRequest | ProxyError::ConnectionLimit => Report::Abandoned,
            ProxyError::Terminated | ProxyError::Protocol | ProxyError::HeadTooLarge => {
                Report::Failed
            }
            _ => Report::Unreachable,
        },
    }
}
