//! A request, with all that the stages need to know of it.

use std::any::Any;
use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use http::{HeaderMap, Method, StatusCode};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::header_case::HeaderCase;
use super::server::InterimSink;
use super::{
    Body, Caller, Destination, Dialect, Digest, Downstream, Key, Origin, ReadsQuery, Reason,
    Remedy, RequestClass, Route, SpanHandle, SpanNotes,
};
use crate::route::Peer;

/// Boxed, since every stage's future would otherwise hold and copy a request of its own.
#[derive(Default)]
pub struct Request(Box<Parts>);

#[derive(Default)]
struct Parts {
    message: http::Request<Body>,
    header_case: HeaderCase,
    interims: Option<InterimSink>,
    span: Option<Arc<SpanHandle>>,
    /// Set while somebody taps the sidecar.
    tap: Option<Rc<RefCell<SpanNotes>>>,
    downstream: Option<Rc<Downstream>>,
    route: Option<Arc<Route>>,
    destination: Destination,
    caller: Caller,
    scope: Option<Arc<dyn Any + Send + Sync>>,
    tried: Option<TriedEndpoints>,
    content: Content,
    reason: Option<Reason>,
    hints: Hints,
}

/// What is known of a request's body.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Content {
    #[default]
    Unread,
    /// It has been read whole, and its digest is part of the key.
    Keyed(Digest),
    /// It was looked at, and only the origin may answer it.
    Unshared,
}

/// The hashes of the endpoints that a call's tries have gone to. Its copies share one list.
pub type TriedEndpoints = Rc<RefCell<SmallVec<[u64; 4]>>>;

/// What earlier stages tell later ones.
#[derive(Debug, Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Hints {
    pub dialect: Dialect,
    pub class: RequestClass,
    /// When it arrived. Absent once it has waited for long, or goes again: then read the clock.
    pub arrived: Option<Instant>,
    /// Where it came from, if proxies that are believed say that this is not the peer.
    pub client: Option<IpAddr>,
    /// The server may know the caller by its connection, so the request shares nothing with others.
    pub is_connection_bound: bool,
    /// It came inside a CONNECT to one host, and names another, which may be another site.
    pub names_other_host: bool,
    /// It came to a service's own port, and its `Host` only names that port.
    pub names_own_port: bool,
    /// The sidecar made it itself, as a refresh or a bulk call, so no call of the app is counted.
    pub is_own_work: bool,
    /// It is only being explained, so nothing may remember it.
    pub is_imagined: bool,
    /// Its answer may serve other requests too.
    pub is_detached: bool,
    /// The app forwarded the token of a request that it is serving.
    pub has_scope_token: bool,
    /// That request has made a write which an earlier answer to this call could have missed.
    pub follows_write: bool,
    /// What the provider's sidecar is asked along with it, or on inbound what the caller's asks.
    pub query: Option<ReadsQuery>,
    /// The request being served wants a `ReadSet` among the extensions of its answer.
    pub is_collected: bool,
    /// Nobody will be served by that set, so a route that is only observed may add to it.
    pub is_collected_to_observe: bool,
    /// In observe mode: an earlier stage would have answered it, so later ones count nothing.
    pub is_spared: bool,
    /// Requests with the same value are best sent to the same endpoint.
    pub affinity: Option<u64>,
    /// When the caller of the request being served stops waiting.
    pub deadline: Option<Instant>,
    /// When the route's `timeout`, or that of this try, runs out.
    pub times_out_at: Option<Instant>,
    /// Set while there are other endpoints to try, so that this one is not waited for.
    pub has_choice: bool,
    /// When to give up connecting, so that there is time left for another endpoint.
    pub dial_by: Option<Instant>,
}

impl Request {
    pub fn new(message: http::Request<Body>) -> Self {
        Self::from_http1(message, HeaderCase::default(), None)
    }

    pub(super) fn from_http1(
        message: http::Request<Body>,
        header_case: HeaderCase,
        interims: Option<InterimSink>,
    ) -> Self {
        Self(Box::new(Parts {
            hints: Hints { dialect: Dialect::of(message.headers()), ..Hints::default() },
            message,
            header_case,
            interims,
            span: None,
            tap: None,
            downstream: None,
            route: None,
            destination: Destination::default(),
            caller: Caller::default(),
            scope: None,
            tried: None,
            content: Content::Unread,
            reason: None,
        }))
    }

    /// A request like this one with no body, whose 1xx responses go to nobody.
    pub fn copy_head(&self) -> Self {
        let mut message = http::Request::new(Body::Empty);
        *message.method_mut() = self.method().clone();
        *message.uri_mut() = self.uri().clone();
        *message.version_mut() = self.version();
        *message.headers_mut() = self.headers().clone();
        let own = &*self.0;
        Self(Box::new(Parts {
            message,
            header_case: own.header_case.clone(),
            interims: None,
            span: own.span.clone(),
            tap: own.tap.clone(),
            downstream: own.downstream.clone(),
            route: own.route.clone(),
            destination: own.destination.clone(),
            caller: own.caller.clone(),
            scope: own.scope.clone(),
            tried: own.tried.clone(),
            content: own.content,
            reason: own.reason.clone(),
            hints: own.hints,
        }))
    }

    /// Makes it work that may serve several requests, so it carries no one request's context.
    pub fn detach(&mut self) {
        (self.0.scope, self.0.hints.deadline, self.0.hints.arrived) = (None, None, None);
        self.0.hints.is_detached = true;
    }

    pub fn arrive(&mut self, downstream: Rc<Downstream>, now: Instant) {
        (self.0.downstream, self.0.hints.arrived) = (Some(downstream), Some(now));
    }

