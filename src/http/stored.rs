//! A whole response, held so that it can be given again.
//!
//! Its fields are kept as HTTP/1 lines, which go to most callers without being touched.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{AGE, CONNECTION, CONTENT_LENGTH, DATE, TRAILER, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::backend_vary::NEARSIDE_VARY;
use super::header_case::HeaderCase;
use super::{Body, Problem, Response, fields};
use crate::memory::{Reservation, SMALL_BYTES};

#[derive(Debug)]
pub struct StoredResponse {
    pub status: StatusCode,
    /// Each ends in CRLF. `Content-Length` is among them, and `Age` is not.
    pub lines: Bytes,
    pub has_date: bool,
    pub has_backend_vary: bool,
    pub body: Bytes,
    /// When the origin gave it.
    pub received: Instant,
    /// Shared by all who are being sent the body.
    loan: Mutex<Weak<Reservation>>,
}

struct LentBody {
    body: Bytes,
    _loan: Arc<Reservation>,
}

impl AsRef<[u8]> for LentBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl StoredResponse {
    /// Copies everything: a slice of a connection's buffer would keep all of that buffer alive.
    pub fn new(mut head: Parts, body: &[u8], received: Instant) -> Self {
        let headers = &mut head.headers;
        fields::remove_where(headers, |name| {
            matches!(*name, AGE | CONNECTION | TRAILER | TRANSFER_ENCODING) || is_for_proxy(name)
        });
        if head.status != StatusCode::NO_CONTENT {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        if !headers.contains_key(DATE) {
            let now = httpdate::fmt_http_date(SystemTime::now());
            headers.extend(now.try_into().ok().map(|now: HeaderValue| (DATE, now)));
        }
        Self::as_spelled(head, body, received)
    }

    /// With exactly the head's fields.
    pub fn as_spelled(mut head: Parts, body: &[u8], received: Instant) -> Self {
        let mut lines = Vec::new();
        head.extensions.remove::<HeaderCase>().unwrap_or_default().write(&mut lines, &head.headers);
        Self::from_lines(head.status, &lines, body, received)
    }

    pub fn from_lines(status: StatusCode, lines: &[u8], body: &[u8], received: Instant) -> Self {
        let mut body = Bytes::from([lines, body].concat());
        let lines = body.split_to(lines.len());
        let (has_date, has_backend_vary) = (has(&lines, &DATE), has(&lines, &NEARSIDE_VARY));
        Self { status, lines, has_date, has_backend_vary, body, received, loan: Mutex::default() }
    }

    /// For lines that came from elsewhere: they must be fields, and must frame the body rightly.
    pub fn checked(
        status: StatusCode,
        lines: Bytes,
        body: Bytes,
        received: Instant,
    ) -> Option<Self> {
        let (mut has_length, mut has_date) = (false, false);
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            let (name, value) = line.strip_suffix(b"\r\n")?.split_at(memchr::memchr(b':', line)?);
            let is_text = |byte: &u8| *byte == b'\t' || !byte.is_ascii_control();
            match HeaderName::from_bytes(name).ok().filter(|_| value.iter().all(is_text))? {
                CONTENT_LENGTH if value == format!(": {}", body.len()).as_bytes() => {
                    has_length = true;
                }
                CONTENT_LENGTH | TRANSFER_ENCODING | CONNECTION => return None,
                DATE => has_date = true,
                _ => {}
            }
        }
        has_length.then_some(Self {
            status,
            has_backend_vary: has(&lines, &NEARSIDE_VARY),
            lines,
            has_date,
            body,
            received,
            loan: Mutex::default(),
        })
    }

    /// Reads a response's body, if it ends within the size and the time, and has no trailers.
    /// Either way, the response is still whole for its own caller.
    pub async fn collect(
        response: &mut Response,
        max_bytes: usize,
        max_wait: Duration,
    ) -> Result<Option<Self>, Problem> {
        let received = Instant::now();
        let Some(body) = response.body_mut().read_ahead(max_bytes, received + max_wait).await?
        else {
            return Ok(None);
        };
        let (head, _) = std::mem::take(response).into_parts();
        let stored = Self::new(head.clone(), &body, received);
        *response = Response::from_parts(head, Body::Whole(stored.lend_body()));
        Ok(Some(stored))
    }

    /// Its headers are empty: what is put there follows the stored fields.
    pub fn respond(self: &Arc<Self>) -> Response {
        let mut response = Response::new(Body::Stored(Arc::clone(self)));
        *response.status_mut() = self.status;
        response
    }

    /// The body, to send. A slow reader keeps it after the cache has let it go, so it counts
    /// against the budget meanwhile: once, however many read it.
    pub fn lend_body(&self) -> Bytes {
        if self.body.len() <= SMALL_BYTES {
            return self.body.clone();
        }
        let mut shared = self.loan.lock();
        let loan = shared.upgrade().unwrap_or_else(|| Arc::new(Reservation::of(self.size())));
        *shared = Arc::downgrade(&loan);
        Bytes::from_owner(LentBody { body: self.body.clone(), _loan: loan })
    }

    pub fn headers(&self) -> HeaderMap {
        let field = |(name, value): (&[u8], &[u8])| {
            let value = HeaderValue::from_maybe_shared(self.lines.slice_ref(value)).ok()?;
            Some((HeaderName::from_bytes(name).ok()?, value))
        };
        split(&self.lines).filter_map(field).collect()
    }

    /// Makes a response from `respond` an ordinary one, with all of its fields in its headers.
    pub fn unpack(response: &mut Response) {
        let Body::Stored(stored) = response.body() else { return };
        let (mut headers, body) = (stored.headers(), stored.lend_body());
        let header_case = HeaderCase::of_lines(stored.lines.clone());
        response.extensions_mut().insert(header_case);
        for (name, value) in response.headers() {
            headers.append(name, value.clone());
        }
        *response.headers_mut() = headers;
        *response.body_mut() = Body::Whole(body);
    }

    pub fn size(&self) -> usize {
        self.lines.len() + self.body.len()
    }
}

/// RFC 9111 section 3.1.
fn is_for_proxy(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "proxy-authenticate" | "proxy-authentication-info" | "proxy-authorization"
    )
}

fn has(lines: &[u8], wanted: &HeaderName) -> bool {
    split(lines).any(|(name, _)| name.eq_ignore_ascii_case(wanted.as_ref()))
}

fn split(lines: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    lines.split(|&byte| byte == b'\n').filter_map(|line| {
        let colon = memchr::memchr(b':', line)?;
        Some((&line[..colon], line[colon + 1..].trim_ascii()))
    })
}
