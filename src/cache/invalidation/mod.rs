//! The stage in which a write outdates the cached answers that it changes (RFC 9111 section 4.4).

pub(super) mod publish;
pub(super) mod repeat;
pub(super) mod subscribe;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::service_fn;
use url::{Position, Url};

use super::entry::EntrySource;
use super::index::EntryTicket;
use super::rules::OriginExchange;
use super::{Cache, CachePolicy};
use crate::config::{RouteCache, WritesAffect};
use crate::http::{
    Body, Change, Direction, Key, Outcome, OwnService, Problem, ReadsQuery, Request, RequestClass,
    Response, ResponseClass, Route, Stage, Subject, detour, target,
};
use crate::route::{Extent, Pattern};

const COLLECT_FOR: Duration = Duration::from_millis(50);
/// The most lines that are read of one response header.
const MAX_REFERENCES: usize = 8;

/// On each route of a service whose answers a cache, here or in another sidecar, may hold.
pub struct InvalidationPolicy {
    pub service: Arc<ServiceWrites>,
    /// The route's `invalidates`.
    pub also: Vec<Pattern>,
    pub affects: WritesAffect,
}

/// What all writes to one service have in common.
pub struct ServiceWrites {
    pub cache: Arc<Cache>,
    pub name: Arc<str>,
    /// The `name` of its own sidecars.
    pub provider: Arc<str>,
    pub settle: Duration,
    /// This sidecar has `until_changed` routes for it.
    pub is_lasting: bool,
    /// This sidecar is one of its own, and announces its writes.
    pub is_provided: bool,
    pub sweeps_until: Mutex<Option<Instant>>,
}

/// All that one write outdates.
#[derive(Clone)]
struct Invalidation {
    service: Arc<ServiceWrites>,
    extents: Vec<Extent>,
    /// For `until_changed` answers, which need not be at the write's path.
    change: Option<Change>,
}

/// Invalidates when dropped, since a write may take effect even after a hang-up.
struct PendingWrite {
    invalidation: Invalidation,
    is_fate_known: bool,
    /// The route's `invalidates` has named what changes.
    is_named: bool,
    own_answer: Option<Arc<EntryTicket>>,
}

/// A POST whose answer may turn out to be the resource itself, which can then serve a later GET
/// (RFC 9110 section 9.3.3).
struct StorablePost {
    policy: Arc<CachePolicy>,
    key: Key,
    asked: HeaderMap,
    source: EntrySource,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match PendingWrite::of(&request) {
        Some(pending) => detour(write(pending, request, next)),
        None => next.pass_on(request),
    }
}

async fn write(mut at_head: Box<PendingWrite>, mut request: Request, next: impl Stage) -> Outcome {
    let (uri, post) = (request.uri().clone(), StorablePost::of(&request));
    at_head.own_answer = post.as_ref().map(|post| Arc::clone(&post.source.ticket));
    let service = Arc::clone(&at_head.invalidation.service);
    let is_asked = service.is_lasting && request.route().direction == Direction::Outbound;
    if is_asked {
        request.hints_mut().query = Some(ReadsQuery::Write);
    }
    let mut response = next.send(request).await?;
    if is_asked && response.status().is_success() {
        service.cache.changes.witness(
            &service.provider,
            response.extensions().get(),
            Instant::now(),
        );
    }
    at_head.learn_from(&uri, &response);
    // A server that sends its head first, as gRPC's do, commits some time before its body ends.
    let at_end = ResponseClass::is_pending(&response).then(|| at_head.invalidation.clone());
    drop(at_head);

    if let Some(post) = post {
        post.store(&uri, &mut response).await?;
    }
    if let Some(invalidation) = at_end.filter(|_| ResponseClass::is_pending(&response)) {
        ResponseClass::on_end(&mut response, move |class| {
            invalidation.apply(None);
            invalidation.repeat(class != ResponseClass::Unknown);
        });
    }
    Ok(response)
}

impl PendingWrite {
    /// `None` unless the request is a write that can concern a cache.
    fn of(request: &Request) -> Option<Box<Self>> {
        let route = (request.class() == RequestClass::Write).then(|| request.route())?;
        let route = route.policy::<OwnService>().map_or(route, |own| own.0.find(request));
        let policy = route.policy::<InvalidationPolicy>().filter(|_| !route.is_read_only)?;
        let (service, is_named) = (Arc::clone(&policy.service), !policy.also.is_empty());
        let has_feed = service.is_lasting || service.is_provided;
        // A gRPC method either reads or writes, so nothing is cached at a write's own path.
        let has_paths = is_named || !request.is_grpc();
        if !(has_paths || has_feed) {
            return None;
        }
        let mut own =
            Invalidation { service, extents: policy.named_for(route, request), change: None };
        let uri = request.uri();
        if has_paths {
            own.add(uri.path());
        }
        if target::has_dot_segment(uri.path()) {
            resolve(uri, b"").inspect(|url| own.add(url.path()));
        }
        own.change = match has_feed {
            true if is_named => Some(Change::to(&own.extents, &[])),
            true => {
                Some(Change::by(request.caller(), policy.affects).and(Change::at(&own.extents)))
            }
            false => None,
        };
        Some(Box::new(Self { invalidation: own, is_fate_known: false, is_named, own_answer: None }))
    }

