//! The HTTP client of the demo's load and of its services.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http::request::Builder;
use http::{Response, Uri};
use tokio::time::timeout;

use super::DemoError;
use crate::http::remote::{Remote, RemoteConnector};
use crate::route::Address;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// Keeps connections to each of the demo's few addresses.
#[derive(Default)]
pub struct DemoClient(RefCell<HashMap<Address, Remote>>);

impl DemoClient {
    /// The request's URI is a path, and its `Host` header names the service.
    pub async fn fetch(&self, to: Address, request: Builder) -> Result<Response<Bytes>, DemoError> {
        let failed = |why: &dyn ToString| DemoError::Failed(why.to_string());
        let mut request = request.body(Bytes::new()).map_err(|error| failed(&error))?;
        let uri = Uri::try_from(format!("http://{to}{}", request.uri()));
        *request.uri_mut() = uri.map_err(|error| failed(&error))?;
        let connect = |to: &Address| Remote::new(RemoteConnector::new(to.clone()));
        let remote = self.0.borrow_mut().entry(to).or_insert_with_key(connect).clone();
        timeout(TIMEOUT, remote.fetch(request, MAX_ANSWER_BYTES))
            .await
            .map_err(|_| failed(&format!("the upstream did not answer within {TIMEOUT:?}")))?
            .map_err(|error| failed(&error.problem().detail()))
    }
}
