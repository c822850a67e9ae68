//! HTTP/2 connections that go silent without being closed.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{MESSAGE, head, start, status_at_end};
use crate::support::{H2Client, H2Server, Origin, Program, Sidecar, eventually, in_time};

/// Passes bytes on, except for the connections that are frozen. The kernel still acknowledges theirs.
struct Relay {
    address: SocketAddr,
    accepted: Arc<AtomicUsize>,
    /// Connections are numbered from 0, and those below this are frozen.
    frozen: watch::Sender<usize>,
}

impl Relay {
    async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let relay = Self { address, accepted: Arc::default(), frozen: watch::Sender::new(0) };
        let (accepted, frozen) = (Arc::clone(&relay.accepted), relay.frozen.clone());
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (number, mut frozen) =
                    (accepted.fetch_add(1, Ordering::SeqCst), frozen.subscribe());
                tokio::spawn(async move {
                    let mut far = TcpStream::connect(server).await.unwrap();
                    while frozen.wait_for(|below| number >= *below).await.is_ok() {
                        tokio::select! {
                            biased;
                            _ = frozen.changed() => {}
                            _ = copy_bidirectional(&mut near, &mut far) => return,
                        }
                    }
                });
            }
        });
        relay
    }

    fn connections(&self) -> usize {
        self.accepted.load(Ordering::SeqCst)
    }
}

async fn sidecar_for(app: SocketAddr, timeout: &str) -> Sidecar {
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}', timeout: {timeout} }}");
    Sidecar::start(&format!("workers: 1\ninbound: {{ ports: [{port}] }}")).await
}

#[tokio::test]
async fn a_silent_connection_is_replaced() {
    let app = Origin::counting(&[]).await;
    let relay = Relay::to(app.address).await;
    let sidecar = sidecar_for(relay.address, "500ms").await;
    let is_served = async || sidecar.get("/").over_h2().await.status == 200;
    eventually("first answer", is_served).await;

    relay.frozen.send_replace(relay.connections());

    assert!(!is_served().await);
    eventually("new connection", is_served).await;
}

#[tokio::test]
async fn a_watch_on_a_silent_connection_ends_as_unavailable() {
    let mut app = H2Server::new().await;
    let relay = Relay::to(app.address).await;
    let sidecar = sidecar_for(relay.address, "none").await;
    let response = start(&H2Client::connect(sidecar.inbound()).await).await;
    let (_request, mut respond) = app.accept().await;
    let _download = respond.send_response(head(), false).unwrap();
    let body = in_time("response", response).await.unwrap().into_body();

    relay.frozen.send_replace(relay.connections());

    assert_eq!(status_at_end(body).await.unwrap(), "14");
    sidecar.await_log("closed an HTTP/2 connection that had gone silent").await;
}

#[tokio::test]
async fn a_server_that_is_only_paused_keeps_its_calls() {
    let mut app = H2Server::new().await;
    let relay = Relay::to(app.address).await;
    let sidecar = sidecar_for(relay.address, "none").await;
    let response = start(&H2Client::connect(sidecar.inbound()).await).await;
    let (_request, mut respond) = app.accept().await;

    relay.frozen.send_replace(usize::MAX);
    // The sidecar has tried a new connection, given that up, and tried another.
    eventually("doubt", async || relay.connections() >= 3).await;
    relay.frozen.send_replace(0);

    respond.send_response(head(), false).unwrap().send_data(MESSAGE, true).unwrap();
    let response = in_time("response", response).await.unwrap();
    assert!(!response.headers().contains_key("grpc-status"));
}

/// By then the sidecar has probed four times. A stock server says GOAWAY at the third ping too many.
#[tokio::test]
#[ignore = "needs grpcio"]
async fn a_stock_grpc_server_tolerates_the_probes_of_a_quiet_stream() {
    let (_server, address) = Program::serve("python3 rpc.py serve");
    let relay = Relay::to(address).await;
    let sidecar = sidecar_for(relay.address, "none").await;
    let request = http::Request::post("http://app/Test/Shout").header("te", "trailers");
    let request = request.header(super::GRPC.0, super::GRPC.1).body(()).unwrap();
    let (response, mut upload) =
        H2Client::connect(sidecar.inbound()).await.start(request, false).await;

    tokio::time::sleep(Duration::from_secs(32)).await;
    upload.send_data(MESSAGE, true).unwrap();

    let body = in_time("response", response).await.unwrap().into_body();
    assert_eq!((&*status_at_end(body).await.unwrap(), relay.connections()), ("0", 1));
}
