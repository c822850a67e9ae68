//! Unpooled connections, for CONNECT and for protocols other than HTTP.

use std::sync::Arc;

use http::Method;
use tokio::time::Instant;
use tower::service_fn;

use super::backend::Backend;
use super::failure;
use super::health::HealthSample;
use super::pool::Pools;
use super::send::MAX_ENDPOINTS_TRIED;
use crate::http::{
    Body, Destination, Outcome, Problem, Reason, Request, Response, Route, Stage, detour,
};
use crate::net::Stream;
use crate::net::tls::Alpn;
use crate::route::Address;
use crate::telemetry;

/// The stage that answers CONNECT with a tunnel. No stage below it sees what goes through that.
pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(mut request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    if request.method() == Method::CONNECT {
        request.explain(Reason::Tunnel);
        let counted = telemetry::unsaved::layer(telemetry::sent::layer(service_fn(open)));
        detour(counted.send(request))
    } else {
        next.pass_on(request)
    }
}

async fn open(request: Request) -> Outcome {
    Ok(Response::new(Body::tunnel(connect(request.route(), request.destination()).await?)))
}

/// Adds only mesh TLS. To an external service, the app does TLS itself.
pub async fn connect(route: &Route, destination: &Destination) -> Result<Stream, Problem> {
    let (backend, pools) = (Backend::new(route, destination), Pools::of_this_worker());
    let dial = async |address: &Address| {
        let tls = backend.tls_for(address).map(Arc::as_ref).filter(|tls| tls.is_mesh);
        let dialled = pools.dialer.dial_with(address, backend.source(), tls, Alpn::Bytes).await;
        dialled.map_err(|error| failure::of_dial(address, &error))
    };
    if let Some(address) = backend.address() {
        return dial(address).await;
    }
    let endpoints = backend.endpoints().ok_or_else(failure::none_ready)?;
    endpoints.first_lookup().await;
    let (mut tried, mut problem) = (Vec::new(), None);
    while tried.len() < MAX_ENDPOINTS_TRIED
        && let Some(mut call) = endpoints.begin_call(None, &tried, Instant::now())
    {
        match dial(&call.endpoint.address).await {
            Ok(stream) => {
                call.sample = HealthSample::Answered;
                return Ok(stream);
            }
            Err(failed) => (problem, call.sample) = (Some(failed), HealthSample::Unreachable),
        }
        tried.push(call.endpoint.hash);
    }
    Err(problem.unwrap_or_else(|| endpoints.why_none(destination)))
}
