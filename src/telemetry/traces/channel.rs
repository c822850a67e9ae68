//! A tonic channel whose calls go through the [`Transport`].
//!
//! The gRPC exporter takes only tonic's own `Channel`, to which no layer can be added. So the
//! channel connects to an HTTP/2 server in memory, which hands each call to the transport. tonic
//! then reads only answers that were written here, which matters because it panics on a
//! `grpc-status-details-bin` that is not base64.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_http::HttpClient;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use super::transport::{GRPC_PREFIX_BYTES, Transport};
use crate::http::grpc;

const PIPE_BYTES: usize = 64 << 10;

/// The server's task ends when the channel is dropped.
pub fn through(transport: Arc<Transport>, collector: Uri) -> Channel {
    let server = hyper::service::service_fn(move |call| forward(Arc::clone(&transport), call));
    Endpoint::from(collector).connect_with_connector_lazy(tower::service_fn(move |_| {
        let (client_end, server_end) = tokio::io::duplex(PIPE_BYTES);
        let builder = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(builder.serve_connection(TokioIo::new(server_end), server.clone()));
        ready(Ok::<_, Infallible>(TokioIo::new(client_end)))
    }))
}

async fn forward(
    transport: Arc<Transport>,
    call: Request<Incoming>,
) -> hyper::Result<Response<Body>> {
    let (head, batch) = call.into_parts();
    let request = Request::from_parts(head, batch.collect().await?.to_bytes());
    let status = match transport.send_bytes(request).await {
        Ok(answer) => status_of(&answer),
        // The code that makes the exporter try again.
        Err(_) => Status::unavailable(""),
    };
    if status.code() != Code::Ok {
        return Ok(status.into_http());
    }
    // An empty message will do, since the transport has read the real one.
    let message = Full::new(Bytes::from_static(&[0; GRPC_PREFIX_BYTES]));
    let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
    Ok(Response::new(Body::new(message.with_trailers(ready(Some(Ok(trailers)))))))
}

/// With its details, which may say how long to wait before a retry.
fn status_of(answer: &Response<Bytes>) -> Status {
    let header = |name| answer.headers().get(name)?.to_str().ok();
    let code = header("grpc-status").map_or_else(
        || Code::from_i32(grpc::Code::of_http_status(answer.status()) as i32),
        |code| Code::from_bytes(code.as_bytes()),
    );
    let details = header("grpc-status-details-bin")
        .and_then(|text| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok());
    Status::with_details(code, "", details.unwrap_or_default().into())
}
