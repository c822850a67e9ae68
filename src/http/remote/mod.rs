//! The HTTP client of the commands and of the sidecar's own calls, away from the data path.
//!
//! It follows no redirect and obeys no proxy variable.

mod connector;
mod error;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::{BodyExt, Collected, Full, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

pub use self::connector::RemoteConnector;
pub use self::error::RemoteError;
use super::{MAX_FIELDS, MAX_HEAD_BYTES};

/// Enough for the demo's load. Every other user sends one request at a time.
const MAX_IDLE_CONNECTIONS: usize = 256;

pub const OWN_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("nearside/", env!("CARGO_PKG_VERSION")));

/// A client of one server. It keeps connections open for later requests, until it is dropped.
#[derive(Clone)]
pub struct Remote(Client<RemoteConnector, Full<Bytes>>);

impl Remote {
    pub fn new(connector: RemoteConnector) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .http2_only(connector.is_http2())
            .http1_max_headers(MAX_FIELDS)
            .http1_max_buf_size(MAX_HEAD_BYTES as usize)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .build(connector);
        Self(client)
    }

    /// Returns with the head of the response. The request's URI must be absolute, but the
    /// connector alone decides where it goes.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>, RemoteError> {
        self.0.request(request.map(Full::new)).await.map_err(RemoteError::new)
    }

    /// Returns with the whole response, its trailers among its headers. Fails if the body has more
    /// than `max_bytes`.
    pub async fn fetch(
        &self,
        request: Request<Bytes>,
        max_bytes: usize,
    ) -> Result<Response<Bytes>, RemoteError> {
        let (mut head, body) = self.send(request).await?.into_parts();
        let body = read_body(body, max_bytes).await?;
        head.headers.extend(body.trailers().cloned().unwrap_or_default());
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

pub async fn read_body(body: Incoming, max_bytes: usize) -> Result<Collected<Bytes>, RemoteError> {
    Limited::new(body, max_bytes).collect().await.map_err(RemoteError::new)
}
