//! The whole cache on a paused clock, in front of a scripted origin.

mod coalescing;
mod exactness;
mod model;
mod staleness;

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method};
use http_body_util::{BodyExt, Collected};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};
use tower::service_fn;

use super::{Cache, CachePolicy, CachedRoute, invalidation, lookup};
use crate::config::{self, CacheStore, Share};
use crate::http::fields::from_lines;
use crate::http::{
    Body, Destination, Outcome, Request, Response, Route, Sharing, Stage, StoredResponse, classify,
};
use crate::telemetry::CallMeter;

const SECOND: Duration = Duration::from_secs(1);

/// Runs with a clock that moves only when everything waits for it.
fn run(test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder
        .enable_time()
        .start_paused(true)
        .build_local(tokio::runtime::LocalOptions::default());
    runtime.unwrap().block_on(test);
}

type Script = dyn Fn(usize, Request) -> Pin<Box<dyn Future<Output = Outcome>>>;

struct Upstream {
    script: Box<Script>,
    seen: RefCell<Vec<HeaderMap>>,
}

thread_local!(static UPSTREAMS: RefCell<Vec<Rc<Upstream>>> = RefCell::default());

/// A stage holds no state, so the stage below the cache finds its script by number.
fn upstream(number: usize) -> impl Stage {
    service_fn(move |request: Request| {
        let own = UPSTREAMS.with_borrow(|all| Rc::clone(&all[number]));
        own.seen.borrow_mut().push(request.headers().clone());
        let calls = own.seen.borrow().len();
        (own.script)(calls, request)
    })
}

#[derive(Clone)]
struct Rig {
    cache: Arc<Cache>,
    route: Arc<Route>,
    upstream: Rc<Upstream>,
    number: usize,
}

#[derive(Debug, PartialEq, Eq)]
struct Got {
    status: u16,
    body: String,
    cache_status: String,
    waited: Duration,
}

impl Rig {
    /// `script` gets each call's number, from 1.
    fn new<F: Future<Output = Outcome> + 'static>(
        config: &str,
        script: impl Fn(usize, Request) -> F + 'static,
    ) -> Self {
        let cache = Arc::new(Cache::new(&CacheStore::default(), false, None));
        Self::of_service("users", cache, config, script)
    }

    fn of_service<F: Future<Output = Outcome> + 'static>(
        service: &str,
        cache: Arc<Cache>,
        config: &str,
        script: impl Fn(usize, Request) -> F + 'static,
    ) -> Self {
        let (config, service) = (&serde_json::from_str(config).unwrap(), &Arc::from(service));
        let (route, settle) = (&config::Route::default(), Duration::ZERO);
        let cached = CachedRoute { service, route, config, timeout: None, settle, provider: None };
        let policy = CachePolicy::new(&cache, cached, &CallMeter::of("", "", ""), None);
        let key_headers = crate::config::List(vec!["authorization".parse().unwrap()]);
        let sharing = Sharing::new(
            Share::Everyone,
            &crate::config::Route { key_headers, ..Default::default() },
        );
        let mut route = Route { service: Arc::clone(service), sharing, ..Route::default() };
        route.attach(Some(Arc::new(policy)));
        route.attach(Some(Arc::new(invalidation::InvalidationPolicy {
            service: Arc::new(invalidation::ServiceWrites {
                cache: Arc::clone(&cache),
                name: Arc::clone(service),
                provider: Arc::clone(service),
                settle,
                is_lasting: false,
                is_provided: false,
                sweeps_until: None.into(),
            }),
            also: Vec::new(),
            affects: config::WritesAffect::Service,
        })));
        let upstream = Rc::new(Upstream {
            script: Box::new(move |number, request| Box::pin(script(number, request))),
            seen: RefCell::default(),
        });
        let number = UPSTREAMS.with_borrow_mut(|all| {
            all.push(Rc::clone(&upstream));
            all.len() - 1
        });
        Self { cache, route: Arc::new(route), upstream, number }
    }

    async fn send(&self, mut request: Request) -> Outcome {
        request.set_route(&self.route, Destination::Endpoints);
        classify::layer(invalidation::layer(lookup::layer(upstream(self.number))))
            .send(request)
            .await
    }

    /// Each call takes a tenth of a second, and gets the next status, the headers and its number.
    fn answering(config: &str, statuses: &'static [u16], lines: &'static [&'static str]) -> Self {
        Self::new(config, move |number, _| async move {
            sleep(SECOND / 10).await;
            Ok(response(statuses[number.min(statuses.len()) - 1], lines, &number.to_string()))
        })
    }

    fn calls(&self) -> usize {
        self.upstream.seen.borrow().len()
    }

    async fn get(&self) -> Got {
        self.read("/a", &[]).await
    }

    fn spawn_get(&self) -> JoinHandle<Got> {
        let rig = self.clone();
        spawn_local(async move { rig.get().await })
    }

    async fn read(&self, path: &str, lines: &[&str]) -> Got {
        let began = Instant::now();
        let outcome = self.send(request(Method::GET, path, lines)).await;
        let waited = began.elapsed();
        let mut response =
            outcome.unwrap_or_else(|problem| problem.respond(crate::http::Dialect::Http));
        StoredResponse::unpack(&mut response);
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_or("broken".into(), Collected::to_bytes);
        let cache_status =
            head.headers.get("cache-status").map_or("", |value| value.to_str().unwrap());
        Got {
            status: head.status.as_u16(),
            body: String::from_utf8(body.to_vec()).unwrap(),
            cache_status: cache_status.trim_start_matches("nearside; ").to_owned(),
            waited,
        }
    }

    async fn write(&self, path: &str) -> Outcome {
        self.send(request(Method::PUT, path, &[])).await
    }
}

fn request(method: Method, path: &str, lines: &[&str]) -> Request {
    let mut request =
        Request::new(http::Request::builder().method(method).uri(path).body(Body::Empty).unwrap());
    *request.headers_mut() = from_lines(lines);
    request
}

fn response(status: u16, lines: &[&str], body: &str) -> Response {
    let mut response = Response::new(Body::Whole(body.to_owned().into()));
    *response.status_mut() = status.try_into().unwrap();
    *response.headers_mut() = from_lines(lines);
    response
}

/// A body of unknown length that takes `delay`, and then ends or breaks.
fn slow_body(text: &str, delay: Duration, breaks: bool) -> Body {
    struct DelayedEnd(Pin<Box<tokio::time::Sleep>>, bool);

    impl http_body::Body for DelayedEnd {
        type Data = bytes::Bytes;
        type Error = crate::http::BodyError;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Option<Result<http_body::Frame<Self::Data>, Self::Error>>> {
            self.0.as_mut().poll(cx).map(|()| self.1.then(|| Err("reset".into())))
        }
    }

    let start = http_body::Frame::data(text.to_owned().into());
    Body::resumed([start].into(), Body::wrap(DelayedEnd(Box::pin(sleep(delay)), breaks)))
}
