//! Talks to a running sidecar's admin port.

use std::sync::Arc;
use std::time::Duration;

use http::header::HOST;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::INTENT;
use crate::config::Address;
use crate::http::{Body, Request};
use crate::upstream::{Client, Destination};

const PATIENCE: Duration = Duration::from_secs(5);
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
    ask(admin, Method::POST, target, None).await
}

pub async fn get<T: DeserializeOwned>(admin: &Address, target: &str) -> Result<T, AdminError> {
    ask(admin, Method::GET, target, Some(PATIENCE)).await
}

async fn ask<T: DeserializeOwned>(
    admin: &Address,
    method: Method,
    target: &str,
    patience: Option<Duration>,
) -> Result<T, AdminError> {
    let unexpected = |why: &dyn ToString| AdminError::Unexpected(admin.clone(), why.to_string());
    let request = http::Request::builder()
        .method(method)
        .uri(target)
        .header(HOST, "localhost")
        .header(INTENT, "1");
    let request = request.body(Body::Empty).map_err(|error| unexpected(&error))?;
    let response = Client::new(Arc::default())
        .send(
            &Destination::Asked(admin.clone(), Arc::default()),
            patience,
            Request::new(request),
            Instant::now(),
        )
        .await
        .map_err(|problem| {
            AdminError::Unreachable(admin.clone(), problem.error().name().replace('_', " "))
        })?;
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(|error| unexpected(&error))?.to_bytes();
    if status == StatusCode::BAD_REQUEST
        && let Ok(Refusal { detail }) = serde_json::from_slice(&body)
    {
        return Err(AdminError::Refused(detail));
    }
    serde_json::from_slice(&body)
        .ok()
        .filter(|_| status.is_success())
        .ok_or_else(|| unexpected(&status))
}

#[derive(serde::Deserialize)]
struct Refusal {
    detail: String,
}
