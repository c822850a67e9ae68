//! A call in its service's protocol, and the checks on its answer.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::ledger::{LASTED, Ledger};
use super::system::{STALE_IF_ERROR, TIMEOUT, TTL};
use crate::support::{Call, Connection};

/// Longer than any fault, and the timeouts that it can set off.
pub const HANG: Duration = Duration::from_secs(29);
/// How many messages or events a stream has.
pub const STREAM_LENGTH: usize = 8;
const MAX_IDLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Read,
    Write,
    Watch,
}

/// Who wants what. The answer must say the same.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub service: &'static str,
    pub verb: Verb,
    pub customer: u8,
    pub user: u8,
    pub request: u64,
    pub wants_canary: bool,
}

impl Question {
    pub fn is_grpc(self) -> bool {
        self.service == "catalog"
    }

    /// Without its caller. Every customer has a user of each number, and its own of all else.
    pub fn call(self, to: SocketAddr) -> Call {
        let post =
            |path: &str, kind| Call::to(to, path).method("POST").header("content-type", kind);
        let call = match (self.service, self.verb) {
            ("catalog", verb) => post(&format!("/shop.Catalog/{verb:?}"), "application/grpc")
                .header("te", "trailers")
                .body(grpc_frame(&json!("product"))),
            ("graph", verb) => {
                let document = if verb == Verb::Write { "mutation { touch }" } else { "{ me }" };
                post("/graphql", "application/json").body(json!({ "query": document }).to_string())
            }
            ("users", _) => Call::to(to, &format!("/users/{}", self.user)),
            (service, Verb::Write) => post(&format!("/{service}"), "text/plain").body("write"),
            (service, _) => Call::to(to, &format!("/{service}")),
        };
        call.header("x-request-id", &self.request.to_string())
            .header("x-canary", if self.wants_canary { "1" } else { "0" })
    }

    /// An error is a failure that looked like one.
    pub async fn ask(
        self,
        pool: &Pool,
        call: Call,
        is_h2: bool,
        ledger: &Ledger,
    ) -> Result<Value, String> {
        let asked = ledger.now();
        let answer = timeout(HANG, pool.send(call, is_h2 || self.is_grpc())).await;
        ledger.demand(answer.is_ok(), || format!("{self:?} hung"));
        let (head, mut body, grpc_status) = answer.map_err(|_| "hung")??;
        if head.status != 200 || self.is_grpc() && grpc_status != "0" {
            return Err(format!("{} {:?} {grpc_status} {body:?}", head.status, head.headers));
        }
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
        let mut items = Vec::new();
        while self.is_grpc() && body.len() >= 5 {
            let length = (body.split_to(5).slice(1..).get_u32() as usize).min(body.len());
            items.push(parse(&body.split_to(length)));
        }
        if !body.is_empty() {
            let mut whole = parse(&body);
            items.push(if self.service == "graph" { whole["data"].take() } else { whole });
        }
        let count = if self.verb == Verb::Watch { STREAM_LENGTH } else { 1 };
        ledger.demand(items.len() == count, || format!("{self:?} looked whole with {items:?}"));
        for (at, item) in items.iter().enumerate() {
            self.check(item, at, asked, ledger);
        }
        Ok(items.pop().unwrap_or_default())
    }

    pub fn check(self, item: &Value, place: usize, asked: Duration, ledger: &Ledger) {
        let demand =
            |holds, what: &str| ledger.demand(holds, || format!("{self:?} got {what}: {item}"));
        demand(item["service"] == self.service, "a cut answer, or another service's");
        demand(item["customer"] == self.customer, "another customer's answer");
        demand(item["place"] == place, "a message out of order");
        demand(self.service != "users" || item["id"] == self.user, "another user's answer");
        if self.service == "deals" {
            demand(item["canary"] == self.wants_canary, "another backend's answer");
        }
        if item["request"] != self.request {
            demand(self.verb == Verb::Read && self.service != "api", "another request's answer");
            ledger.count(&format!("seen: a shared answer of {}", self.service));
        }
        let age = asked.saturating_sub(Duration::from_millis(item["at"].as_u64().unwrap_or(0)));
        // The promise of `until_changed`. A plain `ttl` is within it, if its fetch took under 2 s.
        let promise = TTL + Duration::from_secs(2) + STALE_IF_ERROR;
        if !["customers", "deals"].contains(&self.service) {
            demand(age < TTL + STALE_IF_ERROR + TIMEOUT, "an answer beyond its ttl");
        } else if age > 2 * TTL + STALE_IF_ERROR {
            ledger.count(LASTED);
        }
        for (service, version) in item["versions"].as_object().into_iter().flatten() {
            let version = usize::try_from(version.as_u64().unwrap()).unwrap();
            let staleness = ledger.staleness(&(service.clone(), self.customer), version, asked);
            demand(staleness < promise, &format!("what {service} changed {staleness:?} before"));
        }
    }
}

pub fn grpc_frame(message: &Value) -> Bytes {
    let text = message.to_string();
    [&[0][..], &u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()].concat().into()
}

/// Connections to one sidecar. It never retries.
pub struct Pool {
    pub address: SocketAddr,
    idle: Mutex<Vec<(Instant, Connection)>>,
    multiplexed: Mutex<Option<Connection>>,
}

impl Pool {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, idle: Mutex::default(), multiplexed: Mutex::default() }
    }

    pub fn close(&self) {
        self.idle.lock().clear();
        self.multiplexed.lock().take();
    }

    /// The head, the whole body, and `grpc-status`.
    pub async fn send(
        &self,
        call: Call,
        is_h2: bool,
    ) -> Result<(http::response::Parts, Bytes, String), String> {
        let mut connection = self.connection(is_h2).await?;
        let mut opened = connection.open(call.clone()).await;
        // As any client may, by RFC 9113 section 6.8. If it had been served, a write would arrive twice.
        if opened.as_ref().is_err_and(is_refused_by_goaway) {
            self.multiplexed.lock().take();
            opened = self.connection(is_h2).await?.open(call).await;
        }
        let response: Response<Incoming> = opened.map_err(describe)?;
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_err(describe)?;
        let status = body.trailers().unwrap_or(&head.headers).get("grpc-status");
        let status = status.map_or("", |own| own.to_str().unwrap()).to_owned();
        if !is_h2 {
            self.idle.lock().push((Instant::now(), connection));
        }
        Ok((head, body.to_bytes(), status))
    }

    async fn connection(&self, is_h2: bool) -> Result<Connection, String> {
        let known = if is_h2 {
            self.multiplexed.lock().as_ref().and_then(Connection::share)
        } else {
            // An older one might be closed just as it is used.
            let mut idle = self.idle.lock();
            idle.retain(|(since, own)| since.elapsed() < MAX_IDLE && !own.is_closed());
            idle.pop().map(|own| own.1)
        };
        if let Some(known) = known.filter(|own| !own.is_closed()) {
            return Ok(known);
        }
        let socket = TcpStream::connect(self.address).await.map_err(describe)?;
        if !is_h2 {
            return Ok(Connection::h1_on(socket).await);
        }
        let connection = Connection::h2_on(socket).await.map_err(describe)?;
        *self.multiplexed.lock() = connection.share();
        Ok(connection)
    }
}

fn is_refused_by_goaway(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|own| own.downcast_ref::<h2::Error>());
    cause.is_some_and(|own| own.is_go_away() && own.reason() == Some(h2::Reason::NO_ERROR))
}

pub fn describe(error: impl std::fmt::Debug) -> String {
    format!("{error:?}")
}
