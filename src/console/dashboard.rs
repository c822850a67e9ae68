//! Serves the dashboard's page, and asks the sidecars for as long as that is open.

use std::cell::RefCell;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::json;
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::graph::{CallGraph, GraphLayout};
use super::watch::FleetLook;
use super::{ConsoleError, FleetWatch};
use crate::admin::{Confirmed, page};
use crate::http::page::json;
use crate::http::server::{self, Handler};
use crate::http::{Outcome, Problem, Reason, Request, Response};
use crate::net::{self, Connections, Stream};

const PAUSE: Duration = Duration::from_secs(1);

struct DashboardState {
    /// One round at a time, of figures or of advice, which bounds the connections.
    watch: Mutex<FleetWatch>,
    last: RefCell<FleetLook>,
    layout: RefCell<GraphLayout>,
    wanted: Notify,
    title: String,
}

struct DashboardPort(Rc<DashboardState>);

pub async fn serve(
    socket: TcpListener,
    watch: FleetWatch,
    title: String,
) -> Result<(), ConsoleError> {
    let last = watch.last().into();
    let state = Rc::new(DashboardState {
        watch: watch.into(),
        last,
        layout: RefCell::default(),
        wanted: Notify::new(),
        title,
    });
    let _looking = net::spawn_owned(Rc::clone(&state).look_while_wanted());
    let connections = Arc::new(Connections::default());
    let serving = net::accept_until_closing(socket, &connections.enter(None), |accepted| {
        if let Ok(net::Accepted { socket, peer, .. }) = accepted {
            let (guard, port) = (connections.enter(Some(peer)), DashboardPort(Rc::clone(&state)));
            spawn_local(async move {
                guard.run(server::serve(Stream::tcp(socket), port, &guard)).await;
            });
        }
    })
    .await;
    Ok(serving?)
}

impl Handler for DashboardPort {
    async fn handle(self: Rc<Self>, request: Request, _now: Instant) -> Response {
        page::private(self.0.answer(&request).await)
    }
}

impl DashboardState {
    async fn look_while_wanted(self: Rc<Self>) {
        loop {
            self.wanted.notified().await;
            let (began, mut watch) = (Instant::now(), self.watch.lock().await);
            watch.look_again().await;
            self.last.replace(watch.last());
            drop(watch);
            // A large mesh is asked half of the time at most.
            sleep(PAUSE.max(began.elapsed())).await;
        }
    }

    async fn answer(&self, request: &Request) -> Outcome {
        page::refuse_other_sites(request)?;
        if request.method() != Method::GET {
            return Err(Problem::refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "the dashboard changes nothing",
            ));
        }
        let parameter = |name: &str| {
            let mut all =
                form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
            all.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let asset = match request.uri().path() {
            "/" => &page::DASHBOARD,
            "/dashboard.js" => &page::DASHBOARD_SCRIPT,
            "/graph.js" => &page::GRAPH,
            "/traffic.js" => &page::TRAFFIC,
            "/draw.js" => &page::DRAW,
            "/page.css" => &page::STYLE,
            "/mesh" => {
                return Ok(self.mesh(
                    &parameter("filter").unwrap_or_default(),
                    parameter("from").zip(parameter("service")).as_ref(),
                ));
            }
            "/advice" => return Ok(self.advice(&parameter("service").unwrap_or_default()).await),
            _ => return Err(Problem::refusal(StatusCode::NOT_FOUND, "no such page")),
        };
        Ok(asset.respond())
    }

    /// With the routes of one edge, if that is given.
    fn mesh(&self, filter: &str, edge: Option<&(String, String)>) -> Response {
        self.wanted.notify_one();
        let look = self.last.borrow();
        let routes = look.report.routes.iter().filter(|own| {
            !own.is_inbound
                && edge
                    .is_some_and(|(from, service)| (from, service) == (&own.sidecar, &own.service))
        });
        let backends = look.report.backends.iter().filter(|own| own.service.contains(filter));
        json(&json!({
            "title": self.title,
            "sidecars": look.sidecars.len(),
            "gaps": look.gaps,
            "age": look.at.elapsed().as_secs_f64(),
            "failure": look.failure,
            "calls": look.report.outbound,
            "graph": CallGraph::new(&look.report, filter, &mut self.layout.borrow_mut()),
            "routes": routes.collect::<Vec<_>>(),
            "backends": backends.collect::<Vec<_>>(),
            "meanings": Reason::meanings(),
        }))
    }

    async fn advice(&self, service: &str) -> Response {
        let watch = self.watch.lock().await;
        json(&match watch.fleet.advice(Confirmed::default()).await {
            Ok((advice, _)) => {
                let advice = advice.about(service);
                advice.as_json(&if watch.fleet.namespace().is_some() {
                    advice.as_policies()
                } else {
                    advice.as_config()
                })
            }
            Err(error) => json!({ "text": error.to_string() }),
        })
    }
}
