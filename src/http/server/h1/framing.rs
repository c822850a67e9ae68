//! Follows where HTTP/1 requests begin and end, as their bytes go by on the way to hyper.
//!
//! hyper alone parses requests. This finds what hyper does not expose: whether part of a request
//! has arrived, whether one had both a length and chunks, and the case of its header names.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::http::header_case::{CaseRecorder, HeaderCase, LineSplitter};

/// Requests pipelined deeper than this have their header names in Title-Case.
const MAX_HEADER_CASES: usize = 256;

#[derive(Debug, Default)]
pub struct Framing {
    state: FramingState,
    lines: LineSplitter,
    case_recorder: CaseRecorder,
    /// By request number.
    header_cases: VecDeque<(u64, HeaderCase)>,
    heads: u64,
    /// Whether nothing has come since the last head.
    is_at_end_of_head: bool,
    first_ambiguous: Option<u64>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum FramingState {
    #[default]
    Between,
    Head {
        length: Option<u64>,
        is_chunked: bool,
    },
    Body {
        left: u64,
    },
    ChunkSize,
    Chunk {
        left: u64,
    },
    Trailers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    Between,
    InHead,
    InBody,
}

impl Framing {
    pub fn feed(&mut self, mut bytes: &[u8]) {
        if self.position() == Position::Between
            && let Some((lines, rest)) = whole_head_without_body(bytes)
        {
            self.note_head(HeaderCase::of_lines(Bytes::copy_from_slice(lines)));
            bytes = rest;
        }
        while !bytes.is_empty() {
            self.is_at_end_of_head = false;
            bytes = match self.state {
                FramingState::Body { left } => {
                    let (left, rest) = skip(left, bytes);
                    self.state =
                        if left == 0 { FramingState::Between } else { FramingState::Body { left } };
                    rest
                }
                FramingState::Chunk { left } => {
                    let (left, rest) = skip(left, bytes);
                    self.state = if left == 0 {
                        FramingState::ChunkSize
                    } else {
                        FramingState::Chunk { left }
                    };
                    rest
                }
                _ => {
                    if let Some(line) = self.lines.take(&mut bytes) {
                        self.read_line(&line);
                    }
                    bytes
                }
            };
        }
    }

    pub fn position(&self) -> Position {
        match self.state {
            FramingState::Between if !self.lines.is_mid_line() => Position::Between,
            FramingState::Between | FramingState::Head { .. } => Position::InHead,
            _ => Position::InBody,
        }
    }

    /// Whether the connection's `number`th request, from 1, had a length and chunks.
    pub fn is_ambiguous(&self, number: u64) -> bool {
        self.first_ambiguous == Some(number)
    }

    /// Whether nothing has come after the `number`th request's head.
    pub fn awaits_body(&self, number: u64) -> bool {
        self.heads == number && self.is_at_end_of_head
    }

    /// Whether no head has come after the `number`th request's.
    pub fn is_last(&self, number: u64) -> bool {
        self.heads == number
    }

    pub fn take_header_case(&mut self, number: u64) -> HeaderCase {
        self.header_cases.pop_front_if(|(own, _)| *own <= number).unwrap_or_default().1
    }

    fn read_line(&mut self, line: &[u8]) {
        let is_blank = line.is_empty();
        if matches!(self.state, FramingState::Head { .. }) {
            self.case_recorder.note(line);
        }
        self.state = match self.state {
            FramingState::Between if !is_blank => {
                FramingState::Head { length: None, is_chunked: false }
            }
            FramingState::Head { length, is_chunked } if is_blank => {
                self.end_head(length, is_chunked)
            }
            FramingState::Head { length, is_chunked } => FramingState::Head {
                length: value_of(line, b"content-length:").map(|n| number(n, 10)).or(length),
                is_chunked: is_chunked || value_of(line, b"transfer-encoding:").is_some(),
            },
            FramingState::ChunkSize => match number(line, 16) {
                0 => FramingState::Trailers,
                size => FramingState::Chunk { left: size.saturating_add(b"\r\n".len() as u64) },
            },
            FramingState::Trailers if is_blank => FramingState::Between,
            unchanged => unchanged,
        };
    }

