//! The connection to the control plane.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::header::{AUTHORIZATION, USER_AGENT};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::config::{File, Url};
use crate::http::remote::{OWN_USER_AGENT, Remote, RemoteConnector};
use crate::kube::KubeError;
use crate::kube::pod::{CONTROL_PORT, IDENTITY_DIRECTORY, control_host};
use crate::net::tls::Connector;

const MAX_ANSWER_BYTES: usize = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct ControlClient {
    url: Url,
    /// The roots last received. The kubelet can take a minute or two to update the pod's file.
    roots: Arc<Mutex<String>>,
    remote: Option<Remote>,
}

impl ControlClient {
    pub fn new(namespace: &str) -> Result<Self, KubeError> {
        let url = format!("https://{}:{CONTROL_PORT}", control_host(namespace)).parse()?;
        Ok(Self { url, roots: Arc::default(), remote: None })
    }

    pub fn another(&self) -> Self {
        Self { url: self.url.clone(), roots: Arc::clone(&self.roots), remote: None }
    }

    pub fn trust(&self, roots: &str) {
        roots.clone_into(&mut self.roots.lock());
    }

    /// `None` when nothing has changed. It is safe to cancel.
    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        path: &str,
        question: &impl Serialize,
        limit: Duration,
    ) -> Result<Option<T>, KubeError> {
        let answer = timeout(limit, self.exchange(path, question)).await;
        let answer = answer.unwrap_or_else(|_| Err("no answer in time".into()));
        if answer.is_err() {
            // The next connection may reach another replica.
            self.remote = None;
        }
        answer
    }

    async fn exchange<T: DeserializeOwned>(
        &mut self,
        path: &str,
        question: &impl Serialize,
    ) -> Result<Option<T>, KubeError> {
        let remote =
            self.remote.get_or_insert_with(|| new_remote(&self.url, Arc::clone(&self.roots)));
        let mut uri = self.url.uri.clone().into_parts();
        uri.path_and_query = Some(path.parse()?);
        let request = http::Request::post(uri)
            .header(AUTHORIZATION, format!("Bearer {}", read_identity("token")?.trim()))
            .header(USER_AGENT, OWN_USER_AGENT)
            .body(serde_json::to_vec(question)?.into())?;
        let answer = remote.fetch(request, MAX_ANSWER_BYTES).await?;
        match answer.status() {
            StatusCode::OK => Ok(Some(serde_json::from_slice(answer.body())?)),
            StatusCode::NO_CONTENT => Ok(None),
            status => {
                let problem: serde_json::Value =
                    serde_json::from_slice(answer.body()).unwrap_or_default();
                Err(format!("{status}: {}", problem["detail"].as_str().unwrap_or_default()).into())
            }
        }
    }
}

fn new_remote(url: &Url, heard_roots: Arc<Mutex<String>>) -> Remote {
    let tls = move || {
        let roots = format!("{}\n{}", read_identity("ca.crt")?, heard_roots.lock());
        Connector::remote(Some(&File::of("ca.crt", &roots)), None)
    };
    let connector = RemoteConnector::new(url.address.clone());
    Remote::new(connector.with_tls(tls).with_http2().with_timeout(CONNECT_TIMEOUT))
}

fn read_identity(name: &str) -> Result<String, String> {
    let path = Path::new(IDENTITY_DIRECTORY).join(name);
    std::fs::read_to_string(&path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))
}
