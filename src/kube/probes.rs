//! Probes the app as the kubelet would. The kubelet's own connection would end at the sidecar,
//! where a dead app looks alive and strict TLS refuses a live one.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, LOCATION, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::KubeError;
use crate::http::remote::{self, Remote, RemoteConnector};
use crate::http::{Problem, fields};
use crate::net::tls::Connector;
use crate::net::{AddressSource, Dialer};
use crate::route::Address;

const MAX_REDIRECTS: usize = 10;
/// A message of two bytes, whose first field is 1.
const GRPC_SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

#[derive(Debug, Clone, Deserialize, Serialize)]
pub struct Probe {
    pub port: u16,
    pub seconds: u32,
    pub check: ProbeCheck,
}

#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProbeCheck {
    Tcp,
    Http { path: String, is_tls: bool, headers: Vec<(String, String)> },
    Grpc { service: String },
}

pub struct Probes {
    pub(super) pod: IpAddr,
    pub(super) all: Vec<Probe>,
}

impl Probes {
    /// `None` if there is no probe of that number.
    pub async fn run(&self, number: &str, kubelet: &HeaderMap) -> Option<Result<(), Problem>> {
        let result = self.all.get(number.parse::<usize>().ok()?)?.run(self.pod, kubelet).await;
        Some(result.map_err(|error| {
            Problem::refusal(StatusCode::SERVICE_UNAVAILABLE, format!("the probe failed: {error}"))
        }))
    }
}

impl Probe {
    pub async fn run(&self, pod: IpAddr, kubelet: &HeaderMap) -> Result<(), KubeError> {
        let app = SocketAddr::new(pod, self.port);
        let check = async {
            match &self.check {
                ProbeCheck::Tcp => {
                    let connected =
                        Dialer::default().dial(&Address::Ip(app), AddressSource::App).await;
                    connected.map(drop).map_err(|error| Problem::from(&error).detail().into())
                }
                ProbeCheck::Http { path, is_tls, headers } => {
                    get(app, *is_tls, path, &headers_for(app, headers, kubelet)?).await
                }
                ProbeCheck::Grpc { service } => check_health(app, service).await,
            }
        };
        timeout(Duration::from_secs(self.seconds.into()), check).await?
    }
}

fn headers_for(
    app: SocketAddr,
    given: &[(String, String)],
    kubelet: &HeaderMap,
) -> Result<HeaderMap, KubeError> {
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        headers.append(name.parse::<HeaderName>()?, value.parse()?);
    }
    headers.entry(HOST).or_insert(app.to_string().parse()?);
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    if let Some(agent) = kubelet.get(USER_AGENT) {
        headers.entry(USER_AGENT).or_insert(agent.clone());
    }
    // An empty value is how a probe asks for no header.
    let empty: Vec<_> = [ACCEPT, USER_AGENT]
        .into_iter()
        .filter(|name| headers.get(name).is_some_and(HeaderValue::is_empty))
        .collect();
    fields::remove_where(&mut headers, |name| empty.contains(name));
    headers.insert(CONNECTION, fields::CLOSE);
    Ok(headers)
}

