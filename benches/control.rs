//! Measures the control plane with 1,000 simulated sidecars and 300 services.
//!
//! It needs the chart installed in `nearside`, and a route to the cluster's pods. Each sidecar is a
//! pod that is never scheduled, with a token, a certificate and a connection of its own.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

const SIDECARS: usize = 1000;
const SERVICES: usize = 300;
/// Besides the first service, which all of them call.
const CALLED: usize = 9;
const ENDPOINTS: usize = 4;
const ROUNDS: usize = 9;
const NAMESPACE: &str = "nearside-bench";

#[derive(Clone)]
struct Api(kube::Client);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Fallible<()> {
    let api = Api(kube::Client::try_default().await?);
    api.apply(
        "/api/v1/namespaces",
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE } }),
    )
    .await?;
    let measured = timeout(Duration::from_mins(15), measure(&api)).await;
    api.send(Method::DELETE, &format!("/api/v1/namespaces/{NAMESPACE}"), &json!({})).await?;
    measured?
}

async fn measure(api: &Api) -> Fallible<()> {
    let pods = "/api/v1/namespaces/nearside/pods?labelSelector=app.kubernetes.io/name=nearside";
    let replica = api.get(pods).await?["items"][0]["status"]["podIP"].take();
    let replica = replica.as_str().ok_or("the control plane is not running")?;
    println!("before: {:.0} MB", megabytes(replica).await?);

    stream::iter(0..SERVICES)
        .map(|at| api.add_service(at))
        .buffer_unordered(8)
        .try_collect::<()>()
        .await?;
    let tokens: Vec<_> =
        stream::iter(0..SIDECARS).map(|at| api.add_pod(at)).buffered(8).try_collect().await?;
    let tls = connector(api).await?;
    let (heard, mut news) = mpsc::channel(SIDECARS);
    let began = Instant::now();
    for (at, token) in tokens.into_iter().enumerate() {
        tokio::spawn(sidecar(at, token, replica.to_owned(), tls.clone(), heard.clone()));
    }
    let mut until_heard_by = async |count: usize, began: Instant| -> Fallible<f64> {
        for _ in 0..count {
            news.recv().await.ok_or("the sidecars have gone")?;
        }
        Ok(began.elapsed().as_secs_f64() * 1000.0)
    };
    println!(
        "all connect at once to one replica: {:.0} ms",
        until_heard_by(SIDECARS, began).await?
    );

    let callers_of_one = (0..SIDECARS).filter(|at| called_by(*at).any(|own| own == 1)).count();
    for (what, service, count) in
        [("endpoints", 1, callers_of_one), ("endpoints", 0, SIDECARS), ("policy", 0, SIDECARS)]
    {
        let mut times = Vec::new();
        for round in 1..=ROUNDS {
            sleep(Duration::from_millis(500)).await;
            let began = Instant::now();
            if what == "policy" {
                api.set_policy(service, round).await?;
            } else {
                api.set_endpoints(service, round).await?;
            }
            times.push(until_heard_by(count, began).await?);
        }
        times.sort_by(f64::total_cmp);
        println!(
            "{what} to the last of {count} sidecars: median {:.0} ms, worst {:.0} ms",
            times[ROUNDS / 2],
            times[ROUNDS - 1]
        );
    }
    println!(
        "with {SIDECARS} sidecars and {SERVICES} services: {:.0} MB",
        megabytes(replica).await?
    );
    Ok(())
}

/// A sidecar also hears of its own service.
fn called_by(sidecar: usize) -> impl Iterator<Item = usize> {
    (0..CALLED).map(move |step| (sidecar + 31 * step) % SERVICES).chain([0])
}

/// Reports each state that it gets, and tries again after a failure as a real one does.
async fn sidecar(
    number: usize,
    token: String,
    replica: String,
    tls: TlsConnector,
    heard: mpsc::Sender<()>,
) {
    #[derive(Deserialize)]
    struct State {
        digest: u64,
        catalog_digest: u64,
    }
    let services: Vec<_> = called_by(number).map(|at| format!("s{at}.{NAMESPACE}")).collect();
    let mut question = json!({ "services": services });
    let mut follow = async || -> Fallible<()> {
        let socket = TcpStream::connect((replica.as_str(), 6474)).await?;
        socket.set_nodelay(true)?;
        let secured = tls.connect("nearside.nearside.svc".try_into()?, socket).await?;
        let (mut sender, driver) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(secured)).await?;
        tokio::spawn(driver);
        let request =
            rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate()?)?;
        ask(&mut sender, &token, "certificate", &request.pem()?.into()).await?;
        loop {
            if let Some(answer) = ask(&mut sender, &token, "state", &question).await? {
                let state: State = serde_json::from_slice(&answer)?;
                (question["seen"], question["catalog_seen"]) =
                    (state.digest.into(), state.catalog_digest.into());
                heard.send(()).await?;
            }
        }
    };
    for _ in 0..60 {
        let _ = follow().await;
        sleep(Duration::from_secs(1)).await;
    }
}

