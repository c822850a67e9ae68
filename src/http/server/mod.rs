//! Serves one caller's connection, in the version of HTTP that it speaks.

mod answer;
mod body_timeout;
mod detect;
mod h1;
mod h2;
mod screen;
mod timeouts;

#[cfg(any(test, fuzzing))]
pub use self::detect::properties::protocol_detection;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, ready};

use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

pub use self::detect::{Detected, detect};
use self::h1::AfterHttp1;
pub use self::h1::interim::InterimSink;
#[cfg(any(test, fuzzing))]
pub use self::h1::properties;
pub use self::h1::takeover::LongLived;
use self::timeouts::Activity;
use super::{Downstream, Problem, Request, Response};
use crate::config::Patience;
use crate::net::{Guard, IdleConnection, LazyTimer, Stream};

const H2_PREFACE_START: &[u8] = b"PRI ";
const TLS_HANDSHAKE: u8 = 0x16;

pub trait Handler: 'static {
    /// Gets well-formed requests only, free of hop-by-hop fields.
    fn handle(self: Rc<Self>, request: Request, now: Instant) -> impl Future<Output = Response>;

    /// Called for a request that the server answered itself, because it was malformed or slow.
    fn refused(&self, _problem: &Problem) {}

    /// The connection's state, if the handler needs the server to report to it.
    fn downstream(&self) -> Option<&Rc<Downstream>> {
        None
    }

    fn patience(&self) -> Patience {
        Patience::default()
    }
}

/// Run it under `guard`.
pub async fn serve(mut stream: Stream, handler: impl Handler, guard: &Guard) {
    let mut timer = LazyTimer::new();
    if !await_input(&mut stream, &mut timer, guard).await {
        return;
    }
    while stream.ahead().len() < H2_PREFACE_START.len()
        && H2_PREFACE_START.starts_with(stream.ahead())
        && Box::pin(read_more(&mut stream)).await
    {}
    // Boxed, so that a connection pays for its own protocol only.
    if stream.ahead().starts_with(H2_PREFACE_START) {
        Box::pin(h2::serve(stream, Rc::new(handler), guard, timer)).await;
        return;
    }
    let handler = Rc::new(handler);
    while let Some(after) = Box::pin(h1::serve(stream, Rc::clone(&handler), guard, timer)).await {
        match after {
            AfterHttp1::Parked(parked) => (stream, timer) = (parked, LazyTimer::new()),
            AfterHttp1::Tunnel(running) => {
                drop(handler);
                return running.await;
            }
        }
        if !await_input(&mut stream, &mut timer, guard).await {
            return Box::pin(stream.close_idle()).await;
        }
    }
}

/// Waits for the caller's first byte. Returns false if the caller leaves or stays idle too long.
pub async fn first_byte(stream: &mut Stream, guard: &Guard) -> bool {
    await_input(stream, &mut LazyTimer::new(), guard).await
}

/// Refuses a caller without reading its request.
pub async fn turn_away(mut stream: Stream, problem: &Problem) {
    let _ = timeout(timeouts::WRITE_REFUSAL, stream.write_all(&h1::encode_refusal(problem))).await;
    stream.close_gently().await;
}

/// Refuses a caller that has sent nothing yet. A TLS or HTTP/2 caller could not read the response,
/// and is reset.
pub async fn turn_away_unheard(mut stream: Stream, problem: &Problem) {
    // Clients treat a response that arrives before their request as a broken connection.
    let has_input = read_more(&mut stream).await;
    if has_input
        && stream.ahead()[0] != TLS_HANDSHAKE
        && !stream.ahead().starts_with(H2_PREFACE_START)
    {
        return turn_away(stream, problem).await;
    }
    stream.reset_on_drop(true);
}

async fn read_more(stream: &mut Stream) -> bool {
    let read = timeout(timeouts::FIRST_BYTES, poll_fn(|cx| stream.poll_read_ahead(cx))).await;
    matches!(read, Ok(Ok(1..)))
}

async fn await_input(stream: &mut Stream, timer: &mut LazyTimer, guard: &Guard) -> bool {
    let since = Instant::now();
    let mut idle = None;
    poll_fn(|cx| {
        while stream.ahead().is_empty() {
            match stream.poll_read_ahead(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return Poll::Ready(false),
                Poll::Pending => {
                    // A channel has no file to give up.
                    let register = || IdleConnection::since(since, cx.waker());
                    if stream.is_channel() || !idle.get_or_insert_with(register).is_dismissed() {
                        ready!(timer.poll(cx, Activity::Idle { since }.deadline(guard.phase())));
                    }
                    return if stream.is_silent() { Poll::Ready(false) } else { Poll::Pending };
                }
            }
        }
        Poll::Ready(true)
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::pin::pin;
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::http::Body;
    use crate::net::{Connections, DrainPhase};

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";

    struct App;

    impl Handler for App {
        async fn handle(self: Rc<Self>, _: Request, _: Instant) -> Response {
            Response::new(Body::Empty)
        }
    }

    async fn answers_when_a_drain_overtakes_a_request(earlier: usize, idle: Duration) -> usize {
        let (mut caller, socket) = std::os::unix::net::UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let guard = Arc::<Connections>::default().enter(None);
        let mut serving = pin!(serve(Stream::unix(socket.try_into().unwrap()), App, &guard));
        caller.write_all(&REQUEST.repeat(earlier)).unwrap();
        for pause in [Duration::from_millis(1), idle] {
            timeout(pause, &mut serving).await.unwrap_err();
        }

        // The runtime gets no turn in which to hear of it.
        caller.write_all(REQUEST).unwrap();
        guard.connections().advance(DrainPhase::Closing);
        caller.shutdown(std::net::Shutdown::Write).unwrap();
        serving.await;

        let mut read = String::new();
        let _ = caller.read_to_string(&mut read);
        read.matches("200 OK").count()
    }

    #[tokio::test(start_paused = true)]
    async fn a_drain_does_not_take_a_connection_for_idle_whose_request_is_in_the_kernel() {
        let (new, kept, parked) = ((0, 1), (1, 1), (1, 10));
        let tasks = tokio::task::LocalSet::new();
        for (earlier, seconds) in [new, kept, parked] {
            let idle = Duration::from_secs(seconds);
            let answers = answers_when_a_drain_overtakes_a_request(earlier, idle);
            assert_eq!(tasks.run_until(answers).await, earlier + 1, "after {idle:?}");
        }
    }
}