    fn learn_from(&mut self, uri: &Uri, response: &Response) {
        let own = &mut self.invalidation;
        self.is_fate_known = ResponseClass::of_response(response) != ResponseClass::Unknown;
        if ResponseClass::of_status(response.status()) != ResponseClass::Success {
            // An error says that its path is as it was, but a part of the write may have been done.
            own.extents.retain(|_| !self.is_fate_known);
            return;
        }
        for name in [LOCATION, CONTENT_LOCATION] {
            for reference in lines(response.headers(), name) {
                resolve(uri, reference).inspect(|url| own.add(url.path()));
                raw_path(reference).inspect(|path| own.add(path));
            }
        }
        if let Some(change) = &mut own.change {
            match Subject::invalidated_by(response.headers()) {
                Some(groups) if groups.is_empty() && !self.is_named => {
                    *change = change.clone().and(Change::at(&own.extents));
                }
                Some(groups) => *change = Change::to(&own.extents, &groups),
                None => *change = Change::Everything,
            }
        }
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        let own = &mut self.invalidation;
        own.apply(self.own_answer.as_deref());
        let (extents, change) = (std::mem::take(&mut own.extents), own.change.take());
        Invalidation { service: Arc::clone(&own.service), extents, change }
            .repeat(self.is_fate_known);
    }
}

impl Invalidation {
    fn add(&mut self, path: &str) {
        let path = Extent::Path(path.to_owned());
        if !self.extents.contains(&path) {
            self.extents.push(path);
        }
    }

    fn apply(&self, spared: Option<&EntryTicket>) {
        let ServiceWrites { cache, name, provider, is_provided, .. } = &*self.service;
        for extent in &self.extents {
            cache.index.write(name, extent, spared);
            cache.outlets().inspect(|own| own.publisher.write(name, extent.clone()));
        }
        if let Some(change) = &self.change {
            // The provider's message is a moment away, and the app may read again sooner.
            cache.index.change_here(provider, change, Instant::now());
            if let Some(outlets) = cache.outlets().filter(|_| *is_provided) {
                outlets.announcer.announce(provider, change.clone());
            }
        }
    }
}

impl InvalidationPolicy {
    /// What `invalidates` names, with the write's own arguments filled in.
    fn named_for(&self, route: &Route, request: &Request) -> Vec<Extent> {
        let (method, path) = (request.method(), request.uri().path());
        let own = route.patterns.iter().find(|pattern| pattern.matches(method, path));
        let argument =
            |wanted: &str| Some(own?.arguments(path).find(|(name, _)| *name == wanted)?.1);
        self.also.iter().map(|pattern| pattern.fill(argument)).collect()
    }
}

impl StorablePost {
    fn of(request: &Request) -> Option<Self> {
        let policy = request.policy::<CachePolicy>()?;
        let may_store = request.method() == Method::POST
            && !request.hints().is_connection_bound
            && !policy.is_observed
            && policy.config.ttl.is_none();
        may_store.then(|| Self {
            key: policy.key_of(request),
            asked: request.headers().clone(),
            source: policy.source(request.uri()),
            policy,
        })
    }

    async fn store(self, uri: &Uri, response: &mut Response) -> Result<(), Problem> {
        let Self { policy, key, asked, source } = self;
        let is_own_target = |url: Url| {
            target::canonical(&url[Position::BeforePath..Position::AfterQuery])
                == source.ticket.validity.target()
        };
        let (status, headers) = (response.status(), response.headers());
        if status != StatusCode::OK
            || !lines(headers, CONTENT_LOCATION)
                .filter_map(|line| resolve(uri, line))
                .any(is_own_target)
        {
            return Ok(());
        }
        let (sent, received, clock) = (source.asked, Instant::now(), SystemTime::now());
        let exchange = OriginExchange {
            key,
            request: &asked,
            status,
            response: headers,
            sent,
            received,
            clock,
        };
        let explicit = RouteCache { heuristic: false, ..policy.config.clone() };
        let Some(reuse) = exchange.reuse(&explicit).filter(|reuse| reuse.is_for_waiters) else {
            return Ok(());
        };
        let cache = &policy.cache;
        let Some(body) =
            response.body_mut().read_ahead(cache.max_entry, received + COLLECT_FOR).await?
        else {
            return Ok(());
        };
        let (head, _) = std::mem::take(response).into_parts();
        let entry = policy.entry(source, &asked, head.clone(), &body, reuse);
        if entry.source.ticket.validity.is_untouched() {
            cache.store.insert(key.digest, &asked, &entry);
        }
        *response = Response::from_parts(head, Body::Whole(body));
        Ok(())
    }
}

/// The references in a response's header. Their hosts are not checked: whatever they are, only this
/// service's entries are concerned.
fn lines(response: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = response.get_all(name).into_iter().map(HeaderValue::as_bytes);
    lines.filter(|line| !line.is_empty()).take(MAX_REFERENCES)
}

/// The path as it is spelled, for a client that does not escape `{` or `^` as `resolve` does.
fn raw_path(reference: &[u8]) -> Option<&str> {
    let text = str::from_utf8(reference).ok()?.split(['?', '#']).next()?;
    match text.split_once("//") {
        Some((scheme, rest)) if !scheme.contains('/') => rest.find('/').map(|at| &rest[at..]),
        _ => text.starts_with('/').then_some(text),
    }
}

/// Resolves a reference against the request's target, as a client that follows it does.
fn resolve(request: &Uri, reference: &[u8]) -> Option<Url> {
    let base = Url::parse(&format!("http://service{}", request.path_and_query()?)).ok()?;
    base.join(str::from_utf8(reference).ok()?).ok()
}
