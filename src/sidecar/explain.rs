//! Says what the pipelines would do with a call, without sending it.
//!
//! A stage that changes only the request is run as it is. One that spends, stores or sends has an
//! `explain` beside its `layer`, which asks the same code for its decision and acts on nothing.
//!
//! These stages decide nothing that can be told beforehand: `telemetry::request`, `telemetry::unsaved`,
//! `telemetry::sent`, `survey`, `cors`, `shed::memory`, `deny::size`, `events`, `context::open`,
//! `context::collect`, `context::writes`, `context::attach`, `context::vary`, `cache::changes::stamp`,
//! `cache::invalidation`, `reads::answer`, `http::loops`, `upstream::affinity`, `upstream::tunnel`.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use http::header::{CONTENT_LENGTH, HOST};
use http::{Method, Version};
use tokio::time::Instant;
use tower::service_fn;

use super::routing::{InboundRouter, OutboundRouter, Router};
use crate::admin::{CallExplainer, CallExplanation, ImaginedCall};
use crate::config::{Mode, Protocol};
use crate::http::{
    Body, Dialect, Downstream, Problem, ProxyError, Request, RequestClass, Response, Stage,
    StageVerdict,
};
use crate::route::Identity;
use crate::{
    allow, authorize, backends, batch, cache, caller, context, deny, limit, reads, shed, upstream,
};

/// From a range that is kept for examples, so that no rule is likely to name it.
const STRANGER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub struct PipelineExplainer {
    pub inbound: Vec<Arc<InboundRouter>>,
    pub outbound: OutboundRouter,
}

thread_local! {
    static CAUGHT: RefCell<Option<Request>> = const { RefCell::new(None) };
}

/// A request on its way down the list. It is gone once a stage has answered it.
struct DryRun {
    request: Option<Request>,
    found: CallExplanation,
}

impl CallExplainer for PipelineExplainer {
    fn prepare<'a>(&'a self, call: &'a ImaginedCall) -> LocalBoxFuture<'a, ()> {
        let request = request_of(call).ok();
        let preparation = request.and_then(|request| self.outbound.preparation(&request, None));
        Box::pin(async {
            futures_util::future::OptionFuture::from(preparation).await;
        })
    }

    fn explain<'a>(
        &'a self,
        call: &'a ImaginedCall,
    ) -> LocalBoxFuture<'a, Result<CallExplanation, Problem>> {
        Box::pin(async move {
            let request = request_of(call)?;
            if call.url.starts_with('/') {
                self.inbound(request, call.port).await
            } else {
                Ok(self.outbound(request).await)
            }
        })
    }
}

impl PipelineExplainer {
    async fn inbound(
        &self,
        mut request: Request,
        port: Option<u16>,
    ) -> Result<CallExplanation, Problem> {
        let found =
            self.inbound.iter().find_map(|router| Some((router, router.imagined_dst(port)?)));
        let (router, original_dst) =
            found.ok_or_else(|| mistake("give `--port`: an HTTP port of the app"))?;
        let strict = router.acceptor(Protocol::Http).filter(|own| own.is_strict());
        let admitted = match strict.filter(|_| request.peer().identity.is_none()) {
            Some(strict) => Err(super::handshake::plain_refused(strict)),
            None => router.route(&mut request, original_dst.as_ref()),
        };
        let mut run = DryRun::new(request, admitted);
        run.through("peer", caller::peer::layer(catcher()), |own| {
            Some(format!("from {}", own.client().address))
        })
        .await;
        run.ask("allow", allow::explain);
        run.ask("deny", deny::explain);
        run.through("caller", caller::layer(catcher()), caller_of).await;
        run.through("classify", crate::http::classify::layer(catcher()), class_of).await;
        run.ask("limit", limit::explain);
        run.ask("authorize", authorize::explain);
        run.ask("shed", shed::explain);
        run.ask("timeout", upstream::timeout::explain);
        Ok(run.end("app"))
    }

    async fn outbound(&self, mut request: Request) -> CallExplanation {
        let routed = self.outbound.route(&mut request, None);
        let mut run = DryRun::new(request, routed);
        run.through("caller", caller::layer(catcher()), |_| None).await;
        run.through("caller", context::join::layer(catcher()), caller_of).await;
        run.through("classify", crate::http::classify::layer(catcher()), |_| None).await;
        run.ask("backend", backends::explain);
        run.through("backend", backends::layer(catcher()), |_| None).await;
        run.through("classify", reads::request::layer(catcher()), class_of).await;
        run.found.key =
            run.request.iter().flat_map(|own| own.route().sharing.describe(own)).collect();
        run.ask("facts", context::facts::explain);
        run.ask("cache", cache::lookup::explain);
        run.ask("batch", batch::explain);
        run.ask("timeout", upstream::timeout::explain);
        run.ask("retry", upstream::retry::explain);
        run.ask("send", upstream::send::explain);
        let reason = run.request.as_ref().map(|own| StageVerdict::misses(&own.reason()));
        let by_stage = run.found.stages.iter().rev().find(|(_, verdict)| verdict.reason.is_some());
        let observed =
            run.found.stages.iter().find(|(_, own)| own.reason.as_deref() == Some("observed"));
        let why = observed.or(by_stage).map(|(_, verdict)| verdict.reason.clone());
        run.found.not_saved = reason.and_then(|usual| why.unwrap_or(usual.reason));
        run.end("upstream")
    }
}

