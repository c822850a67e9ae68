//! The parts of a request that never change its answer, so that `share: exact` leaves them out.
//! Anything unknown counts.

use std::borrow::Cow;

use crate::route::Wildcard;

/// Ids and timings that differ with every request.
#[rustfmt::skip]
fn is_incidental(name: &str) -> bool {
    matches!(
        name,
        // HTTP's own, which the cache acts on or which end at this hop.
        | "cache-control" | "connection" | "if-match" | "if-modified-since" | "if-none-match"
        | "if-range" | "if-unmodified-since" | "nearside-loop" | "pragma" | "range" | "te"
        | "user-agent"
        // gRPC.
        | "grpc-previous-rpc-attempts" | "grpc-timeout" | "grpc-trace-bin"
        // Open formats: W3C, B3, Jaeger and OpenTracing.
        | "b3" | "ot-tracer-sampled" | "ot-tracer-spanid" | "ot-tracer-traceid" | "traceparent"
        | "tracestate" | "uber-trace-id" | "x-b3-flags" | "x-b3-parentspanid" | "x-b3-sampled"
        | "x-b3-spanid" | "x-b3-traceid" | "x-ot-span-context"
        // APMs.
        | "elastic-apm-traceparent" | "newrelic" | "pinpoint-flags" | "pinpoint-pspanid"
        | "pinpoint-sampled" | "pinpoint-spanid" | "pinpoint-traceid" | "sentry-trace"
        | "singularityheader" | "sw8" | "sw8-x" | "x-datadog-parent-id"
        | "x-datadog-sampling-priority" | "x-datadog-tags" | "x-datadog-trace-id" | "x-dynatrace"
        | "x-instana-l" | "x-instana-s" | "x-instana-t"
        | "x-newrelic-transaction"
        // Proxies and gateways.
        | "l5d-ctx-deadline" | "l5d-ctx-trace" | "request-id" | "x-client-trace-id"
        | "x-correlation-id" | "x-envoy-attempt-count" | "x-envoy-expected-rq-timeout-ms"
        | "x-kong-request-id" | "x-queue-start" | "x-request-id" | "x-request-start" | "x-varnish"
        // Clouds and CDNs.
        | "amz-sdk-invocation-id" | "amz-sdk-request" | "cf-ray" | "fly-request-id"
        | "x-amz-cf-id" | "x-amzn-trace-id" | "x-appgw-trace-id" | "x-arr-log-id" | "x-azure-ref"
        | "x-cloud-trace-context" | "x-timer" | "x-vercel-id"
    )
}

/// What a route leaves out besides: its `ignore_headers` and `ignore_cookies`.
#[derive(Debug, Clone, Default)]
pub struct Ignored {
    pub headers: Vec<Wildcard>,
    pub cookies: Vec<Wildcard>,
}

impl Ignored {
    /// What is left of a header's line. `None` if nothing is.
    pub fn rest_of<'a>(&self, name: &str, line: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        match name {
            _ if is_incidental(name) => None,
            _ if self.headers.iter().any(|one| one.matches(name.as_bytes())) => None,
            "baggage" => without(line, b",", |member| member.starts_with(b"sentry-")),
            "cookie" if !self.cookies.is_empty() => {
                without(line, b"; ", |pair| self.is_ignored(pair))
            }
            _ => Some(line.into()),
        }
    }

    fn is_ignored(&self, cookie: &[u8]) -> bool {
        let Some(name) = memchr::memchr(b'=', cookie).map(|end| &cookie[..end]) else {
            return false;
        };
        // Lenient servers see a further cookie after any of these, which might be the session's.
        let may_hide_another = cookie.iter().any(|byte| matches!(byte, b' ' | b'\t' | b',' | b'"'));
        !may_hide_another && self.cookies.iter().any(|one| one.matches(name))
    }
}

/// A list without its unwanted members, spelled as if it had never had them.
fn without<'a>(
    list: &'a [u8],
    separator: &[u8],
    is_unwanted: impl Fn(&[u8]) -> bool,
) -> Option<Cow<'a, [u8]>> {
    let members = list.split(|byte| *byte == separator[0]).map(<[u8]>::trim_ascii);
    if !members.clone().any(&is_unwanted) {
        return Some(list.into());
    }
    let rest: Vec<_> = members.filter(|member| !is_unwanted(member)).collect();
    (!rest.is_empty()).then(|| rest.join(separator).into())
}
