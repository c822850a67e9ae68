//! An unsafe request outdates what it changes (RFC 9111 section 4.4).

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use url::{Position, Url};

use super::entry::{Entry, Place};
use super::rules::Exchange;
use super::{Cache, Policy};
use crate::config::Extent;
use crate::http::{Body, Key, Outcome, Problem, Request, Response, ResponseClass, target};

const COLLECT_FOR: Duration = Duration::from_millis(50);
/// Of one header of a response, so many lines are read.
const MAX_REFERENCES: usize = 8;

pub struct Write<'a> {
    pub service: &'a Arc<str>,
    /// What the route's `invalidates` names.
    pub also: Vec<Extent>,
    /// Set when the write's own route has a cache.
    pub cached_as: Option<(&'a Arc<Policy>, Key)>,
}

/// A write that got no answer may yet be committed, so it counts again after each of these.
const ECHOES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(25)];
static ROOM_FOR_ECHOES: Semaphore = Semaphore::const_new(4096);

/// Counts when it is dropped, since after a hang-up the write may well have happened.
struct Pending {
    cache: Arc<Cache>,
    service: Arc<str>,
    extents: Vec<Extent>,
    is_answered: bool,
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.cache.count_writes(&self.service, &self.extents);
        if !self.is_answered
            && let Ok(room) = ROOM_FOR_ECHOES.try_acquire()
        {
            let (cache, service) = (Arc::clone(&self.cache), Arc::clone(&self.service));
            let extents = std::mem::take(&mut self.extents);
            tokio::spawn(async move {
                for pause in ECHOES {
                    sleep(pause).await;
                    cache.count_writes(&service, &extents);
                }
                drop(room);
            });
        }
    }
}

impl Cache {
    fn count_writes(&self, service: &str, extents: &[Extent]) {
        for extent in extents {
            self.changes.count_write(service, extent);
            if let Some(announcer) = &self.announcer {
                announcer.write(service, extent.clone());
            }
        }
    }

    pub async fn write<F: Future<Output = Outcome>>(
        self: &Arc<Self>,
        Write { service, also, cached_as }: Write<'_>,
        request: Request,
        send: impl FnOnce(Request) -> F,
    ) -> Outcome {
        let (uri, began) = (request.uri().clone(), Instant::now());
        let may_be_kept = |(policy, _): &(&Arc<Policy>, Key)| {
            request.method() == Method::POST && policy.config.ttl.is_none()
        };
        let candidate = cached_as.filter(may_be_kept).map(|(policy, key)| {
            (policy, policy.own(key), request.headers().clone(), self.place(policy, &uri))
        });
        let pending = |extents| Pending {
            cache: Arc::clone(self),
            service: Arc::clone(service),
            extents,
            is_answered: false,
        };
        let mut at_head = pending(also);
        at_head.add(uri.path());
        if target::has_dot_segment(uri.path()) {
            resolve(&uri, b"").inspect(|own| at_head.add(own.path()));
        }

        let mut response = send(request).await?;
        // A gateway cannot know whether the write happened behind it.
        at_head.is_answered = ResponseClass::of_response(&response) != ResponseClass::Unknown;
        if ResponseClass::of_status(response.status()) == ResponseClass::Success {
            for name in [LOCATION, CONTENT_LOCATION] {
                references(&uri, response.headers(), name).for_each(|url| at_head.add(url.path()));
            }
        } else if at_head.is_answered {
            at_head.extents.clear();
        }
        let extents = at_head.extents.clone();
        drop(at_head);

        // RFC 9110 section 9.3.3: an answer that says it is this very resource may serve a later GET.
        if let Some((policy, key, asked, place)) = candidate
            && response.status() == StatusCode::OK
            && references(&uri, response.headers(), CONTENT_LOCATION)
                .any(|url| url[Position::BeforePath..Position::AfterQuery] == *place.target)
        {
            self.keep(policy, (key, &asked, began), place, &mut response).await?;
        }
        // A server that sends its head first, as gRPC's do, commits some time before its body ends.
        if ResponseClass::is_pending(&response) {
            let mut at_end = pending(extents);
            ResponseClass::on_end(&mut response, move |class| {
                at_end.is_answered = class != ResponseClass::Unknown;
                drop(at_end);
            });
        }
        Ok(response)
    }

    async fn keep(
        &self,
        policy: &Policy,
        (key, request, sent): (Key, &HeaderMap, Instant),
        place: Place,
        response: &mut Response,
    ) -> Result<(), Problem> {
        let (status, received, clock) = (response.status(), Instant::now(), SystemTime::now());
        let exchange =
            Exchange { key, request, status, response: response.headers(), sent, received, clock };
        let explicit = crate::config::RouteCache { heuristic: false, ..policy.config.clone() };
        let Some(reuse) = exchange.reuse(&explicit).filter(|reuse| reuse.is_for_waiters) else {
            return Ok(());
        };
        let Some(body) =
            response.body_mut().read_ahead(self.max_entry, received + COLLECT_FOR).await?
        else {
            return Ok(());
        };
        let (head, _) = std::mem::take(response).into_parts();
        let place = Place { stamp: place.stamp.after_own_write(), ..place };
        let entry = Arc::new(Entry::new(place, head.clone(), &body, reuse));
        self.changes
            .unless_outdated(&entry.place.stamp, || self.store.insert(key.digest, request, &entry));
        *response = Response::from_parts(head, Body::Whole(body.into()));
        Ok(())
    }
}

impl Pending {
    fn add(&mut self, path: &str) {
        let path = Extent::Path(path.to_owned());
        if !self.extents.contains(&path) {
            self.extents.push(path);
        }
    }
}

/// The URLs that a response's header refers to. Their hosts are not checked: whatever they are,
/// only this service's entries are concerned.
fn references(request: &Uri, response: &HeaderMap, name: HeaderName) -> impl Iterator<Item = Url> {
    let lines = response.get_all(name).into_iter().filter(|line| !line.is_empty());
    lines.take(MAX_REFERENCES).filter_map(|line| resolve(request, line.as_bytes()))
}

/// Resolves a reference against the request's target, as a client that follows it does.
fn resolve(request: &Uri, reference: &[u8]) -> Option<Url> {
    let base = Url::parse(&format!("http://service{}", request.path_and_query()?)).ok()?;
    base.join(str::from_utf8(reference).ok()?).ok()
}
