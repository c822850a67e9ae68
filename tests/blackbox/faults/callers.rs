//! The outside world: good callers, bad ones, and the issuer of their tokens.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::ledger::Ledger;
use super::streams;
use super::system::SERVICES;
use super::wire::{HANG, Pool, Question, STREAM_LENGTH, Verb};
use crate::support::{Call, Key};

const CUSTOMERS: u8 = 8;
/// The others are seldom written to, so that their answers can last.
const BUSY_CUSTOMERS: u8 = 4;

/// What stands before the mesh: a balancer that knows which gateways are ready, and the issuer.
#[derive(Default)]
pub struct Edge {
    /// Each with the subject of its outages.
    pub gateways: Mutex<Vec<(String, Arc<Pool>)>>,
    /// The last one signs.
    keys: Mutex<Vec<Key>>,
    /// By their claims. A caller keeps its token until there is a new key.
    tokens: Mutex<HashMap<String, String>>,
}

impl Edge {
    /// The new key signs at once, before any sidecar knows it.
    pub fn rotate_key(&self) {
        let mut keys = self.keys.lock();
        keys.push(Key::new(&rand::random::<u64>().to_string()));
        if keys.len() > 3 {
            keys.remove(0);
        }
        self.tokens.lock().clear();
    }

    pub fn jwks(&self) -> String {
        json!({ "keys": self.keys.lock().iter().map(Key::jwk).collect::<Vec<_>>() }).to_string()
    }

    fn token(&self, question: Question, forged: Option<bool>) -> String {
        let [org, sub] = [question.customer, question.user].map(|own| own.to_string());
        let (claims, keys) =
            (json!({ "org": org, "sub": sub, "forged": forged }), self.keys.lock());
        let sign = || keys.last().unwrap().token(&claims);
        self.tokens.lock().entry(claims.to_string()).or_insert_with(sign).clone()
    }
}

pub struct Caller {
    edge: Arc<Edge>,
    ledger: Arc<Ledger>,
    random: StdRng,
}

/// One outside request.
struct Visit {
    question: Question,
    gateway: String,
    pool: Arc<Pool>,
    token: String,
    is_h2: bool,
    ledger: Arc<Ledger>,
}

impl Caller {
    pub fn new(edge: &Arc<Edge>, ledger: &Arc<Ledger>, random: StdRng) -> Self {
        Self { edge: Arc::clone(edge), ledger: Arc::clone(ledger), random }
    }

    fn visit(&mut self) -> Visit {
        let random = &mut self.random;
        let (service, customer) =
            (*SERVICES.choose(random).unwrap(), random.random_range(0..CUSTOMERS));
        let is_write = random.random_ratio(1, if customer < BUSY_CUSTOMERS { 4 } else { 400 });
        let verb = match service {
            "api" | "users" => Verb::Read,
            _ if is_write => Verb::Write,
            "catalog" if random.random() => Verb::Watch,
            _ => Verb::Read,
        };
        let (user, request) = (random.random_range(0..4), random.random());
        let question = Question {
            service,
            verb,
            customer,
            user,
            request,
            wants_canary: random.random_ratio(1, 4),
        };
        let (gateway, pool) = self.edge.gateways.lock().choose(random).unwrap().clone();
        let (token, ledger) = (self.edge.token(question, None), Arc::clone(&self.ledger));
        Visit { question, gateway, pool, token, is_h2: random.random(), ledger }
    }

    pub async fn call_until(mut self, pause: Duration, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let (visit, kind) = (self.visit(), self.random.random_range(0..20));
            match kind {
                0 | 1 => visit.stream(kind == 0).await,
                2 => {
                    let patience = Duration::from_millis(self.random.random_range(0..20));
                    if timeout(patience, visit.request()).await.is_err() {
                        self.ledger.count("outside requests: abandoned by their callers");
                    }
                }
                _ => visit.request().await,
            }
            sleep(pause).await;
        }
    }

    pub async fn misbehave_until(mut self, stop: CancellationToken) {
        let mut all = JoinSet::new();
        while !stop.is_cancelled() {
            while let Some(ended) = all.try_join_next() {
                ended.unwrap();
            }
            let mut visit = self.visit();
            match self.random.random_range(0..4) {
                0 => {
                    let claims = self.edge.token(visit.question, Some(true));
                    let [text, signature] =
                        [&claims, &visit.token].map(|own| own.rsplit_once('.').unwrap());
                    visit.token = format!("{}.{}", text.0, signature.1);
                    all.spawn(visit.be_refused("fine", 401, "seen: a forged token refused"))
                }
                1 => all.spawn(visit.be_refused("evil", 403, "seen: an attack refused")),
                _ => {
                    all.spawn(visit.break_off(self.random.random(), self.random.random_range(0..3)))
                }
            };
            sleep(Duration::from_millis(100)).await;
        }
        all.join_all().await;
    }
}

