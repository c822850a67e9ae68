//! When the caller of the request being served stops waiting.

use std::time::Duration;

use http::HeaderMap;
use http::header::{ACCEPT, UPGRADE};
use tokio::time::Instant;

use crate::http::{Dialect, fields, timeouts};

pub fn of_request(headers: &HeaderMap, default: Option<Duration>, now: Instant) -> Option<Instant> {
    let by_default = || default.filter(|_| !may_be_stream(headers)).map(|left| now + left);
    stated(headers, now).or_else(by_default)
}

pub fn stated(headers: &HeaderMap, now: Instant) -> Option<Instant> {
    timeouts::time_left(headers).map(|left| now + left)
}

fn may_be_stream(headers: &HeaderMap) -> bool {
    fields::has(headers, &UPGRADE)
        || Dialect::of(headers) == Dialect::Grpc
        || fields::members(headers, &ACCEPT).any(|kind| kind.starts_with(b"text/event-stream"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    fn millis_left(lines: &[&str]) -> Option<u128> {
        let now = Instant::now();
        let deadline = of_request(&from_lines(lines), Some(Duration::from_secs(30)), now);
        deadline.map(|deadline| (deadline - now).as_millis())
    }

    #[test]
    fn the_soonest_stated_deadline_counts_and_the_default_covers_the_rest() {
        assert_eq!(millis_left(&["nearside-deadline: 900", "grpc-timeout: 1S"]), Some(900));
        assert_eq!(millis_left(&["grpc-timeout: 2M"]), Some(120_000));
        assert_eq!(
            millis_left(&["nearside-deadline: -1", "grpc-timeout: 123456789S"]),
            Some(30_000)
        );
    }

    #[test]
    fn a_stream_gets_no_default_deadline() {
        for line in
            ["accept: text/event-stream", "upgrade: websocket", "content-type: application/grpc"]
        {
            assert_eq!(millis_left(&[line]), None);
        }
    }
}
