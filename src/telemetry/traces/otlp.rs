//! Sends a batch of spans through opentelemetry-otlp's exporter, which encodes it and retries.
//!
//! The exporter reads `OTEL_*` variables for any setting that it is not given. The config has read
//! them already, and its file comes first, so every setting is given here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_otlp::{
    Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use tokio::time::timeout;

use super::channel;
use super::transport::{ExportResult, Transport};
use crate::config::{Otlp, Url};

const HTTP_PATH: &str = "/v1/traces";
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub struct Collector {
    url: Url,
    config: Otlp,
    resource: Resource,
    timeout: Duration,
    /// Kept only after a success, so that a connection that hangs is not used again.
    client: Option<(SpanExporter, Arc<Transport>)>,
}

impl Collector {
    pub fn new(config: &Otlp, resource: &BTreeMap<String, String>) -> Option<Self> {
        let attributes =
            resource.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        Some(Self {
            url: config.endpoint.clone()?,
            config: config.clone(),
            resource: Resource::builder_empty().with_attributes(attributes).build(),
            timeout: config.timeout.map_or(TIMEOUT, |timeout| timeout.0),
            client: None,
        })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub async fn export(&mut self, spans: Vec<SpanData>) -> ExportResult {
        let (exporter, transport) = self.client.take().map_or_else(|| self.new_client(), Ok)?;
        // The exporter's own timeout ends its retries, but not an attempt that hangs.
        let outcome = timeout(self.timeout, exporter.export(spans))
            .await
            .map_err(|_| "the collector did not answer in time")?;
        let unsent = || outcome.map(|()| None).map_err(|error| error.to_string());
        let rejection = transport.take_last_attempt().unwrap_or_else(unsent)?;
        self.client = Some((exporter, transport));
        Ok(rejection)
    }

    fn new_client(&self) -> Result<(SpanExporter, Arc<Transport>), String> {
        let transport = Arc::new(Transport::new(&self.url, &self.config));
        let retries = RetryPolicy::recommended()
            .with_max_retries(usize::MAX)
            .with_initial_delay(FIRST_PAUSE)
            .with_max_delay(self.timeout);
        let built = if self.config.is_grpc() {
            SpanExporter::builder()
                .with_tonic()
                .with_channel(channel::through(Arc::clone(&transport), self.url.uri.clone()))
                // The transport sets the headers, so those from the variables need not reach it.
                .with_interceptor(|_| Ok(tonic::Request::new(())))
                .with_retry_policy(retries)
                .with_timeout(self.timeout)
                .build()
        } else {
            SpanExporter::builder()
                .with_http()
                .with_protocol(Protocol::HttpBinary)
                .with_endpoint(http_url(&self.url, self.config.is_whole_url))
                .with_shared_http_client(Arc::<Transport>::clone(&transport))
                .with_retry_policy(retries)
                .with_timeout(self.timeout)
                .build()
        };
        // The builder's own error may quote the URL, whose query may hold a key.
        let mut exporter = built.map_err(|_| "the exporter does not accept this endpoint")?;
        exporter.set_resource(&self.resource);
        Ok((exporter, transport))
    }
}

fn http_url(Url { uri, .. }: &Url, is_whole: bool) -> String {
    if is_whole || uri.path().ends_with(HTTP_PATH) {
        return uri.to_string();
    }
    let scheme = uri.scheme_str().unwrap_or_default();
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("{scheme}://{authority}{}{HTTP_PATH}{query}", uri.path().trim_end_matches('/'))
}
