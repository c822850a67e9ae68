//! Reads a file as text, however an editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::Fault;

const MAX_FILE_BYTES: u64 = 2 << 20;

pub fn read(path: &Path) -> Result<String, Fault> {
    read_from(File::open(path), MAX_FILE_BYTES)?.ok_or_else(|| {
        Fault::new(
            "the file is larger than 2 MiB",
            "move services into files of their own and `include` them",
        )
    })
}

/// `None` if there is more than `max_bytes`.
pub fn read_from(source: io::Result<impl Read>, max_bytes: u64) -> Result<Option<String>, Fault> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| Fault::new(format!("cannot read the file: {error}"), "check the path"))?;
    if bytes.len() as u64 > max_bytes {
        return Ok(None);
    }
    let text = decode(&bytes)?;
    Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")))
}

/// A YAML stream's documents, each with the `---` before it. Together they are the whole text.
pub fn documents(text: &str) -> Vec<&str> {
    let is_marker = |&at: &usize| text[at + 3..].chars().next().is_none_or(char::is_whitespace);
    let starts = text.match_indices("\n---").map(|(at, _)| at + 1).filter(is_marker);
    let bounds: Vec<_> = [0].into_iter().chain(starts).chain([text.len()]).collect();
    bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
}

fn decode(bytes: &[u8]) -> Result<String, Fault> {
    const HINT: &str = "save it as UTF-8";
    // YAML 1.2 section 5.2: without a byte order mark, the first character is ASCII.
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0, 0, ..] | [0xff, 0xfe, 0, 0, ..] | [_, 0, 0, 0, ..] => {
            return Err(Fault::new("the file is UTF-32, or not text", HINT));
        }
        [0xff, 0xfe, ..] | [_, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, ..] => u16::from_be_bytes,
        _ => {
            return str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
                let line = memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count() + 1;
                Fault::new(format!("line {line} is not UTF-8"), HINT)
            });
        }
    };
    let (pairs, odd_byte) = bytes.as_chunks::<2>();
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<String, _>>()
        .ok()
        .filter(|_| odd_byte.is_empty())
        .ok_or_else(|| Fault::new("the file starts as UTF-16 but is not valid UTF-16", HINT))
}