impl DryRun {
    fn new(request: Request, routed: Result<(), Problem>) -> Self {
        let route = request.route();
        let found = CallExplanation {
            service: route.service.to_string(),
            route: route.label.clone(),
            ..CallExplanation::default()
        };
        let is_bypassed = [route.mode, route.sidecar_mode].contains(&Mode::Bypass);
        let mut run = Self { request: Some(request), found };
        run.note(
            "mode",
            is_bypassed.then(|| StageVerdict::passes("`bypass`, which turns its policies off")),
        );
        run.note("port", routed.err().as_ref().map(StageVerdict::refuses));
        run
    }

    async fn through(
        &mut self,
        name: &str,
        stage: impl Stage,
        describe: fn(&Request) -> Option<String>,
    ) {
        let Some(request) = self.request.take() else { return };
        let outcome = stage.send(request).await;
        self.request = CAUGHT.take();
        let passed = || self.request.as_ref().and_then(describe).map(StageVerdict::passes);
        let verdict = outcome
            .as_ref()
            .map_or_else(|problem| Some(StageVerdict::refuses(problem)), |_| passed());
        self.note(name, verdict);
    }

    fn ask(&mut self, name: &str, explain: fn(&Request) -> Option<StageVerdict>) {
        self.note(name, self.request.as_ref().and_then(explain));
    }

    fn note(&mut self, name: &str, verdict: Option<StageVerdict>) {
        let Some(verdict) = verdict else { return };
        if let Some(answer) = &verdict.answer {
            (self.request, self.found.answer) = (None, answer.clone());
        }
        self.found.stages.push((name.to_owned(), verdict));
    }

    fn end(mut self, last: &str) -> CallExplanation {
        if self.request.is_some() {
            last.clone_into(&mut self.found.answer);
        }
        self.found
    }
}

/// Stands where the next stage would, and keeps the request.
fn catcher() -> impl Stage {
    service_fn(|request| {
        CAUGHT.set(Some(request));
        std::future::ready(Ok(Response::default()))
    })
}

fn request_of(call: &ImaginedCall) -> Result<Request, Problem> {
    let method: Method = call.method.parse().map_err(|_| mistake("that is not a method"))?;
    let mut head = http::Request::builder().method(method).uri(&call.url);
    for (name, value) in &call.headers {
        head = head.header(name, value);
    }
    let body =
        if call.body.is_empty() { Body::Empty } else { Body::Whole(call.body.clone().into()) };
    let mut message = head.body(body).map_err(|_| mistake("the URL or a header is malformed"))?;
    if Dialect::of(message.headers()) == Dialect::Grpc {
        *message.version_mut() = Version::HTTP_2;
    } else {
        // What any client adds by itself.
        let host = message.uri().authority().map_or("localhost", |own| own.as_str()).parse().ok();
        let length = (!call.body.is_empty()).then(|| call.body.len().into());
        for (name, value) in [(HOST, host), (CONTENT_LENGTH, length)] {
            if let Some(value) = value {
                message.headers_mut().entry(name).or_insert(value);
            }
        }
    }
    let peer = match call.from.as_deref() {
        _ if !call.url.starts_with('/') => Downstream::new(Ipv4Addr::LOCALHOST.into(), None),
        None => Downstream::new(STRANGER.into(), None),
        Some(identity) if Identity::new(identity).is_some() => {
            Downstream::new(STRANGER.into(), Some(identity.to_owned()))
        }
        Some(address) => {
            let address: IpAddr =
                address.parse().map_err(|_| mistake("`--from` is a SPIFFE ID or an address"))?;
            Downstream::new(address, None)
        }
    };
    let mut request = Request::new(message);
    request.arrive(Rc::new(peer), Instant::now());
    request.hints_mut().is_imagined = true;
    Ok(request)
}

fn mistake(detail: &str) -> Problem {
    Problem::new(ProxyError::BadRequest, detail)
}

/// Without the names, which a scope may have taken from somebody's real request.
#[expect(clippy::unnecessary_wraps, reason = "every description has this type")]
fn caller_of(request: &Request) -> Option<String> {
    let caller = request.caller();
    let parts =
        [("a customer", &caller.customer), ("a user", &caller.user), ("a plan", &caller.plan)];
    let named: Vec<_> =
        parts.into_iter().filter(|(_, own)| own.is_some()).map(|(part, _)| part).collect();
    Some(format!(
        "it names {}",
        if named.is_empty() { "nobody".to_owned() } else { named.join(" and ") }
    ))
}

#[expect(clippy::unnecessary_wraps, reason = "every description has this type")]
fn class_of(request: &Request) -> Option<String> {
    let class = match request.class() {
        RequestClass::Read => "a read",
        RequestClass::Write => "a write",
        RequestClass::Stream => "a stream",
    };
    Some(class.to_owned())
}
