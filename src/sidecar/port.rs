//! One connection's way from a port to a pipeline: TLS, then requests or a tunnel.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::CONNECTION;
use tokio::time::{Instant, sleep};

use super::handshake::{self, shake_hands};
use super::listeners::Listener;
use crate::config::{Patience, Peer, Protocol};
use crate::http::server::{self, Handler, Spoken};
use crate::http::{Dialect, Downstream, Outcome, Problem, ProxyError, Request, Response, fields};
use crate::kube::Place;
use crate::net::tls::Acceptor;
use crate::net::{Ends, Guard, Phase, Room, Stream, tunnel};
use crate::telemetry::{Direction, RouteMeter};
use crate::upstream::{Client, Destination, Marks};

/// After this long, the server is asked whether it has something to say first.
const SILENCE: Duration = Duration::from_millis(15);
/// Longer, since a greeting from the app would spoil another sidecar's late handshake.
const SILENCE_BEFORE_TLS: Duration = Duration::from_millis(50);

/// The settings of a port, and the stages that its requests go through.
pub trait Pipeline: Send + Sync + 'static {
    const DIRECTION: Direction;

    fn serve(&self, request: Request, arrival: Arrival<'_>) -> impl Future<Output = Outcome>;

    /// Counts what has no route.
    fn meter(&self) -> &RouteMeter;

    /// Where a connection in a pod is going.
    fn heading(&self, ends: impl FnOnce() -> Option<Ends>)
    -> impl Future<Output = Option<Heading>>;

    /// What a connection with no heading carries.
    fn protocol(&self) -> Protocol {
        Protocol::Http
    }

    /// The pod's own app may be as slow as it likes.
    fn patience(&self) -> Patience {
        Patience::default().for_head_only()
    }

    /// Whether it has rules that only HTTP can be held to.
    fn is_guarded(&self) -> bool {
        false
    }

    fn acceptor(&self, _protocol: Protocol) -> Option<&Acceptor> {
        None
    }

    /// Work that must be done before the request can be routed, and that replaces these settings.
    fn preparation(
        &self,
        _request: &Request,
        _heading: Option<&Heading>,
    ) -> Option<impl Future<Output = ()> + use<Self>> {
        None::<std::future::Ready<()>>
    }

    /// Where the bytes go, if they are not HTTP.
    fn tunnel_for(&self, peer: Peer<'_>, heading: Option<&Heading>)
    -> Result<Destination, Problem>;
}

pub struct Heading {
    pub address: SocketAddr,
    pub place: Place,
}

/// Where and when a request came in.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub peer: Peer<'a>,
    pub heading: Option<&'a Heading>,
    pub now: Instant,
    pub client: &'a Rc<Client>,
}

/// A port, as one connection sees it.
pub struct Port<P> {
    listener: Arc<Listener<P>>,
    address: IpAddr,
    identity: Option<String>,
    downstream: OnceCell<Rc<Downstream>>,
    heading: Option<Box<Heading>>,
    client: Rc<Client>,
}

/// Who has spoken first, on a connection that may carry anything.
enum First {
    Caller,
    Server,
    Nobody,
}

impl<P: Pipeline> Port<P> {
    pub fn new(listener: &Arc<Listener<P>>, address: IpAddr, client: &Rc<Client>) -> Self {
        let (listener, client) = (Arc::clone(listener), Rc::clone(client));
        Self {
            listener,
            address,
            identity: None,
            downstream: OnceCell::new(),
            heading: None,
            client,
        }
    }

    pub async fn serve(mut self, stream: Stream, guard: &Guard) {
        // Boxed, so that what opening takes is freed before the connection's long life.
        if let Some(stream) = Box::pin(self.open(stream, guard)).await {
            server::serve(stream, self, guard).await;
        }
    }

    /// For when files are running out.
    pub async fn turn_away(self, mut stream: Stream, room: Room) {
        let settings = self.listener.settings.load_full();
        settings.meter().count_error(ProxyError::ConnectionLimit);
        let heading = settings.heading(|| stream.ends()).await;
        let protocol = heading.map_or(Some(settings.protocol()), |to| to.place.protocol);
        if room == Room::ForARefusal && protocol == Some(Protocol::Http) {
            let problem =
                Problem::new(ProxyError::ConnectionLimit, "the server has too many connections");
            server::turn_away_unheard(stream, &problem.with(&[("Retry-After", "1")])).await;
        } else {
            stream.reset_on_drop(true);
        }
    }

