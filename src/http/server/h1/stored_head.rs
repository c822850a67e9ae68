//! Writes the head of a stored response, which is cheaper than having hyper build it field by field.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use http::HeaderMap;
use tokio::time::Instant;

use crate::http::{StoredResponse, fields};

pub fn write(output: &mut BytesMut, stored: &StoredResponse, added: &HeaderMap, now: Instant) {
    let reason = stored.status.canonical_reason().unwrap_or_default();
    for part in ["HTTP/1.1 ", stored.status.as_str(), " ", reason, "\r\n"] {
        output.extend_from_slice(part.as_bytes());
    }
    output.extend_from_slice(&stored.lines);
    if !stored.has_date {
        write_date(output, now);
    }
    fields::write(output, added);
}

fn write_date(output: &mut BytesMut, now: Instant) {
    const FRESH_FOR: Duration = Duration::from_millis(250);
    thread_local!(static LINE: RefCell<Option<(Instant, String)>> = const { RefCell::new(None) });
    LINE.with_borrow_mut(|line| {
        line.take_if(|(made, _)| now > *made + FRESH_FOR);
        let date = || format!("Date: {}\r\n", httpdate::fmt_http_date(SystemTime::now()));
        output.extend_from_slice(line.get_or_insert_with(|| (now, date())).1.as_bytes());
    });
}
