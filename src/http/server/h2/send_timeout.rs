//! Resets an HTTP/2 stream whose caller has stopped reading the response.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::time::Instant;

use crate::net::LazyTimer;

#[derive(Clone, Copy)]
enum Awaited {
    App,
    /// The clock is read only if the stream then has to wait.
    CallerFor(Duration),
    CallerUntil(Instant),
}

tokio::task_local!(static AWAITED: Cell<Awaited>);

/// Called by a response's body: with the limit when it gives data, and without when it has none.
pub fn allow(limit: Option<Duration>) {
    let _ = AWAITED.try_with(|wait| wait.set(limit.map_or(Awaited::App, Awaited::CallerFor)));
}

/// Runs each stream under the timeout. hyper does not poll a body that flow control blocks, so only
/// the stream's task can enforce it.
#[derive(Clone, Copy)]
pub struct StreamExecutor;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(AWAITED.scope(Cell::new(Awaited::App), async move {
            let (mut stream, mut timer) = (pin!(stream), LazyTimer::new());
            poll_fn(|cx| match stream.as_mut().poll(cx) {
                ended if ended.is_ready() => ended,
                _ => timer.poll(cx, AWAITED.with(deadline)),
            })
            .await;
        }));
    }
}

fn deadline(wait: &Cell<Awaited>) -> Option<Instant> {
    let until = match wait.get() {
        Awaited::App => return None,
        Awaited::CallerFor(limit) => Instant::now() + limit,
        Awaited::CallerUntil(until) => until,
    };
    wait.set(Awaited::CallerUntil(until));
    Some(until)
}
