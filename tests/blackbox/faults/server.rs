//! An app's server, which can be made to answer badly.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rand::seq::IndexedRandom;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::apps::App;
use super::system::TIMEOUT;
use crate::support::{Body, streamed};

pub const BAD_ANSWERS: [&str; 4] = ["reset", "close", "cut body", "close in the body"];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Health {
    #[default]
    Good,
    /// Every answer trickles.
    Slow,
    /// Every other answer is one of `BAD_ANSWERS`.
    Flaky,
    /// The next request waits beyond its timeout.
    Stalling,
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
}

/// Ending the task is a crash.
pub fn listen(app: &Arc<App>, address: SocketAddr) -> JoinHandle<()> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    let (listener, app) = (socket.listen(1024).unwrap(), Arc::clone(app));
    tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(serve(Arc::clone(&app), socket));
        }
    })
}

async fn serve(app: Arc<App>, socket: TcpStream) {
    let _ = socket.set_nodelay(true);
    let (twin, close) = (SockRef::from(&socket).try_clone().unwrap(), CancellationToken::new());
    let twin = Arc::new(twin);
    let service = service_fn(|request| {
        let (app, twin, close) = (Arc::clone(&app), Arc::downgrade(&twin), close.clone());
        async move {
            let (reply, health) = answer(&app, request).await?;
            let is_bad = health == Health::Flaky && rand::random();
            let fault = BAD_ANSWERS.choose(&mut rand::rng()).copied().filter(|_| is_bad);
            fault.inspect(|fault| app.ledger.count(&format!("fault: {fault}")));
            if let (Some("reset"), Some(twin)) = (fault, twin.upgrade()) {
                twin.set_linger(Some(Duration::ZERO))?;
            }
            if let Some("reset" | "close") = fault {
                close.cancel();
                return Err(io::Error::other("a fault"));
            }
            Ok(send(reply, health, fault, close))
        }
    });
    let server = auto::Builder::new(TokioExecutor::new());
    let serving = server.serve_connection_with_upgrades(TokioIo::new(socket), service);
    close.run_until_cancelled(serving).await;
}

async fn answer(app: &Arc<App>, request: Request<Incoming>) -> io::Result<(Reply, Health)> {
    let health = *app.health.lock();
    if health == Health::Stalling {
        *app.health.lock() = Health::Good;
        let _outage = app.ledger.outage(&app.subject);
        sleep(TIMEOUT + Duration::from_secs(1)).await;
    }
    let reply = app.answer(request).await.map_err(io::Error::other)?;
    // Taken again, so that no fault comes after its outage.
    Ok((reply, *app.health.lock()))
}

fn send(
    reply: Reply,
    health: Health,
    fault: Option<&'static str>,
    close: CancellationToken,
) -> Response<Body> {
    let Reply { status, mut headers, mut body } = reply;
    let is_grpc = headers.iter().any(|own| own.1 == "application/grpc");
    if status != 101 && !is_grpc && rand::random() {
        headers.push(("content-length", body.len().to_string()));
    }
    let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
    let (frames, mut response) = streamed(&headers);
    *response.status_mut() = status.try_into().unwrap();
    tokio::spawn(async move {
        if health == Health::Slow || fault.is_some() {
            let _ = frames.send(Ok(Frame::data(body.split_to(body.len() / 2))));
            sleep(Duration::from_millis(if fault.is_some() { 2 } else { 150 })).await;
        }
        if fault == Some("close in the body") {
            close.cancel();
        }
        let _ = frames.send(fault.map_or(Ok(Frame::data(body)), |own| Err(io::Error::other(own))));
        if is_grpc && fault.is_none() {
            let ok = [("grpc-status".parse().unwrap(), 0.into())];
            let _ = frames.send(Ok(Frame::trailers(HeaderMap::from_iter(ok))));
        }
    });
    response
}
