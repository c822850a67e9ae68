//! Context propagation: what one service has looked up travels with the request to the next.

mod carried;
mod deadline;
mod fact;
mod header;
mod knowledge;
mod marks;
mod propagate;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod scope;
mod seal;
mod trace;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use self::carried::Carried;
use self::header::Codec;
use self::knowledge::Knowledge;
pub use self::marks::ServiceId;
pub use self::propagate::Propagation;
use self::scope::{Registration, Scope, Scopes};
use crate::config;
use crate::http::fields::{self, NEARSIDE_CONTEXT, NEARSIDE_DEADLINE, NEARSIDE_PEER};
use crate::http::{
    Body, BodyEnd, Caller, Onlooker, Outcome, Problem, ProxyError, Request, ResponseClass,
};

pub struct Context {
    codec: Arc<Codec>,
    scopes: Arc<Scopes>,
    carried: carried::Names,
    default_deadline: Option<Duration>,
}

/// An inbound request's scope, open until its response has ended.
pub struct Served<'a> {
    context: &'a Context,
    scope: Arc<Scope>,
    registration: Option<Registration>,
    /// Only another sidecar is told of the request's writes.
    is_from_mesh: bool,
}

/// An outbound call, and the scope that it was made in.
pub struct Call<'a> {
    context: &'a Context,
    scope: Arc<Scope>,
    service: ServiceId,
    sends_context: bool,
    /// Whether the app forwarded the token of a request that it is serving.
    pub is_in_request: bool,
}

impl Context {
    /// Requests that `previous` is serving keep their scopes.
    pub fn new(config: &config::Context, caller: &config::Caller, previous: Option<&Self>) -> Self {
        Self {
            codec: Arc::new(Codec::new(config)),
            scopes: previous.map(|old| Arc::clone(&old.scopes)).unwrap_or_default(),
            carried: carried::Names::new(config, caller),
            default_deadline: config.deadline.and_then(|deadline| deadline.0),
        }
    }

    /// Opens a scope for a request on its way to the app.
    pub fn open(&self, request: &mut Request, caller: Caller, now: Instant) -> Served<'_> {
        let headers = request.headers_mut();
        let mut knowledge = Knowledge::default();
        let is_from_mesh = self.codec.read_into(&mut knowledge, headers);
        let scope = Arc::new(Scope::new(
            self.carried.take_from(headers, caller),
            deadline::of_request(headers, self.default_deadline, now),
            knowledge,
        ));
        let registration = self.scopes.register(&scope);
        trace::enter(headers, registration.as_ref().map(Registration::token));
        Served { context: self, scope, registration, is_from_mesh }
    }

    /// Finds a call's scope. Without a token it has one of its own, which knows only what the
    /// app has put on the call, as a consumer does with the context of a message.
    pub fn enter(
        &self,
        request: &mut Request,
        service: ServiceId,
        sends_context: bool,
        now: Instant,
    ) -> Call<'_> {
        let headers = request.headers_mut();
        let scope = trace::leave(headers).and_then(|token| self.scopes.find(token));
        let is_in_request = scope.is_some();
        let scope = scope.unwrap_or_else(|| {
            let deadline = deadline::stated(headers, now);
            Arc::new(Scope::new(Carried::default(), deadline, Knowledge::default()))
        });
        self.codec.read_into(&mut scope.knowledge(), headers);
        remove_mesh_headers(headers);
        Call { context: self, scope, service, sends_context, is_in_request }
    }
}

impl Served<'_> {
    /// Readies the app's response for the caller.
    pub fn close(self, outcome: Outcome) -> Outcome {
        let Self { context, scope, registration, is_from_mesh } = self;
        let marks = is_from_mesh.then(|| context.codec.write_marks(&scope.knowledge())).flatten();
        let mut response = outcome?;
        trace::leave(response.headers_mut());
        remove_mesh_headers(response.headers_mut());
        response.headers_mut().extend(marks.map(|marks| (NEARSIDE_CONTEXT, marks)));
        // What goes on after its headers is a stream, and no deadline cuts a stream.
        scope.lift_deadline();
        if is_from_mesh && ResponseClass::is_pending(&response) {
            // The app may write after its head has gone. The trailers report that.
            let (codec, reported) = (Arc::clone(&context.codec), scope.knowledge().marks.clone());
            response.body_mut().on_end(move |end| {
                let knowledge = scope.knowledge();
                if let BodyEnd::Complete(trailers) = end
                    && knowledge.marks != reported
                {
                    fields::set(trailers, NEARSIDE_CONTEXT, codec.write_marks(&knowledge));
                }
            });
        }
        if let (Some(registration), Body::Incoming(_) | Body::Wrapped(_)) =
            (registration, response.body())
        {
            response.body_mut().watch(registration);
        }
        Ok(response)
    }
}

