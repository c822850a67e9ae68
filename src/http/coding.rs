//! Content codings: which of them a caller accepts, and what a compressed body says.

use std::io::Read;

use http::HeaderMap;
use http::header::ACCEPT_ENCODING;

use super::fields;

/// What a small body may grow to.
const MAX_DECODED_BYTES: usize = 4 << 20;
/// Starts an extension of Brotli that HTTP does not allow, whose decoder may take 1 GiB at once.
const LARGE_WINDOW: u8 = 0x11;

/// `None` if `Accept-Encoding` does not name the coding, by itself or by `*`.
fn verdict(request: &HeaderMap, coding: &[u8]) -> Option<bool> {
    let weighed = |wanted: &[u8]| {
        fields::members(request, &ACCEPT_ENCODING).find_map(|member| {
            let mut parts = member.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
            parts.next().filter(|name| name.eq_ignore_ascii_case(wanted))?;
            Some(parts.all(|weight| weight.iter().any(|digit| (b'1'..=b'9').contains(digit))))
        })
    };
    weighed(coding).or_else(|| weighed(b"*"))
}

pub fn accepts(request: &HeaderMap, coding: &[u8]) -> bool {
    verdict(request, coding) == Some(true)
}

/// Such a caller cannot be given the uncompressed answers that all others take.
pub fn refuses_identity(request: &HeaderMap) -> bool {
    verdict(request, b"identity") == Some(false)
}

/// As the coding `deflate`.
pub fn deflate(body: &[u8]) -> Option<Vec<u8>> {
    let mut packed = Vec::new();
    let mut encoder = flate2::read::ZlibEncoder::new(body, flate2::Compression::default());
    encoder.read_to_end(&mut packed).ok().map(|_| packed)
}

/// `None` for an unknown coding, or a body that is broken or grows too large.
pub fn decode(coding: &[u8], body: &[u8]) -> Option<Vec<u8>> {
    let reader: Box<dyn Read> = match &*coding.to_ascii_lowercase() {
        b"gzip" => Box::new(flate2::read::MultiGzDecoder::new(body)),
        b"deflate" => Box::new(flate2::read::ZlibDecoder::new(body)),
        b"br" if body.first().is_none_or(|first| first & 0x7f != LARGE_WINDOW) => {
            Box::new(brotli_decompressor::Decompressor::new(body, 4096))
        }
        _ => return None,
    };
    let mut decoded = Vec::new();
    let length = reader.take(MAX_DECODED_BYTES as u64 + 1).read_to_end(&mut decoded).ok()?;
    (length <= MAX_DECODED_BYTES).then_some(decoded)
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn brotli_with_a_large_window_is_not_decoded() {
        assert_eq!(decode(b"br", b"\x06"), Some(Vec::new()));
        assert_eq!(decode(b"br", b"\x11\xdc"), None);
    }
}
