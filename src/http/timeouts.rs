//! The headers in which a caller says how long it will wait. They hold the time that is left, so
//! clocks need not agree.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Dialect;
use super::fields::{self, NEARSIDE_DEADLINE};

pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// gRPC's limit, which also keeps every sum far from overflow.
const MAX_DIGITS: usize = 8;
const LONGEST: Duration = Duration::from_millis(99_999_999);

/// The shortest time that the headers state.
pub fn time_left(headers: &HeaderMap) -> Option<Duration> {
    let left = own_timeout(headers).into_iter().chain(grpc_timeout(headers)).min();
    // A longer time counts as no deadline: shortening it to fit the header would cut a stream.
    left.filter(|left| *left <= LONGEST)
}

/// States the time that is left. A call's own `grpc-timeout` is only ever shortened.
pub fn pass_on(headers: &mut HeaderMap, left: Duration) {
    headers.insert(NEARSIDE_DEADLINE, millis(left).into());
    if Dialect::of(headers) == Dialect::Grpc && grpc_timeout(headers).is_none_or(|own| left < own) {
        set_grpc_timeout(headers, left);
    }
}

/// Shortens the stated times of a request that goes again, by what its last try took.
pub fn deduct(headers: &mut HeaderMap, spent: Duration) {
    if let Some(left) = own_timeout(headers) {
        headers.insert(NEARSIDE_DEADLINE, millis(left.saturating_sub(spent)).into());
    }
    if let Some(left) = grpc_timeout(headers).filter(|left| *left <= LONGEST) {
        set_grpc_timeout(headers, left.saturating_sub(spent));
    }
}

fn own_timeout(headers: &HeaderMap) -> Option<Duration> {
    number(fields::find(headers, &NEARSIDE_DEADLINE)?.as_bytes()).map(Duration::from_millis)
}

fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, count) = fields::find(headers, &GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let in_unit = match unit {
        b'H' => Duration::from_hours,
        b'M' => Duration::from_mins,
        b'S' => Duration::from_secs,
        b'm' => Duration::from_millis,
        b'u' => Duration::from_micros,
        b'n' => Duration::from_nanos,
        _ => return None,
    };
    number(count).map(in_unit)
}

fn set_grpc_timeout(headers: &mut HeaderMap, left: Duration) {
    let timeout = HeaderValue::try_from(format!("{}m", millis(left).max(1)));
    fields::set(headers, GRPC_TIMEOUT, timeout.ok());
}

fn millis(time: Duration) -> u64 {
    u64::try_from(time.min(LONGEST).as_millis()).unwrap_or_default()
}

fn number(digits: &[u8]) -> Option<u64> {
    let is_number =
        (1..=MAX_DIGITS).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_number.then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    #[test]
    fn a_grpc_timeout_is_only_ever_shortened() {
        for (own, sent) in [("5S", "2000m"), ("1S", "1S")] {
            let timeout = format!("grpc-timeout: {own}");
            let mut headers = from_lines(&["content-type: application/grpc", &timeout]);
            pass_on(&mut headers, Duration::from_secs(2));
            assert_eq!(headers[GRPC_TIMEOUT], sent);
        }
    }

    #[test]
    fn a_try_is_deducted_from_each_stated_time() {
        let mut headers = from_lines(&["grpc-timeout: 1S", "nearside-deadline: 200"]);
        deduct(&mut headers, Duration::from_millis(300));
        assert_eq!(headers, from_lines(&["grpc-timeout: 700m", "nearside-deadline: 0"]));
    }
}
