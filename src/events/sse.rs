//! Reads server-sent events (the HTML standard, section 9.2) as they arrive.

use tokio::time::Instant;

use super::flow::Flow;
use super::policy::CloseReason;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Default)]
pub struct SseReader {
    /// The lines of the event so far, each ending in LF, and then the start of the next.
    block: Vec<u8>,
    line_start: usize,
    is_after_cr: bool,
    is_past_first_line: bool,
}

impl SseReader {
    pub fn read(&mut self, mut bytes: &[u8], flow: &mut Flow, now: Instant) {
        while let Some(&first) = bytes.first().filter(|_| !flow.is_closed()) {
            if std::mem::take(&mut self.is_after_cr) && first == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let (text, terminator) =
                bytes.split_at(memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
            if self.block.len() + text.len() > flow.policy.config.max_message.bytes() {
                flow.close_for(CloseReason::TooLarge, now);
                break;
            }
            self.block.extend_from_slice(text);
            let Some((&terminator, rest)) = terminator.split_first() else { break };
            (self.is_after_cr, bytes) = (terminator == b'\r', rest);
            self.end_line(flow, now);
        }
        flow.hold_partial(self.block.len(), now);
    }

    /// The start of an event that the app never finished.
    pub fn into_rest(self) -> Vec<u8> {
        self.block
    }

    fn end_line(&mut self, flow: &mut Flow, now: Instant) {
        if !std::mem::replace(&mut self.is_past_first_line, true)
            && self.block.starts_with(BYTE_ORDER_MARK)
        {
            self.block.drain(..BYTE_ORDER_MARK.len());
        }
        let line = &self.block[self.line_start..];
        if line.is_empty() {
            dispatch(std::mem::take(&mut self.block), flow, now);
        } else if line.starts_with(BYTE_ORDER_MARK) {
            // Clients ignore this field, but would strip the BOM if it became the stream's first
            // line.
            self.block.truncate(self.line_start);
        } else if matches!(field(line).0, b"" | b"retry") {
            flow.push_protocol([line, b"\n\n"].concat().into(), now);
            self.block.truncate(self.line_start);
        } else {
            self.block.push(b'\n');
        }
        self.line_start = self.block.len();
    }
}

fn dispatch(mut block: Vec<u8>, flow: &mut Flow, now: Instant) {
    if block.is_empty() {
        return;
    }
    block.push(b'\n');
    let lines = || block.split_inclusive(|&byte| byte == b'\n');
    let values =
        |name: &'static [u8]| lines().map(field).filter(move |own| own.0 == name).map(|own| own.1);
    let data: smallvec::SmallVec<[_; 1]> = values(b"data").collect();
    if data.is_empty() {
        return flow.push_position(block.as_slice().into(), now);
    }
    let name = values(b"event").next_back().filter(|name| !name.is_empty()).unwrap_or(b"message");
    let (name, data) = (String::from_utf8_lossy(name), data.join(&b'\n'));
    let label = flow.policy.labeller.of(&name, str::from_utf8(&data).unwrap_or_default(), 0);
    if !(label.is_critical && flow.has_waiting_events()) {
        return flow.push_event(block.as_slice().into(), label, now);
    }
    // The event jumps the queue but its id does not, so that a client that reconnects is sent the
    // events it overtook.
    let (ids, others): (Vec<_>, Vec<_>) = lines().partition(|line| field(line).0 == b"id");
    flow.push_event(others.concat().into(), label, now);
    if !ids.is_empty() {
        flow.push_position([&ids.concat()[..], b"\n"].concat().into(), now);
    }
}

fn field(line: &[u8]) -> (&[u8], &[u8]) {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let (name, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
    (name, value.strip_prefix(b": ").or(value.strip_prefix(b":")).unwrap_or_default())
}
