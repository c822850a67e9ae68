//! Writes a response that is all there, which is cheaper than having hyper build it field by field.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, TRANSFER_ENCODING};
use http::{HeaderMap, StatusCode};
use hyper::ext::ReasonPhrase;
use tokio::time::Instant;

use crate::http::header_case::HeaderCase;
use crate::http::{Body, Response, StoredResponse, fields};
use crate::net::MAX_JOINED_BYTES;

/// Writes the head and a small body to `output`, and leaves hyper a response that has the rest.
/// Says whether it did: a response whose fields say anything of its connection is hyper's to write.
pub fn write(
    output: &mut Vec<u8>,
    response: &mut Response,
    is_for_head: bool,
    now: Instant,
) -> bool {
    let body = match response.body() {
        Body::Stored(stored) if !fields::has(response.headers(), &CONNECTION) => {
            write_stored_head(output, stored, response.headers(), now);
            &stored.body
        }
        Body::Whole(body) if write_head(output, response, body.len(), now) => body,
        _ => return false,
    };
    if is_for_head || output.len() + body.len() <= MAX_JOINED_BYTES {
        output.extend_from_slice(if is_for_head { &[] } else { body });
        // The least work for hyper.
        (*response.status_mut(), *response.body_mut()) = (StatusCode::NO_CONTENT, Body::Empty);
    }
    response.headers_mut().clear();
    true
}

pub fn write_stored_head(
    output: &mut Vec<u8>,
    stored: &StoredResponse,
    added: &HeaderMap,
    now: Instant,
) {
    write_status(output, stored.status, None);
    output.extend_from_slice(&stored.lines);
    if !stored.has_date {
        write_date(output, now);
    }
    fields::write(output, added);
}

fn write_head(output: &mut Vec<u8>, response: &Response, length: usize, now: Instant) -> bool {
    let (mut lengths, mut has_date) = (0, false);
    for (name, value) in response.headers() {
        match *name {
            CONTENT_LENGTH if fields::number(value.as_bytes()) == Some(length as u64) => {
                lengths += 1;
            }
            CONNECTION if !fields::may_be_hop_by_hop(name, value) => {}
            CONTENT_LENGTH | CONNECTION | TRANSFER_ENCODING => return false,
            DATE => has_date = true,
            _ => {}
        }
    }
    let status = response.status();
    if lengths != 1 || matches!(status.as_u16(), ..200 | 204 | 304) {
        return false;
    }
    let (extensions, unknown) = (response.extensions(), HeaderCase::default());
    write_status(output, status, extensions.get());
    extensions.get().unwrap_or(&unknown).write(output, response.headers());
    if !has_date {
        write_date(output, now);
    }
    output.extend_from_slice(b"\r\n");
    true
}

fn write_status(output: &mut Vec<u8>, status: StatusCode, reason: Option<&ReasonPhrase>) {
    let usual = status.canonical_reason().unwrap_or_default().as_bytes();
    output.extend_from_slice(b"HTTP/1.1 ");
    output.extend_from_slice(status.as_str().as_bytes());
    output.push(b' ');
    output.extend_from_slice(reason.map_or(usual, ReasonPhrase::as_bytes));
    output.extend_from_slice(b"\r\n");
}

fn write_date(output: &mut Vec<u8>, now: Instant) {
    const FRESH_FOR: Duration = Duration::from_millis(250);
    thread_local!(static LINE: RefCell<Option<(Instant, String)>> = const { RefCell::new(None) });
    LINE.with_borrow_mut(|line| {
        line.take_if(|(made, _)| now > *made + FRESH_FOR);
        let date = || format!("Date: {}\r\n", httpdate::fmt_http_date(SystemTime::now()));
        output.extend_from_slice(line.get_or_insert_with(|| (now, date())).1.as_bytes());
    });
}
