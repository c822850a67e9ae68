//! Reads a response's head, and decides from it where the body ends (RFC 9112 section 6.3).

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version};
use hyper::ext::ReasonPhrase;

use super::decoder::BodyDecoder;
use super::{Http1Error, recycled, repair};
use crate::http::header_case::HeaderCase;
use crate::http::{MAX_FIELDS, MAX_HEAD_BYTES, Response, fields};
use crate::memory::HeldBytes;
use crate::upstream::framing;

pub struct HeadReader {
    is_for_head_request: bool,
    /// The start of a head that did not come in one piece.
    partial: HeldBytes,
}

pub struct ResponseHead {
    /// Free of hop-by-hop fields, and without its body.
    pub response: Response,
    pub decoder: BodyDecoder,
    pub keeps_alive: bool,
    pub says_close: bool,
}

/// What the fields say of the message and its connection, noted as they are read.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct StatedFraming {
    has_coding: bool,
    lengths: usize,
    /// The last one, if it is a plain number.
    length: Option<u64>,
    says_close: bool,
    says_keep_alive: bool,
    has_hop_by_hop: bool,
}

impl ResponseHead {
    pub fn is_interim(&self) -> bool {
        let status = self.response.status();
        status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS
    }
}

impl HeadReader {
    pub fn new(is_for_head_request: bool) -> Self {
        Self { is_for_head_request, partial: HeldBytes::default() }
    }

    /// Takes a head off `input`, or all of `input` if none ends there. `spare` is a table to reuse.
    pub fn read(
        &mut self,
        input: &mut Bytes,
        spare: &mut HeaderMap,
    ) -> Result<Option<ResponseHead>, Http1Error> {
        if !self.partial.is_empty() {
            // Parsed again only when it can have ended, or a trickle would cost its length squared.
            let searched = self.partial.len().saturating_sub(2);
            self.partial.extend(&std::mem::take(input));
            if head_length(&self.partial[searched..]).is_none() {
                return within_limit(self.partial.len()).map(|()| None);
            }
            *input = std::mem::take(&mut self.partial).freeze();
        }
        while let Some(rest) = input.strip_prefix(b"\r\n").or_else(|| input.strip_prefix(b"\n")) {
            input.advance(input.len() - rest.len());
        }
        let parsed = match self.parse(input, spare) {
            Err(Http1Error::Malformed(INVALID_HEADER)) => self.parse_repaired(input, spare)?,
            parsed => parsed?,
        };
        let Some((length, head)) = parsed else {
            self.partial.extend(&std::mem::take(input));
            return within_limit(self.partial.len()).map(|()| None);
        };
        within_limit(length)?;
        input.advance(length);
        Ok(Some(head))
    }

    #[cold]
    fn parse_repaired(
        &self,
        input: &[u8],
        spare: &mut HeaderMap,
    ) -> Result<Option<(usize, ResponseHead)>, Http1Error> {
        let Some(length) = head_length(input) else { return Ok(None) };
        let repaired =
            repair::head(&input[..length]).ok_or(Http1Error::Malformed(INVALID_HEADER))?;
        Ok(self.parse(&repaired.head.into(), spare)?.map(|(_, mut head)| {
            // The line may have been meant to close the connection.
            head.keeps_alive &= !repaired.has_lost_line;
            (length, head)
        }))
    }

