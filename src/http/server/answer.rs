//! Waits for a handler's answer, unless the caller is too slow or the handler panics.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

use super::Handler;
use super::body_timeout::BodyTimeout;
use crate::http::{Outcome, Problem, ProxyError, Response};

/// If this returns a problem, the rest of the request may still be arriving.
pub fn of(
    handler: &impl Handler,
    mut handling: Pin<&mut impl Future<Output = Response>>,
    body_timeout: Option<Rc<BodyTimeout>>,
) -> impl Future<Output = Outcome> {
    let mut too_slow = body_timeout.map(|body_timeout| Box::pin(body_timeout.run_out()));
    poll_fn(move |cx| match catch_unwind(AssertUnwindSafe(|| handling.as_mut().poll(cx))) {
        Ok(Poll::Ready(response)) => Poll::Ready(Ok(response)),
        Ok(Poll::Pending) => {
            let late = too_slow.as_mut().map_or(Poll::Pending, |late| late.as_mut().poll(cx));
            if late.is_ready()
                && let Some(downstream) = handler.downstream()
            {
                downstream.is_interrupting.set(true);
            }
            late.map(Err)
        }
        Err(_) => Poll::Ready(Err(Problem::new(
            ProxyError::Internal,
            "the sidecar has a bug, of which its log says more",
        ))),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;
    use tokio::time::Instant;

    use super::super::serve;
    use super::*;
    use crate::http::Request;
    use crate::net::{Connections, Stream, runtime};

    struct Buggy;

    impl Handler for Buggy {
        async fn handle(self: Rc<Self>, request: Request, _: Instant) -> Response {
            tokio::task::yield_now().await;
            assert_ne!(request.uri().path(), "/bug");
            Response::default()
        }
    }

    async fn status_line(path: &str) -> String {
        let (mut caller, accepted) = UnixStream::pair().unwrap();
        let guard = Arc::<Connections>::default().enter(None);
        tokio::task::spawn_local(async move { serve(Stream::unix(accepted), Buggy, &guard).await });
        let request = format!("GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n");
        caller.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        caller.read_to_string(&mut answer).await.unwrap();
        answer.lines().next().unwrap().to_owned()
    }

    /// Not through the binary, which has no request that is known to panic.
    #[test]
    fn a_panic_fails_its_own_request_and_no_other() {
        let both = async { tokio::join!(status_line("/bug"), status_line("/")) };
        let (first, second) = runtime().unwrap().block_on(both);
        assert_eq!([first, second], ["HTTP/1.1 500 Internal Server Error", "HTTP/1.1 200 OK"]);
    }
}
