//! The way of a request from a caller to this pod's app.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};

use super::app::App;
use super::port::{Arrival, Heading, Pipeline};
use super::routes::{Route, Routes};
use super::services::OwnService;
use crate::caller::{self, Identifier};
use crate::config::{Mode, Patience, Peer, Protocol, Readings};
use crate::context::Context;
use crate::deny::Rules;
use crate::http::{Caller, Names, Origin, Outcome, Problem, Request, target};
use crate::limit::{Limits, Subject};
use crate::net::Ends;
use crate::net::tls::Acceptor;
use crate::shed::Shedder;
use crate::survey::Survey;
use crate::telemetry::{Direction, Observer, RouteMeter, Site};
use crate::upstream::Destination;

pub struct Inbound {
    pub mode: Mode,
    pub is_guarded: bool,
    pub survey: Option<(Arc<Survey>, Names)>,
    /// By `Protocol`.
    pub acceptors: Option<Arc<[Acceptor; 2]>>,
    pub routes: Arc<Routes>,
    pub observer: Option<Arc<Observer>>,
    pub deny: Arc<Rules>,
    pub identifier: Arc<Identifier>,
    pub limits: Arc<Limits>,
    pub shedder: Option<Arc<Shedder>>,
    /// Set when other sidecars are told of writes.
    pub own_service: Option<OwnService>,
    pub context: Option<Arc<Context>>,
    pub app: App,
    pub timeout: Option<Duration>,
    pub patience: Patience,
}

impl Pipeline for Inbound {
    const DIRECTION: Direction = Direction::Inbound;

    async fn serve(&self, mut request: Request, arrival: Arrival<'_>) -> Outcome {
        target::address_to_origin(&mut request);
        let route = self.routes.of(&request);
        let (direction, peer) = (Self::DIRECTION, arrival.peer);
        let client = self.identifier.client(request.headers(), peer);
        let site =
            Site { direction, peer, client: client.address, service: "", route: &route.naming };
        let record = self.observer.as_ref().and_then(|observer| observer.begin(&mut request, site));
        let mut outcome = self.admit(route, client, request, arrival).await;
        route.meter.record(&mut outcome, arrival.now, record);
        outcome
    }

    fn meter(&self) -> &RouteMeter {
        &self.routes.other.meter
    }

    async fn heading(&self, ends: impl FnOnce() -> Option<Ends>) -> Option<Heading> {
        self.app.heading(ends)
    }

    fn protocol(&self) -> Protocol {
        self.app.protocol()
    }

    fn patience(&self) -> Patience {
        self.patience
    }

    fn is_guarded(&self) -> bool {
        self.is_guarded
    }

    fn acceptor(&self, protocol: Protocol) -> Option<&Acceptor> {
        Some(&self.acceptors.as_ref()?[protocol as usize])
    }

    fn tunnel_for(
        &self,
        peer: Peer<'_>,
        heading: Option<&Heading>,
    ) -> Result<Destination, Problem> {
        self.deny.judge_connection(peer)?;
        Ok(self.app.destination(heading)?.into_owned())
    }
}

impl Inbound {
    async fn admit(
        &self,
        route: &Route,
        client: Peer<'_>,
        mut request: Request,
        arrival: Arrival<'_>,
    ) -> Outcome {
        // The port leads to its app and nowhere else, whatever the request's target says.
        if request.method() == Method::CONNECT {
            return Err(Problem::refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "this port is not a proxy",
            ));
        }
        caller::name_peer(&mut request, arrival.peer, self.acceptors.is_some());
        request.track_login(Origin { service: "", address: None });
        let size_cap = self.deny.judge(&mut request, client)?;
        let caller = self
            .identifier
            .identify(&mut request, arrival.peer, (Self::DIRECTION, self.mode))
            .await?;
        if let Some((survey, names)) = &self.survey {
            survey.note_request(&request, &caller, *names, arrival.now);
        }
        let path = Readings::of(request.method(), request.uri().path());
        let subject = Subject { caller: &caller, client, path: &path, route: &route.label };
        let seats = self.limits.admit(&subject, arrival.now)?;

        let stages = Stages { port: self, route, caller: &caller, arrival };
        let mut outcome = match size_cap {
            Some(cap) => Box::pin(cap.enforce(request, |request| stages.shed(request))).await,
            None => stages.shed(request).await,
        };
        seats.keep_through(&mut outcome);
        outcome
    }
}

/// The stages of a request that has been admitted, each of which hands on to the one below it.
struct Stages<'a> {
    port: &'a Inbound,
    route: &'a Route,
    caller: &'a Caller,
    arrival: Arrival<'a>,
}

impl Stages<'_> {
    async fn shed(&self, request: Request) -> Outcome {
        let next = |request| self.shape_events(request);
        match &self.port.shedder {
            Some(shedder) => Box::pin(shedder.pass(request, self.caller, next)).await,
            None => next(request).await,
        }
    }

    async fn shape_events(&self, request: Request) -> Outcome {
        let next = |request| self.open_scope(request);
        match &self.route.shaper {
            Some(shaper) => Box::pin(shaper.shape(request, self.caller, next)).await,
            None => next(request).await,
        }
    }

    async fn open_scope(&self, mut request: Request) -> Outcome {
        let (
            Inbound { context, own_service, app, timeout, .. },
            Arrival { client, now, heading, .. },
        ) = (self.port, self.arrival);
        let app = &*app.destination(heading)?;
        let scope = context.as_deref().map(|on| on.open(&mut request, self.caller.clone(), now));
        let send = |request| client.send(app, *timeout, request, now);
        let outcome = match own_service.as_ref().and_then(|own| own.write_by(&request)) {
            Some((cache, write)) => Box::pin(cache.write(write, request, send)).await,
            None => send(request).await,
        };
        match scope {
            Some(scope) => scope.close(outcome),
            None => outcome,
        }
    }
}
