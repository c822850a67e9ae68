//! A request on its way through the stages.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::Arc;

use tokio::time::Instant;

use super::server::InterimSink;
use super::spelling::Spelling;
use super::{Body, Downstream, Origin, Remedy, Trail};

/// Boxed, since every stage's future would otherwise hold and copy a request of its own.
#[derive(Default)]
pub struct Request(Box<Parts>);

#[derive(Default)]
struct Parts {
    message: http::Request<Body>,
    spelling: Spelling,
    interims: Option<InterimSink>,
    trail: Option<Arc<Trail>>,
    downstream: Option<Rc<Downstream>>,
    hints: Hints,
}

/// What earlier stages know that helps to send it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Hints {
    /// Requests with the same value are best sent to the same endpoint.
    pub affinity: Option<u64>,
    pub deadline: Option<Instant>,
    /// Set while there are other endpoints to try, so that this one is not waited for.
    pub has_choice: bool,
    /// When to give up connecting, so that there is time left for another.
    pub dial_by: Option<Instant>,
    /// In observe mode: an earlier stage would have answered it, so later ones count nothing.
    pub is_spared: bool,
    /// The server may know the caller by its connection, so the request shares nothing with others.
    pub is_connection_bound: bool,
}

impl Request {
    pub fn new(message: http::Request<Body>) -> Self {
        Self::from_http1(message, Spelling::default(), None)
    }

    pub(super) fn from_http1(
        message: http::Request<Body>,
        spelling: Spelling,
        interims: Option<InterimSink>,
    ) -> Self {
        Self(Box::new(Parts { message, spelling, interims, ..Parts::default() }))
    }

    /// A request with the same head and no body, whose 1xx responses go to nobody.
    pub fn copy_head(&self) -> Self {
        let mut copy = http::Request::new(Body::Empty);
        *copy.method_mut() = self.method().clone();
        *copy.uri_mut() = self.uri().clone();
        *copy.version_mut() = self.version();
        *copy.headers_mut() = self.headers().clone();
        let mut copy = Self::from_http1(copy, self.0.spelling.clone(), None);
        copy.0.hints = self.0.hints;
        copy.0.downstream.clone_from(&self.0.downstream);
        copy.set_trail(self.0.trail.clone());
        copy
    }

    pub fn downstream(&self) -> Option<&Rc<Downstream>> {
        self.0.downstream.as_ref()
    }

    pub fn set_downstream(&mut self, downstream: Rc<Downstream>) {
        self.0.downstream = Some(downstream);
    }

    pub fn track_login(&mut self, origin: Origin<'_>) {
        self.0.hints.is_connection_bound =
            self.downstream().is_some_and(|own| own.track_login(origin, self.headers()));
    }

    pub fn hints(&self) -> Hints {
        self.0.hints
    }

    pub fn hints_mut(&mut self) -> &mut Hints {
        &mut self.0.hints
    }

    /// Set when the request has a span.
    pub fn trail(&self) -> Option<&Arc<Trail>> {
        self.0.trail.as_ref()
    }

    pub fn set_trail(&mut self, trail: Option<Arc<Trail>>) {
        self.0.trail = trail;
    }

    pub fn note(&self, remedy: Remedy) {
        if let Some(trail) = self.trail() {
            trail.notes.lock().remedy = Some(remedy);
        }
    }

    pub fn spelling_mut(&mut self) -> &mut Spelling {
        &mut self.0.spelling
    }

    /// Takes the message out for hyper to send. It can be put back through `deref_mut`.
    pub fn take_message(&mut self) -> http::Request<Body> {
        let mut message = std::mem::take(&mut self.0.message);
        if let Some(interims) = self.0.interims.clone() {
            hyper::ext::on_informational(&mut message, move |response| {
                interims.send(response.status(), response.headers());
            });
        }
        message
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
