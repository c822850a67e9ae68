//! A server that the sidecar calls for itself, away from the data path.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{HOST, USER_AGENT};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::LocalExecutor;
use crate::config::{File, Url};
use crate::net::{Dialer, Reach, Task, tls};

pub type RemoteError = Box<dyn Error + Send + Sync>;

pub struct Remote {
    pub url: Url,
    /// In place of the system's roots.
    pub ca: Option<File>,
    /// A certificate and its key.
    pub identity: Option<(File, File)>,
    pub speaks_http2: bool,
    pub max_answer_bytes: usize,
}

pub struct Connection {
    sender: Sender,
    _driver: Task,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

pub struct Answer {
    pub status: StatusCode,
    /// With the trailers.
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Remote {
    pub fn at(url: Url) -> Self {
        Self { url, ca: None, identity: None, speaks_http2: false, max_answer_bytes: 1 << 20 }
    }

    pub async fn connect(&self) -> Result<Connection, RemoteError> {
        let stream = Dialer::default().dial(&self.url.address, Reach::Endpoint).await?;
        if !self.url.is_https() {
            return self.shake_hands(stream).await;
        }
        let identity = self.identity.as_ref().map(|(cert, key)| (cert, key));
        let mut config = tls::client(self.ca.as_ref(), identity)?;
        config.alpn_protocols.push(if self.speaks_http2 { "h2" } else { "http/1.1" }.into());
        let host = self.url.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())?;
        self.shake_hands(TlsConnector::from(Arc::new(config)).connect(name, stream).await?).await
    }

    /// The request's target is a path, to which this adds the server.
    pub async fn send(
        &self,
        connection: &mut Connection,
        mut request: http::Request<Full<Bytes>>,
    ) -> Result<Answer, RemoteError> {
        let host = self.url.uri.authority().map_or("", |authority| authority.as_str());
        let agent = HeaderValue::from_static(concat!("nearside/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        let response = match &mut connection.sender {
            Sender::Http1(sender) => {
                request.headers_mut().insert(HOST, host.parse()?);
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => {
                let scheme = self.url.uri.scheme_str().unwrap_or_default();
                *request.uri_mut() = format!("{scheme}://{host}{}", request.uri()).parse()?;
                sender.send_request(request).await?
            }
        };
        let (mut head, body) = response.into_parts();
        let body = Limited::new(body, self.max_answer_bytes).collect().await?;
        head.headers.extend(body.trailers().cloned().unwrap_or_default());
        Ok(Answer { status: head.status, headers: head.headers, body: body.to_bytes() })
    }

    async fn shake_hands(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> Result<Connection, RemoteError> {
        let io = TokioIo::new(stream);
        let (sender, driver) = if self.speaks_http2 {
            let (sender, driver) = http2::handshake(LocalExecutor, io).await?;
            (Sender::Http2(sender), Task::spawn(async { drop(driver.await) }))
        } else {
            let (sender, driver) = http1::handshake(io).await?;
            (Sender::Http1(sender), Task::spawn(async { drop(driver.await) }))
        };
        Ok(Connection { sender, _driver: driver })
    }
}

impl Connection {
    pub fn is_open(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => !sender.is_closed(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }
}
