//! gRPC's statuses, and calls that fail.

mod causes;
mod counts;
mod endpoints;
mod silence;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::ResponseFuture;
use http::{HeaderMap, Request, Response};
use http_body::Frame;

use crate::support::{Call, H2Client, Origin, in_time, read_to_end, reply, streamed};

const GRPC: (&str, &str) = ("content-type", "application/grpc");
/// An empty message.
const MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

fn rpc(call: Call) -> Call {
    call.method("POST").header(GRPC.0, GRPC.1).header("te", "trailers").body(MESSAGE)
}

fn head() -> Response<()> {
    Response::builder().header(GRPC.0, GRPC.1).body(()).unwrap()
}

/// Starts a call to the service `app`.
async fn start(client: &H2Client) -> ResponseFuture {
    let request = Request::post("http://app/Shop/Watch").header(GRPC.0, GRPC.1).body(()).unwrap();
    let (response, mut upload) = client.start(request, false).await;
    upload.send_data(MESSAGE, true).unwrap();
    response
}

/// The `grpc-status` in the trailers.
async fn status_at_end(mut body: RecvStream) -> Result<String, h2::Error> {
    read_to_end(&mut body).await?;
    let trailers = in_time("trailers", body.trailers()).await?.unwrap_or_default();
    Ok(trailers["grpc-status"].to_str().unwrap().to_owned())
}

/// A server that ends each call with the status in its `x-status`: in the head if it has `x-early`,
/// and otherwise in trailers after a message. `status` stands in for a missing `x-status`.
async fn server(status: u16) -> Origin {
    Origin::new(move |seen| async move {
        let status: u16 = seen.header("x-status").parse().unwrap_or(status);
        if !seen.header("x-early").is_empty() {
            return reply(200, &[GRPC, ("grpc-status", &status.to_string())], "");
        }
        let (frames, response) = streamed(&[GRPC]);
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.into())]);
        for frame in [Frame::data(MESSAGE), Frame::trailers(trailers)] {
            frames.send(Ok(frame)).unwrap();
        }
        response
    })
    .await
}
