//! The way of a call from this pod's app to another service.

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::time::Instant;

use super::directory::Directory;
use super::port::{Arrival, Heading, Pipeline};
use super::services::{Call, Service};
use crate::batch::Batcher;
use crate::cache::{Cache, Write};
use crate::caller::Identifier;
use crate::config::Peer;
use crate::context::{self, Context};
use crate::http::{Body, Caller, Next, Origin, Outcome, Problem, Request, Response, loops};
use crate::net::Ends;
use crate::telemetry::{CallMeter, Direction, Naming, Observer, RouteMeter, Site};
use crate::upstream::{Client, Destination, affinity};

pub struct Outbound {
    pub directory: Arc<Directory>,
    /// Set on a service's own port.
    pub only: Option<Arc<Service>>,
    pub observer: Option<Arc<Observer>>,
    pub identifier: Arc<Identifier>,
    pub context: Option<Arc<Context>>,
    pub cache: Arc<Cache>,
}

impl Pipeline for Outbound {
    const DIRECTION: Direction = Direction::Outbound;

    async fn serve(&self, mut request: Request, arrival: Arrival<'_>) -> Outcome {
        let call = self.directory.route(&mut request, self.only.as_deref(), arrival.heading);
        let unlisted = &self.directory.unlisted;
        let (service, route) = call
            .as_ref()
            .map_or((unlisted, &unlisted.other_calls), |call| (call.service, call.route));
        let site = site(&service.name, &route.naming, arrival.peer.address);
        let record = self.observer.as_ref().and_then(|observer| observer.begin(&mut request, site));
        route.calls.count_asked();
        let mut outcome = match &call {
            Ok(call) => self.forward(call, request, arrival).await,
            Err(problem) => Err(problem.clone()),
        };
        route.meter.record(&mut outcome, arrival.now, record);
        outcome
    }

    async fn heading(&self, ends: impl FnOnce() -> Option<Ends>) -> Option<Heading> {
        self.directory.heading(ends).await
    }

    fn preparation(&self, request: &Request) -> Option<impl Future<Output = ()> + use<>> {
        self.directory.introduction(request)
    }

    fn tunnel_for(&self, _: Peer<'_>, heading: Option<&Heading>) -> Result<Destination, Problem> {
        self.directory.tunnel(heading)
    }

    fn meter(&self) -> &RouteMeter {
        &self.directory.unlisted.other_calls.meter
    }
}

fn site<'a>(service: &'a str, route: &'a Naming, peer: IpAddr) -> Site<'a> {
    Site { direction: Direction::Outbound, peer: peer.into(), client: peer, service, route }
}

impl Outbound {
    async fn forward(
        &self,
        call: &Call<'_>,
        mut request: Request,
        arrival: Arrival<'_>,
    ) -> Outcome {
        loops::refuse_returning(request.headers())?;
        if request.method() == Method::CONNECT {
            call.route.calls.count_sent();
            let far_end = Box::pin(arrival.client.connect(&call.destination)).await?;
            return Ok(Response::new(Body::tunnel(far_end)));
        }
        let caller = self.identifier.identify(&mut request, arrival.peer, Self::DIRECTION).await?;
        let stages = Stages { port: self, call, arrival, caller, scope: None };
        if let Some(context) = &self.context {
            return Box::pin(stages.carry_context(context, request)).await;
        }
        context::remove_mesh_headers(request.headers_mut());
        stages.cache(request).await
    }
}

/// One call's stages, each of which hands on to the one below it.
struct Stages<'a> {
    port: &'a Outbound,
    call: &'a Call<'a>,
    arrival: Arrival<'a>,
    caller: Caller,
    scope: Option<&'a context::Call<'a>>,
}