    fn parse(
        &self,
        input: &Bytes,
        spare: &mut HeaderMap,
    ) -> Result<Option<(usize, ResponseHead)>, Http1Error> {
        let mut room = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let config = httparse::ParserConfig::default();
        let httparse::Status::Complete(length) =
            config.parse_response_with_uninit_headers(&mut parsed, input, &mut room)?
        else {
            return Ok(None);
        };
        let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.ok_or(Http1Error::Malformed(INVALID_STATUS))?;

        let (mut headers, mut stated) = (recycled(spare), StatedFraming::default());
        headers.reserve(parsed.headers.len());
        for field in &*parsed.headers {
            let name = HeaderName::from_bytes(field.name.as_bytes()).ok();
            let value = HeaderValue::from_maybe_shared(input.slice_ref(field.value)).ok();
            let (name, value) = name.zip(value).ok_or(Http1Error::Malformed(INVALID_HEADER))?;
            stated.note(&name, &value);
            headers.append(name, value);
        }
        let is_old = parsed.version == Some(0);
        let has_no_body = self.is_for_head_request
            || status.is_informational()
            || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let decoder = if has_no_body {
            BodyDecoder::of_length(0)
        } else {
            stated.decoder(&headers, is_old)?
        };
        if stated.has_hop_by_hop {
            // A 426 is of no use without the protocol that it asks for.
            let names_protocol =
                matches!(status, StatusCode::SWITCHING_PROTOCOLS | StatusCode::UPGRADE_REQUIRED);
            fields::remove_hop_by_hop(&mut headers, names_protocol);
        }
        if stated.has_coding || stated.lengths > 1 {
            framing::normalize(&mut headers).map_err(Http1Error::Malformed)?;
        }

        let mut response = Response::default();
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        *response.version_mut() = if is_old { Version::HTTP_10 } else { Version::HTTP_11 };
        if let Some(own) = parsed.reason.filter(|own| Some(*own) != status.canonical_reason())
            && let Ok(reason) = ReasonPhrase::try_from(own.as_bytes())
        {
            response.extensions_mut().insert(reason);
        }
        let lines = memchr::memchr(b'\n', input).map_or(0, |end| end + 1);
        response.extensions_mut().insert(HeaderCase::of_lines(input.slice(lines..length)));
        let StatedFraming { says_close, says_keep_alive, .. } = stated;
        let keeps_alive = !says_close && (says_keep_alive || !is_old);
        Ok(Some((length, ResponseHead { response, decoder, keeps_alive, says_close })))
    }
}

impl StatedFraming {
    fn note(&mut self, name: &HeaderName, value: &HeaderValue) {
        let members = || value.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        let may_be_hop_by_hop = fields::may_be_hop_by_hop(name, value);
        self.has_hop_by_hop |= may_be_hop_by_hop;
        match *name {
            CONTENT_LENGTH => {
                self.length = fields::number(value.as_bytes());
                self.lengths += if self.length.is_some() { 1 } else { members().count() };
            }
            TRANSFER_ENCODING => self.has_coding = true,
            CONNECTION if !may_be_hop_by_hop => self.says_keep_alive = true,
            CONNECTION => {
                for option in members() {
                    self.says_close |= option.eq_ignore_ascii_case(b"close");
                    self.says_keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
                }
            }
            _ => {}
        }
    }

    fn decoder(&self, headers: &HeaderMap, is_old: bool) -> Result<BodyDecoder, Http1Error> {
        if self.has_coding {
            return match fields::members(headers, &TRANSFER_ENCODING).last() {
                _ if is_old => Err(Http1Error::Malformed("Transfer-Encoding in HTTP/1.0")),
                Some(last) if last.eq_ignore_ascii_case(b"chunked") => Ok(BodyDecoder::chunked()),
                _ => Ok(BodyDecoder::until_close()),
            };
        }
        if self.lengths == 0 {
            return Ok(BodyDecoder::until_close());
        }
        let length =
            self.length.filter(|_| self.lengths == 1).or_else(|| fields::content_length(headers));
        length.map(BodyDecoder::of_length).ok_or(Http1Error::Malformed("invalid content-length"))
    }
}

const INVALID_HEADER: &str = "invalid HTTP header";
const INVALID_STATUS: &str = "invalid HTTP status line";

impl From<httparse::Error> for Http1Error {
    fn from(error: httparse::Error) -> Self {
        match error {
            httparse::Error::Version => Self::OtherVersion,
            httparse::Error::Status => Self::Malformed(INVALID_STATUS),
            httparse::Error::TooManyHeaders => Self::HeadTooLarge,
            _ => Self::Malformed(INVALID_HEADER),
        }
    }
}

/// Up to the end of the first blank line.
pub fn head_length(bytes: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b'\n', bytes).find_map(|end| match bytes[end + 1..] {
        [b'\n', ..] => Some(end + 2),
        [b'\r', b'\n', ..] => Some(end + 3),
        _ => None,
    })
}

fn within_limit(length: usize) -> Result<(), Http1Error> {
    if length > MAX_HEAD_BYTES as usize { Err(Http1Error::HeadTooLarge) } else { Ok(()) }
}
