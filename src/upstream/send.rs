//! The end of a pipeline: it chooses an endpoint, takes a connection from its pool, and sends.
//!
//! Balancing is not a separate stage: it needs the unsent request back from a failed endpoint, and
//! a stage's error does not carry one.

use std::rc::Rc;
use std::sync::Arc;

use http::Version;
use http::header::EXPECT;
use tokio::time::Instant;
use tower::service_fn;

use super::backend::{self, Backend};
use super::endpoints::OnlyEndpointCall;
use super::endpoints::{EndpointCall, Endpoints};
use super::failure::{self, SendFailure};
use super::health::HealthSample;
use super::pool::{Pool, Pools};
use super::replay::ReplayableRequest;
use super::{PeerStatus, h1, h2};
use crate::http::grpc::{self, Code};
use crate::http::{
    BodyEnd, Dialect, HungUp, Outcome, ProxyError, Request, Response, ResponseClass, Stage,
    StageVerdict, loops, timeouts,
};
use crate::net::AddressSource;

/// A request that was never written goes on to this many endpoints.
pub(super) const MAX_ENDPOINTS_TRIED: usize = 8;

pub fn service() -> impl Stage {
    service_fn(send)
}

pub fn explain(request: &Request) -> Option<StageVerdict> {
    let backend = Backend::of(request);
    let addresses = backend
        .address()
        .map(|own| vec![own.clone()])
        .or_else(|| Some(backend.endpoints()?.addresses()))?;
    let secured = addresses.iter().filter(|own| backend.tls_for(own).is_some()).count();
    Some(StageVerdict::passes(match &addresses[..] {
        [] => "it has no endpoint now, so the call would fail".to_owned(),
        [only] => format!("to {only}, {}", if secured == 1 { "with TLS" } else { "in plain text" }),
        all => format!("to one of {} endpoints, {secured} of them with TLS", all.len()),
    }))
}

async fn send(mut request: Request) -> Outcome {
    let Some((pool, only)) = prepare(&mut request) else { return Box::pin(balance(request)).await };
    let outcome = exchange(&pool, request).await.map_err(|failure| failure.problem);
    if let Some(call) = only {
        call.end(outcome.as_ref().err());
    }
    let mut response = outcome?;
    if pool.is_mesh() {
        PeerStatus::take_from(&mut response);
    }
    Ok(response)
}

/// Prepares the request for its server, and returns the pool if there is only one to choose.
fn prepare(request: &mut Request) -> Option<(Rc<Pool>, Option<OnlyEndpointCall>)> {
    let backend = Backend::of(request);
    let pool_of = |address: &_| Pools::for_request(request).of(address, backend);
    let pool = backend.address().map(|own| (pool_of(own), None)).or_else(|| {
        let call = backend.endpoints()?.begin_call_at_only()?;
        Some((pool_of(call.address()), Some(call)))
    });
    let (source, outside_tls) = (backend.source(), backend.outside_tls().cloned());
    if let Some(tls) = outside_tls {
        backend::address_to_outside(request, &tls);
    }
    if source != AddressSource::Endpoint {
        loops::unmark(request.headers_mut());
    }
    pool
}

async fn exchange(pool: &Rc<Pool>, request: Request) -> Result<Response, SendFailure> {
    match request.version() {
        Version::HTTP_2 => Box::pin(h2::send(pool, request)).await,
        _ => h1::send(pool, request).await,
    }
}

