//! Runs one of the demo's services on a thread of its own.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::Instant;

use crate::config::Listen;
use crate::http::server::{self, Handler};
use crate::http::{Request, Response};
use crate::net::{self, Connections, Stream};

/// What the services of one system have been asked.
#[derive(Default)]
pub struct ServiceCounts {
    pub inside_calls: AtomicU64,
    /// Calls that cost the work of a lookup.
    pub lookups: AtomicU64,
}

/// It runs until it is dropped.
pub struct DemoApp {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl DemoApp {
    pub fn start<H: Handler>(
        name: &str,
        service: impl FnOnce() -> H + Send + 'static,
    ) -> io::Result<Self> {
        let socket = net::bind(Listen::loopback(0).0)?;
        let (stop, stopped) = oneshot::channel();
        let app = Self { address: socket.local_addr()?, _stop: stop };
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            net::runtime()?.block_on(async {
                tokio::select! {
                    ended = listen(socket, service()) => ended,
                    _ = stopped => Ok(()),
                }
            })
        })?;
        Ok(app)
    }
}

pub async fn listen(socket: std::net::TcpListener, service: impl Handler) -> io::Result<()> {
    let (connections, service) = (Arc::new(Connections::default()), Rc::new(service));
    net::accept_until_closing(socket, &connections.enter(None), |accepted| {
        let Ok(net::Accepted { socket, peer, .. }) = accepted else { return };
        let (guard, session) = (connections.enter(Some(peer)), DemoSession(Rc::clone(&service)));
        spawn_local(async move { server::serve(Stream::tcp(socket), session, &guard).await });
    })
    .await
}

struct DemoSession<H>(Rc<H>);

impl<H: Handler> Handler for DemoSession<H> {
    async fn handle(self: Rc<Self>, request: Request, now: Instant) -> Response {
        Rc::clone(&self.0).handle(request, now).await
    }
}
