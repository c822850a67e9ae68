//! Follows one call from its head to the end of its answer.
//!
//! A POST is played as if it only read, so that the advice can say what that would save.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use http::Method;
use tokio::time::Instant;

use super::answer::{AnswerHead, MAX_ANSWER_BYTES, SeenAnswer};
use super::repeats::{SeenLookup, WriteKind};
use super::shapes::ShapeName;
use super::steps::TracedCall;
use super::tee::{self, SeenBody};
use super::view::CallKind;
use super::{Calls, Survey, digest};
use crate::config;
use crate::http::directives::Directives;
use crate::http::graphql::{self, GraphqlOperation};
use crate::http::grpc::{self, GrpcMessage};
use crate::http::reuse::{self, MAX_FACT_BYTES, ReuseMode};
use crate::http::splits::KeyParts;
use crate::http::{Content, Digest, Key, Outcome, Request, RequestClass, Stage, analytics};
use crate::route::{Address, Wildcard};

pub struct WatchedCall {
    survey: Arc<Survey>,
    head: Request,
    sent: Instant,
    kind: CallKind,
    /// As the sidecar takes it now.
    is_write: bool,
    /// Whether a cache could answer it. That is known once its body has gone by.
    is_lookup: bool,
    open_write: Option<WriteKind>,
}

impl WatchedCall {
    pub async fn send(survey: Arc<Survey>, mut request: Request, next: impl Stage) -> Outcome {
        let mut head = request.copy_head();
        head.detach();
        head.set_span(None);
        let call = Rc::new(RefCell::new(Self {
            survey,
            head,
            sent: request.now(),
            kind: if request.is_grpc() { CallKind::Grpc } else { CallKind::Http },
            is_write: request.class() == RequestClass::Write,
            is_lookup: false,
            open_write: None,
        }));
        let reader = Rc::clone(&call);
        let read = move |body: Option<&SeenBody>| reader.borrow_mut().read(body);
        tee::watch(request.body_mut(), config::Route::DEFAULT_MAX_BODY, read);

        let mut outcome = next.send(request).await;
        let is_lookup = call.borrow().is_lookup;
        match outcome.as_mut().ok().filter(|_| is_lookup) {
            Some(response) => {
                let head = AnswerHead::of(response);
                let max_copy = match &*call.borrow() {
                    own if head.needs_copy(&own.kind) => MAX_ANSWER_BYTES,
                    own if own.head.hints().has_scope_token => MAX_FACT_BYTES,
                    _ => 0,
                };
                let end =
                    move |body: Option<&SeenBody>| call.borrow().record(Some(&head).zip(body));
                tee::watch(response.body_mut(), max_copy, end);
            }
            None => call.borrow().record(None),
        }
        outcome
    }

    fn charge(&self, bytes: usize) {
        if !self.head.route().is_observed() {
            self.survey.quota.charge(bytes);
        }
    }

    fn read(&mut self, body: Option<&SeenBody>) {
        self.charge(body.map_or(0, SeenBody::bytes_read));
        let body = body.filter(|own| own.trailers.is_empty()).and_then(|own| own.copy.as_deref());
        let is_plain = match (&self.kind, self.graphql_operation(body)) {
            (CallKind::Grpc, _) => body.and_then(GrpcMessage::only).is_some(),
            (_, GraphqlOperation::Write) => !grpc::is_enveloped(self.head.headers()),
            (_, GraphqlOperation::Query(name)) => {
                self.kind = CallKind::Graphql(name.as_deref().map(str::to_owned));
                true
            }
            (_, GraphqlOperation::Unshared) => {
                self.kind = CallKind::Graphql(None);
                false
            }
        };
        let is_post = self.head.method() == Method::POST;
        if self.is_write && !matches!(self.kind, CallKind::Graphql(_)) {
            let kind = if is_post { WriteKind::Post } else { WriteKind::Other };
            let service = digest(&self.service());
            self.survey.calls.lock().repeats.begin_write(service, self.path_digest(), kind);
            self.open_write = Some(kind);
        }
        let head = &mut self.head;
        let content = match (head.method(), body.filter(|_| is_plain)) {
            (&Method::GET, Some([])) => Content::Unread,
            (&Method::GET | &Method::POST | &Method::QUERY, Some(body))
                if reuse::may_key_body(head) =>
            {
                Content::Keyed(Digest::of_content(head, body))
            }
            _ => Content::Unshared,
        };
        head.set_content(content);
        if is_post && !head.hints().is_connection_bound {
            head.hints_mut().class = RequestClass::Read;
        }
        self.is_lookup = ReuseMode::of(head) == ReuseMode::Any;
    }

