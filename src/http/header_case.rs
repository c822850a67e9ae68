//! Keeps the case of header names across the sidecar.
//!
//! hyper can do this, with a second header map for every message. Recording the lines as they are
//! read, and copying them or correcting the lower-case head that hyper writes, costs a fraction of that.

use bytes::Bytes;
use http::HeaderMap;
use smallvec::SmallVec;

use super::MAX_HEAD_BYTES;

/// hyper refuses a head that has more.
const MAX_BYTES: usize = MAX_HEAD_BYTES as usize;

/// A head's field lines as they came.
#[derive(Debug, Clone, Default)]
pub struct HeaderCase(Bytes);

impl HeaderCase {
    pub fn of_lines(lines: Bytes) -> Self {
        Self(lines)
    }

    /// Writes fields as lines, in the case that they came in. Unknown names get Title-Case.
    pub fn write(&self, output: &mut Vec<u8>, headers: &HeaderMap) {
        // Most often nothing was removed or changed, so the lines start just as they came.
        let (mut fields, mut known) = (headers.iter(), &*self.0);
        let changed = fields.find(|(name, value)| {
            let rest = after_line(known, name.as_str().as_bytes(), value.as_bytes());
            rest.map(|rest| known = rest).is_none()
        });
        output.extend_from_slice(&self.0[..self.0.len() - known.len()]);
        let Some(changed) = changed else { return };
        let start = output.len();
        for (name, value) in [changed].into_iter().chain(fields) {
            for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
                output.extend_from_slice(part);
            }
        }
        respell_each(&mut output[start..], known);
    }

    /// Restores the case of the names in header lines. Unknown names get Title-Case.
    fn apply(&self, lines: &mut [u8]) {
        // Most often nothing was removed or changed, so the lines start just as they came.
        match lines.split_at_mut_checked(self.0.len()) {
            Some((same, added)) if same.eq_ignore_ascii_case(&self.0) => {
                same.copy_from_slice(&self.0);
                respell_each(added, &[]);
            }
            _ => respell_each(lines, &self.0),
        }
    }

    /// The same, for a head with its first line.
    pub fn apply_to_head(&self, head: &mut [u8]) {
        if let Some(end) = line_end(head) {
            self.apply(&mut head[end + 1..]);
        }
    }
}

/// What follows the first line, if that is this field.
fn after_line<'a>(lines: &'a [u8], name: &[u8], value: &[u8]) -> Option<&'a [u8]> {
    let (own_name, rest) = lines.split_at_checked(name.len())?;
    let rest = rest.strip_prefix(b": ")?;
    let (own_value, rest) = rest.split_at_checked(value.len())?;
    // An upstream's values are slices of its lines, and then need no comparing.
    let is_same = (std::ptr::eq(own_value, value) || own_value == value)
        && own_name.eq_ignore_ascii_case(name);
    rest.strip_prefix(b"\r\n").filter(|_| is_same)
}

fn respell_each(mut lines: &mut [u8], mut known: &[u8]) {
    let name_end = |line: &[u8]| line.iter().position(|&byte| byte == b':');
    let mut unused: SmallVec<[&[u8]; 24]> = SmallVec::new();
    while let Some(end) = line_end(known) {
        unused.extend(name_end(&known[..end]).map(|colon| &known[..colon]));
        known = &known[end + 1..];
    }
    unused.reverse();
    while let Some(colon) = name_end(lines) {
        let (name, rest) = lines.split_at_mut(colon);
        match unused.iter().rposition(|known| known.eq_ignore_ascii_case(name)) {
            Some(at) => name.copy_from_slice(unused.remove(at)),
            None => to_title_case(name),
        }
        let next_line = line_end(rest).map_or(rest.len(), |end| end + 1);
        lines = &mut rest[next_line..];
    }
}

fn line_end(bytes: &[u8]) -> Option<usize> {
    memchr::memchr(b'\n', bytes)
}

pub fn to_title_case(name: &mut [u8]) {
    let mut previous = b'-';
    for byte in name {
        if std::mem::replace(&mut previous, *byte) == b'-' {
            byte.make_ascii_uppercase();
        }
    }
}

/// Records the case of header names from the lines of a head.
#[derive(Debug, Default)]
pub struct CaseRecorder(Vec<u8>);

impl CaseRecorder {
    pub fn note(&mut self, line: &[u8]) {
        if self.0.len() < MAX_BYTES && !line.is_empty() {
            self.0.extend_from_slice(line);
            self.0.extend_from_slice(b"\r\n");
        }
    }

    pub fn take(&mut self) -> HeaderCase {
        let header_case = HeaderCase::of_lines(Bytes::copy_from_slice(&self.0));
        self.0.clear();
        self.0.shrink_to(2048);
        header_case
    }
}

/// Splits a stream of bytes into lines, wherever its reads happen to end.
#[derive(Debug, Default)]
pub struct LineSplitter {
    partial: Vec<u8>,
}

impl LineSplitter {
    pub fn is_mid_line(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Takes one line off `bytes`, without its line ending, or all of them if none ends there.
    pub fn take<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<std::borrow::Cow<'a, [u8]>> {
        let end = line_end(bytes);
        let line = &bytes[..end.unwrap_or(bytes.len())];
        *bytes = end.map_or(&[], |end| &bytes[end + 1..]);
        if end.is_some() && self.partial.is_empty() {
            return Some(line.strip_suffix(b"\r").unwrap_or(line).into());
        }
        let room = MAX_BYTES - self.partial.len();
        self.partial.extend_from_slice(&line[..line.len().min(room)]);
        end?;
        self.partial.pop_if(|last| *last == b'\r');
        Some(std::mem::take(&mut self.partial).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respelled(received: &[&str], written: &str) -> String {
        let mut notes = CaseRecorder::default();
        for line in received {
            notes.note(line.as_bytes());
        }
        let mut head = written.as_bytes().to_vec();
        notes.take().apply_to_head(&mut head);
        String::from_utf8(head).unwrap()
    }

    #[test]
    fn each_line_gets_its_own_spelling_back_and_a_new_name_gets_title_case() {
        let heard = ["ETag: 1", "x-a: 1", "Gone: 1", "X-A: 2"];
        let written = "GET /a:b\r\netag: x:y\r\nx-a: 1\r\nx-a: 2\r\nnew-one: z\r\n\r\n";
        let expected = "GET /a:b\r\nETag: x:y\r\nx-a: 1\r\nX-A: 2\r\nNew-One: z\r\n\r\n";
        assert_eq!(respelled(&heard, written), expected);
    }

    #[test]
    fn lines_that_were_only_added_to_keep_their_spelling_too() {
        let written = "GET /\r\netag: A\r\nadded: b\r\n\r\n";
        assert_eq!(respelled(&["ETag: A"], written), "GET /\r\nETag: A\r\nAdded: b\r\n\r\n");
    }
}