    /// The time for decisions about it. Most requests never wait, and so never read the clock again.
    pub fn now(&self) -> Instant {
        self.0.hints.arrived.unwrap_or_else(Instant::now)
    }

    pub fn downstream(&self) -> Option<&Rc<Downstream>> {
        self.0.downstream.as_ref()
    }

    /// Its connection, unless others may be waiting for its answer too.
    pub fn waiting_caller(&self) -> Option<&Rc<Downstream>> {
        self.downstream().filter(|_| !self.0.hints.is_detached)
    }

    /// Who is at the other end of its connection.
    pub fn peer(&self) -> Peer<'_> {
        self.downstream().map_or(IpAddr::from(Ipv4Addr::LOCALHOST).into(), |own| own.peer())
    }

    /// The peer, with the address of the client that it is a proxy for.
    pub fn client(&self) -> Peer<'_> {
        let peer = self.peer();
        Peer { address: self.0.hints.client.unwrap_or(peer.address).to_canonical(), ..peer }
    }

    pub fn route(&self) -> &Arc<Route> {
        static UNROUTED: LazyLock<Arc<Route>> = LazyLock::new(Arc::default);
        self.0.route.as_ref().unwrap_or_else(|| &UNROUTED)
    }

    pub fn set_route(&mut self, route: &Arc<Route>, destination: Destination) {
        (self.0.route, self.0.destination) = (Some(Arc::clone(route)), destination);
    }

    /// A stage's policy on the request's route. `None` if the stage is off there.
    pub fn policy<T: Any>(&self) -> Option<Arc<T>> {
        self.route().policy().cloned()
    }

    pub fn destination(&self) -> &Destination {
        &self.0.destination
    }

    pub fn set_destination(&mut self, destination: Destination) {
        self.0.destination = destination;
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin { service: &self.route().service, address: self.0.destination.asked() }
    }

    /// Who may get the same answer, by its route's `share`.
    pub fn key(&self) -> Key {
        self.route().sharing.key(self)
    }

    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    pub fn caller_mut(&mut self) -> &mut Caller {
        &mut self.0.caller
    }

    /// The scope of the request that this call is made for. Its type is the context feature's.
    pub fn scope<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.scope.clone()?.downcast().ok()
    }

    pub fn set_scope(&mut self, scope: Arc<impl Any + Send + Sync>) {
        self.0.scope = Some(scope);
    }

    pub fn tried_endpoints(&mut self) -> TriedEndpoints {
        Rc::clone(self.0.tried.get_or_insert_default())
    }

    pub fn hints(&self) -> &Hints {
        &self.0.hints
    }

    pub fn hints_mut(&mut self) -> &mut Hints {
        &mut self.0.hints
    }

    pub fn class(&self) -> RequestClass {
        self.0.hints.class
    }

    /// Its method is safe, and it is no GraphQL mutation in a GET.
    pub fn is_safe(&self) -> bool {
        self.method().is_safe() && self.class() != RequestClass::Write
    }

    pub fn content(&self) -> &Content {
        &self.0.content
    }

    pub fn set_content(&mut self, content: Content) {
        self.0.content = content;
    }

    /// Whether it only reads, and its key covers all that it asks.
    pub fn is_shareable(&self) -> bool {
        self.class() == RequestClass::Read
            && match self.0.content {
                Content::Unread => {
                    matches!(*self.method(), Method::GET | Method::HEAD) && self.body().is_empty()
                }
                Content::Keyed(_) => true,
                Content::Unshared => false,
            }
    }

    pub fn is_grpc(&self) -> bool {
        self.0.hints.dialect == Dialect::Grpc
    }

    /// Set when the request has a span.
    pub fn span(&self) -> Option<&Arc<SpanHandle>> {
        self.0.span.as_ref()
    }

    pub fn set_span(&mut self, span: Option<Arc<SpanHandle>>) {
        self.0.span = span;
    }

    pub fn begin_tap(&mut self) -> Rc<RefCell<SpanNotes>> {
        Rc::clone(self.0.tap.get_or_insert_default())
    }

    pub fn note(&self, remedy: Remedy) {
        self.write_notes(|notes| notes.remedy = Some(remedy));
    }

    /// For its span and for a tap, if it has either.
    pub fn write_notes(&self, write: impl Fn(&mut SpanNotes)) {
        if let Some(span) = self.span() {
            write(&mut span.notes.lock());
        }
        if let Some(notes) = &self.0.tap {
            write(&mut notes.borrow_mut());
        }
    }

    /// Says why a stage did not save the call. A later stage may know better.
    pub fn explain(&mut self, reason: Reason) {
        self.0.reason = Some(reason);
    }

    /// Why the call is not saved, as far as the stages that it has passed can tell.
    pub fn reason(&self) -> Reason {
        match (&self.0.reason, self.class()) {
            _ if self.0.hints.is_spared => Reason::Observed,
            (Some(reason), _) => reason.clone(),
            (None, RequestClass::Write) => Reason::Write,
            (None, RequestClass::Stream) => Reason::Stream,
            (None, RequestClass::Read) => Reason::NoRoute,
        }
    }

    pub fn header_case(&self) -> &HeaderCase {
        &self.0.header_case
    }

    /// Gives an upstream's 1xx response to the caller, if that can take one.
    pub fn pass_on_interim(&self, status: StatusCode, headers: &HeaderMap) {
        if let Some(interims) = &self.0.interims {
            interims.send(status, headers);
        }
    }
}

impl Deref for Request {
    type Target = http::Request<Body>;

    fn deref(&self) -> &Self::Target {
        &self.0.message
    }
}

impl DerefMut for Request {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.message
    }
}