    /// What is not GraphQL is a `Write`.
    fn graphql_operation(&self, body: Option<&[u8]>) -> GraphqlOperation {
        let may_be_graphql = match *self.head.method() {
            Method::POST => self.kind == CallKind::Http,
            Method::GET => self.head.uri().query().is_some(),
            _ => false,
        };
        if may_be_graphql { graphql::operation(&self.head, body) } else { GraphqlOperation::Write }
    }

    /// As the advice would list it, so a host that is not listed counts as one on all its ports.
    fn service(&self) -> String {
        let origin = self.head.origin();
        let unlisted = || origin.address.and_then(Address::host).unwrap_or_default();
        if origin.service.is_empty() { unlisted() } else { origin.service.to_owned() }
    }

    /// Of the path alone, since a write outdates every query of a path.
    fn path_digest(&self) -> u64 {
        digest(&(self.service(), self.head.uri().path()))
    }

    fn record(&self, answer: Option<(&AnswerHead, &SeenBody)>) {
        self.charge(answer.map_or(0, |(head, body)| head.bytes_to_judge(body)));
        let (head, service) = (&self.head, self.service());
        let lookup = answer
            .and_then(|(head, body)| Some(self.lookup(head, body, &head.judge(&self.kind, body)?)));
        let traced = TracedCall::of(head, self.sent, lookup.as_ref().zip(answer.map(|own| own.1)));

        let Calls { shapes, repeats, steps, forwarding } = &mut *self.survey.calls.lock();
        forwarding.calls += 1;
        forwarding.with_trace += u64::from(traced.is_some());
        forwarding.with_state += u64::from(head.hints().has_scope_token);
        let (route, method, path) = (&head.route().label, head.method(), head.uri().path());
        let name = ShapeName { service: &service, route, method, path, kind: &self.kind };
        let Some(shape) = shapes.of(name) else { return };
        shape.counts.calls += 1;
        if self.open_write.is_some() {
            let during = [self.sent, Instant::now()].map(|at| self.survey.micros(at));
            shape.counts.latest.note_write(during);
        }
        let hits =
            lookup.map_or(0, |own| repeats.note_lookup(own, self.survey.quota.resumed(), shape));
        if let Some(traced) =
            traced.filter(|_| head.hints().has_scope_token || head.route().is_observed())
        {
            steps.push(traced.into_step(shape, self.is_write, hits));
        }
    }

    fn lookup(&self, head: &AnswerHead, body: &SeenBody, answer: &SeenAnswer) -> SeenLookup {
        let (request, is_graphql) = (&self.head, matches!(self.kind, CallKind::Graphql(_)));
        let (sharing, key) = (&request.route().sharing, request.key());
        let lenient = Key { ignores_no_store: is_graphql, ..key };
        let variant = reuse::variant(lenient, request.headers(), &head.headers);
        let (vary, values) =
            variant.as_ref().map(|own| (&own.names[..], own.values)).unwrap_or_default();
        let analytics = analytics::cookies_in(request.headers());
        let lean = (!analytics.is_empty())
            .then(|| sharing.ignoring(analytics.iter().copied().map(Wildcard::new)));
        // A persisted hash is refused before it is known as a query. That is no change of its answer.
        let slot = |key: Key| key.digest.and(values).short() ^ u64::from(is_graphql);
        SeenLookup {
            key: key.digest,
            slot: slot(key),
            lean_slot: slot(lean.as_ref().map_or(key, |own| own.key(request))),
            parts: lean.as_ref().unwrap_or(sharing).parts(request, vary, KeyParts::local_digest),
            analytics,
            resource: sharing.resource(request),
            service: digest(&self.service()),
            path: self.path_digest(),
            is_write: self.open_write.is_some(),
            outlasts_posts: request.method() == Method::POST && !is_graphql,
            has_query: request.uri().query().is_some(),
            answer: answer.digest,
            is_shareable: answer.is_success && variant.is_some() && body.size <= MAX_ANSWER_BYTES,
            says_no_store: Directives::of(&head.headers).no_store,
            sent: self.survey.micros(self.sent),
            ended: self.survey.micros(Instant::now()),
        }
    }
}

impl Drop for WatchedCall {
    fn drop(&mut self) {
        if let Some(kind) = self.open_write {
            let now = self.survey.micros(Instant::now());
            let service = digest(&self.service());
            self.survey.calls.lock().repeats.end_write(service, self.path_digest(), kind, now);
        }
    }
}