/// A redirect is followed within the pod, and one that leaves it counts as success.
async fn get(
    mut app: SocketAddr,
    mut is_tls: bool,
    path: &str,
    headers: &HeaderMap,
) -> Result<(), KubeError> {
    let mut target = format!("/{}", path.strip_prefix('/').unwrap_or(path)).replace(' ', "%20");
    for _ in 0..MAX_REDIRECTS {
        let mut request = Request::get(format!("http://{app}{target}")).body(Bytes::new())?;
        request.headers_mut().clone_from(headers);
        let plain = RemoteConnector::new(Address::Ip(app));
        let connector = if is_tls { plain.with_tls(Connector::unverified) } else { plain };
        let response = send(connector, request).await?;
        let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let location = match (response.status().as_u16(), location) {
            (301..=303 | 307 | 308, Some(location)) => location,
            (200..400, _) => return Ok(()),
            (status, _) => return Err(format!("the app answered {status}").into()),
        };
        target = if location.contains("://") {
            let url: Uri = location.parse()?;
            is_tls = url.scheme_str() == Some("https");
            app.set_port(url.port_u16().unwrap_or(if is_tls { 443 } else { 80 }));
            if Address::from_host(url.host().unwrap_or_default(), app.port())
                != Some(Address::Ip(app))
            {
                return Ok(());
            }
            url.path_and_query().map_or("/".to_owned(), ToString::to_string)
        } else if location.starts_with('/') {
            location.to_owned()
        } else {
            let path = target.split('?').next().unwrap_or_default();
            format!("{}/{location}", path.rsplit_once('/').map_or("", |(directory, _)| directory))
        };
    }
    Err("the app redirected ten times".into())
}

async fn check_health(app: SocketAddr, service: &str) -> Result<(), KubeError> {
    let mut message = Vec::new();
    prost::encoding::string::encode(1, &service.to_owned(), &mut message);
    let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
    let request = Request::post(format!("http://{app}/grpc.health.v1.Health/Check"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .body(frame.into())?;
    let response = send(RemoteConnector::new(Address::Ip(app)).with_http2(), request).await?;
    let body = remote::read_body(response.into_body(), 4096).await?;
    let is_ok =
        body.trailers().and_then(|all| all.get("grpc-status")).is_some_and(|code| code == "0");
    if is_ok && body.to_bytes() == GRPC_SERVING {
        Ok(())
    } else {
        Err("the app is not serving".into())
    }
}

async fn send(
    connector: RemoteConnector,
    request: Request<Bytes>,
) -> Result<Response<Incoming>, KubeError> {
    Remote::new(connector).send(request).await.map_err(|error| error.problem().detail().into())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use http_body_util::{BodyExt, Full};
    use hyper::service::service_fn;
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use hyper_util::server::conn::auto;
    use tokio::net::TcpListener;

    use super::*;

    const POD: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    async fn start_app() -> u16 {
        let listener = TcpListener::bind((POD, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let app = service_fn(async |request: Request<Incoming>| {
            let head = Response::builder();
            let head = match request.uri().path() {
                "/moved" => head.status(302).header(LOCATION, "up"),
                "/round" => head.status(302).header(LOCATION, "/round"),
                "/up" if !request.headers().contains_key(USER_AGENT) => head,
                "/grpc.health.v1.Health/Check" => head,
                _ => head.status(500),
            };
            let trailers = async { Some(Ok(fields::from_lines(&["grpc-status: 0"]))) };
            head.body(Full::new(GRPC_SERVING).with_trailers(trailers))
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(socket), app).into_owned());
            }
        });
        port
    }

    async fn run(port: u16, check: ProbeCheck) -> String {
        let probed = Probe { port, seconds: 20, check }.run(POD, &HeaderMap::new()).await;
        probed.map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    fn http(path: &str) -> ProbeCheck {
        ProbeCheck::Http { path: path.into(), is_tls: false, headers: Vec::new() }
    }

    #[tokio::test]
    async fn each_kind_of_probe_reaches_the_app_and_says_why_it_failed() {
        let port = start_app().await;
        assert_eq!(run(port, ProbeCheck::Tcp).await, "ok");
        assert_eq!(run(port, ProbeCheck::Grpc { service: String::new() }).await, "ok");
        assert_eq!(run(port, http("moved")).await, "ok");
        assert_eq!(run(port, http("/round")).await, "the app redirected ten times");
        assert_eq!(run(port, http("/down")).await, "the app answered 500");

        // Bound, so that no other test takes the port, but not listening.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind((POD, 0).into()).unwrap();
        for check in [ProbeCheck::Tcp, http("/up")] {
            let said = run(closed.local_addr().unwrap().port(), check).await;
            assert_eq!(said, "the upstream refused the connection");
        }
    }
}