async fn ask(
    sender: &mut SendRequest<Full<Bytes>>,
    token: &str,
    path: &str,
    body: &Value,
) -> Fallible<Option<Bytes>> {
    let request = Request::post(format!("https://nearside/v1/{path}"))
        .header("authorization", format!("Bearer {token}"));
    let response = sender.send_request(request.body(body.to_string().into())?).await?;
    match response.status() {
        StatusCode::OK => Ok(Some(response.into_body().collect().await?.to_bytes())),
        StatusCode::NO_CONTENT => Ok(None),
        status => Err(status.to_string().into()),
    }
}

async fn connector(api: &Api) -> Fallible<TlsConnector> {
    let map = api.get("/api/v1/namespaces/nearside/configmaps/nearside-roots").await?;
    let mut roots = rustls::RootCertStore::empty();
    let pem = map["data"]["ca.crt"].as_str().unwrap_or_default();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    Ok(Arc::new(
        rustls::ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth(),
    )
    .into())
}

async fn megabytes(replica: &str) -> Fallible<f64> {
    let socket = TokioIo::new(TcpStream::connect((replica, 6473)).await?);
    let (mut sender, driver) = http2::handshake(TokioExecutor::new(), socket).await?;
    tokio::spawn(driver);
    let page = sender
        .send_request(Request::get("http://nearside/metrics").body(Full::<Bytes>::default())?)
        .await?;
    let page = page.into_body().collect().await?.to_bytes();
    let bytes = str::from_utf8(&page)?
        .lines()
        .find_map(|line| line.strip_prefix("process_resident_memory_bytes "));
    Ok(bytes.ok_or("no memory metric")?.parse::<f64>()? / 1e6)
}

impl Api {
    async fn add_service(&self, at: usize) -> Fallible<()> {
        let spec = json!({ "ports": [{ "port": 80 }], "selector": { "app": format!("s{at}") } });
        self.put("api/v1", "Service", &format!("s{at}"), json!({ "spec": spec })).await?;
        self.set_policy(at, 0).await?;
        self.set_endpoints(at, 0).await
    }

    async fn set_policy(&self, at: usize, round: usize) -> Fallible<()> {
        let route =
            json!({ "match": "GET /items/{id}", "cache": { "ttl": format!("{}s", round + 1) } });
        self.put(
            "apis/nearside.io/v1",
            "ServicePolicy",
            &format!("s{at}"),
            json!({ "spec": { "routes": [route] } }),
        )
        .await
    }

    /// Nothing is ever sent to them.
    async fn set_endpoints(&self, at: usize, round: usize) -> Fallible<()> {
        let endpoint = |number| json!({ "addresses": [format!("192.0.2.{}", 1 + round + number)] });
        let slice = json!({
            "metadata": { "labels": { "kubernetes.io/service-name": format!("s{at}") } },
            "addressType": "IPv4",
            "ports": [{ "port": 80 }],
            "endpoints": (0..ENDPOINTS).map(endpoint).collect::<Value>(),
        });
        self.put("apis/discovery.k8s.io/v1", "EndpointSlice", &format!("s{at}"), slice).await
    }

    /// Gives its token.
    async fn add_pod(&self, at: usize) -> Fallible<String> {
        let name = format!("p{at}");
        let pod = json!({
            "metadata": { "labels": { "app": format!("s{}", at % SERVICES), "nearside.io/inject": "enabled" } },
            "spec": { "schedulerName": "none", "containers": [{ "name": "app", "image": "none:1" }] },
        });
        self.put("api/v1", "Pod", &name, pod).await?;
        let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": name });
        let request = json!({ "spec": { "audiences": ["nearside"], "boundObjectRef": bound } });
        let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default/token");
        let answer = self.send(Method::POST, &path, &request).await?;
        Ok(answer["status"]["token"].as_str().ok_or("no token")?.to_owned())
    }

    async fn put(&self, group: &str, kind: &str, name: &str, mut object: Value) -> Fallible<()> {
        object["apiVersion"] = group.split_once('/').unwrap_or_default().1.into();
        (object["kind"], object["metadata"]["name"]) = (kind.into(), name.into());
        let plural = format!("{}s", kind.to_lowercase()).replace("policys", "policies");
        self.apply(&format!("/{group}/namespaces/{NAMESPACE}/{plural}"), object).await
    }

    async fn apply(&self, collection: &str, object: Value) -> Fallible<()> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        self.send(Method::PATCH, &format!("{collection}/{name}?fieldManager=bench"), &object)
            .await
            .map(drop)
    }

    async fn get(&self, path: &str) -> Fallible<Value> {
        Ok(self.0.request(Request::get(path).body(Vec::new())?).await?)
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Fallible<Value> {
        let kind = if method == Method::PATCH {
            "application/apply-patch+yaml"
        } else {
            "application/json"
        };
        let request = Request::builder().method(method).uri(path).header("content-type", kind);
        Ok(self.0.request(request.body(body.to_string().into_bytes())?).await?)
    }
}
