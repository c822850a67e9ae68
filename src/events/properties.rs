//! What must hold of any stream from an app.

use std::sync::Arc;

use serde_json::json;
use tokio::time::Instant;

use super::flow::Flow;
use super::notice::NoticeFormat;
use super::policy::CloseReason;
use super::{ShapedStreams, Shaper, frames, socketio, sse};
use crate::config::{self, Variables};
use crate::http::Caller;

/// Shorter than any cap, so that nothing has a reason to be dropped.
const MAX_INPUT: usize = 8 << 10;

/// What a client gets of a stream that is within its rate.
fn output(notice_format: NoticeFormat, feed: impl FnOnce(&mut Flow, Instant)) -> Option<Vec<u8>> {
    let streams = Arc::new(ShapedStreams::default());
    streams.memory.set_max(64 << 20);
    let events = json!({ "rate": "1000000/s", "critical": "alert", "latest_by": "/id" });
    let shaper =
        Shaper::new("", &config::settings(&events, Variables::Literal).ok()?, &streams, None);
    let mut flow = Flow::new(&shaper.live, &Caller::default(), notice_format);
    feed(&mut flow, Instant::now());
    Some(flow.output.to_vec())
}

/// The name, data and last id of each event, as the HTML standard has a browser read them.
fn as_a_browser_reads(stream: &[u8]) -> Vec<[String; 3]> {
    let text = String::from_utf8_lossy(stream).replace("\r\n", "\n").replace('\r', "\n");
    let (mut events, [mut name, mut data, mut id]) = (Vec::new(), [const { String::new() }; 3]);
    let lines = text.strip_prefix('\u{feff}').unwrap_or(&text).split_inclusive('\n');
    for line in lines.filter_map(|line| line.strip_suffix('\n')) {
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            _ if line.is_empty() => {
                events.push([std::mem::take(&mut name), std::mem::take(&mut data), id.clone()]);
            }
            "event" => value.clone_into(&mut name),
            "data" => data.extend([value, "\n"]),
            "id" if !value.contains('\0') => value.clone_into(&mut id),
            _ => {}
        }
    }
    events.retain(|[_, data, _]| !data.is_empty());
    events
}

/// A browser reads the same events with and without the sidecar, however the bytes arrive.
pub fn sse(input: &[u8]) {
    let input = &input[..input.len().min(MAX_INPUT)];
    for size in [1, 5, MAX_INPUT] {
        let sent = output(NoticeFormat::Sse, |flow, now| {
            let mut reader = sse::SseReader::default();
            input.chunks(size).for_each(|piece| reader.read(piece, flow, now));
        });
        assert_eq!(sent.as_deref().map(as_a_browser_reads), Some(as_a_browser_reads(input)));
    }
}

fn reframed(input: &[u8], size: usize) -> (Vec<u8>, Result<(), CloseReason>) {
    const MAX_MESSAGE: usize = 300;
    let (mut reader, mut written) = (frames::FrameReader::default(), Vec::new());
    let ended = input.chunks(size).try_for_each(|piece| {
        reader.read(piece, MAX_MESSAGE, |message| written.extend(message.framed()))?;
        // A control frame may come between fragments.
        assert!(reader.held() <= MAX_MESSAGE + 140);
        Ok(())
    });
    (written, ended)
}

/// Where reads end changes nothing, what is held is capped, and what is written is well-formed.
pub fn websocket(input: &[u8]) {
    let whole = reframed(input, usize::MAX);
    assert!([1, 9].into_iter().all(|size| reframed(input, size) == whole));
    assert_eq!(reframed(&whole.0, usize::MAX), (whole.0, Ok(())));
}

/// Each line is a message, which is binary if it starts with `!`. All of them arrive, and no other.
pub fn socketio(input: &[u8]) {
    let frame = |line: &[u8]| {
        let line = &line[..line.len().min(125)];
        let first = if line.starts_with(b"!") { 0x82 } else { 0x81 };
        [&[first, line.len().to_le_bytes()[0]], line].concat()
    };
    let mut sent: Vec<_> = input.split(|&byte| byte == b'\n').take(60).map(frame).collect();
    let mut reader = socketio::PacketReader::default();
    let got = output(NoticeFormat::SocketIo(Vec::new()), |flow, now| {
        let take = |message: frames::Message<'_>| reader.take(&message, flow, now);
        assert_eq!(frames::FrameReader::default().read(&sent.concat(), MAX_INPUT, take), Ok(()));
    });
    let got = got.unwrap_or_default();
    assert_eq!(got.len() + reader.held(), sent.concat().len());
    let tick_off = |message: frames::Message<'_>| {
        let at = sent.iter().position(|own| **own == *message.framed());
        assert!(at.map(|at| sent.remove(at)).is_some());
    };
    assert_eq!(frames::FrameReader::default().read(&got, MAX_INPUT, tick_off), Ok(()));
}
