//! The six HTTP services. They know nothing of the mesh: they only forward the trace headers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{CACHE_CONTROL, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use serde::Serialize;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::app::{self, ServiceCounts};
use super::client::DemoClient;
use super::load::fetch_from;
use super::{DemoError, cpu, data};
use crate::config::Listen;
use crate::http::server::Handler;
use crate::http::{Body, Request, Response};
use crate::net;
use crate::route::Address;

/// What `users` and `customers` can each serve when their capacity is limited.
pub const LOOKUPS_A_SECOND: u32 = 1000;
const FORWARDED: [&str; 4] = ["traceparent", "tracestate", "x-customer-id", "x-user-id"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SimulatedCapacity {
    /// Lookups queue for a database.
    Limited,
    Free,
    /// Each lookup takes this much real CPU.
    Computed(Duration),
}

impl SimulatedCapacity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Limited => "limited capacity",
            Self::Free => "free lookups",
            Self::Computed(_) => "mixed traffic",
        }
    }
}

/// Where an app sends its calls to each service.
pub type Routes = HashMap<&'static str, SocketAddr>;

pub struct DemoService {
    name: &'static str,
    capacity: SimulatedCapacity,
    counts: Arc<ServiceCounts>,
    /// Its answers stand for data that may change at any time.
    pub is_live: bool,
    /// With none, it calls the others by name.
    routes: Option<Arc<OnceLock<Routes>>>,
    client: DemoClient,
    database_free_at: Cell<Instant>,
    /// Of the customers that have been written to.
    versions: RefCell<HashMap<usize, u64>>,
}

/// Serves one of the services by itself, as in a pod.
pub async fn serve_alone(name: &'static str, listen_on: Listen) -> io::Result<()> {
    let service = DemoService::new(name, SimulatedCapacity::Free, Arc::default(), None);
    app::listen(net::bind(listen_on.0)?, service).await
}

impl Handler for DemoService {
    async fn handle(self: Rc<Self>, request: Request, _now: Instant) -> Response {
        let (status, body) = match self.answer(&request).await {
            Ok(Some(json)) => (StatusCode::OK, json),
            Ok(None) => (StatusCode::NOT_FOUND, r#""no such page""#.to_owned()),
            Err(error) => {
                (StatusCode::BAD_GATEWAY, serde_json::json!(error.to_string()).to_string())
            }
        };
        let mut response = Response::new(Body::Whole(body.into()));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if self.is_live {
            response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        }
        response
    }
}

impl DemoService {
    pub fn new(
        name: &'static str,
        capacity: SimulatedCapacity,
        counts: Arc<ServiceCounts>,
        routes: Option<Arc<OnceLock<Routes>>>,
    ) -> Self {
        let (client, database_free_at) = (DemoClient::default(), Instant::now().into());
        Self {
            name,
            capacity,
            counts,
            is_live: data::MIDDLE.contains(&name),
            routes,
            client,
            database_free_at,
            versions: RefCell::default(),
        }
    }

