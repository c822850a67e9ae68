//! Serves one caller's connection, in the version of HTTP that it speaks.

mod detect;
mod framing;
mod h1;
mod h2;
mod interim;
mod lasting;
mod patience;
mod reply;
mod screen;
mod stored_head;
mod upload;
mod wire;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

pub use self::detect::{Spoken, detect};
use self::h1::Rest;
pub use self::interim::InterimSink;
pub use self::lasting::Lasting;
use self::patience::Activity;
use super::{Problem, Request, Response};
use crate::net::{Alarm, Guard, Stream};

pub trait Handler: 'static {
    /// Gets well-formed requests only, free of hop-by-hop fields.
    fn handle(self: Rc<Self>, request: Request, now: Instant) -> impl Future<Output = Response>;

    /// Hears of a request that was refused as malformed.
    fn refused(&self, _problem: &Problem) {}
}

/// Run it under `guard`.
pub async fn serve(mut stream: Stream, handler: impl Handler, guard: &Guard) {
    const H2_PREFACE_START: &[u8] = b"PRI ";

    let mut alarm = Alarm::new();
    let is_known =
        |first: &[u8]| first.starts_with(H2_PREFACE_START) || !H2_PREFACE_START.starts_with(first);
    if !peek_until(is_known, &mut stream, &mut alarm, guard).await {
        return;
    }
    // Boxed, so that a connection pays for its own protocol only.
    if stream.ahead().starts_with(H2_PREFACE_START) {
        Box::pin(h2::serve(stream, Rc::new(handler), guard, alarm)).await;
        return;
    }
    let handler = Rc::new(handler);
    while let Some(rest) = Box::pin(h1::serve(stream, Rc::clone(&handler), guard, alarm)).await {
        match rest {
            Rest::Parked(parked) => (stream, alarm) = (parked, Alarm::new()),
            Rest::Tunnel(running) => {
                drop(handler);
                return running.await;
            }
        }
        if !peek_until(|first| !first.is_empty(), &mut stream, &mut alarm, guard).await {
            return Box::pin(stream.close_idle()).await;
        }
    }
}

/// Says whether the caller has begun to speak, and not left or stayed idle too long.
pub async fn first_byte(stream: &mut Stream, guard: &Guard) -> bool {
    peek_until(|first| !first.is_empty(), stream, &mut Alarm::new(), guard).await
}

/// Answers a caller that is not let in, without reading its request.
pub async fn turn_away(mut stream: Stream, problem: &Problem) {
    let _ = timeout(patience::HEAD, stream.write_all(&h1::last_words(problem))).await;
    stream.close_gently().await;
}

async fn peek_until(
    is_enough: impl Fn(&[u8]) -> bool,
    stream: &mut Stream,
    alarm: &mut Alarm,
    guard: &Guard,
) -> bool {
    let accepted = Activity::Idle { since: Instant::now() };
    poll_fn(|cx| {
        while !is_enough(stream.ahead()) {
            match stream.poll_read_ahead(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return Poll::Ready(false),
                Poll::Pending => {
                    return alarm.poll(cx, accepted.deadline(guard.phase())).map(|()| false);
                }
            }
        }
        Poll::Ready(true)
    })
    .await
}
