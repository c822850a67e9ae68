//! What a pipeline is made of.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::{Either, LocalBoxFuture, Ready, err};
use tower::Service;

use super::{Outcome, Problem, Request, Response};

/// One stage of a pipeline, together with all the stages below it.
///
/// A stage holds no state: what it needs is on the request, or among the policies of the request's
/// route. So it is `Copy`, and work that outlives its request calls the same `next` as any other.
pub trait Stage: Service<Request, Response = Response, Error = Problem> + Copy + 'static {
    /// Calls it without `poll_ready`, since a stage with no state has no capacity to wait for.
    fn send(mut self, request: Request) -> Self::Future {
        self.call(request)
    }

    /// As `send`, from a stage that takes a `detour` with other requests.
    fn pass_on(self, request: Request) -> MaybeDetour<Self::Future> {
        Either::Right(self.send(request))
    }

    /// As `send`, unless the verdict refuses the request.
    fn send_if(
        self,
        verdict: Result<(), Problem>,
        request: Request,
    ) -> Either<Ready<Outcome>, Self::Future> {
        match verdict {
            Ok(()) => Either::Right(self.send(request)),
            Err(problem) => Either::Left(err(problem)),
        }
    }
}

/// The future of a stage that is off for most requests. It costs those less than an `async fn`
/// would, which keeps a state and copies the outcome on its way up.
pub type MaybeDetour<Next> = Either<Detour, Next>;

/// A stage's own work, boxed. It is a struct to hide the box's lifetime: with a lifetime in a
/// pipeline's type, the compiler's time doubles with each stage.
pub struct Detour(LocalBoxFuture<'static, Outcome>);

pub fn detour<Next>(work: impl Future<Output = Outcome> + 'static) -> MaybeDetour<Next> {
    Either::Left(Detour(Box::pin(work)))
}

impl Future for Detour {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        self.0.as_mut().poll(cx)
    }
}

impl<S> Stage for S where S: Service<Request, Response = Response, Error = Problem> + Copy + 'static {}
