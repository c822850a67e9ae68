//! The admin and probe ports.

mod advice;
pub mod client;
mod explain;
mod figures;
pub mod page;
mod period;
mod purge;
mod report;
mod status;
mod tap;
mod top;

use std::rc::Rc;
use std::sync::Arc;

use http::header::{ACCEPT, ALLOW};
use http::{HeaderName, HeaderValue, Method, StatusCode};
use tokio::time::Instant;

pub use self::advice::{Advice, Confirmed, Descriptors};
pub use self::explain::{CallExplainer, CallExplanation, Explanation, ImaginedCall};
pub use self::figures::Figures;
#[cfg(feature = "control")]
pub use self::figures::sample as metric_sample;
use self::page::Asset;
pub use self::report::{FigureSample, Report, TrafficFigures, TrafficRow};
pub use self::status::{AdminState, Drained, InForce, Purged};
pub use self::tap::{HEARTBEAT, TapEvent};
pub use self::top::{TopView, plain};
use crate::http::page::{JSON, TEXT, json, ok, read_json};
use crate::http::server::Handler;
use crate::http::{Dialect, Outcome, Problem, ProxyError, Reason, Request, Response, fields};
use crate::kube::{DRAINED_PATH, PROBE_PATH};
use crate::telemetry::METRICS;

/// Every change must carry this header, which a web page cannot send to another origin.
const INTENT: HeaderName = HeaderName::from_static("nearside-admin");
const MAX_CALL_BYTES: usize = 1 << 20;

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
    PublicFigures,
    Report,
    Tap,
    Policies,
    Explain,
    Observations,
    Advice,
    Asset(&'static Asset),
    Purge,
    Drain,
}

const PAGES: [(Method, &str, Access, Page); 21] = [
    (Method::GET, "/", Access::Probes, Page::Index),
    (Method::GET, "/healthz", Access::Probes, Page::Health),
    (Method::GET, "/readyz", Access::Probes, Page::Ready),
    (Method::GET, "/metrics", Access::Probes, Page::Metrics),
    (Method::GET, DRAINED_PATH, Access::Probes, Page::Drained),
    (Method::GET, PROBE_PATH, Access::Probes, Page::Probe),
    (Method::GET, "/figures", Access::Probes, Page::PublicFigures),
    (Method::GET, "/config", Access::Full, Page::Config),
    (Method::GET, "/status", Access::Full, Page::Figures),
    (Method::GET, "/report", Access::Full, Page::Report),
    (Method::GET, "/tap", Access::Full, Page::Tap),
    (Method::GET, "/policies", Access::Full, Page::Policies),
    (Method::POST, "/explain", Access::Full, Page::Explain),
    (Method::GET, "/observations", Access::Full, Page::Observations),
    (Method::GET, "/advice", Access::Full, Page::Advice),
    (Method::GET, "/page.css", Access::Full, Page::Asset(&page::STYLE)),
    (Method::GET, "/page.js", Access::Full, Page::Asset(&page::PAGE)),
    (Method::GET, "/draw.js", Access::Full, Page::Asset(&page::DRAW)),
    (Method::GET, "/traffic.js", Access::Full, Page::Asset(&page::TRAFFIC)),
    (Method::POST, "/purge", Access::Full, Page::Purge),
    (Method::POST, "/drain", Access::Full, Page::Drain),
];

impl Handler for Admin {
    async fn handle(self: Rc<Self>, mut request: Request, _now: Instant) -> Response {
        page::private(self.route(&mut request).await)
    }
}

impl Admin {
    fn pages(&self) -> impl Iterator<Item = (Method, &'static str, Page)> {
        let allowed = PAGES
            .into_iter()
            .filter(|page| self.access == Access::Full || page.2 == Access::Probes);
        allowed.map(|(method, path, _, page)| (method, path, page))
    }

    async fn route(&self, request: &mut Request) -> Outcome {
        if self.access == Access::Full {
            page::refuse_other_sites(request)?;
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

    async fn show(&self, page: Page, request: &mut Request) -> Outcome {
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
            Page::PublicFigures => json(&self.status.public_figures()),
            Page::Report => {
                let (before, now) = self.status.figures_after();
                let report = Report::of(&[FigureSample { before: before.as_ref(), now: &now }]);
                let meanings = Reason::meanings();
                json(
                    &serde_json::json!({ "sidecar": now.without_counts(), "report": report, "meanings": meanings }),
                )
            }
            Page::Tap => tap::stream(query)?,
            Page::Policies => json(&self.status.explain(None).await?),
            Page::Explain => {
                json(&self.status.explain(Some(&read_json(request, MAX_CALL_BYTES).await?)).await?)
            }
            Page::Observations => {
                let one_in = query.strip_prefix("one_in=").and_then(|own| own.parse().ok());
                json(&self.status.view(one_in.unwrap_or(1))?)
            }
            Page::Advice => self.advice(query == "json")?,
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
            Page::Config => ok(JSON, format!("{:#}\n", self.status.config_in_force())),
            Page::Purge => {
                json(&self.status.purge(&purge::selection(query, &self.status.config())?).await)
            }
            Page::Drain => json(&self.status.drain().await),
        })
    }

    /// As JSON it is for the page, to which having seen nothing yet is no error.
    fn advice(&self, as_json: bool) -> Outcome {
        let advice = match self.status.view(1) {
            Ok(view) => Advice::new(vec![view], Vec::new(), Confirmed::default()),
            Err(problem) if as_json => {
                return Ok(json(&serde_json::json!({ "text": problem.detail() })));
            }
            Err(problem) => return Err(problem),
        };
        let text = if self.status.config().pod.is_some() {
            advice.as_policies()
        } else {
            advice.as_config()
        };
        Ok(if as_json { json(&advice.as_json(&text)) } else { ok(TEXT, text) })
    }
}
