//! The way of a call from this pod's app to another service.

use std::net::IpAddr;
use std::sync::Arc;

use http::Method;

use super::directory::Directory;
use super::port::{Arrival, Heading, Pipeline};
use super::services::{Call, Service};
use super::shared::Shared;
use crate::cache::{self, Cache, Write};
use crate::caller::Identifier;
use crate::config::{Mode, Peer};
use crate::context::{self, Context};
use crate::http::{Body, Caller, Key, Next, Outcome, Problem, Request, Response, loops};
use crate::net::Ends;
use crate::survey::{self, Survey};
use crate::telemetry::{Direction, Naming, Observer, RouteMeter, Site};
use crate::upstream::{Destination, affinity};

pub struct Outbound {
    pub mode: Mode,
    pub survey: Option<Arc<Survey>>,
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

    fn preparation(
        &self,
        request: &Request,
        heading: Option<&Heading>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        self.directory.introduction(request, heading)
    }

    fn tunnel_for(&self, _: Peer<'_>, heading: Option<&Heading>) -> Result<Destination, Problem> {
        self.directory.tunnel(heading)
    }

    fn meter(&self) -> &RouteMeter {
        &self.directory.unlisted.other_calls.meter
    }
}

pub fn site<'a>(service: &'a str, route: &'a Naming, peer: IpAddr) -> Site<'a> {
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
        let caller = self
            .identifier
            .identify(&mut request, arrival.peer, (Self::DIRECTION, self.mode))
            .await?;
        let stages = Stages { port: self, call, arrival, caller, scope: None };
        if let Some(context) = &self.context {
            return Box::pin(stages.carry_context(context, request)).await;
        }
        context::remove_mesh_headers(request.headers_mut());
        stages.choose_affinity(&mut request);
        if stages.is_observed() {
            return Box::pin(stages.observe(request)).await;
        }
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
        let service = self.call.service;
        let scope =
            context.enter(&mut request, service.id, service.sends_context, self.arrival.now);
        if self.has_deadline() {
            scope.check_deadline(self.arrival.now)?;
        }
        let caller = scope.caller(self.caller);
        if service.sends_context && self.port.mode == Mode::Enforce {
            scope.carry(request.headers_mut(), &caller);
        }
        let stages = Stages { caller, scope: Some(&scope), ..self };
        stages.choose_affinity(&mut request);
        if stages.is_observed() {
            return Box::pin(stages.observe(request)).await;
        }
        stages.facts(&scope, request).await
    }

    /// The same stages, each of which only counts. A write still outdates what others have kept.
    async fn observe(&self, request: Request) -> Outcome {
        let (Call { service, route, .. }, origin, now) =
            (self.call, self.call.origin(), self.arrival.now);
        let key = route.sharing.key(origin, &request, &self.caller);
        let has_scope = self.scope.is_some_and(|scope| scope.is_in_request);
        let call = || survey::Call { origin, route: route.label.clone(), key, has_scope };
        let sighting = self.port.survey.as_ref().map(|survey| survey.begin(call(), &request, now));
        let batch = |request: Request| {
            if let Some(batch) = route.batch.as_ref().filter(|_| !request.hints().is_spared) {
                batch.observe(origin, &self.caller, &request, now);
            }
            self.attach(request)
        };
        let cache = async |request: Request| match &route.cache {
            Some(policy) if !request.hints().is_spared && !self.follows_write() => {
                self.port.cache.observe(policy, key, request, now, batch).await
            }
            _ => batch(request).await,
        };
        let mut outcome = match (self.scope, &route.propagate) {
            (Some(scope), _) if self.is_write(&request) && service.is_listed() => {
                scope.write(service.sends_context, self.write(request, None)).await
            }
            _ if self.is_write(&request) => self.write(request, None).await,
            (Some(scope), Some(policy)) => {
                scope
                    .observe(policy, policy.key(origin, &request, &self.caller), request, cache)
                    .await
            }
            _ => cache(request).await,
        };
        if let Some(sighting) = sighting {
            sighting.end_with(&mut outcome);
        }
        outcome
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

    async fn cache(&self, request: Request) -> Outcome {
        let Call { service, route, .. } = self.call;
        let key = |request: &Request| route.sharing.key(self.call.origin(), request, &self.caller);
        let follows_write = self.follows_write();
        // Shared work carries no context, so a call that needs its own, or shares nothing, skips it.
        let has_context = self.scope.is_some() && service.sends_context;
        match &route.cache {
            _ if self.is_write(&request) => {
                let is_shared = !request.hints().is_connection_bound;
                let cached_as = route
                    .cache
                    .as_ref()
                    .filter(|_| is_shared)
                    .map(|policy| (policy, key(&request)));
                Box::pin(self.write(request, cached_as)).await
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

    async fn write(
        &self,
        request: Request,
        cached_as: Option<(&Arc<cache::Policy>, Key)>,
    ) -> Outcome {
        let Call { service, route, .. } = self.call;
        if !service.minds_writes(&self.port.cache, &request, route) {
            return self.attach(request).await;
        }
        let write =
            Write { service: &service.name, also: route.invalidated_by(&request), cached_as };
        self.port.cache.write(write, request, |request| self.attach(request)).await
    }

    async fn attach(&self, mut request: Request) -> Outcome {
        let Call { service, route, destination } = self.call;
        request.hints_mut().deadline =
            self.scope.and_then(context::Call::deadline).filter(|_| self.has_deadline());
        route.calls.count_sent();
        let send = |request| {
            self.arrival.client.send(destination, route.timeout, request, self.arrival.now)
        };
        match self.scope.filter(|_| service.sends_context) {
            Some(scope) => Box::pin(scope.attach(request, self.has_deadline(), send)).await,
            None => send(request).await,
        }
    }

    fn choose_affinity(&self, request: &mut Request) {
        request.track_login(self.call.origin());
        let by = self.call.service.hash_by();
        request.hints_mut().affinity = by.and_then(|by| affinity(by, request, &self.caller));
    }

    fn is_observed(&self) -> bool {
        self.call.route.mode.unwrap_or(self.port.mode) == Mode::Observe
    }

    fn has_deadline(&self) -> bool {
        !self.call.route.is_stream
            && self.call.route.mode.unwrap_or(self.port.mode) == Mode::Enforce
    }

    fn follows_write(&self) -> bool {
        self.scope.is_some_and(|scope| scope.follows_write(self.call.service.sends_context))
    }

    fn is_write(&self, request: &Request) -> bool {
        !request.method().is_safe() && !self.call.route.is_read_only
    }

    fn shared(&self) -> Shared {
        Shared::new(self.call, &self.caller, self.arrival.client, self.port.observer.as_ref())
    }
}
