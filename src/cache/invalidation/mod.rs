//! The stage in which a write outdates the cached answers that it changes (RFC 9111 section 4.4).

pub(super) mod publish;
pub(super) mod subscribe;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tower::service_fn;
use url::{Position, Url};

use super::entry::{Entry, EntrySource};
use super::rules::OriginExchange;
use super::{Cache, CachePolicy};
use crate::config::RouteCache;
use crate::http::{
    Body, Key, Outcome, OwnService, Problem, Request, RequestClass, Response, ResponseClass, Route,
    Stage, detour, target,
};
use crate::route::{Extent, Pattern};

const COLLECT_FOR: Duration = Duration::from_millis(50);
/// The most lines that are read of one response header.
const MAX_REFERENCES: usize = 8;
/// A write with an unknown result may still commit, so it invalidates again after each pause.
const REPEATS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(25)];
static ROOM_FOR_REPEATS: Semaphore = Semaphore::const_new(4096);

/// On each route of a service whose answers a cache, here or in another sidecar, may hold.
pub struct InvalidationPolicy {
    pub cache: Arc<Cache>,
    /// The route's `invalidates`.
    pub also: Vec<Pattern>,
}

/// Invalidates its paths when dropped, since a write may take effect even after a hang-up.
struct PendingWrite {
    cache: Arc<Cache>,
    service: Arc<str>,
    extents: Vec<Extent>,
    is_fate_known: bool,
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

async fn write(mut at_head: Box<PendingWrite>, request: Request, next: impl Stage) -> Outcome {
    let (uri, post) = (request.uri().clone(), StorablePost::of(&request));
    let mut response = next.send(request).await?;
    at_head.is_fate_known = ResponseClass::of_response(&response) != ResponseClass::Unknown;
    if ResponseClass::of_status(response.status()) == ResponseClass::Success {
        for name in [LOCATION, CONTENT_LOCATION] {
            for reference in lines(response.headers(), name) {
                resolve(&uri, reference).inspect(|url| at_head.add(url.path()));
                raw_path(reference).inspect(|path| at_head.add(path));
            }
        }
    } else if at_head.is_fate_known {
        at_head.extents.clear();
    }
    // A server that sends its head first, as gRPC's do, commits some time before its body ends.
    let at_end = ResponseClass::is_pending(&response).then(|| {
        (Arc::clone(&at_head.cache), Arc::clone(&at_head.service), at_head.extents.clone())
    });
    drop(at_head);

    if let Some(post) = post {
        post.store(&uri, &mut response).await?;
    }
    if let Some((cache, service, extents)) = at_end.filter(|_| ResponseClass::is_pending(&response))
    {
        ResponseClass::on_end(&mut response, move |class| {
            let is_fate_known = class != ResponseClass::Unknown;
            drop(PendingWrite { cache, service, extents, is_fate_known });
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
        // A gRPC method either reads or writes, so nothing is cached at a write's own path.
        if request.is_grpc() && policy.also.is_empty() {
            return None;
        }
        let mut pending = Box::new(Self {
            cache: Arc::clone(&policy.cache),
            service: Arc::clone(&route.service),
            extents: policy.named_for(route, request),
            is_fate_known: false,
        });
        let uri = request.uri();
        pending.add(uri.path());
        if target::has_dot_segment(uri.path()) {
            resolve(uri, b"").inspect(|own| pending.add(own.path()));
        }
        Some(pending)
    }

    fn add(&mut self, path: &str) {
        let path = Extent::Path(path.to_owned());
        if !self.extents.contains(&path) {
            self.extents.push(path);
        }
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.cache.count_writes(&self.service, &self.extents);
        if !self.is_fate_known
            && let Ok(room) = ROOM_FOR_REPEATS.try_acquire()
        {
            let (cache, service) = (Arc::clone(&self.cache), Arc::clone(&self.service));
            let extents = std::mem::take(&mut self.extents);
            tokio::spawn(async move {
                for pause in REPEATS {
                    sleep(pause).await;
                    cache.count_writes(&service, &extents);
                }
                drop(room);
            });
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

impl Cache {
    fn count_writes(&self, service: &str, extents: &[Extent]) {
        for extent in extents {
            self.generations.count_write(service, extent);
            if let Some(publisher) = &self.publisher {
                publisher.write(service, extent.clone());
            }
        }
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
            key: policy.own(request.key()),
            asked: request.headers().clone(),
            source: policy.source(request.uri()),
            policy,
        })
    }

    async fn store(self, uri: &Uri, response: &mut Response) -> Result<(), Problem> {
        let Self { policy, key, asked, source } = self;
        let is_own_target =
            |url: Url| url[Position::BeforePath..Position::AfterQuery] == *source.target;
        let (status, headers) = (response.status(), response.headers());
        if status != StatusCode::OK
            || !lines(headers, CONTENT_LOCATION)
                .filter_map(|line| resolve(uri, line))
                .any(is_own_target)
        {
            return Ok(());
        }
        let (sent, received, clock) =
            (source.asked, tokio::time::Instant::now(), SystemTime::now());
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
        let source = EntrySource { generation: source.generation.after_own_write(), ..source };
        let entry = Arc::new(Entry::new(source, head.clone(), &body, reuse));
        cache.generations.unless_outdated(&entry.source.generation, || {
            cache.store.insert(key.digest, &asked, &entry);
        });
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
