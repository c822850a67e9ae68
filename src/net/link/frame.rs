//! The frames of a link.

pub const HEADER_BYTES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// The value is the length of the bytes that follow.
    Data,
    /// The value marks the address that was dialled.
    Open,
    Accept,
    /// No more data will come.
    End,
    /// The same, and none will be read.
    Close,
    Reset,
    /// The value is how many more bytes may be sent.
    Credit,
    /// There is more to send, and no credit.
    Starved,
    /// Open no more channels on this link.
    Full,
    /// The same, and send no new request on those that are open.
    Leaving,
}

#[derive(Debug, Clone, Copy)]
pub struct FrameHeader {
    pub kind: FrameKind,
    /// The channel's, or 0 for the link itself.
    pub id: u32,
    /// Of 24 bits.
    pub value: u32,
}

impl FrameHeader {
    pub fn bare(kind: FrameKind, id: u32) -> Self {
        Self { kind, id, value: 0 }
    }

    pub fn write(self, output: &mut Vec<u8>) {
        let word =
            u64::from(self.kind as u8) << 56 | u64::from(self.value) << 32 | u64::from(self.id);
        output.extend_from_slice(&word.to_be_bytes());
    }

    pub fn read([kind, high, middle, low, id @ ..]: [u8; HEADER_BYTES]) -> Option<Self> {
        use FrameKind::{Accept, Close, Credit, Data, End, Full, Leaving, Open, Reset, Starved};
        let kinds = [Data, Open, Accept, End, Close, Reset, Credit, Starved, Full, Leaving];
        let value = u32::from_be_bytes([0, high, middle, low]);
        Some(Self { kind: *kinds.get(usize::from(kind))?, id: u32::from_be_bytes(id), value })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frames_of_version_1_mean_what_they_did() {
        for line in include_str!("../../../tests/fixtures/0.2.0/link-frames.txt").lines() {
            let (hex, kind) = line.split_once(' ').unwrap();
            let bytes = u64::from_str_radix(hex, 16).unwrap().to_be_bytes();
            let (header, mut written) = (FrameHeader::read(bytes).unwrap(), Vec::new());
            assert_eq!(
                (&*format!("{:?}", header.kind), header.value, header.id),
                (kind, 0x01_0203, 7)
            );
            header.write(&mut written);
            assert_eq!(written, bytes);
        }
    }
}
