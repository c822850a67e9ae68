//! Six apps that fail at random, and check every answer that they get.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Call, Connection};

/// The cache's `ttl` and `stale_if_error`, and the time that a fetch may take.
const OLDEST: Duration = Duration::from_secs(1 + 1 + 2);
const HANG: Duration = Duration::from_secs(20);
/// How many users `api` looks up at once.
const TEAM: u8 = 12;
const MIDDLE: [&str; 3] = ["deals", "contacts", "activities"];
const FAULTS: [&str; 5] = ["reset", "close", "stall", "truncate", "truncate chunks"];

#[derive(Clone, Copy)]
pub struct Tag {
    pub customer: u8,
    pub user: u8,
    pub request: u64,
}

impl Tag {
    fn headers(self) -> [(&'static str, String); 3] {
        [
            ("x-customer-id", self.customer.to_string()),
            ("x-user-id", self.user.to_string()),
            ("x-request-id", self.request.to_string()),
        ]
    }

    pub fn request_text(self, method: &str) -> String {
        let headers = self.headers().map(|(name, value)| format!("{name}: {value}\r\n")).concat();
        let body = if method == "POST" { "content-length: 5\r\n\r\nwrite" } else { "\r\n" };
        format!("{method} /api HTTP/1.1\r\nhost: api\r\n{headers}{body}")
    }
}

pub struct Ledger {
    began: Instant,
    random: Mutex<StdRng>,
    writes: Mutex<HashSet<(&'static str, u64)>>,
    counts: Mutex<BTreeMap<&'static str, u64>>,
    violations: Mutex<Vec<String>>,
}

impl Ledger {
    pub fn new(seed: u64) -> Self {
        let (writes, counts, violations) = Default::default();
        Self {
            began: Instant::now(),
            random: StdRng::seed_from_u64(seed).into(),
            writes,
            counts,
            violations,
        }
    }

    pub fn count(&self, what: &'static str) {
        *self.counts.lock().entry(what).or_default() += 1;
    }

    pub fn count_of(&self, what: &str) -> u64 {
        self.counts.lock().get(what).copied().unwrap_or_default()
    }

    pub fn violations(&self) -> Vec<String> {
        self.violations.lock().clone()
    }

    pub fn summary(&self) -> String {
        format!("{:?}", self.counts.lock())
    }

    /// A system that refused everything would break no promise either.
    pub fn has_seen_everything(&self) -> bool {
        let all = ["answered", "written", "shared", "bulk"].iter().chain(&FAULTS);
        all.into_iter().all(|what| self.counts.lock().contains_key(what))
    }

    fn demand(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        let mut violations = self.violations.lock();
        if !holds && violations.len() < 20 {
            violations.push(otherwise());
        }
    }
}

/// Keep-alive connections to one sidecar. It never retries.
pub struct Pool(SocketAddr, Mutex<Vec<Connection>>);

impl Pool {
    pub fn new(to: SocketAddr) -> Self {
        Self(to, Mutex::default())
    }

    pub fn close(&self) {
        self.1.lock().clear();
    }