impl Stages<'_> {
    async fn carry_context(self, context: &Context, mut request: Request) -> Outcome {
        let Call { service, route, .. } = self.call;
        let scope = context.enter(&mut request, service.id, self.arrival.now);
        if !route.is_stream {
            scope.check_deadline(self.arrival.now)?;
        }
        let caller = scope.caller(self.caller);
        if service.sends_context {
            scope.carry(request.headers_mut(), &caller);
        }
        Stages { caller, scope: Some(&scope), ..self }.facts(&scope, request).await
    }

    async fn facts(&self, scope: &context::Call<'_>, request: Request) -> Outcome {
        let Call { service, route, .. } = self.call;
        if self.is_write(&request) && service.is_listed() {
            let mut response = scope.write(service.sends_context, self.cache(request)).await?;
            if service.has_facts || service.sends_context {
                scope.show(response.headers_mut());
            }
            Ok(response)
        } else if let Some(policy) = &route.propagate {
            let key = policy.key(self.call.origin(), &request, &self.caller);
            scope.look_up(policy, key, request, |request| self.cache(request)).await
        } else {
            self.cache(request).await
        }
    }

    async fn cache(&self, mut request: Request) -> Outcome {
        let Call { service, route, .. } = self.call;
        request.hints_mut().affinity =
            service.hash_by().and_then(|by| affinity(by, &request, &self.caller));
        let key = |request: &Request| route.sharing.key(self.call.origin(), request, &self.caller);
        let follows_write =
            self.scope.is_some_and(|scope| scope.follows_write(service.sends_context));
        // Shared work carries no context, so a call that needs its own, or shares nothing, skips it.
        let has_context = self.scope.is_some() && service.sends_context;
        match &route.cache {
            _ if self.is_write(&request)
                && service.minds_writes(&self.port.cache, &request, route) =>
            {
                let write = Write {
                    service: &service.name,
                    also: route.invalidated_by(&request),
                    cached_as: route.cache.as_ref().map(|policy| (policy, key(&request))),
                };
                Box::pin(self.port.cache.write(write, request, |request| self.attach(request)))
                    .await
            }
            Some(policy)
                if request.method().is_safe()
                    && !follows_write
                    && (!has_context || Cache::may_answer(&request)) =>
            {
                self.port
                    .cache
                    .read(policy, key(&request), request, self.arrival.now, || self.shared())
                    .await
            }
            _ if let Some(batch) = &route.batch
                && (!has_context || (!follows_write && batch.may_take(&request))) =>
            {
                Box::pin(self.shared().send(request)).await
            }
            _ => self.attach(request).await,
        }
    }

    async fn attach(&self, mut request: Request) -> Outcome {
        let Call { service, route, destination } = self.call;
        request.hints_mut().deadline =
            self.scope.and_then(context::Call::deadline).filter(|_| !route.is_stream);
        route.calls.count_sent();
        let send = |request| {
            self.arrival.client.send(destination, route.timeout, request, self.arrival.now)
        };
        match self.scope.filter(|_| service.sends_context) {
            Some(scope) => Box::pin(scope.attach(request, !route.is_stream, send)).await,
            None => send(request).await,
        }
    }

    fn is_write(&self, request: &Request) -> bool {
        !request.method().is_safe() && !self.call.route.is_read_only
    }

    fn shared(&self) -> Shared {
        let Call { service, route, destination } = self.call;
        let client = Rc::clone(self.arrival.client);
        Shared {
            batch: route.batch.clone(),
            caller: self.caller.clone(),
            upstream: Upstream {
                client,
                service: Arc::clone(&service.name),
                destination: destination.clone(),
                timeout: route.timeout,
                calls: Arc::clone(&route.calls),
                observer: self.port.observer.clone(),
            },
        }
    }
}

/// The stages of a call that several requests may share. It carries no one request's context.
#[derive(Clone)]
struct Shared {
    batch: Option<Arc<Batcher>>,
    caller: Caller,
    upstream: Upstream,
}

impl Next for Shared {
    async fn send(&self, request: Request) -> Outcome {
        let origin =
            Origin { service: &self.upstream.service, address: self.upstream.destination.asked() };
        match &self.batch {
            Some(batch) => batch.look_up(origin, &self.caller, request, &self.upstream).await,
            None => self.upstream.send(request).await,
        }
    }
}

#[derive(Clone)]
struct Upstream {
    client: Rc<Client>,
    service: Arc<str>,
    destination: Destination,
    timeout: Option<Duration>,
    calls: Arc<CallMeter>,
    observer: Option<Arc<Observer>>,
}

impl Next for Upstream {
    async fn send(&self, mut request: Request) -> Outcome {
        let observer = self.observer.as_ref().filter(|_| request.trail().is_some());
        let record = observer.and_then(|observer| {
            let naming =
                Naming { name: Some(format!("batch {}", self.service)), ..Naming::default() };
            observer.begin_shared(
                &mut request,
                site(&self.service, &naming, Ipv4Addr::LOCALHOST.into()),
            )
        });
        self.calls.count_sent();
        let mut outcome =
            self.client.send(&self.destination, self.timeout, request, Instant::now()).await;
        if let Some(record) = record {
            record.end_with(&mut outcome);
        }
        outcome
    }
}
