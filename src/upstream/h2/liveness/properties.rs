//! What must hold of any bytes that a probed HTTP/2 server sends.

use super::{FrameCursor, IGNORED, SETTINGS};

/// At most one byte changes, and only if a probe is due: the type of an empty SETTINGS frame.
pub fn http2_probe(input: &[u8]) {
    for (size, was_due) in [(1, true), (7, true), (1 << 20, true), (1, false)] {
        let (mut cursor, mut is_due, mut read) = (FrameCursor::default(), was_due, input.to_vec());
        read.chunks_mut(size).for_each(|piece| cursor.advance(piece, &mut is_due));
        let mut at = 0;
        while let Some(&[high, middle, low, kind]) = input.get(at..).and_then(<[u8]>::first_chunk) {
            if was_due && !is_due && (kind, read[at + 3]) == (SETTINGS, IGNORED) {
                assert_eq!([high, middle, low], [0; 3]);
                (read[at + 3], is_due) = (SETTINGS, true);
            }
            at += 9 + u32::from_be_bytes([0, high, middle, low]) as usize;
        }
        assert!(read == input && is_due == was_due);
    }
}
