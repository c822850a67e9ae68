//! Every metric, by name. The names are a public interface.

use std::sync::{Arc, LazyLock};

use http::HeaderMap;
use http::header::ACCEPT;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::meter::Histogram;
use super::process::Process;
use super::table::MetricFamily;
use super::{Counter, Gauge};
use crate::config::Mode;
use crate::http::page::ok;
use crate::http::{Response, fields};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

macro_rules! metrics {
    ($($name:ident: $type:ty = $help:literal;)*) => {
        #[cfg_attr(not(feature = "control"), expect(dead_code, reason = "some are the control plane's"))]
        pub struct Metrics {
            registry: Registry,
            $(pub $name: $type,)*
        }

        impl Metrics {
            fn new() -> Self {
                let mut root = Registry::default();
                root.register_collector(Box::new(Process::new()));
                let registry = root.sub_registry_with_prefix("nearside");
                let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
                registry.register("build", "The version that is running", version);
                $(
                    let $name = <$type>::default();
                    registry.register(stringify!($name), $help, $name.clone());
                )*
                Self { registry: root, $($name),* }
            }
        }
    };
}

metrics! {
    requests: MetricFamily<Counter> = "Requests answered, by status code";
    request_duration_seconds: MetricFamily<Histogram> = "Time from a request's headers to its response's";
    grpc_responses: MetricFamily<Counter> = "gRPC calls that have ended, by their status";
    failures: MetricFamily<Counter> = "Requests that failed with a 5xx or a gRPC server error, or were abandoned";
    errors: MetricFamily<Counter> = "Answers that the sidecar made itself, by Proxy-Status error";
    calls_asked: MetricFamily<Counter> = "Calls that the app made";
    calls_sent: MetricFamily<Counter> = "Calls that left the pod";
    calls_saved: MetricFamily<Counter> = "Calls that needed no trip of their own, by remedy";
    calls_not_saved: MetricFamily<Counter> = "Calls that had to be sent, by reason";
    backend_calls_asked: MetricFamily<Counter> = "Calls that a backend was chosen for, saved ones included";
    backend_requests: MetricFamily<Counter> = "Tries that were sent to a backend, by status code";
    backend_request_duration_seconds: MetricFamily<Histogram> = "Time from such a try to its response's headers";
    backend_grpc_responses: MetricFamily<Counter> = "Such tries of gRPC calls, by their status";
    backend_failures: MetricFamily<Counter> = "Such tries that failed, or were abandoned";
    backend_errors: MetricFamily<Counter> = "Such tries that got no answer, by Proxy-Status error";
    observed_calls: MetricFamily<Counter> = "Calls that `enforce` would have saved, by how its answer compares";
    observed_refusals: MetricFamily<Counter> = "Requests that `enforce` would have refused";
    connections_accepted: MetricFamily<Counter> = "Connections accepted";
    connections_open: MetricFamily<Gauge> = "Connections open";
    buffer_bytes: Gauge = "Memory that requests in flight hold";
    buffer_max_bytes: Gauge = "The budget for that memory";
    buffer_skips: MetricFamily<Counter> = "Optional work that was skipped because the budget was filling, by kind";
    memory_limit_bytes: Gauge = "The container's memory limit, or 0 if it has none";
    memory_refusals: Counter = "Requests and connections refused because that limit was near";
    cache_requests: MetricFamily<Counter> = "Requests on routes with a cache, by how they were answered";
    cache_refreshes: MetricFamily<Counter> = "Fetches made in the background, with no caller waiting";
    cache_verifications: MetricFamily<Counter> = "Hits that were fetched again, by how the answers compare";
    cache_distrusted: MetricFamily<Gauge> = "1 for a route that `verify` has put back on its `ttl`";
    cache_entries: Gauge = "Entries in the cache";
    cache_size_bytes: Gauge = "Memory that the cache's entries take";
    context_requests: MetricFamily<Counter> = "Lookups on routes that propagate, by whether a fact answered";
    context_ignored: MetricFamily<Counter> = "Entries of the context header that were ignored, by reason";
    context_left_out: Counter = "Facts that did not travel, being too large for the header's cap";
    context_scopes: Gauge = "Requests being served that have a scope";
    batch_lookups: MetricFamily<Counter> = "Lookups on routes that batch, by how they were sent";
    batch_calls: MetricFamily<Counter> = "Bulk calls made";
    limit_refusals: MetricFamily<Counter> = "Requests refused with 429, by limit";
    limit_buckets: MetricFamily<Gauge> = "Callers that a limit is keeping count of";
    limit_replicas: MetricFamily<Gauge> = "Sidecars that count a limit together";
    peer_requests: MetricFamily<Counter> = "Inbound requests, by the caller's identity and whether it used mutual TLS";
    peer_connections: MetricFamily<Counter> = "Inbound connections that are not HTTP, by the same";
    peer_refusals: MetricFamily<Counter> = "What `allow` refused, or `allow` or `strict` would have, by the same";
    allow_refusals: MetricFamily<Counter> = "Requests and connections that no entry of `allow` covered";
    revoked_connections: Counter = "Open connections that were closed because a new policy forbade them";
    untrusted_caller_headers: MetricFamily<Counter> = "Caller headers from a peer that is not in `caller.trust.identity`";
    deny_refusals: MetricFamily<Counter> = "Requests and connections refused by a deny rule";
    authorize_checks: MetricFamily<Counter> = "Requests that an `authorize` rule applied to, by result";
    authorize_duration_seconds: MetricFamily<Histogram> = "Time that an authorization server took to answer";
    authorize_refusals: MetricFamily<Counter> = "Requests that an `authorize` rule refused";
    shed_refusals: MetricFamily<Counter> = "Requests refused with 503 because the app is overloaded";
    shed_limit: MetricFamily<Gauge> = "Requests that the app is given at once, or 0 when it is not limited";
    events: MetricFamily<Counter> = "Events on shaped streams, by what became of them";
    event_streams: MetricFamily<Gauge> = "Shaped streams that are open";
    event_stream_closes: MetricFamily<Counter> = "Shaped streams that the sidecar closed, by reason";
    event_queue_bytes: Gauge = "Memory that waiting events take";
    jwt_rejections: MetricFamily<Counter> = "Tokens that named nobody, by reason";
    jwt_signature_checks: MetricFamily<Counter> = "Signatures checked, which is once for a good token";
    jwks_fetches: MetricFamily<Counter> = "Fetches of the issuer's keys, by result";
    redis_up: MetricFamily<Gauge> = "1 while Redis answers";
    redis_subscribed: MetricFamily<Gauge> = "1 while a subscription that this sidecar needs is open";
    redis_commands: MetricFamily<Counter> = "Scripts run on Redis";
    invalidations: MetricFamily<Counter> = "Messages about writes and purges that were sent, received or missed";
    invalidation_subscriptions: Gauge = "Services whose writes this sidecar is hearing of";
    change_messages: MetricFamily<Counter> = "Messages for `until_changed` that were sent, received or missed";
    change_leases: MetricFamily<Gauge> = "Services behind `until_changed` answers, by whether they are confirmed";
    tls_refusals: MetricFamily<Counter> = "Callers that were not let in, by reason";
    upstream_endpoints: MetricFamily<Gauge> = "A service's endpoints that are in use, or out as failing or draining";
    upstream_ejections: MetricFamily<Counter> = "Times that an endpoint was taken out for failing";
    upstream_retries: MetricFamily<Counter> = "Retries that were sent, or that the budget did not allow";
    dns_lookups: MetricFamily<Counter> = "Lookups of endpoints' names, by result";
    spans: MetricFamily<Counter> = "Spans, by whether they were exported or how they were lost";
    spans_queued: Gauge = "Spans that are waiting or being sent";
    worker_tasks: MetricFamily<Gauge> = "Tasks that a worker thread has, counted every two seconds";
    tap_listeners: Gauge = "Readers of `nearside tap`";
    tap_lines_lost: Counter = "Lines that such a reader was too slow for";
    log_lines_dropped: Counter = "Log lines that standard error had no room for";
    control_up: MetricFamily<Gauge> = "1 while the control plane answers this sidecar";
    certificate_expiry_timestamp_seconds: MetricFamily<Gauge> = "When the pod's certificate expires";
    certificate_renewal_timestamp_seconds: MetricFamily<Gauge> = "When the pod's certificate is due to be renewed";
    control_expiry_timestamp_seconds: MetricFamily<Gauge> = "When the CA in use, its root or the webhook's own certificate expires";
    control_policies_not_enforced: MetricFamily<Gauge> = "Policies that some of their pods cannot enforce";
    control_sidecars: MetricFamily<Gauge> = "Sidecars that are waiting for news from this replica";
    control_policies: MetricFamily<Gauge> = "Policies, by their kind and whether they are accepted";
    control_admissions: MetricFamily<Counter> = "Pods and policies that were reviewed, by result";
    control_certificates: MetricFamily<Counter> = "Certificates issued to sidecars";
    draining: Gauge = "1 from the start of a drain";
    drain_cut_connections: Counter = "Connections that were still open when a drain ran out of time";
    config_reloads: MetricFamily<Counter> = "Changed configs, by whether they were applied or rejected";
    config_rejected: Gauge = "1 while the config on disk is not the one in force";
}

