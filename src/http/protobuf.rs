//! Reads and writes protobuf's fields without descriptors.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::Digest;

/// Below this, nested messages are compared as bytes.
const MAX_DEPTH: u8 = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProtobufField<'a> {
    pub number: u32,
    pub kind: WireType,
    /// As on the wire, without a length.
    pub value: &'a [u8],
}

impl<'a> ProtobufField<'a> {
    /// `None` for a broken message, or one that has a group.
    pub fn all(mut message: &'a [u8]) -> Option<Vec<Self>> {
        let mut fields = Vec::new();
        while !message.is_empty() {
            let (number, kind) = decode_key(&mut message).ok()?;
            let length = match kind {
                WireType::Varint => {
                    let mut rest = message;
                    decode_varint(&mut rest).ok()?;
                    message.len() - rest.len()
                }
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::LengthDelimited => decode_varint(&mut message).ok()?.try_into().ok()?,
                WireType::StartGroup | WireType::EndGroup => return None,
            };
            fields.push(Self { number, kind, value: message.split_off(..length)? });
        }
        Some(fields)
    }

    pub fn write(self, message: &mut Vec<u8>) {
        encode_key(self.number, self.kind, message);
        if self.kind == WireType::LengthDelimited {
            encode_varint(self.value.len() as u64, message);
        }
        message.extend_from_slice(self.value);
    }
}

/// Equal messages may differ in the order of their fields and of a map's entries, so order counts
/// for nothing here. That also hides a list whose items only changed places.
pub fn digest(message: &[u8]) -> u64 {
    nested(message, MAX_DEPTH)
}

/// Nothing tells a nested message from a string, so whatever reads as a message is taken for one.
fn nested(bytes: &[u8], depth: u8) -> u64 {
    let Some(fields) = (depth > 0).then(|| ProtobufField::all(bytes)).flatten() else {
        return hash(bytes);
    };
    let of_field = |ProtobufField { number, kind, value }: ProtobufField<'_>| {
        let value = nested(value, if kind == WireType::LengthDelimited { depth - 1 } else { 0 });
        hash([number.into(), kind as u64, value].map(u64::to_be_bytes).as_flattened())
    };
    fields.into_iter().map(of_field).fold(0, u64::wrapping_add)
}

fn hash(bytes: &[u8]) -> u64 {
    Digest(blake3::hash(bytes).into()).short()
}

#[cfg(test)]
mod tests {
    use super::digest;

    #[test]
    fn order_counts_at_no_depth_and_values_at_every_depth() {
        let message = digest(b"\x08\x01\x12\x04\x08\x02\x10\x03");
        assert_eq!(message, digest(b"\x12\x04\x10\x03\x08\x02\x08\x01"));
        assert_ne!(message, digest(b"\x08\x01\x12\x04\x08\x03\x10\x02"));
        assert_ne!(message, digest(b"\x08\x02\x12\x04\x08\x01\x10\x03"));
    }
}
