//! Clients that never retry.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

type Failure = Box<dyn Error + Send + Sync>;

const CONNECTIONS: usize = 4;
const LONGEST_LOAD: Duration = Duration::from_mins(10);

struct Client {
    url: Uri,
    proxy: Option<Uri>,
    connection: Option<SendRequest<Full<Bytes>>>,
}

impl Client {
    fn new(url: &str) -> Self {
        let proxy = std::env::var("http_proxy").ok().map(|proxy| proxy.parse().unwrap());
        Self { url: url.parse().unwrap(), proxy, connection: None }
    }

    async fn send(&mut self, headers: &[&str], body: &str) -> Result<Value, Failure> {
        let mut connection = if let Some(open) = self.connection.take() {
            open
        } else {
            let server = self.proxy.as_ref().unwrap_or(&self.url);
            let host = server.host().unwrap().trim_matches(['[', ']']);
            let socket = TcpStream::connect((host, server.port_u16().unwrap_or(80))).await?;
            socket.set_nodelay(true)?;
            let (sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(driver);
            sender
        };
        let target = if self.proxy.is_some() {
            self.url.to_string()
        } else {
            self.url.path_and_query().unwrap().to_string()
        };
        let mut request =
            Request::builder().method(if body.is_empty() { "GET" } else { "POST" }).uri(target);
        request = request.header("host", self.url.authority().unwrap().as_str());
        for (name, value) in headers.iter().filter_map(|line| line.split_once(':')) {
            request = request.header(name, value);
        }
        connection.ready().await?;
        let (head, body) =
            connection.send_request(request.body(body.to_owned().into())?).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap());
        self.connection = (header("connection") != Some("close")).then_some(connection);
        let body =
            serde_json::from_slice(&body).unwrap_or_else(|_| json!(String::from_utf8_lossy(&body)));
        let (status, headers) = (head.status.as_u16(), crate::server::as_json(&head.headers));
        Ok(
            json!({ "status": status, "cache": header("cache-status"), "headers": headers, "body": body }),
        )
    }
}

/// A POST if there is a body, and else a GET.
pub async fn send(url: &str, headers: &[&str], body: &str) -> Result<Value, Failure> {
    timeout(Duration::from_secs(20), Client::new(url).send(headers, body)).await?
}

/// How many GETs each version answered, by the first two letters of its pods' names. A failure counts
/// under its status.
pub async fn tally(url: &str, count: usize) -> Value {
    let (mut client, mut counts) = (Client::new(url), BTreeMap::<_, usize>::new());
    for _ in 0..count {
        let answer = client.send(&[], "").await.unwrap();
        let pod = answer["body"]["pod"].as_str().map(|own| own[..2].to_owned());
        let is_hit = answer["cache"].as_str().is_some_and(|own| own.contains("hit"));
        for key in [pod.unwrap_or(answer["status"].to_string())]
            .into_iter()
            .chain(is_hit.then(|| "hits".into()))
        {
            *counts.entry(key).or_default() += 1;
        }
    }
    json!(counts)
}

/// The same for gRPC calls on one connection.
pub async fn rpc(url: &str, count: usize, headers: &[&str]) -> Value {
    let socket =
        TcpStream::connect((url.parse::<Uri>().unwrap().host().unwrap(), 80)).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut sender, driver) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
    tokio::spawn(driver);
    let mut counts = BTreeMap::<_, usize>::new();
    for _ in 0..count {
        let lines = headers
            .iter()
            .filter_map(|line| line.split_once(':'))
            .chain([("content-type", "application/grpc")]);
        let head = lines.fold(Request::post(url), |head, (name, value)| head.header(name, value));
        let answer =
            sender.send_request(head.body(Full::<Bytes>::from(vec![0; 5])).unwrap()).await.unwrap();
        let said = answer.headers().get("x-pod").or(answer.headers().get("grpc-status")).unwrap();
        *counts.entry(said.to_str().unwrap().chars().take(2).collect::<String>()).or_default() += 1;
        answer.into_body().collect().await.unwrap();
    }
    json!(counts)
}

/// Says when standard input has ended, or a long time has passed.
fn until_told() -> impl Fn() -> bool {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    std::thread::spawn(|| {
        std::io::stdin().lines().count();
        IS_OVER.store(true, Ordering::Relaxed);
    });
    let began = Instant::now();
    move || IS_OVER.load(Ordering::Relaxed) || began.elapsed() > LONGEST_LOAD
}

