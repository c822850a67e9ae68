//! Tells from its first bytes whether a connection carries HTTP for an origin server.

#[cfg(any(test, fuzzing))]
pub mod properties;

use std::future::poll_fn;
use std::time::Duration;

use tokio::time::timeout;

use crate::net::Stream;

/// For a client that has sent what could start a request line, and then waits for an answer.
const TIMEOUT: Duration = Duration::from_millis(500);
const TIMEOUT_WHEN_GUARDED: Duration = Duration::from_secs(30);
const MAX_METHOD_BYTES: usize = 24;
/// No other protocol looks like a request line for this many bytes.
const ENOUGH_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detected {
    Http1,
    Http2,
    /// Includes requests to a proxy, which must be passed on unchanged.
    Other,
}

/// If `is_guarded`, HTTP rules apply, so an unclear case counts as HTTP. Otherwise a malformed or
/// slow request could bypass the rules.
pub async fn detect(stream: &mut Stream, is_guarded: bool) -> Detected {
    let (judge, limit, in_doubt): (fn(&[u8]) -> _, _, _) = if is_guarded {
        (suspect, TIMEOUT_WHEN_GUARDED, Detected::Http1)
    } else {
        (judge, TIMEOUT, Detected::Other)
    };
    let read_on = async {
        loop {
            if let Some(detected) = judge(stream.ahead()) {
                return detected;
            }
            if !matches!(poll_fn(|cx| stream.poll_read_ahead(cx)).await, Ok(1..)) {
                return in_doubt;
            }
        }
    };
    timeout(limit, read_on).await.unwrap_or(in_doubt)
}

/// `None` while more bytes are needed.
fn judge(bytes: &[u8]) -> Option<Detected> {
    let end = memchr::memchr(b'\n', bytes);
    let line = &bytes[..end.unwrap_or(bytes.len())];
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let mut words = line.splitn(3, |&byte| byte == b' ');
    let (method, target, version) = (words.next()?, words.next(), words.next());
    let may_be_http = method.len() <= MAX_METHOD_BYTES
        && method.iter().all(|byte| byte.is_ascii_uppercase() || b"-_".contains(byte))
        && matches!(target, None | Some([] | [b'/', ..] | b"*"))
        && !line.iter().any(u8::is_ascii_control);
    match (end, version) {
        _ if !may_be_http => Some(Detected::Other),
        (None, _) => (bytes.len() >= ENOUGH_BYTES).then_some(Detected::Http1),
        (Some(_), Some(b"HTTP/1.1" | b"HTTP/1.0")) => Some(Detected::Http1),
        (Some(_), _) if line == b"PRI * HTTP/2.0" => Some(Detected::Http2),
        (Some(_), _) => Some(Detected::Other),
    }
}

/// Counts as HTTP whatever a lenient server could take for a request, HTTP/0.9 included.
fn suspect(bytes: &[u8]) -> Option<Detected> {
    let is_blank =
        |byte: &u8| byte.is_ascii_whitespace() || matches!(byte, 0x0b | 0x1c..=0x1f | 0x85 | 0xa0);
    let text = &bytes[bytes.iter().take_while(|byte| is_blank(byte)).count()..];
    let end = memchr::memchr(b'\n', text);
    let line = text[..end.unwrap_or(text.len())].to_ascii_uppercase();
    let mut words = line.split(is_blank).filter(|word| !word.is_empty());
    let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    if !method.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte)) {
        return Some(Detected::Other);
    }
    if end.is_none() {
        return (bytes.len() >= ENOUGH_BYTES).then_some(Detected::Http1);
    }
    let has = |text: &[u8], part: &[u8]| memchr::memmem::find(text, part).is_some();
    let is_http = has(&line, b"HTTP/") || target.starts_with(b"/") || has(target, b"://");
    Some(if is_http { Detected::Http1 } else { Detected::Other })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_known_at_the_end_of_its_first_line_and_no_sooner() {
        for (line, detected) in
            [("GET /a?b HTTP/1.1\r\n", Detected::Http1), ("PRI * HTTP/2.0\r\n", Detected::Http2)]
        {
            assert!((0..line.len()).all(|end| judge(&line.as_bytes()[..end]).is_none()));
            assert_eq!(judge(line.as_bytes()), Some(detected));
        }
    }

    #[test]
    fn under_guard_every_spelling_of_a_request_is_http_and_other_protocols_are_not() {
        for line in [
            "\r\n\r\nGET / HTTP/1.1\r\n",
            "get\t/a  http/1.0\n",
            "GET http://a/ HTTP/1.1\n",
            "GET /a\r\n",
        ] {
            assert!((0..line.len()).all(|end| suspect(&line.as_bytes()[..end]).is_none()));
            assert_eq!(suspect(line.as_bytes()), Some(Detected::Http1));
        }
        let openings: [&[u8]; 5] = [b"\x16\x03", b"*1\r\n", b"get key\r\n", b"J\0\0\0", b"SSH-2.0"];
        assert!(openings.iter().all(|opening| suspect(opening) == Some(Detected::Other)));
    }

    #[test]
    fn other_protocols_and_requests_to_a_proxy_are_known_at_once() {
        let openings: [&[u8]; 8] = [
            b"\x16\x03\x01",
            b"*1\r\n$4\r\nPING\r\n",
            b"GET key\r\n",
            b"\0\0\0\x08",
            b"SSH-2.0-OpenSSH\r\n",
            b"OPTIONS * RTSP/1.0\r\n",
            b"GET http://a/ HTTP/1.1\r\n",
            b"CONNECT a:443 HTTP/1.1\r\n",
        ];
        assert!(openings.iter().all(|opening| judge(opening) == Some(Detected::Other)));
    }
}
