//! What the apps do. `api` is the gateway to the rest, and `deals` is built on `customers`.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{HeaderMap, Method, Request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::callers::Edge;
use super::ledger::Ledger;
use super::server::{Health, Reply};
use super::streams;
use super::system::SERVICES;
use super::wire::{Pool, Question, STREAM_LENGTH, Verb, describe, grpc_frame};

/// How many users a page looks up at once.
const TEAM: u8 = 6;

pub struct App {
    pub name: &'static str,
    /// What its outages are known by.
    pub subject: String,
    pub is_canary: bool,
    pub health: Mutex<Health>,
    pub ledger: Arc<Ledger>,
    pub edge: Arc<Edge>,
    pub outbound: Pool,
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

impl Reply {
    pub fn of(status: u16, kind: &str, body: impl Into<Bytes>) -> Self {
        Self { status, headers: vec![("content-type", kind.to_owned())], body: body.into() }
    }
}

impl App {
    pub async fn answer(self: &Arc<Self>, mut request: Request<Incoming>) -> Result<Reply, String> {
        let body = request.body_mut().collect().await.map_err(describe)?.to_bytes();
        let body = String::from_utf8_lossy(&body);
        let headers = request.headers();
        let id = header(headers, "x-request-id");
        match self.name {
            "issuer" => return Ok(Reply::of(200, "application/json", self.edge.jwks())),
            "firewall" if body.contains("evil") => return Ok(Reply::of(403, "text/plain", "no")),
            "firewall" => {
                let headers = vec![("x-verdict", id.to_owned())];
                return Ok(Reply { headers, ..Reply::of(200, "", "fine") });
            }
            "api" => {
                let is_vouched = header(headers, "x-verdict") == id && !body.contains("evil");
                self.ledger.demand(is_vouched, || format!("{headers:?} passed the firewall"));
            }
            _ => self.ledger.count("inside calls: reached an app"),
        }
        let question = self.question_in(&request, &body);
        if question.verb == Verb::Write {
            self.ledger.note_write(self.name, question.request);
        }
        match request.uri().path() {
            "/events" => return Ok(streams::send_events(self.items(question))),
            "/socket" => return Ok(streams::accept_socket(self, request, question)),
            _ => {}
        }
        let items = match request.uri().query().and_then(|own| own.strip_prefix("ids=")) {
            Some(ids) => {
                self.ledger.count("seen: a bulk call");
                let item = |id: &str| self.item(Question { user: id.parse().unwrap(), ..question });
                Ok(ids.split(',').map(item).collect())
            }
            None if self.name == "api" => self.as_gateway(question, headers).await,
            None => self.as_service(question, headers).await,
        };
        Ok(match items {
            Err(cause) => Reply::of(502, "text/plain", format!("{}: {cause}", self.name)),
            Ok(item) if question.is_grpc() => {
                let count = if question.verb == Verb::Watch { STREAM_LENGTH } else { 1 };
                let frames: Vec<_> = placed(&item, count).iter().map(grpc_frame).collect();
                Reply::of(200, "application/grpc", frames.concat())
            }
            Ok(item) if question.service == "graph" => {
                Reply::of(200, "application/json", json!({ "data": item }).to_string())
            }
            Ok(item) => Reply::of(200, "application/json", item.to_string()),
        })
    }

