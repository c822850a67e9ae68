//! The connection to the control plane.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use http::header::AUTHORIZATION;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::config::{File, Url};
use crate::http::remote::{Connection, Remote};
use crate::kube::KubeError;
use crate::kube::pod::{CONTROL_PORT, IDENTITY_DIRECTORY, control_host};

const MAX_ANSWER_BYTES: usize = 32 << 20;
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

pub struct Link {
    url: Url,
    /// As last heard. The kubelet can take a minute or two to bring them to the pod's file.
    roots: Rc<RefCell<String>>,
    connection: Option<Connection>,
}

impl Link {
    pub fn new(namespace: &str) -> Result<Self, KubeError> {
        let url = format!("https://{}:{CONTROL_PORT}", control_host(namespace)).parse()?;
        Ok(Self { url, roots: Rc::default(), connection: None })
    }

    pub fn another(&self) -> Self {
        Self { url: self.url.clone(), roots: Rc::clone(&self.roots), connection: None }
    }

    pub fn trust(&self, roots: &str) {
        roots.clone_into(&mut self.roots.borrow_mut());
    }

    /// `None` when there is no news. It is safe to cancel.
    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        path: &str,
        question: &impl Serialize,
        patience: Duration,
    ) -> Result<Option<T>, KubeError> {
        let answer = timeout(patience, self.exchange(path, question)).await;
        let answer = answer.unwrap_or_else(|_| Err("no answer in time".into()));
        if answer.is_err() {
            // The next connection may reach another replica.
            self.connection = None;
        }
        answer
    }

    async fn exchange<T: DeserializeOwned>(
        &mut self,
        path: &str,
        question: &impl Serialize,
    ) -> Result<Option<T>, KubeError> {
        let read = |name: &str| {
            let path = Path::new(IDENTITY_DIRECTORY).join(name);
            std::fs::read_to_string(&path)
                .map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let mut remote = Remote::at(self.url.clone());
        (remote.speaks_http2, remote.max_answer_bytes) = (true, MAX_ANSWER_BYTES);
        let connection = if let Some(open) = self.connection.take().filter(Connection::is_open) {
            open
        } else {
            let roots = format!("{}\n{}", read("ca.crt")?, self.roots.borrow());
            remote.ca = Some(File::of("ca.crt", &roots));
            timeout(CONNECT_PATIENCE, remote.connect())
                .await
                .map_err(|_| "no connection in time")??
        };
        let request = http::Request::post(path)
            .header(AUTHORIZATION, format!("Bearer {}", read("token")?.trim()))
            .body(serde_json::to_vec(question)?.into())?;
        let answer = remote.send(self.connection.insert(connection), request).await?;
        match answer.status {
            StatusCode::OK => Ok(Some(serde_json::from_slice(&answer.body)?)),
            StatusCode::NO_CONTENT => Ok(None),
            status => {
                let problem: serde_json::Value =
                    serde_json::from_slice(&answer.body).unwrap_or_default();
                Err(format!("{status}: {}", problem["detail"].as_str().unwrap_or_default()).into())
            }
        }
    }
}
