//! Probes the app as the kubelet would. The kubelet's own connection would end at the sidecar,
//! where a dead app looks alive and strict TLS refuses a live one.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, LOCATION, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version};
use http_body_util::{BodyExt, Limited};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::KubeError;
use crate::config::Address;
use crate::http::{Body, Problem, Request, Response, fields};
use crate::net::tls::Connector;
use crate::upstream::{Client, Destination, Terms};

const MAX_REDIRECTS: usize = 10;
/// A message of two bytes, whose first field is 1.
const GRPC_SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

#[derive(Debug, Clone, Deserialize, Serialize)]
pub struct Probe {
    pub port: u16,
    pub seconds: u32,
    pub check: Check,
}

#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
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
        let (client, app) = (Client::new(Arc::default()), SocketAddr::new(pod, self.port));
        let check = async {
            match &self.check {
                Check::Tcp => {
                    let connected = client.connect(&Destination::App(Address::Ip(app))).await;
                    connected.map(drop).map_err(|problem| problem.detail().into())
                }
                Check::Http { path, is_tls, headers } => {
                    get(&client, app, *is_tls, path, &headers_for(app, headers, kubelet)?).await
                }
                Check::Grpc { service } => check_health(&client, app, service).await,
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
    client: &Client,
    mut app: SocketAddr,
    mut is_tls: bool,
    path: &str,
    headers: &HeaderMap,
) -> Result<(), KubeError> {
    let mut target = format!("/{}", path.strip_prefix('/').unwrap_or(path)).replace(' ', "%20");
    for _ in 0..MAX_REDIRECTS {
        let mut request = http::Request::get(&target).body(Body::Empty)?;
        request.headers_mut().clone_from(headers);
        let response = send(client, app, is_tls, request).await?;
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

async fn check_health(client: &Client, app: SocketAddr, service: &str) -> Result<(), KubeError> {
    let mut message = Vec::new();
    prost::encoding::string::encode(1, &service.to_owned(), &mut message);
    let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
    let request = http::Request::post(format!("http://{app}/grpc.health.v1.Health/Check"))
        .version(Version::HTTP_2)
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .body(Body::Whole(frame.into()))?;
    let body = send(client, app, false, request).await?.into_body();
    let body = Limited::new(body, 4096).collect().await?;
    let is_ok =
        body.trailers().and_then(|all| all.get("grpc-status")).is_some_and(|code| code == "0");
    if is_ok && body.to_bytes() == GRPC_SERVING {
        Ok(())
    } else {
        Err("the app is not serving".into())
    }
}

async fn send(
    client: &Client,
    app: SocketAddr,
    is_tls: bool,
    request: http::Request<Body>,
) -> Result<Response, KubeError> {
    let tls = is_tls.then(Connector::unverified).transpose()?.map(Arc::new);
    let destination = Destination::Pod(Address::Ip(app), Arc::<Terms>::default(), tls);
    let response = client.send(&destination, None, Request::new(request), Instant::now()).await;
    response.map_err(|problem| problem.detail().into())
}
