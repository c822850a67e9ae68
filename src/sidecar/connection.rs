//! Takes connections from a listener and gives each to a pipeline on a worker.

use std::net::IpAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::listeners::{Listener, Opened};
use super::port::PortConnection;
use super::routing::Router;
use super::workers::Workers;
use crate::admin::{Access, Admin, AdminState};
use crate::http::{Direction, Problem, server};
use crate::memory::Pressure;
use crate::net::{self, Accepted, FileHeadroom, Guard, Stream};
use crate::shed::memory;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counted, METRICS};

pub fn start<P: Router>(opened: Opened<P>, workers: &Arc<Workers>) {
    let labels = [("direction", P::DIRECTION.name())];
    let accepted = METRICS.connections_accepted.series(&labels);
    let open = METRICS.connections_open.series(&labels);
    let dealer = Arc::clone(workers);
    workers.run_on(Workers::FIRST, move || {
        spawn_local(accept(opened, move |listener, Accepted { socket, peer, room }, guard| {
            accepted.inc();
            let room =
                if P::DIRECTION == Direction::Outbound { FileHeadroom::Enough } else { room };
            // At once: waiting for a worker, a flood would hold the files that the pod itself needs.
            if room == FileHeadroom::ForThePodItself {
                let port = PortConnection::new(&listener, peer.ip());
                return port.reset(Stream::tcp(socket));
            }
            let refusal = match room {
                FileHeadroom::Enough => memory::judge(Pressure::Critical).err(),
                _ => Some(Problem::too_many_connections()),
            };
            let caller = NewConnection {
                listener,
                peer: peer.ip(),
                refusal,
                guard,
                _counted: Counted::new(&open),
            };
            match dealer.next_in_turn() {
                Workers::FIRST => caller.spawn(socket),
                // A socket that cannot be moved is already dead.
                other => {
                    let Ok(socket) = socket.into_std() else { return };
                    dealer.run_on(other, move || {
                        let Ok(socket) = TcpStream::from_std(socket) else { return };
                        caller.spawn(socket);
                    });
                }
            }
        }));
    });
}

pub fn start_admin(opened: Opened<Access>, status: &Arc<AdminState>, thread: &Workers) {
    let status = Arc::clone(status);
    thread.run_on(Workers::FIRST, move || {
        spawn_local(accept(opened, move |listener, Accepted { socket, .. }, guard| {
            let admin = Admin { access: **listener.settings.load(), status: Arc::clone(&status) };
            spawn_local(async move {
                guard.run(server::serve(Stream::tcp(socket), admin, &guard)).await;
            });
        }));
    });
}

async fn accept<T>(opened: Opened<T>, take: impl Fn(Arc<Listener<T>>, Accepted, Guard)) {
    static THROTTLE: Throttle = Throttle::new();
    let Opened { listener, socket, guard } = opened;
    let warn = |error: std::io::Error| {
        if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            tracing::warn!(address = %listener.address, %error, left_out, "cannot accept");
        }
    };
    let accepting = net::accept_until_closing(socket, &guard, |accepted| match accepted {
        Ok(accepted) => {
            let guard = listener.connections.enter(Some(accepted.peer));
            take(Arc::clone(&listener), accepted, guard);
        }
        Err(error) => warn(error),
    });
    guard.run(async { accepting.await.unwrap_or_else(warn) }).await;
}

struct NewConnection<P> {
    listener: Arc<Listener<P>>,
    peer: IpAddr,
    refusal: Option<Problem>,
    guard: Guard,
    _counted: Counted,
}

impl<P: Router> NewConnection<P> {
    fn spawn(self, socket: TcpStream) {
        let port = PortConnection::new(&self.listener, self.peer);
        spawn_local(async move {
            let (whole, stream) = (self, Stream::tcp(socket));
            match &whole.refusal {
                None => whole.guard.run(port.serve(stream, &whole.guard)).await,
                Some(problem) => whole.guard.run(Box::pin(port.turn_away(stream, problem))).await,
            }
        });
    }
}
