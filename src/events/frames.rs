//! Reads a server's WebSocket frames (RFC 6455) as they arrive, and writes whole messages.

use super::policy::CloseReason;

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const RESERVED_BITS: u8 = 0x70;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const MAX_CONTROL: u64 = 125;

/// A control frame, or a message with its fragments joined.
#[derive(Debug, PartialEq, Eq)]
pub struct Message<'a> {
    opcode: u8,
    pub payload: &'a [u8],
}

#[derive(Default)]
pub struct FrameReader {
    /// The start of a frame.
    pending: Vec<u8>,
    /// The opcode and the payload so far.
    fragments: Option<(u8, Vec<u8>)>,
}

impl Message<'_> {
    pub fn is_close(&self) -> bool {
        self.opcode == CLOSE
    }

    pub fn is_control(&self) -> bool {
        self.opcode >= CLOSE
    }

    pub fn is_binary(&self) -> bool {
        self.opcode == BINARY
    }

    pub fn framed(&self) -> Box<[u8]> {
        let length = (self.payload.len() as u64).to_be_bytes();
        let (short, long) = match self.payload.len() {
            ..=125 => (length[7], &length[8..]),
            126..=0xffff => (126, &length[6..]),
            _ => (127, &length[..]),
        };
        [&[FINAL | self.opcode, short], long, self.payload].concat().into()
    }
}

pub fn text(text: &str) -> Box<[u8]> {
    Message { opcode: TEXT, payload: text.as_bytes() }.framed()
}

pub fn close(code: u16, why: &str) -> Box<[u8]> {
    Message { opcode: CLOSE, payload: &[&code.to_be_bytes(), why.as_bytes()].concat() }.framed()
}

impl FrameReader {
    pub fn held(&self) -> usize {
        self.pending.len() + self.fragments.as_ref().map_or(0, |(_, payload)| payload.len())
    }

    pub fn read(
        &mut self,
        bytes: &[u8],
        max_message: usize,
        mut take: impl FnMut(Message<'_>),
    ) -> Result<(), CloseReason> {
        let mut pending = std::mem::take(&mut self.pending);
        let is_resumed = !pending.is_empty();
        if is_resumed {
            pending.extend_from_slice(bytes);
        }
        let all = if is_resumed { &pending } else { bytes };
        let mut rest = all;
        while let Some((first, length, after)) = head(rest)? {
            self.check(first, length, max_message)?;
            let Some((payload, after)) =
                usize::try_from(length).ok().and_then(|at| after.split_at_checked(at))
            else {
                break;
            };
            self.add(first, payload, &mut take);
            rest = after;
        }
        self.pending = if is_resumed && rest.len() == all.len() { pending } else { rest.to_vec() };
        Ok(())
    }

    fn check(&self, first: u8, length: u64, max_message: usize) -> Result<(), CloseReason> {
        let so_far = match (first & !FINAL, &self.fragments) {
            (CLOSE | PING | PONG, _) if first & FINAL != 0 && length <= MAX_CONTROL => {
                return Ok(());
            }
            (TEXT | BINARY, None) => 0,
            (CONTINUATION, Some((_, payload))) => payload.len(),
            _ => return Err(CloseReason::Malformed),
        };
        if length > max_message.saturating_sub(so_far) as u64 {
            Err(CloseReason::TooLarge)
        } else {
            Ok(())
        }
    }

    fn add(&mut self, first: u8, payload: &[u8], take: &mut impl FnMut(Message<'_>)) {
        let (opcode, is_final) = (first & !FINAL, first & FINAL != 0);
        if is_final && opcode != CONTINUATION {
            return take(Message { opcode, payload });
        }
        self.fragments.get_or_insert((opcode, Vec::new())).1.extend_from_slice(payload);
        if let Some((opcode, payload)) = self.fragments.take_if(|_| is_final) {
            take(Message { opcode, payload: &payload });
        }
    }
}

/// A frame's first byte, its length, and what follows its head.
type FrameHead<'a> = (u8, u64, &'a [u8]);

fn head(bytes: &[u8]) -> Result<Option<FrameHead<'_>>, CloseReason> {
    let &[first, second, ref rest @ ..] = bytes else { return Ok(None) };
    if first & RESERVED_BITS != 0 || second & MASKED != 0 {
        return Err(CloseReason::Malformed);
    }
    Ok(match second {
        126 => rest
            .split_first_chunk()
            .map(|(long, rest)| (first, u16::from_be_bytes(*long).into(), rest)),
        127 => {
            rest.split_first_chunk().map(|(long, rest)| (first, u64::from_be_bytes(*long), rest))
        }
        short => Some((first, short.into(), rest)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_in_pieces(bytes: &[u8], size: usize) -> Result<Vec<u8>, CloseReason> {
        let (mut reader, mut written) = (FrameReader::default(), Vec::new());
        for piece in bytes.chunks(size) {
            reader.read(piece, 70_000, |message| written.extend(message.framed()))?;
        }
        Ok(written)
    }

    #[test]
    fn fragments_are_joined_and_a_ping_between_them_goes_first_however_the_bytes_arrive() {
        let long = [text(&"a".repeat(126)), text(&"b".repeat(65_536))].concat();
        let sent = [b"\x01\x02ab\x89\x01p\x00\x00\x80\x01c", &long[..]].concat();
        for size in [1, 2, 3, 7, 200, 1 << 20] {
            assert_eq!(
                read_in_pieces(&sent, size),
                Ok([b"\x89\x01p\x81\x03abc", &long[..]].concat())
            );
        }
    }

    #[test]
    fn a_bad_frame_is_known_by_its_head() {
        for head in [
            &b"\x80\x00"[..],
            b"\x01\x00\x81\x00",
            b"\xc1\x00",
            b"\x83\x00",
            b"\x09\x00",
            b"\x81\x80",
        ] {
            assert_eq!(read_in_pieces(head, 1), Err(CloseReason::Malformed), "{head:?}");
        }
        assert_eq!(
            read_in_pieces(b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff\xff", 1),
            Err(CloseReason::TooLarge)
        );
    }
}
