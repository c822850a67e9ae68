//! HTTP and gRPC health on 8080, the same over TLS on 8443, a greeting on 3306 and an echo on 7000.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

static IS_DEAD: AtomicBool = AtomicBool::new(false);

/// Dies the instant that it gets SIGTERM, unless it has a call to make 15 s later.
pub async fn serve(last_call: Option<&str>) {
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    let own = rcgen::generate_simple_self_signed(["peer".to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![own.cert.into()], key);
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
    tokio::spawn(listen(8080, speak_http));
    tokio::spawn(listen(8443, move |socket| {
        let accepting = tls.accept(socket);
        async move {
            if let Ok(secured) = accepting.await {
                speak_http(secured).await;
            }
        }
    }));
    tokio::spawn(listen(3306, |mut socket| async move {
        let _ = socket.write_all(b"hello\n").await;
    }));
    tokio::spawn(listen(7000, |mut socket| async move {
        let (mut from, mut to) = socket.split();
        let _ = tokio::io::copy(&mut from, &mut to).await;
    }));
    terminate.recv().await;
    println!("terminated");
    if let Some(url) = last_call {
        tokio::time::sleep(Duration::from_secs(15)).await;
        println!("last call: {}", crate::client::send(url, &[], "").await.unwrap()["status"]);
    }
    std::process::exit(0);
}

async fn listen<F: Future<Output = ()> + Send + 'static>(
    port: u16,
    serve: impl Fn(TcpStream) -> F,
) {
    let listener = TcpListener::bind(("::", port)).await.unwrap();
    while !IS_DEAD.load(Ordering::Relaxed) {
        if let Ok(Ok((socket, _))) =
            tokio::time::timeout(Duration::from_millis(100), listener.accept()).await
        {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(serve(socket));
        }
    }
}

async fn speak_http(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let server = auto::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer)).await;
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<BoxBody<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let mut response = Response::builder();
    match head.uri.path() {
        "/grpc.health.v1.Health/Check" => {
            let is_sick = body.ends_with(b"sick");
            let message = Full::from(vec![0, 0, 0, 0, 2, 8, if is_sick { 2 } else { 1 }]);
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            let body = message.with_trailers(std::future::ready(Some(Ok(trailers))));
            return Ok(response
                .header("content-type", "application/grpc")
                .header("x-pod", std::env::var("HOSTNAME").unwrap_or_default())
                .body(body.boxed())
                .unwrap());
        }
        "/die" => IS_DEAD.store(true, Ordering::Relaxed),
        "/sick" => response = response.status(500),
        "/to-sick" => response = response.status(302).header("location", "sick"),
        "/slow" => tokio::time::sleep(Duration::from_millis(50)).await,
        path if path.starts_with("/say/") => println!("{}", &path[5..]),
        _ => {}
    }
    let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap());
    let mut seen = json!({
        "pod": std::env::var("HOSTNAME").ok(),
        "peer": header("nearside-peer"),
        "tracestate": header("tracestate"),
        "random": rand::random::<u32>(),
        "echo": String::from_utf8_lossy(&body),
    });
    // `/calls?URL|URL` calls each as an app would, and the last may be another such path.
    if let Some(urls) = head.uri.query().filter(|_| head.uri.path() == "/calls") {
        let (state, mut answers) =
            (format!("tracestate:{}", header("tracestate").unwrap_or_default()), Vec::new());
        for url in urls.splitn(2, '|') {
            answers.push(crate::client::send(url, &[&state], "").await.unwrap());
        }
        seen["calls"] = answers.into();
    }
    if head.uri.path() == "/headers" {
        seen["headers"] = as_json(&head.headers);
    }
    Ok(response.body(Full::from(seen.to_string()).boxed()).unwrap())
}

pub fn as_json(headers: &HeaderMap) -> serde_json::Value {
    let joined = |name| {
        let lines = headers.get_all(name).into_iter().map(|line| line.to_str().unwrap());
        lines.collect::<Vec<_>>().join(",")
    };
    headers.keys().map(|name| (name.as_str(), joined(name))).collect()
}