impl Metrics {
    /// In OpenMetrics if it is accepted, since only that can hold exemplars.
    pub fn page(&self, request: &HeaderMap) -> Response {
        let mut page = String::new();
        // Writing to a string cannot fail.
        if fields::members(request, &ACCEPT)
            .any(|kind| kind.starts_with(b"application/openmetrics-text"))
        {
            let _ = text::encode(&mut page, &self.registry);
            return ok("application/openmetrics-text; version=1.0.0; charset=utf-8", page);
        }
        ok(prometheus_text::CONTENT_TYPE, self.text())
    }

    pub fn text(&self) -> String {
        let mut page = String::new();
        let _ = prometheus_text::encode(&mut page, &self.registry);
        page
    }

    /// Where a rule's refusals are counted.
    pub fn refusals(&self, kind: &'static str, name: &str, mode: Option<Mode>) -> Arc<Counter> {
        match kind {
            _ if mode == Some(Mode::Observe) => {
                self.observed_refusals.series(&[("kind", kind), ("rule", name)])
            }
            "allow" => self.allow_refusals.series(&[("policy", name)]),
            "authorize" => self.authorize_refusals.series(&[("rule", name)]),
            "limit" => self.limit_refusals.series(&[("limit", name)]),
            _ => self.deny_refusals.series(&[("rule", name)]),
        }
    }
}
