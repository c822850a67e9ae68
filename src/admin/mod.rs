//! The admin and probe ports.

mod advice;
pub mod client;
mod figures;
mod page;
mod purge;
mod status;
mod top;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use http::header::{ACCEPT, ALLOW, CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderName, HeaderValue, Method, StatusCode};
use tokio::time::Instant;

pub use self::advice::{Advice, Confirmed, Descriptors};
pub use self::figures::Figures;
use self::page::Asset;
pub use self::status::{AdminState, Drained, InForce, Purged};
pub use self::top::TopView;
use crate::http::page::{JSON, TEXT, json, ok};
use crate::http::server::Handler;
use crate::http::{Dialect, Outcome, Problem, ProxyError, Request, Response, fields, target};
use crate::kube::{DRAINED_PATH, PROBE_PATH};
use crate::telemetry::METRICS;

/// Every change must carry this header, which a web page cannot send to another origin.
const INTENT: HeaderName = HeaderName::from_static("nearside-admin");
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Health and metrics, for the kubelet and Prometheus.
    Probes,
    Full,
}

pub struct Admin {
    pub access: Access,
    pub status: Arc<AdminState>,
}

#[derive(Clone, Copy)]
enum Page {
    Index,
    Health,
    Ready,
    Metrics,
    Drained,
    Probe,
    Config,
    Figures,
    Observations,
    Advice,
    Asset(&'static Asset),
    Purge,
    Drain,
}

const PAGES: [(Method, &str, Access, Page); 15] = [
    (Method::GET, "/", Access::Probes, Page::Index),
    (Method::GET, "/healthz", Access::Probes, Page::Health),
    (Method::GET, "/readyz", Access::Probes, Page::Ready),
    (Method::GET, "/metrics", Access::Probes, Page::Metrics),
    (Method::GET, DRAINED_PATH, Access::Probes, Page::Drained),
    (Method::GET, PROBE_PATH, Access::Probes, Page::Probe),
    (Method::GET, "/config", Access::Full, Page::Config),
    (Method::GET, "/status", Access::Full, Page::Figures),
    (Method::GET, "/observations", Access::Full, Page::Observations),
    (Method::GET, "/advice", Access::Full, Page::Advice),
    (Method::GET, "/page.css", Access::Full, Page::Asset(&page::STYLE)),
    (Method::GET, "/page.js", Access::Full, Page::Asset(&page::PAGE)),
    (Method::GET, "/draw.js", Access::Full, Page::Asset(&page::DRAW)),
    (Method::POST, "/purge", Access::Full, Page::Purge),
    (Method::POST, "/drain", Access::Full, Page::Drain),
];

impl Handler for Admin {
    async fn handle(self: Rc<Self>, request: Request, _now: Instant) -> Response {
        let outcome = self.route(&request).await;
        let mut response = outcome.unwrap_or_else(|problem| problem.respond(Dialect::Http));
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

impl Admin {
    fn pages(&self) -> impl Iterator<Item = (Method, &'static str, Page)> {
        let allowed = PAGES
            .into_iter()
            .filter(|page| self.access == Access::Full || page.2 == Access::Probes);
        allowed.map(|(method, path, _, page)| (method, path, page))
    }

    async fn route(&self, request: &Request) -> Outcome {
        if self.access == Access::Full && !names_this_host(request) {
            let detail = "reach the admin port by IP address or as `localhost`";
            return Err(Problem::new(ProxyError::Denied, detail));
        }
        let Some((method, _, page)) = self.pages().find(|page| page.1 == request.uri().path())
        else {
            return Err(Problem::refusal(StatusCode::NOT_FOUND, "no such page; `/` lists them"));
        };
        if request.method() != method && !(method.is_safe() && request.method() == Method::HEAD) {
            let problem = Problem::refusal(StatusCode::METHOD_NOT_ALLOWED, format!("use {method}"));
            let mut response = problem.respond(Dialect::Http);
            let allowed = if method.is_safe() { "GET, HEAD" } else { "POST" };
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
            return Ok(response);
        }
        if !method.is_safe() && !request.headers().contains_key(INTENT) {
            let detail = format!("a change needs the header `{INTENT}: 1`");
            return Err(Problem::new(ProxyError::Denied, detail));
        }
        self.show(page, request).await
    }

    async fn show(&self, page: Page, request: &Request) -> Outcome {
        let query = request.uri().query().unwrap_or_default();
        Ok(match page {
            Page::Index
                if self.access == Access::Full
                    && fields::lists(request.headers(), &ACCEPT, "text/html") =>
            {
                page::INDEX.respond()
            }
            Page::Asset(asset) => asset.respond(),
            Page::Figures => json(&self.status.figures()),
            Page::Observations => json(&self.status.view()?),
            Page::Advice => {
                let view = self.status.view()?;
                let is_in_cluster = self.status.config().pod.is_some();
                let advice = Advice::new(vec![view], Confirmed::default());
                ok(TEXT, if is_in_cluster { advice.as_policies() } else { advice.as_config() })
            }
            Page::Index => {
                let lines = self
                    .pages()
                    .filter(|page| !matches!(page.2, Page::Asset(_)))
                    .map(|(method, path, _)| format!("{method} {path}\n"));
                ok(TEXT, lines.collect::<Vec<_>>().concat())
            }
            Page::Health => ok(TEXT, "ok\n"),
            Page::Ready if self.status.is_ready() => ok(TEXT, "ready\n"),
            Page::Ready => {
                let mut response = ok(TEXT, "draining\n");
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
                response
            }
            Page::Metrics => METRICS.page(request.headers()),
            Page::Drained => {
                self.status.release().await;
                ok(TEXT, "ok\n")
            }
            Page::Probe => {
                let unknown = || Problem::refusal(StatusCode::NOT_FOUND, "no such probe");
                let probes = self.status.probes.as_ref().ok_or_else(unknown)?;
                probes.run(query, request.headers()).await.ok_or_else(unknown)??;
                ok(TEXT, "ok\n")
            }
            Page::Config => ok(JSON, format!("{:#}\n", self.status.config().to_json())),
            Page::Purge => {
                json(&self.status.purge(&purge::selection(query, &self.status.config())?).await)
            }
            Page::Drain => json(&self.status.drain().await),
        })
    }
}

/// A web page can point a name of its own at this port, but cannot make it an address.
fn names_this_host(request: &Request) -> bool {
    target::host_and_port(request).is_some_and(|(host, _)| {
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