    async fn answer(self: &Rc<Self>, request: &Request) -> Result<Option<String>, DemoError> {
        let headers = request.headers();
        let named = |name| headers.get(name).and_then(|id| id.to_str().ok()).unwrap_or("1");
        let customer_path = || format!("/customers/{}", named("x-customer-id"));
        let customer = || self.call("customers", customer_path(), headers);
        let is_write = request.method() == Method::PUT;
        if request.uri().path() == "/calls" {
            return Ok(Some(format!(r#"{{"inside_calls":{:?}}}"#, self.counts.inside_calls)));
        }
        if self.name != "api" {
            self.counts.inside_calls.fetch_add(1, Ordering::Relaxed);
        }
        if matches!(self.name, "users" | "customers") {
            self.query_database().await;
        }
        let segments: Vec<_> = request.uri().path().split('/').skip(1).collect();
        Ok(Some(match (self.name, &segments[..]) {
            ("users", ["users", id]) => data::user(id),
            ("users", ["users"]) => {
                let ids = request.uri().query().unwrap_or_default().trim_start_matches("ids=");
                format!(
                    r#"{{"data":{}}}"#,
                    data::list(&ids.split(',').map(data::user).collect::<Vec<_>>())
                )
            }
            ("customers", ["customers", id]) if is_write => self.raise_version(id).to_string(),
            ("customers", ["customers", id]) => {
                let version =
                    id.parse().ok().and_then(|id| self.versions.borrow().get(&id).copied());
                data::customer(id, version.unwrap_or_default())
            }
            ("api", ["customer"]) if is_write => {
                self.send("customers", http::Request::put(customer_path()), headers).await?
            }
            ("api", ["deals"]) if is_write => {
                let version =
                    self.send("customers", http::Request::put(customer_path()), headers).await?;
                let deals = self.call("deals", "/deals".to_owned(), headers).await?;
                format!(r#"{{"version":{version},"deals":{deals}}}"#)
            }
            ("customers", ["visits"]) => "{}".to_owned(),
            ("api", ["dashboard"]) => {
                let user = self.call("users", format!("/users/{}", named("x-user-id")), headers);
                let (user, customer) = tokio::try_join!(user, customer())?;
                let [a, b, c] =
                    data::MIDDLE.map(|service| self.call(service, format!("/{service}"), headers));
                data::dashboard(&user, &customer, &<[_; 3]>::from(tokio::try_join!(a, b, c)?))
            }
            ("api", ["team"]) => self.team(headers).await?,
            (name, [page]) if name == *page && name != "api" => {
                data::section(name, &customer().await?)
            }
            _ => return Ok(None),
        }))
    }

    /// Looks up every member at once, one by one, as a GraphQL resolver would.
    async fn team(self: &Rc<Self>, headers: &HeaderMap) -> Result<String, DemoError> {
        let look_up = |id| {
            let (this, headers) = (Rc::clone(self), headers.clone());
            spawn_local(async move { this.call("users", format!("/users/{id}"), &headers).await })
        };
        let mut members = Vec::new();
        for lookup in data::TEAM.map(look_up).collect::<Vec<_>>() {
            members.push(lookup.await.map_err(io::Error::other)??);
        }
        Ok(data::list(&members))
    }

    fn raise_version(&self, id: &str) -> u64 {
        let Some(id) = id.parse().ok().filter(|id| *id < data::MANY_CUSTOMERS) else { return 0 };
        *self.versions.borrow_mut().entry(id).and_modify(|version| *version += 1).or_insert(1)
    }

    async fn query_database(&self) {
        self.counts.lookups.fetch_add(1, Ordering::Relaxed);
        if let SimulatedCapacity::Computed(cost) = self.capacity {
            cpu::spend(cost);
        }
        if self.capacity == SimulatedCapacity::Limited {
            let done_at = self.database_free_at.get().max(Instant::now())
                + Duration::from_secs(1) / LOOKUPS_A_SECOND;
            self.database_free_at.set(done_at);
            sleep_until(done_at).await;
        }
    }

    async fn call(
        &self,
        service: &'static str,
        path: String,
        served: &HeaderMap,
    ) -> Result<String, DemoError> {
        self.send(service, http::Request::get(path), served).await
    }

    async fn send(
        &self,
        service: &'static str,
        request: http::request::Builder,
        served: &HeaderMap,
    ) -> Result<String, DemoError> {
        let listed = self.routes.as_ref().and_then(|routes| routes.get()?.get(service));
        let address =
            listed.map_or_else(|| Address::Name(service.into(), 80), |own| Address::Ip(*own));
        let mut request = request.header(HOST, service);
        for (name, value) in FORWARDED.iter().filter_map(|name| Some((*name, served.get(*name)?))) {
            request = request.header(name, value);
        }
        fetch_from(&self.client, address, request).await?.into_ok()
    }
}
