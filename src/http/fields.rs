//! Reading, removing and writing header fields.

use std::time::SystemTime;

use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, TE,
    TRANSFER_ENCODING, UPGRADE,
};

use super::header_case::to_title_case;

pub const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
pub const PROXY_CONNECTION: HeaderName = HeaderName::from_static("proxy-connection");
pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const NEARSIDE_CONTEXT: HeaderName = HeaderName::from_static("nearside-context");
pub const NEARSIDE_DEADLINE: HeaderName = HeaderName::from_static("nearside-deadline");
pub const NEARSIDE_PEER: HeaderName = HeaderName::from_static("nearside-peer");
pub const CLOSE: HeaderValue = HeaderValue::from_static("close");
/// How a chunked body without trailers ends.
pub const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// As `HeaderMap::contains_key`. Among few names, a scan for a constant one costs less than its hash.
#[inline]
pub fn has(headers: &HeaderMap, name: &HeaderName) -> bool {
    const FEW: usize = 16;
    if headers.keys_len() > FEW {
        headers.contains_key(name)
    } else {
        headers.keys().any(|own| own == name)
    }
}

/// As `HeaderMap::get`, for a field that most messages lack.
#[inline]
pub fn find<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    has(headers, name).then(|| headers.get(name)).flatten()
}

/// As `HeaderMap::get_all`, for such a field.
#[inline]
pub fn lines<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl DoubleEndedIterator<Item = &'a HeaderValue> + use<'a> {
    has(headers, name).then(|| headers.get_all(name)).into_iter().flatten()
}

/// The members of a comma-separated list, over all of its lines.
#[inline]
pub fn members<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let members = lines(headers, name).flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

pub fn lists(headers: &HeaderMap, name: &HeaderName, member: &str) -> bool {
    members(headers, name).any(|listed| listed.eq_ignore_ascii_case(member.as_bytes()))
}

/// Digits only: `parse` would take a sign too.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, byte: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into())
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// `None` unless there is one, and every mention of it is the same number.
pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    let stated = lines(headers, &CONTENT_LENGTH)
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    let mut lengths = stated.map(|digits| number(digits.trim_ascii()));
    let first = lengths.next()?;
    first.filter(|_| lengths.all(|other| other == first))
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes);
    let kind = kind.split(|&byte| byte == b';').next().unwrap_or_default();
    kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream")
}

/// RFC 9111 section 4.2 asks a cache to read dates in any case.
pub fn date(headers: &HeaderMap, name: &HeaderName) -> Option<SystemTime> {
    let mut text = headers.get(name)?.to_str().ok()?.to_ascii_lowercase().into_bytes();
    text.split_mut(|&byte| byte == b' ').for_each(to_title_case);
    httpdate::parse_http_date(&str::from_utf8(&text).ok()?.replace("Gmt", "GMT")).ok()
}

/// Removes fields and keeps the order of the rest, which `HeaderMap::remove` does not.
pub fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    if !headers.keys().any(&is_unwanted) {
        return;
    }
    let mut kept = HeaderMap::with_capacity(headers.keys_len());
    let mut current = None;
    for (name, value) in headers.drain() {
        if let Some(name) = name {
            current = Some(name).filter(|name| !is_unwanted(name));
        }
        if let Some(name) = &current {
            kept.append(name, value);
        }
    }
    *headers = kept;
}

/// Makes `value` the field's only line, or removes the field.
pub fn set(headers: &mut HeaderMap, name: HeaderName, value: Option<HeaderValue>) {
    match value {
        Some(value) => drop(headers.insert(name, value)),
        None => remove_where(headers, |other| *other == name),
    }
}

/// Adds to a list that is on one line, if it is there at all.
pub fn add_member(headers: &mut HeaderMap, name: HeaderName, member: &[u8]) {
    let members: Vec<_> = members(headers, &name).chain([member]).collect();
    let line = members.join(&b',').try_into().ok();
    set(headers, name, line);
}

/// `Connection: keep-alive` and `TE: trailers` are just as true of the next connection.
#[inline]
pub fn may_be_hop_by_hop(name: &HeaderName, value: &HeaderValue) -> bool {
    match *name {
        CONNECTION => {
            value != "keep-alive" && !value.as_bytes().eq_ignore_ascii_case(b"keep-alive")
        }
        TE => value != "trailers",
        UPGRADE => true,
        _ => name == KEEP_ALIVE || name == PROXY_CONNECTION,
    }
}

/// Removes what concerns only the connection that a message came on.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    if !headers.iter().any(|(name, value)| may_be_hop_by_hop(name, value)) {
        return;
    }

    let nominated: Vec<_> = members(headers, &CONNECTION)
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .collect();
    let is_only_about_upgrade = nominated.iter().all(|name| name == KEEP_ALIVE || name == UPGRADE);
    if is_upgrade && !is_only_about_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    let keeps_connection = is_upgrade || nominated == [KEEP_ALIVE];
    let accepts_trailers = lists(headers, &TE, "trailers");
    if accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    remove_where(headers, |name| match *name {
        CONNECTION => !keeps_connection,
        UPGRADE => !is_upgrade,
        TE => !accepts_trailers,
        _ if frames_or_routes(name) => false,
        _ => name == KEEP_ALIVE || name == PROXY_CONNECTION || nominated.contains(name),
    });
}

/// Whether a field says where a message ends or where it goes.
pub fn frames_or_routes(name: &HeaderName) -> bool {
    matches!(*name, CONTENT_LENGTH | TRANSFER_ENCODING | HOST)
}

/// Writes fields in Title-Case, and the blank line after them.
pub fn write(output: &mut Vec<u8>, fields: &HeaderMap) {
    for (name, value) in fields {
        let start = output.len();
        output.extend_from_slice(name.as_str().as_bytes());
        to_title_case(&mut output[start..]);
        for part in [b": ", value.as_bytes(), b"\r\n"] {
            output.extend_from_slice(part);
        }
    }
    output.extend_from_slice(b"\r\n");
}

pub fn last_chunk_with(mut trailers: HeaderMap) -> Vec<u8> {
    remove_where(&mut trailers, frames_or_routes);
    let mut chunk = Vec::from("0\r\n");
    write(&mut chunk, &trailers);
    chunk
}

#[cfg(test)]
pub(crate) fn from_lines(lines: &[&str]) -> HeaderMap {
    let fields = lines.iter().map(|line| line.split_once(": ").unwrap());
    fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forwarded(lines: &[&str], is_upgrade: bool) -> Vec<String> {
        let mut headers = from_lines(lines);
        remove_hop_by_hop(&mut headers, is_upgrade);
        headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect()
    }

    #[test]
    fn nominated_fields_go_and_the_rest_keep_their_order() {
        let sent = ["a: 1", "connection: close, X-Hop", "x-hop: 1", "b: 2", "b: 3", "c: 4"];
        assert_eq!(forwarded(&sent, false), ["a: 1", "b: 2", "b: 3", "c: 4"]);
    }

    #[test]
    fn nominating_the_length_does_not_remove_it() {
        let sent = ["connection: content-length", "content-length: 5"];
        assert_eq!(forwarded(&sent, false), ["content-length: 5"]);
    }

    #[test]
    fn an_upgrade_keeps_only_what_it_needs() {
        let sent = ["connection: Upgrade, x-hop", "upgrade: websocket", "x-hop: 1", "te: gzip"];
        assert_eq!(forwarded(&sent, true), ["connection: Upgrade", "upgrade: websocket"]);
    }
}