/// Tries further endpoints as long as no app can have seen the request.
async fn balance(mut request: Request) -> Outcome {
    let endpoints = Backend::of(&request).endpoints().cloned().ok_or_else(failure::none_ready)?;
    if endpoints.count() == 0 {
        endpoints.first_lookup().await;
    }
    let (pools, tried, hints) =
        (Pools::for_request(&request), request.tried_endpoints(), *request.hints());
    let most = endpoints.count().min(MAX_ENDPOINTS_TRIED);
    // A retry prefers untried endpoints, and starts over once all have been tried.
    if tried.borrow().len() >= most {
        tried.borrow_mut().clear();
    }
    let is_pinned = |address: &_| pools.is_pinned_to(address);
    let mut pinned = hints.is_connection_bound.then(|| endpoints.find(is_pinned)).flatten();
    let (mut last, grpc_due) = (None, grpc::due(&request));
    loop {
        let now = Instant::now();
        let choose = || endpoints.begin_call(hints.affinity, &tried.borrow(), now);
        let Some(mut call) =
            pinned.take().map(|own| endpoints.begin_call_at(own, now)).or_else(choose)
        else {
            return last.unwrap_or_else(|| Err(endpoints.why_none(request.destination())));
        };
        call.times_out_at = hints.times_out_at;
        tried.borrow_mut().push(call.endpoint.hash);
        let has_choice = tried.borrow().len() < most;
        let own = request.hints_mut();
        own.has_choice = has_choice && !hints.is_connection_bound;
        own.dial_by = hints
            .times_out_at
            .filter(|_| has_choice)
            .map(|end| now + end.saturating_duration_since(now) / 2);

        let pool = pools.of(&call.endpoint.address, Backend::of(&request));
        let (mut outcome, unprocessed) = try_endpoint(&pool, &mut call, request, has_choice).await;
        let Some(mut again) = unprocessed.filter(|_| has_choice) else {
            if let (Ok(response), HealthSample::HeadOnly) = (&mut outcome, call.sample) {
                report_end(&endpoints, &call, response, (hints.dialect, grpc_due));
            }
            return outcome;
        };
        timeouts::deduct(again.headers_mut(), now.elapsed());
        again.hints_mut().arrived = None;
        (request, last) = (again, Some(outcome));
    }
}

/// Also returns the request, if no app can have seen it.
async fn try_endpoint(
    pool: &Rc<Pool>,
    call: &mut EndpointCall<'_>,
    mut request: Request,
    has_choice: bool,
) -> (Outcome, Option<Request>) {
    // Keep a copy, in case the receiving sidecar reports that its app never saw the request.
    let replay = (has_choice && pool.is_mesh() && !request.headers().contains_key(EXPECT))
        .then(|| ReplayableRequest::of(&mut request));
    match exchange(pool, request).await {
        Ok(mut response) => {
            let status = if pool.is_mesh() {
                PeerStatus::take_from(&mut response)
            } else {
                PeerStatus::default()
            };
            call.sample = match ResponseClass::of_response(&response) {
                _ if status.is_draining => HealthSample::Draining,
                _ if status.is_undelivered => HealthSample::Unreachable,
                _ if !pool.is_mesh() && pool.keeps_closing() => HealthSample::SeemsDraining,
                class if class.is_failure() => HealthSample::Failed,
                _ if !response.body().is_empty() => HealthSample::HeadOnly,
                _ => HealthSample::Answered,
            };
            (
                Ok(response),
                replay.filter(|_| status.is_undelivered).and_then(ReplayableRequest::into_request),
            )
        }
        Err(SendFailure { problem, unsent }) => {
            call.sample = match (problem.error(), ResponseClass::of_problem(&problem)) {
                (ProxyError::BadRequest | ProxyError::ConnectionLimit, _) => {
                    HealthSample::Abandoned
                }
                (ProxyError::TlsProtocol | ProxyError::Prohibited, _)
                | (_, ResponseClass::NotSent) => HealthSample::Unreachable,
                _ => HealthSample::Failed,
            };
            let was_turned_away = problem.error() == ProxyError::TlsAlert;
            (Err(problem), unsent.or_else(|| replay.filter(|_| was_turned_away)?.into_request()))
        }
    }
}

/// A good head may yet be followed by a bad status, a cut body, or nothing until the deadline.
fn report_end(
    endpoints: &Arc<Endpoints>,
    call: &EndpointCall<'_>,
    response: &mut Response,
    (dialect, grpc_due): (Dialect, Option<Instant>),
) {
    let (endpoints, endpoint) = (Arc::clone(endpoints), Arc::clone(&call.endpoint));
    response.body_mut().on_end(move |end| {
        if matches!(end, BodyEnd::Failed(error) if error.is::<HungUp>()) {
            return;
        }
        let has_failed = match dialect {
            Dialect::Grpc => ResponseClass::of_grpc(Code::of_end_by(&end, grpc_due)).is_failure(),
            Dialect::Http => matches!(end, BodyEnd::Failed(_)),
        };
        if has_failed || !matches!(end, BodyEnd::Dropped) {
            let sample = if has_failed { HealthSample::Failed } else { HealthSample::Answered };
            endpoints.record(&endpoint, sample, None, Instant::now());
        }
    });
}