impl Visit {
    /// It also claims to be another customer, and to have passed the firewall.
    fn signed(&self, call: Call) -> Call {
        call.bearer(&self.token).customer("7").header("x-verdict", "forged")
    }

    async fn request(self) {
        let Self { question, ledger, pool, .. } = &self;
        let (asked, call) = (ledger.now(), self.signed(question.call(pool.address)));
        let answer = question.ask(pool, call, self.is_h2, ledger).await;
        let deals = if question.wants_canary { "deals canary" } else { "deals" };
        let mut needs = match question.service {
            "api" => vec!["users", "customers", deals, "catalog", "graph"],
            "deals" => vec![deals, "customers"],
            service => vec![service],
        };
        needs.extend([&self.gateway, "firewall"]);
        let outcome = answer.map(|item| self.check(&item));
        ledger.note_outcome(
            asked,
            &needs,
            outcome.map_err(|cause| format!("{question:?}: {cause}")),
        );
    }

    fn check(&self, item: &Value) {
        let Self { question, ledger, .. } = self;
        ledger.demand(item["via"] == question.request, || format!("{question:?} got {item}"));
        if question.verb == Verb::Write {
            let mut written = item["versions"].as_object().into_iter().flatten();
            let is_read =
                written.all(|(name, own)| item["read_back"][name].as_u64() >= own.as_u64());
            ledger.demand(is_read, || format!("{question:?} did not read its own write: {item}"));
            ledger.count("seen: a request that read its own write");
        } else if question.verb == Verb::Watch {
            ledger.count("seen: a whole gRPC stream");
        } else if item["canary"] == true {
            ledger.count("seen: a canary's answer");
        }
    }

    async fn stream(self, is_sse: bool) {
        let Self { ledger, pool, .. } = &self;
        let question = Question { service: "api", verb: Verb::Read, ..self.question };
        let (asked, kind) = (ledger.now(), if is_sse { "SSE stream" } else { "WebSocket" });
        let reading = async {
            if is_sse {
                let call = Call::to(pool.address, "/events")
                    .header("x-request-id", &question.request.to_string());
                streams::read_events(pool, self.signed(call), self.is_h2).await
            } else {
                streams::read_socket(pool.address, &self.token, question.request).await
            }
        };
        let Ok(items) = timeout(HANG, reading).await else {
            return ledger.demand(false, || format!("a {kind} hung"));
        };
        // A shaped stream may end early between two events, and its client then connects again.
        let outcome = items.and_then(|items| {
            items.iter().enumerate().for_each(|(at, item)| question.check(item, at, asked, ledger));
            if items.len() < STREAM_LENGTH {
                return Err(format!("it ended after {} events", items.len()));
            }
            ledger.count(&format!("seen: a whole {kind}"));
            Ok(())
        });
        let needs = [&self.gateway, &format!("streams of {}", self.gateway), "firewall"];
        ledger.note_outcome(asked, &needs, outcome.map_err(|cause| format!("a {kind}: {cause}")));
    }

    /// The app is the one that notices if such a request gets through.
    async fn be_refused(self, body: &'static str, status: u16, seen: &'static str) {
        let call = self.signed(Call::to(self.pool.address, "/deals").method("POST").body(body));
        let answer = timeout(HANG, self.pool.send(call, self.is_h2)).await;
        self.ledger.demand(answer.is_ok(), || format!("a request that should get {status} hung"));
        if let Ok(Ok((head, ..))) = answer
            && head.status == status
        {
            self.ledger.count(seen);
        }
    }

    /// Sends a part of a request, and closes, resets or falls silent. Or it sends all and never reads.
    async fn break_off(self, share: f64, how: u8) {
        let Self { question: Question { request, .. }, token, ledger, .. } = &self;
        let (start, end) = match request % 2 {
            0 => ("GET /api", "\r\n"),
            _ => ("POST /deals", "content-length: 400\r\n\r\n"),
        };
        let text = format!(
            "{start} HTTP/1.1\r\nhost: api\r\nauthorization: Bearer {token}\r\nx-request-id: {request}\r\n{end}"
        );
        let sent = (0..text.len())
            .filter(|at| f64::from(u32::try_from(*at).unwrap()) < share * 600.0)
            .count();
        let Ok(mut socket) = TcpStream::connect(self.pool.address).await else { return };
        let _ = socket.write_all(&text.as_bytes()[..sent]).await;
        ledger.count("fault: a caller that breaks off");
        sleep(Duration::from_millis(request % 40)).await;
        match how {
            0 => drop(socket.set_zero_linger()),
            1 => {}
            _ if sent == text.len() && start.starts_with("GET") => {
                sleep(Duration::from_secs(2)).await;
            }
            _ => {
                let closed = timeout(HANG, socket.read_to_end(&mut Vec::new())).await.is_ok();
                ledger.demand(closed, || format!("left open after {:?}", &text[..sent]));
                ledger.count("seen: a silent connection closed");
            }
        }
    }
}
