//! Requests, written as a sentence: `sidecar.get("/me").bearer("ann").await`.

use std::net::SocketAddr;
use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;

use super::in_time;

/// Awaiting it sends it on a new HTTP/1.1 connection.
#[derive(Clone)]
pub struct Call {
    to: SocketAddr,
    request: Request<Full<Bytes>>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub enum Connection {
    H1(http1::SendRequest<Full<Bytes>>),
    H2(http2::SendRequest<Full<Bytes>>),
}

impl Call {
    pub fn to(address: SocketAddr, target: &str) -> Self {
        Self { to: address, request: Request::get(target).body(Full::default()).unwrap() }
    }

    pub fn method(mut self, method: &str) -> Self {
        *self.request.method_mut() = method.parse().unwrap();
        self
    }

    /// Adds a line, whatever lines of that name there are already.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.request
            .headers_mut()
            .append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        self
    }

    pub fn bearer(self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    pub fn customer(self, id: &str) -> Self {
        self.header("x-customer-id", id)
    }

    pub fn user(self, id: &str) -> Self {
        self.header("x-user-id", id)
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = Full::new(body.into());
        self
    }

    pub async fn text(self) -> String {
        self.await.text()
    }

    pub async fn status(self) -> u16 {
        self.await.status
    }

    /// Returns at the response's head.
    pub async fn open(self) -> Response<Incoming> {
        Connection::h1(self.to).await.open(self).await.unwrap()
    }

    pub async fn over_h2(self) -> Answer {
        Connection::h2(self.to).await.send(self).await.unwrap()
    }
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = Pin<Box<dyn Future<Output = Answer> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { Connection::h1(self.to).await.send(self).await.unwrap() })
    }
}

impl Connection {
    pub async fn h1(address: SocketAddr) -> Self {
        Self::h1_on(TcpStream::connect(address).await.unwrap()).await
    }

    pub async fn h1_on(socket: TcpStream) -> Self {
        let handshake = http1::Builder::new().max_headers(1000).handshake(TokioIo::new(socket));
        let (sender, driver) = handshake.await.unwrap();
        tokio::spawn(driver);
        Self::H1(sender)
    }

    pub async fn h2(address: SocketAddr) -> Self {
        Self::h2_on(TcpStream::connect(address).await.unwrap()).await.unwrap()
    }

    pub async fn h2_on(socket: TcpStream) -> hyper::Result<Self> {
        socket.set_nodelay(true).unwrap();
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let handshake = builder.max_header_list_size(1 << 20).handshake(TokioIo::new(socket));
        let (sender, driver) = handshake.await?;
        tokio::spawn(driver);
        Ok(Self::H2(sender))
    }

    /// Another handle to an HTTP/2 connection.
    pub fn share(&self) -> Option<Self> {
        match self {
            Self::H1(_) => None,
            Self::H2(sender) => Some(Self::H2(sender.clone())),
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::H1(sender) => sender.is_closed(),
            Self::H2(sender) => sender.is_closed(),
        }
    }

    pub async fn open(&mut self, call: Call) -> hyper::Result<Response<Incoming>> {
        let Call { to, mut request } = call;
        let host = request.headers_mut().remove("host");
        let host = host.map_or(to.to_string(), |host| host.to_str().unwrap().to_owned());
        match self {
            Self::H1(sender) => {
                request.headers_mut().insert("host", host.parse().unwrap());
                sender.ready().await?;
                in_time("response", sender.send_request(request)).await
            }
            Self::H2(sender) => {
                if request.uri().scheme().is_none() {
                    *request.uri_mut() = format!("http://{host}{}", request.uri()).parse().unwrap();
                }
                in_time("response", sender.send_request(request)).await
            }
        }
    }

    pub async fn send(&mut self, call: Call) -> hyper::Result<Answer> {
        Answer::read(self.open(call).await?).await
    }
}

impl Answer {
    pub async fn read(response: Response<Incoming>) -> hyper::Result<Self> {
        let (head, body) = response.into_parts();
        let body = in_time("body", body.collect()).await?;
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes() })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// All of a header's lines as one; empty when it is absent.
    pub fn header(&self, name: &str) -> String {
        let lines = self.headers.get_all(name).into_iter().map(|line| line.to_str().unwrap());
        lines.collect::<Vec<_>>().join(", ")
    }
}
