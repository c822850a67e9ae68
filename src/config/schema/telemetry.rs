//! The keys for traces and logs.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{FieldName, File, Hidden, HumanDuration, Ratio, Url};

section! {
    /// Traces and logs. The standard OTEL_* variables fill in what is not set here.
    #[derive(Default)]
    #[serde(default)]
    pub struct Telemetry {
        pub otlp: Option<Otlp>,
        /// The share of the traces that start here that are recorded. Default: 1.0.
        pub sample: Option<Ratio>,
        /// Attributes of every span's resource.
        pub resource: BTreeMap<String, String>,
        /// Whether every request is logged.
        pub access_log: bool,
        #[serde(skip)]
        pub ignored_variables: Vec<String>,
    }

    /// Where spans are sent.
    #[derive(Default)]
    #[serde(default)]
    pub struct Otlp {
        /// The collector. Over HTTP, `/v1/traces` is added unless the path ends so.
        pub endpoint: Option<Url>,
        /// Default: `http` for port 4318 or a URL with a path, else `grpc`.
        pub protocol: Option<OtlpProtocol>,
        /// Sent with every export, and never shown.
        pub headers: BTreeMap<FieldName, Hidden>,
        /// The roots for `https`. Default: the system's.
        pub ca: Option<File>,
        /// A client certificate, for a collector that asks for one.
        pub cert: Option<File>,
        pub key: Option<File>,
        /// For one export, retries included. Default: 10s.
        pub timeout: Option<HumanDuration>,
        /// The longest that a span waits for others. Default: 1s.
        pub delay: Option<HumanDuration>,
        /// Spans that may wait. Further ones are dropped, and counted. Default: 4096.
        pub max_queue: Option<NonZeroU32>,
        /// Spans in one export. Default: 512.
        pub max_batch: Option<NonZeroU32>,
        /// Whether the endpoint is to be used just as it is.
        #[serde(skip)]
        pub is_whole_url: bool,
    }
}

choice! {
    pub enum OtlpProtocol {
        Grpc,
        /// Protobuf over HTTP.
        #[serde(alias = "http/protobuf")]
        Http,
    }
}

impl Otlp {
    pub fn is_grpc(&self) -> bool {
        let looks_like_http = |url: &Url| url.uri.port_u16() == Some(4318) || url.uri.path() != "/";
        let by_default = !self.endpoint.as_ref().is_some_and(looks_like_http);
        self.protocol.map_or(by_default, |protocol| protocol == OtlpProtocol::Grpc)
    }
}
