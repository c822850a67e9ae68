//! What a pipeline is made of.

use tower::Service;

use super::{Problem, Request, Response};

/// One stage of a pipeline, together with all the stages below it.
///
/// A stage holds no state: what it needs is on the request, or among the policies of the request's
/// route. So it is `Copy`, and work that outlives its request calls the same `next` as any other.
pub trait Stage: Service<Request, Response = Response, Error = Problem> + Copy + 'static {
    /// Calls it without `poll_ready`, since a stage with no state has no capacity to wait for.
    fn send(mut self, request: Request) -> Self::Future {
        self.call(request)
    }
}

impl<S> Stage for S where S: Service<Request, Response = Response, Error = Problem> + Copy + 'static {}
