//! Rewrites a response's head that clients would read and a strict parser does not.

use memchr::memmem;

/// Without one of these, the body would be misread.
const FRAMING: [&str; 3] = ["content-length", "transfer-encoding", "content-encoding"];
/// Without one of these, a cache could give the answer to the wrong caller, or for too long.
const CACHING: [&str; 5] = ["cache-control", "vary", "set-cookie", "expires", "pragma"];

pub struct RepairedHead {
    pub head: Vec<u8>,
    pub has_lost_line: bool,
}

/// Unfolds lines, takes the space from before a colon, and leaves out what is still no field.
/// `None` if that may have been about framing.
pub fn head(head: &[u8]) -> Option<RepairedHead> {
    let mut lines = head
        .split(|&byte| byte == b'\n')
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .take_while(|line| !line.is_empty())
        .peekable();
    let (mut head, mut lost) = ([lines.next()?, b"\r\n"].concat(), Vec::new());
    while let Some(line) = lines.next() {
        let (name, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
        let mut field = [trim_end(name), trim_end(value)].concat();
        while let Some(folded) = lines.next_if(|line| line.first().is_some_and(is_space)) {
            let start = folded.iter().take_while(|byte| is_space(byte)).count();
            field.push(b' ');
            field.extend_from_slice(trim_end(&folded[start..]));
        }
        field.extend_from_slice(b"\r\n");
        if is_field(&field) { &mut head } else { &mut lost }.extend_from_slice(&field);
    }
    lost.make_ascii_lowercase();
    let is_lost = |name: &str| memmem::find(&lost, name.as_bytes()).is_some();
    if CACHING.into_iter().any(is_lost) {
        head.extend_from_slice(b"Cache-Control: private, no-store\r\n");
    }
    head.extend_from_slice(b"\r\n");
    (!FRAMING.into_iter().any(is_lost))
        .then_some(RepairedHead { head, has_lost_line: !lost.is_empty() })
}

fn is_field(line: &[u8]) -> bool {
    let (alone, mut room) = ([line, b"\r\n"].concat(), [httparse::EMPTY_HEADER]);
    matches!(httparse::parse_headers(&alone, &mut room), Ok(httparse::Status::Complete((_, [_]))))
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "it is given to iterators over bytes")]
fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim_end(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| !is_space(byte)).map_or(0, |last| last + 1)]
}