    fn question_in(&self, request: &Request<Incoming>, body: &str) -> Question {
        let (path, headers) = (request.uri().path(), request.headers());
        let (first, last) = (path.split('/').nth(1).unwrap(), path.rsplit('/').next().unwrap());
        let (service, verb) = match (first, last) {
            ("shop.Catalog", "Write") => ("catalog", Verb::Write),
            ("shop.Catalog", "Watch") => ("catalog", Verb::Watch),
            ("shop.Catalog", _) => ("catalog", Verb::Read),
            ("graphql", _) if body.contains("mutation") => ("graph", Verb::Write),
            ("graphql", _) => ("graph", Verb::Read),
            _ => (
                SERVICES.into_iter().find(|own| *own == first).unwrap_or("api"),
                if request.method() == Method::POST { Verb::Write } else { Verb::Read },
            ),
        };
        let mut caller =
            json!({ "org": header(headers, "x-customer-id"), "sub": header(headers, "x-user-id") });
        if self.name == "api" {
            let claims = header(headers, "authorization").split('.').nth(1).unwrap();
            caller = serde_json::from_slice(&BASE64.decode(claims).unwrap()).unwrap();
            self.ledger.demand(caller["forged"].is_null(), || "a forged token passed".into());
        }
        let number = |text: &str| text.parse().unwrap_or(u8::MAX);
        Question {
            service,
            verb,
            customer: number(caller["org"].as_str().unwrap()),
            user: number(if service == "users" { last } else { caller["sub"].as_str().unwrap() }),
            request: header(headers, "x-request-id").parse().unwrap_or_default(),
            wants_canary: header(headers, "x-canary") == "1",
        }
    }

    async fn as_gateway(&self, question: Question, headers: &HeaderMap) -> Result<Value, String> {
        let read = |service, user| {
            self.call(Question { service, user, verb: Verb::Read, ..question }, headers)
        };
        let mut item = match (question.service, question.verb) {
            ("api", _) => {
                try_join_all((0..TEAM).map(|at| read("users", question.user + at))).await?;
                try_join_all(SERVICES[2..].iter().map(|service| read(service, question.user)))
                    .await?;
                let mut page = self.item(question);
                page["padding"] = "x".repeat(if question.user == 0 { 200_000 } else { 10 }).into();
                page
            }
            (service, Verb::Write) => {
                read(service, question.user).await?;
                let mut written = self.call(question, headers).await?;
                written["read_back"] = read(service, question.user).await?["versions"].take();
                written
            }
            _ => self.call(question, headers).await?,
        };
        item["via"] = question.request.into();
        Ok(item)
    }

    async fn as_service(&self, question: Question, headers: &HeaderMap) -> Result<Value, String> {
        let below = match self.name {
            "deals" => {
                Some(self.call(Question { service: "customers", ..question }, headers).await?)
            }
            _ => None,
        };
        let is_write = question.verb == Verb::Write;
        let _answered = is_write.then(|| self.ledger.commit(self.name, question.customer));
        let mut item = self.item(question);
        if let Some(mut customer) = below {
            item["versions"]["customers"] = customer["versions"]["customers"].take();
        }
        Ok(item)
    }

    async fn call(&self, question: Question, served: &HeaderMap) -> Result<Value, String> {
        let mut call = question.call(self.outbound.address).header("host", question.service);
        for name in ["traceparent", "tracestate"] {
            call = call.header(name, header(served, name));
        }
        // `deals` is told the token's customer by the sidecar.
        if question.service != "deals" {
            call = call.customer(&question.customer.to_string()).user(&question.user.to_string());
        }
        self.ledger.count("inside calls: made");
        let is_h2 = question.request.is_multiple_of(2);
        let answer = question.ask(&self.outbound, call, is_h2, &self.ledger).await;
        self.ledger.count(if answer.is_ok() {
            "inside calls: answered"
        } else {
            "inside calls: failed"
        });
        answer
    }

    fn item(&self, question: Question) -> Value {
        let Question { customer, user, request, .. } = question;
        json!({
            "service": self.name, "id": user, "customer": customer, "request": request, "place": 0,
            "canary": self.is_canary, "at": self.ledger.now().as_millis(),
            "versions": { self.name: self.ledger.version(self.name, customer) },
        })
    }

    pub fn items(&self, question: Question) -> Vec<Value> {
        placed(&self.item(question), STREAM_LENGTH)
    }
}

fn placed(item: &Value, count: usize) -> Vec<Value> {
    let mut items = vec![item.clone(); count];
    items.iter_mut().enumerate().for_each(|(place, item)| item["place"] = place.into());
    items
}