    fn note_head(&mut self, header_case: HeaderCase) {
        self.heads += 1;
        self.is_at_end_of_head = true;
        if self.header_cases.len() < MAX_HEADER_CASES {
            self.header_cases.push_back((self.heads, header_case));
        }
    }

    fn end_head(&mut self, length: Option<u64>, is_chunked: bool) -> FramingState {
        let header_case = self.case_recorder.take();
        self.note_head(header_case);
        if is_chunked && length.is_some() {
            self.first_ambiguous.get_or_insert(self.heads);
        }
        match length {
            _ if is_chunked => FramingState::ChunkSize,
            None | Some(0) => FramingState::Between,
            Some(left) => FramingState::Body { left },
        }
    }
}

/// The usual read, which need not be taken line by line. Gives the field lines, and what follows.
fn whole_head_without_body(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.first().filter(|first| first.is_ascii_alphabetic())?;
    let mut first_field = None;
    for end in memchr::memchr_iter(b'\n', bytes) {
        let (before, after) = bytes.split_at(end + 1);
        let start = *first_field.get_or_insert(before.len());
        match after {
            _ if !before.ends_with(b"\r\n") => break,
            [b'\r', b'\n', rest @ ..] => return Some((&before[start..], rest)),
            [b'c' | b'C', ..] if value_of(after, b"content-length:").is_some() => break,
            [b't' | b'T', ..] if value_of(after, b"transfer-encoding:").is_some() => break,
            _ => {}
        }
    }
    None
}

fn skip(left: u64, bytes: &[u8]) -> (u64, &[u8]) {
    let count = usize::try_from(left).map_or(bytes.len(), |left| left.min(bytes.len()));
    (left - count as u64, &bytes[count..])
}

fn value_of<'a>(line: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let (start, value) = line.split_at_checked(name.len())?;
    start.eq_ignore_ascii_case(name).then(|| value.trim_ascii_start())
}

/// The leading digits. hyper refuses a request in which they are not the whole number.
fn number(text: &[u8], radix: u32) -> u64 {
    let digits = text.iter().map_while(|&byte| char::from(byte).to_digit(radix));
    digits.fold(0, |sum: u64, digit| sum.saturating_mul(radix.into()).saturating_add(digit.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMBIGUOUS: &str =
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n0\r\n\r\n";

    #[test]
    fn only_a_real_head_is_ambiguous_however_the_bytes_are_split() {
        let length = AMBIGUOUS.len();
        let sent = format!(
            "POST / HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{AMBIGUOUS}\
             \r\nPUT / HTTP/1.1\nTransfer-Encoding: chunked\n\n\
             {length:x};x=1\r\n{AMBIGUOUS}\r\n0\r\nSum: 1\r\n\r\n\
             GET / HTTP/1.1\r\n\r\n{AMBIGUOUS}"
        );
        for size in 1..sent.len() {
            let mut framing = Framing::default();
            sent.as_bytes().chunks(size).for_each(|piece| framing.feed(piece));
            assert_eq!(framing.first_ambiguous, Some(4), "in pieces of {size}");
            assert_eq!(framing.position(), Position::Between);
        }
    }

    #[test]
    fn a_length_is_found_behind_any_padding_that_hyper_accepts() {
        let mut framing = Framing::default();
        framing.feed(format!("PUT / HTTP/1.1\r\nContent-Length:{}", " ".repeat(90_000)).as_bytes());
        framing.feed(b"99\r\n\r\na\nb:\n\n");
        assert_eq!((framing.heads, framing.position()), (1, Position::InBody));
    }

    #[test]
    fn the_position_follows_a_request() {
        let mut framing = Framing::default();
        for (piece, position) in [
            ("P", Position::InHead),
            ("UT / HTTP/1.1\r\nContent-Length: 2\r\n", Position::InHead),
            ("\r\na", Position::InBody),
            ("b", Position::Between),
        ] {
            framing.feed(piece.as_bytes());
            assert_eq!(framing.position(), position, "after {piece:?}");
        }
    }
}