    /// Gives the stream back if it carries HTTP, and otherwise sees it to its end.
    async fn open(&mut self, mut stream: Stream, guard: &Guard) -> Option<Stream> {
        let settings = self.listener.settings.load_full();
        self.heading = settings.heading(|| stream.ends()).await.map(Box::new);
        if P::DIRECTION == Direction::Outbound && self.heading.is_some() {
            // It is the pod's own app, though a redirected connection keeps the pod's address.
            self.address = Ipv4Addr::LOCALHOST.into();
        }
        let protocol =
            self.heading.as_ref().map_or(Some(settings.protocol()), |to| to.place.protocol);
        let (mut far_end, mut first) = (None, First::Caller);
        if let Some(acceptor) = settings.acceptor(protocol.unwrap_or(Protocol::Tcp)) {
            if protocol.is_none() && !acceptor.is_strict() {
                first = self.hear(&mut stream, &mut far_end, SILENCE_BEFORE_TLS, guard).await;
            }
            if matches!(first, First::Caller) {
                (stream, self.identity) =
                    shake_hands(acceptor, stream, self.address, guard).await?;
            }
        }
        let is_guarded = settings.is_guarded();
        drop(settings);
        if protocol.is_none() && matches!(first, First::Caller) {
            first = self.hear(&mut stream, &mut far_end, SILENCE, guard).await;
        }
        // One HTTP/2 connection to one pod must end when that pod does, as only a tunnel would.
        let is_pinned = self.is_pinned();
        let is_http = match (first, protocol) {
            (First::Nobody, _) => return None,
            (First::Server, _) | (_, Some(Protocol::Tcp)) => false,
            (First::Caller, Some(Protocol::Http)) => true,
            (First::Caller, None) => match server::detect(&mut stream, is_guarded).await {
                Spoken::Http1 => true,
                Spoken::Http2 => !is_pinned,
                Spoken::Other => false,
            },
        };
        if is_http {
            return Some(stream);
        }
        self.tunnel(stream, far_end).await;
        None
    }

    /// Silence decides nothing, or a caller could get past the rules for HTTP by waiting.
    async fn hear(
        &self,
        stream: &mut Stream,
        far_end: &mut Option<Stream>,
        silence: Duration,
        guard: &Guard,
    ) -> First {
        let server_speaks = async {
            sleep(silence).await;
            if far_end.is_none() {
                let Ok(destination) = self.tunnel_destination() else {
                    return std::future::pending().await;
                };
                *far_end = self.client.connect(&destination).await.ok();
            }
            let Some(far_end) = far_end else { return First::Nobody };
            let _ = poll_fn(|cx| far_end.poll_read_ahead(cx)).await;
            First::Server
        };
        let first = tokio::select! {
            biased;
            has_spoken = server::first_byte(stream, guard) => if has_spoken { First::Caller } else { First::Nobody },
            first = server_speaks => first,
        };
        if !matches!(first, First::Nobody) {
            return first;
        }
        // A caller may close its half at once, and only listen.
        let has_closed =
            matches!(poll_fn(|cx| stream.poll_read_ahead(cx)).now_or_never(), Some(Ok(0)));
        stream.reset_on_drop(!has_closed && far_end.is_none());
        if has_closed { First::Server } else { First::Nobody }
    }

    async fn tunnel(&self, mut stream: Stream, far_end: Option<Stream>) {
        let connected = match (self.tunnel_destination(), far_end) {
            (Ok(_), Some(far_end)) => Ok(far_end),
            (Ok(destination), None) => self.client.connect(&destination).await,
            (Err(problem), _) => Err(problem),
        };
        match connected {
            Ok(far_end) => tunnel::join(stream, far_end).await,
            Err(problem) => {
                self.listener.settings.load().meter().count_error(problem.error());
                stream.reset_on_drop(true);
            }
        }
    }

    fn tunnel_destination(&self) -> Result<Destination, Problem> {
        self.listener.settings.load().tunnel_for(self.peer(), self.heading.as_deref())
    }

    fn is_pinned(&self) -> bool {
        self.heading.as_ref().is_some_and(|heading| heading.place.is_one_host)
    }

    fn peer(&self) -> Peer<'_> {
        Peer { address: self.address, identity: self.identity.as_deref() }
    }
}

impl<P: Pipeline> Handler for Port<P> {
    async fn handle(self: Rc<Self>, mut request: Request, now: Instant) -> Response {
        let downstream = || Rc::new(Downstream::new(self.address, self.identity.clone()));
        request.set_downstream(Rc::clone(self.downstream.get_or_init(downstream)));
        let dialect = Dialect::of(request.headers());
        let mut settings = self.listener.settings.load_full();
        let heading = self.heading.as_deref();
        if let Some(preparation) = settings.preparation(&request, heading).map(Box::pin) {
            preparation.await;
            settings = self.listener.settings.load_full();
        }
        let peer = self.downstream.get().map_or(self.peer(), |own| own.peer());
        let arrival = Arrival { peer, heading, now, client: &self.client };
        // The port may have become strict since the connection was let in.
        if self.identity.is_none()
            && settings.acceptor(Protocol::Http).is_some_and(Acceptor::is_strict)
        {
            let problem = handshake::plain_refused();
            settings.meter().count_problem(&problem);
            return problem.respond(dialect);
        }
        let outcome = settings.serve(request, arrival).await;
        let error = outcome.as_ref().err().map(Problem::error);
        let mut response = outcome.unwrap_or_else(|problem| problem.respond(dialect));
        if error.is_some() && self.is_pinned() {
            // The host may be gone, and the app looks its name up again only for a new connection.
            response.headers_mut().insert(CONNECTION, fields::CLOSE);
        }
        if self.identity.is_some() {
            let is_draining = self.listener.connections.phase() >= Phase::Leaving;
            Marks { is_draining, is_undelivered: error == Some(ProxyError::Refused) }
                .put_on(&mut response);
        }
        response
    }

    fn refused(&self, problem: &Problem) {
        self.listener.settings.load().meter().count_problem(problem);
    }

    fn patience(&self) -> Patience {
        self.listener.settings.load().patience()
    }
}
