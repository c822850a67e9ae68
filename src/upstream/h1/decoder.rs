//! Takes the framing off a response's body.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::Frame;

use super::Http1Error;
use crate::http::{MAX_FIELDS, MAX_HEAD_BYTES};

const MAX_SIZE_LINE_BYTES: usize = 16 << 10;
const BAD_CHUNK: Http1Error = Http1Error::Malformed("invalid chunk");
const BAD_TRAILERS: Http1Error = Http1Error::Malformed("invalid trailers");

pub struct BodyDecoder {
    state: DecoderState,
    /// The line so far, or all the trailers so far.
    text: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DecoderState {
    /// With none left, any body has ended.
    Length {
        left: u64,
    },
    UntilClose,
    ChunkSize,
    Chunk {
        left: u64,
    },
    ChunkEnd,
    Trailers,
}

const ENDED: DecoderState = DecoderState::Length { left: 0 };

impl BodyDecoder {
    pub fn of_length(left: u64) -> Self {
        Self { state: DecoderState::Length { left }, text: Vec::new() }
    }

    pub fn chunked() -> Self {
        Self { state: DecoderState::ChunkSize, text: Vec::new() }
    }

    pub fn until_close() -> Self {
        Self { state: DecoderState::UntilClose, text: Vec::new() }
    }

    pub fn bytes_left(&self) -> Option<u64> {
        if let DecoderState::Length { left } = self.state { Some(left) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        self.state == ENDED
    }

    pub fn ends_by_closing(&self) -> bool {
        self.state == DecoderState::UntilClose
    }

    /// Call this when the server closes. Fails if the body is then cut short.
    pub fn close(&mut self) -> Result<(), Http1Error> {
        if !self.ends_by_closing() {
            return Err(Http1Error::Cut(None));
        }
        self.state = ENDED;
        Ok(())
    }

    /// Takes the next frame off `input`. With none, the body has ended or `input` is used up.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Frame<Bytes>>, Http1Error> {
        while !input.is_empty() && !self.has_ended() {
            let state = self.state;
            match state {
                DecoderState::UntilClose => return Ok(Some(Frame::data(std::mem::take(input)))),
                DecoderState::Length { left } => {
                    let (data, left) = take_data(input, left);
                    self.state = DecoderState::Length { left };
                    return Ok(Some(data));
                }
                DecoderState::Chunk { left } => {
                    let (data, left) = take_data(input, left);
                    self.state = if left == 0 {
                        DecoderState::ChunkEnd
                    } else {
                        DecoderState::Chunk { left }
                    };
                    return Ok(Some(data));
                }
                DecoderState::ChunkSize if self.take_line(input, MAX_SIZE_LINE_BYTES)? => {
                    self.state = match chunk_size(&self.text).ok_or(BAD_CHUNK)? {
                        0 => DecoderState::Trailers,
                        left => DecoderState::Chunk { left },
                    };
                    self.text.clear();
                }
                DecoderState::ChunkEnd if self.take_line(input, b"\r\n".len())? => {
                    self.state = DecoderState::ChunkSize;
                    self.text.clear();
                }
                DecoderState::Trailers if self.take_line(input, MAX_HEAD_BYTES as usize)? => {
                    if self.text == b"\r\n" {
                        self.state = ENDED;
                    } else if self.text.ends_with(b"\r\n\r\n") {
                        let trailers = trailers(&self.text).ok_or(BAD_TRAILERS)?;
                        self.state = ENDED;
                        return Ok(Some(Frame::trailers(trailers)));
                    }
                }
                DecoderState::ChunkSize | DecoderState::ChunkEnd | DecoderState::Trailers => {}
            }
        }
        Ok(None)
    }

    /// Adds to `text`, and says whether a line has ended. Here only CRLF ends one: parsers differ
    /// about a bare LF, and so about where the body ends.
    fn take_line(&mut self, input: &mut Bytes, max_bytes: usize) -> Result<bool, Http1Error> {
        let end = memchr::memchr(b'\n', input);
        let count = end.map_or(input.len(), |end| end + 1);
        if self.text.len() + count > max_bytes {
            return Err(BAD_CHUNK);
        }
        self.text.extend_from_slice(&input[..count]);
        bytes::Buf::advance(input, count);
        if end.is_some() && !self.text.ends_with(b"\r\n") {
            Err(BAD_CHUNK)
        } else {
            Ok(end.is_some())
        }
    }
}

/// Also says how many bytes are then left.
fn take_data(input: &mut Bytes, left: u64) -> (Frame<Bytes>, u64) {
    let count = usize::try_from(left).map_or(input.len(), |left| left.min(input.len()));
    let data = if count == input.len() { std::mem::take(input) } else { input.split_to(count) };
    (Frame::data(data), left - count as u64)
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    let line = line.strip_suffix(b"\r\n").filter(|line| !line.contains(&b'\r'))?;
    let (digits, rest) =
        line.split_at(line.iter().take_while(|own| own.is_ascii_hexdigit()).count());
    let after_space = rest.iter().find(|byte| !matches!(byte, b' ' | b'\t'));
    let size = u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    size.filter(|_| matches!(after_space, None | Some(b';')))
}

fn trailers(text: &[u8]) -> Option<HeaderMap> {
    let mut room = vec![httparse::EMPTY_HEADER; MAX_FIELDS];
    let httparse::Status::Complete((_, fields)) = httparse::parse_headers(text, &mut room).ok()?
    else {
        return None;
    };
    let field = |field: &httparse::Header<'_>| {
        HeaderName::try_from(field.name).ok().zip(HeaderValue::from_bytes(field.value).ok())
    };
    fields.iter().map(field).collect()
}
