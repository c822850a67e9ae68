//! What must hold of any bytes that an HTTP/2 peer sends.

use std::collections::BTreeMap;

use tokio::io::ReadBuf;

use super::{DATA, FramePacker, HEADER_BYTES, HEADERS, RESET, ReadPause};

/// Each stream's data and frames stay as they were, and in order, however the bytes are read.
pub fn http2_frames(input: &[u8]) {
    let Some((&size, input)) = input.split_first() else { return };
    let mut packer = FramePacker::after_preface(0, ReadPause::of_upstream());
    let mut output = Vec::new();
    let mut drain = |packer: &mut FramePacker| loop {
        let mut space = [0; 61];
        let mut buffer = ReadBuf::new(&mut space);
        packer.fill(&mut buffer);
        output.extend_from_slice(buffer.filled());
        if buffer.filled().is_empty() {
            break;
        }
    };
    let (sent, length, is_in_headers) = by_stream(input);
    for piece in input[..length].chunks(usize::from(size) + 1) {
        packer.input = [&packer.input[..], piece].concat().into();
        drain(&mut packer);
    }
    packer.streams.stop();
    drain(&mut packer);
    assert!(is_in_headers || by_stream(&output).0 == sent);
}

/// Plain data as its bytes, and other frames as their whole text; then the length of the whole
/// frames, and whether a block of headers was left open or interrupted.
fn by_stream(bytes: &[u8]) -> (BTreeMap<Option<u32>, Vec<String>>, usize, bool) {
    let (mut streams, mut at, mut is_open) = (BTreeMap::<_, Vec<_>>::new(), 0, false);
    while let Some(&[high, middle, low, kind, flags, ref id @ ..]) =
        bytes[at..].first_chunk::<HEADER_BYTES>()
    {
        let end = at + HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize;
        let Some(payload) = bytes.get(at + HEADER_BYTES..end) else { break };
        let id = u32::from_be_bytes(*id) & (u32::MAX >> 1);
        let own = streams.entry(matches!(kind, DATA | HEADERS | RESET).then_some(id)).or_default();
        match (kind, flags) {
            (DATA, 0) => own.extend(payload.iter().map(u8::to_string)),
            _ => own.push(format!("{:?}", &bytes[at..end])),
        }
        is_open |= matches!(kind, HEADERS | super::PUSH_PROMISE | super::CONTINUATION)
            && flags & super::END_HEADERS == 0;
        at = end;
    }
    (streams, at, is_open)
}
