//! Compares protobuf messages without their descriptors.
//!
//! Equal messages may differ in the order of their fields and of a map's entries, so order counts
//! for nothing here. That also hides a list whose items only changed places.

use prost::encoding::{WireType, decode_key, decode_varint};

use super::Digest;

/// Below this, nested messages are compared as bytes.
const MAX_DEPTH: u8 = 12;

pub fn digest(message: &[u8]) -> u64 {
    nested(message, MAX_DEPTH)
}

/// Nothing tells a nested message from a string, so whatever reads as a message is taken for one.
fn nested(bytes: &[u8], depth: u8) -> u64 {
    depth.checked_sub(1).and_then(|depth| fields(bytes, depth)).unwrap_or_else(|| hash(bytes))
}

fn fields(mut input: &[u8], depth: u8) -> Option<u64> {
    let mut sum = 0_u64;
    while !input.is_empty() {
        let (number, kind) = decode_key(&mut input).ok()?;
        let value = match kind {
            WireType::Varint => decode_varint(&mut input).ok()?,
            WireType::ThirtyTwoBit => hash(input.split_off(..4)?),
            WireType::SixtyFourBit => hash(input.split_off(..8)?),
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(&mut input).ok()?).ok()?;
                nested(input.split_off(..length)?, depth)
            }
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        let field = [number.into(), kind as u64, value].map(u64::to_be_bytes);
        sum = sum.wrapping_add(hash(field.as_flattened()));
    }
    Some(sum)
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
