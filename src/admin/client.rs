//! Talks to a running sidecar's admin port.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::INTENT;
use crate::http::ProxyError;
use crate::http::remote::{self, Remote, RemoteConnector};
use crate::route::Address;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(
        "no answer from a sidecar at {0}: {1}\n  help: is it running? `--admin` takes its `admin.listen`"
    )]
    Unreachable(Address, String),
    #[error(
        "{0} did not answer as a sidecar's admin port does: {1}\n  help: `--admin` takes its `admin.listen`"
    )]
    Unexpected(Address, String),
    #[error("{0}")]
    Refused(String),
}

/// Asks for a change, and reads the JSON that comes back.
pub async fn post<T: DeserializeOwned>(admin: &Address, target: &str) -> Result<T, AdminError> {
    ask(admin, Method::POST, target, Duration::MAX).await
}

pub async fn get<T: DeserializeOwned>(admin: &Address, target: &str) -> Result<T, AdminError> {
    ask(admin, Method::GET, target, TIMEOUT).await
}

async fn ask<T: DeserializeOwned>(
    admin: &Address,
    method: Method,
    target: &str,
    limit: Duration,
) -> Result<T, AdminError> {
    let unexpected = |why: &dyn ToString| AdminError::Unexpected(admin.clone(), why.to_string());
    let unreachable =
        |why: ProxyError| AdminError::Unreachable(admin.clone(), why.name().replace('_', " "));
    let request = http::Request::builder()
        .method(method)
        .uri(format!("http://localhost{target}"))
        .header(INTENT, "1");
    let request = request.body(Bytes::new()).map_err(|error| unexpected(&error))?;
    let sidecar = Remote::new(RemoteConnector::new(admin.clone()));
    let response = timeout(limit, sidecar.send(request))
        .await
        .map_err(|_| unreachable(ProxyError::ResponseTimeout))?
        .map_err(|error| unreachable(error.problem().error()))?;
    let status = response.status();
    let body = remote::read_body(response.into_body(), MAX_ANSWER_BYTES).await;
    let body = body.map_err(|error| unexpected(&error))?.to_bytes();
    if status == StatusCode::BAD_REQUEST
        && let Ok(AdminRefusal { detail }) = serde_json::from_slice(&body)
    {
        return Err(AdminError::Refused(detail));
    }
    serde_json::from_slice(&body)
        .ok()
        .filter(|_| status.is_success())
        .ok_or_else(|| unexpected(&status))
}

#[derive(serde::Deserialize)]
struct AdminRefusal {
    detail: String,
}