impl Onlooker for Registration {
    fn polled(&mut self, _gave_frame: bool) {}
}

/// These go only where the sidecar itself puts them.
pub fn remove_mesh_headers(headers: &mut HeaderMap) {
    fields::remove_where(headers, |name: &HeaderName| {
        name == NEARSIDE_CONTEXT || name == NEARSIDE_DEADLINE || name == NEARSIDE_PEER
    });
}

impl Call<'_> {
    pub fn check_deadline(&self, now: Instant) -> Result<(), Problem> {
        if self.scope.deadline().is_some_and(|deadline| deadline <= now) {
            let detail =
                "the deadline of the request being served has passed; the call was not sent";
            return Err(Problem::new(ProxyError::ResponseTimeout, detail).by("limit", "deadline"));
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.scope.deadline()
    }

    /// The caller that the call names, completed by that of the request being served.
    pub fn caller(&self, named: Caller) -> Caller {
        self.scope.carried.complete(named)
    }

    /// Adds the caller and `context.headers`, where the app has not set them itself.
    pub fn carry(&self, headers: &mut HeaderMap, caller: &Caller) {
        self.scope.carried.add_to(headers, caller, &self.context.carried);
    }

    /// Whether the request has made a write that an earlier answer of this service could miss.
    /// One that is sent context may read any other service.
    pub fn follows_write(&self, is_sent_context: bool) -> bool {
        let marks = &self.scope.knowledge().marks;
        if is_sent_context { !marks.is_empty() } else { marks.of(self.service).is_some() }
    }

    /// Sends the call with the scope's facts, writes and deadline, and learns of writes below.
    pub async fn attach<F: Future<Output = Outcome>>(
        &self,
        mut request: Request,
        has_deadline: bool,
        send: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let headers = request.headers_mut();
        fields::set(headers, NEARSIDE_CONTEXT, self.header(true));
        if let Some(deadline) = self.scope.deadline().filter(|_| has_deadline) {
            deadline::pass_on(headers, deadline.saturating_duration_since(Instant::now()));
        }
        let mut response = send(request).await?;
        self.context.codec.read_into(&mut self.scope.knowledge(), response.headers());
        remove_mesh_headers(response.headers_mut());
        if ResponseClass::is_pending(&response) {
            let (codec, scope) = (Arc::clone(&self.context.codec), Arc::clone(&self.scope));
            response.body_mut().on_end(move |end| {
                if let BodyEnd::Complete(trailers) = end {
                    codec.read_into(&mut scope.knowledge(), trailers);
                    remove_mesh_headers(trailers);
                }
            });
        }
        Ok(response)
    }

    /// Marks the service as written to, from now and again from when `send` ends, however it does.
    pub async fn write(&self, reaches_mesh: bool, send: impl Future<Output = Outcome>) -> Outcome {
        self.scope.knowledge().marks.write(self.service);
        // With no answer to say what was written further down, anything may have been.
        let unanswered = if reaches_mesh { ServiceId::ANY } else { self.service };
        let mut ending = MarkOnDrop { scope: &self.scope, service: unanswered };
        let mut outcome = send.await;
        if !ResponseClass::of(&outcome).is_failure() {
            ending.service = self.service;
        }
        drop(ending);
        if let Some(response) = outcome.as_mut().ok().filter(|own| ResponseClass::is_pending(own)) {
            let (scope, service) = (Arc::clone(&self.scope), self.service);
            ResponseClass::on_end(response, move |class| {
                scope.knowledge().marks.write(if class.is_failure() {
                    unanswered
                } else {
                    service
                });
            });
        }
        outcome
    }

    /// Shows the app its context, so that it can put it on a message.
    pub fn show(&self, headers: &mut HeaderMap) {
        fields::set(headers, NEARSIDE_CONTEXT, self.header(false));
    }

    fn header(&self, counts_left_out: bool) -> Option<http::HeaderValue> {
        self.context.codec.write(&self.scope.knowledge(), counts_left_out)
    }
}

struct MarkOnDrop<'a> {
    scope: &'a Scope,
    service: ServiceId,
}

impl Drop for MarkOnDrop<'_> {
    fn drop(&mut self) {
        self.scope.knowledge().marks.write(self.service);
    }
}