    /// `None` for a failure that looked like one.
    pub async fn ask(
        &self,
        ledger: &Ledger,
        method: &str,
        service: &str,
        tag: Tag,
        state: Option<&str>,
    ) -> Option<()> {
        // Every customer has a user of each number, and `/customers/me` is each one's own.
        let path = match service {
            "users" => format!("/users/{}", tag.user),
            "customers" => "/customers/me".to_owned(),
            _ => format!("/{service}"),
        };
        let mut call = Call::to(self.0, &path).method(method).header("host", service);
        for (name, value) in
            tag.headers().into_iter().chain(state.map(|own| ("tracestate", own.to_owned())))
        {
            call = call.header(name, &value);
        }
        let call = if method == "POST" { call.body("write") } else { call };
        let asked = ledger.began.elapsed();
        let exchange = async {
            let idle = self.1.lock().pop().filter(|own| !own.is_closed());
            let mut connection = match idle {
                Some(idle) => idle,
                None => Connection::h1_on(TcpStream::connect(self.0).await.ok()?).await,
            };
            let answer = connection.send(call).await.ok()?;
            self.1.lock().push(connection);
            Some(answer)
        };
        let answer = timeout(HANG, exchange).await;
        ledger.demand(answer.is_ok(), || format!("{method} {path} hung"));
        let answer = answer.ok()?.filter(|answer| answer.status == 200)?;

        let says = |what: &str| {
            format!("{method} {path} for {:?}: {what}: {}", tag.headers(), answer.text())
        };
        let body = serde_json::from_slice::<Value>(&answer.body).unwrap_or_default();
        ledger.demand(body["service"] == service, || says("cut short, or another service's"));
        ledger.demand(body["customer"] == tag.customer, || says("another customer's"));
        ledger.demand(service != "users" || body["id"] == tag.user, || says("another user's"));
        if body["request"] != tag.request {
            ledger.count("shared");
            ledger.demand(["users", "customers"].contains(&service), || says("another request's"));
        }
        let age =
            asked.saturating_sub(Duration::from_millis(body["at"].as_u64().unwrap_or_default()));
        ledger.count("checked");
        ledger.demand(age < OLDEST, || says(&format!("{age:?} old")));
        Some(())
    }
}

pub struct App {
    pub name: &'static str,
    pub ledger: Arc<Ledger>,
    pub outbound: Pool,
}

impl App {
    /// Ending the task is a crash.
    pub fn listen(self: Arc<Self>, address: SocketAddr) -> JoinHandle<()> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        let listener = socket.listen(1024).unwrap();
        tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(Arc::clone(&self).serve(BufReader::new(socket)));
            }
        })
    }

    async fn serve(self: Arc<Self>, mut socket: BufReader<TcpStream>) -> Option<()> {
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                socket.read_line(&mut head).await.ok().filter(|read| *read > 0)?;
            }
            let head = head.to_lowercase();
            let header = |name: &str| {
                head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
            };
            let number =
                |name| header(name).and_then(|text| text.parse::<u64>().ok()).unwrap_or(u64::MAX);
            let small = |name| number(name).try_into().unwrap_or(u8::MAX);
            let tag = Tag {
                customer: small("x-customer-id"),
                user: small("x-user-id"),
                request: number("x-request-id"),
            };
            let is_write = head.starts_with("post");
            if is_write {
                socket.read_exact(&mut [0; 5]).await.ok()?;
                let is_first = self.ledger.writes.lock().insert((self.name, tag.request));
                self.ledger.demand(is_first, || {
                    format!("{} got the write {} twice", self.name, tag.request)
                });
                self.ledger.count("written");
            }
            let body =
                self.answer(head.split(' ').nth(1)?, is_write, tag, header("tracestate")).await;
            let (status, body) = body.map_or((502, String::new()), |body| (200, body.to_string()));
            let whole =
                format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            let fault = FAULTS.get(self.ledger.random.lock().random_range(0..250_usize)).copied();
            fault.inspect(|fault| self.ledger.count(fault));
            let sent = match fault {
                None => &whole,
                Some("truncate") => &whole[..whole.len() - 2],
                Some("truncate chunks") => {
                    "HTTP/1.1 200 -\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n"
                }
                Some("reset") => socket.get_ref().set_zero_linger().map(|()| "").ok()?,
                Some("stall") => {
                    sleep(Duration::from_millis(1200)).await;
                    &whole
                }
                Some(_) => "",
            };
            socket.write_all(sent.as_bytes()).await.ok().filter(|()| sent.len() == whole.len())?;
        }
    }

    async fn answer(
        &self,
        target: &str,
        is_write: bool,
        tag: Tag,
        state: Option<&str>,
    ) -> Option<Value> {
        let ask = |method, service| self.outbound.ask(&self.ledger, method, service, tag, state);
        match self.name {
            "api" if is_write => ask("POST", "deals").await?,
            "api" => {
                let look_up = |user| {
                    self.outbound.ask(&self.ledger, "GET", "users", Tag { user, ..tag }, state)
                };
                let team = join_all((tag.user..tag.user + TEAM).map(look_up));
                let (team, customer) = tokio::join!(team, ask("GET", "customers"));
                team.into_iter().collect::<Option<()>>().and(customer)?;
                let sections = join_all(MIDDLE.map(|service| ask("GET", service))).await;
                sections.into_iter().collect::<Option<()>>()?;
            }
            "users" | "customers" => {}
            _ => ask("GET", "customers").await?,
        }
        let at = self.ledger.began.elapsed().as_millis();
        let item = |id: &str| json!({ "service": self.name, "id": id.parse::<u8>().ok(), "customer": tag.customer, "request": tag.request, "at": at });
        Some(match target.split_once("?ids=") {
            Some((_, ids)) => {
                self.ledger.count("bulk");
                ids.split(',').map(item).collect()
            }
            None => item(target.rsplit('/').next()?),
        })
    }
}
