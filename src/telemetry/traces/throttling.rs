//! How long a collector has asked to be left alone.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::HeaderMap;
use http::header::RETRY_AFTER;
use prost::Message;

use crate::http::{directives, fields};

/// Only the fields that are needed, of `google.rpc.Status` and what it holds.
#[derive(Message)]
struct Status {
    #[prost(message, repeated, tag = 3)]
    details: Vec<Detail>,
}

#[derive(Message)]
struct Detail {
    #[prost(string, tag = 1)]
    type_url: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = 1)]
    delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(uint32, tag = 1)]
    seconds: u32,
    #[prost(uint32, tag = 2)]
    nanos: u32,
}

pub fn pause_asked_in(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let Some(stated) = headers.get(RETRY_AFTER) else { return in_grpc_details(headers) };
    let until_date = || fields::date(headers, &RETRY_AFTER)?.duration_since(now).ok();
    directives::seconds(stated.as_bytes()).or_else(until_date)
}

fn in_grpc_details(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-status-details-bin")?.to_str().ok()?;
    let status = Status::decode(&*STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok()?).ok()?;
    let detail =
        status.details.iter().find(|own| own.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let delay = RetryInfo::decode(&*detail.value).ok()?.delay.unwrap_or_default();
    Some(Duration::new(delay.seconds.into(), delay.nanos))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    #[test]
    fn a_pause_may_be_seconds_a_date_or_a_grpc_detail() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        for (line, millis) in [
            ("retry-after: 3", Some(3000)),
            ("retry-after: Sun, 06 Nov 1994 08:49:39 GMT", Some(2000)),
            // As Python's protobuf library writes RESOURCE_EXHAUSTED with 1.5 s.
            (
                "grpc-status-details-bin: CAgaNgoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIKCggIARCAyrXuAQ==",
                Some(1500),
            ),
            ("grpc-status-details-bin: CAg", None),
        ] {
            let pause = pause_asked_in(&from_lines(&[line]), now);
            assert_eq!(pause, millis.map(Duration::from_millis), "{line}");
        }
    }
}