/// Calls every address of a name over and over, each time on a new connection.
pub async fn intrude(name: &str) -> Value {
    let (is_over, mut statuses) = (until_told(), Vec::new());
    println!("started");
    while !is_over() {
        let call = async |address| {
            let answer =
                timeout(Duration::from_millis(500), send(&format!("http://{address}/"), &[], ""))
                    .await;
            answer.ok().and_then(Result::ok).map(|mut own| own["status"].take())
        };
        let addresses = tokio::net::lookup_host(name).await.into_iter().flatten();
        statuses.extend(futures_util::future::join_all(addresses.map(call)).await);
        sleep(Duration::from_millis(50)).await;
    }
    let count = |status: u16| statuses.iter().flatten().filter(|own| **own == status).count();
    json!({ "sent": statuses.len(), "passed": count(200), "forbidden": count(403) })
}

/// Keeps a connection open after one exchange. An idle pool does not notice its end.
pub async fn hold(address: &str, notices_end: bool) {
    let (is_over, mut socket) = (until_told(), TcpStream::connect(address).await.unwrap());
    socket.write_all(b"*1\r\n$4\r\nPING\r\n").await.unwrap();
    assert!(socket.read(&mut [0; 64]).await.unwrap() > 0);
    println!("started");
    while !is_over() {
        sleep(Duration::from_millis(100)).await;
        let is_open = || {
            socket
                .try_read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        if notices_end && !is_open() {
            return;
        }
    }
}

/// GETs and POSTs in turn on keep-alive connections, until standard input ends.
pub async fn load(url: &str) -> Value {
    let (is_over, began) = (until_told(), Instant::now());
    let one = async |_| {
        let (mut client, mut sent, mut failures) = (Client::new(url), 0, Vec::new());
        while !is_over() {
            sent += 1;
            let body = if sent % 2 == 0 { sent.to_string() } else { String::new() };
            match timeout(Duration::from_secs(20), client.send(&[], &body)).await {
                Ok(Ok(answer)) if answer["status"] == 200 && answer["body"]["echo"] == body => {}
                other => failures.push(format!("after {:?}: {other:?}", began.elapsed())),
            }
            sleep(Duration::from_millis(20)).await;
        }
        (sent, failures)
    };
    println!("started");
    let all = futures_util::future::join_all((0..CONNECTIONS).map(one)).await;
    let failures: Vec<_> = all.iter().flat_map(|own| &own.1).take(20).collect();
    json!({ "sent": all.iter().map(|own| own.0).sum::<u64>(), "failures": failures })
}

/// 400 requests at a steady pace, from 150 customers of whom some come often and most seldom.
pub async fn visit(url: &str, first_customer: u32) -> Value {
    let (mut client, mut pace) =
        (Client::new(url), tokio::time::interval(Duration::from_millis(30)));
    for _ in 0..400 {
        let customer = first_customer + rand::random_range(0..150).min(rand::random_range(0..150));
        let headers = ["x-customer-id", "x-user-id"].map(|name| format!("{name}:{customer}"));
        pace.tick().await;
        let answer = client.send(&headers.each_ref().map(String::as_str), "").await.unwrap();
        assert_eq!(answer["status"], 200, "{answer}");
    }
    json!("done")
}

/// What a server says first, and the least time that it took in five tries.
pub async fn greeting(address: &str) -> Value {
    let (mut said, mut least) = (String::new(), Duration::MAX);
    for _ in 0..5 {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let began = Instant::now();
        said.clear();
        let _ = socket.read_to_string(&mut said).await;
        least = least.min(began.elapsed());
    }
    json!({ "said": said, "ms": least.as_millis() })
}

/// Why the certificate is refused, which shows whose it is: the app's own is self-signed.
pub async fn over_tls(address: &str) -> Value {
    let config = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(rustls::RootCertStore::empty());
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
    let socket = TcpStream::connect(address).await.unwrap();
    json!(connector.connect("peer".try_into().unwrap(), socket).await.unwrap_err().to_string())
}

/// The status line of a request that comes long after its connection, as a pool's does.
pub async fn after_silence(address: &str, path: &str) -> Value {
    let mut socket = TcpStream::connect(address).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    socket
        .write_all(
            format!("GET {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").as_bytes(),
        )
        .await
        .unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    json!(answer)
}
