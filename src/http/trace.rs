//! W3C Trace Context, level 2, read into and written from OpenTelemetry's `SpanContext`.
//!
//! The SDK's `TraceContextPropagator` cannot do this job. It accepts a repeated `traceparent` and
//! ids of the wrong length, clears level 2's random flag, drops a whole `tracestate` for one bad
//! member, and allocates several times for each request. So `tracestate` stays in the headers, and
//! a `SpanContext` here never holds it.

use http::{HeaderMap, HeaderName, HeaderValue};
pub use opentelemetry::trace::SpanContext;
use opentelemetry::trace::{TraceFlags, TraceId, TraceState};

use super::fields;

pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
/// Starts the member of `tracestate` that holds a scope's token.
pub const OWN_KEY: &str = "nearside=";
/// Kept when it arrives, and never set: some libraries take a header with both flags for invalid.
const RANDOM: TraceFlags = TraceFlags::new(2);
const MAX_MEMBERS: usize = 32;
/// Libraries drop a longer `tracestate` whole.
const MAX_STATE_BYTES: usize = 512;

/// The first span of a new trace.
pub fn root(is_sampled: bool) -> SpanContext {
    new_span(rand::random::<u128>().max(1).into(), TraceFlags::default().with_sampled(is_sampled))
}

pub fn child(parent: &SpanContext, is_sampled: bool) -> SpanContext {
    new_span(parent.trace_id(), (parent.trace_flags() & RANDOM).with_sampled(is_sampled))
}

fn new_span(trace: TraceId, flags: TraceFlags) -> SpanContext {
    SpanContext::new(trace, rand::random::<u64>().max(1).into(), flags, false, TraceState::NONE)
}

/// The same span, without flags that this version does not know.
pub fn with_known_flags(span: &SpanContext) -> SpanContext {
    let flags = span.trace_flags() & (TraceFlags::SAMPLED | RANDOM);
    SpanContext::new(span.trace_id(), span.span_id(), flags, span.is_remote(), TraceState::NONE)
}

/// `None` unless there is exactly one `traceparent`, and it is valid.
pub fn extract(headers: &HeaderMap) -> Option<SpanContext> {
    let mut lines = fields::lines(headers, &TRACEPARENT);
    let text = lines.next().filter(|_| lines.next().is_none())?.as_bytes().trim_ascii();
    let (known, more) = text.split_first_chunk::<55>()?;
    let hex = |digits: std::ops::Range<usize>| read_hex(&known[digits]);
    let trace = u128::from(hex(3..19)?) << 64 | u128::from(hex(19..35)?);
    let (version, span) = (hex(0..2)?, hex(36..52)?);
    let flags = TraceFlags::new(hex(53..55)?.try_into().ok()?);
    // A later version may add parts.
    let ends_well = more.is_empty() || (version != 0 && more.starts_with(b"-"));
    let has_dashes = [2, 35, 52].iter().all(|&at| known[at] == b'-');
    let parent = SpanContext::new(trace.into(), span.into(), flags, true, TraceState::NONE);
    (has_dashes && ends_well && version != 0xff && parent.is_valid()).then_some(parent)
}

/// Sets `traceparent`.
pub fn inject(span: &SpanContext, headers: &mut HeaderMap) {
    let mut text = [b'-'; 55];
    write_hex(&mut text[..2], &[0]);
    write_hex(&mut text[3..35], &span.trace_id().to_bytes());
    write_hex(&mut text[36..52], &span.span_id().to_bytes());
    write_hex(&mut text[53..], &[span.trace_flags().to_u8()]);
    fields::set(headers, TRACEPARENT, HeaderValue::from_bytes(&text).ok());
}

fn read_hex(text: &[u8]) -> Option<u64> {
    let is_hex =
        text.iter().fold(true, |all, byte| all & matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    // With no branch, which random digits would make the processor guess wrong.
    let digit = |byte: u8| u64::from((byte & 15) + 9 * (byte >> 6));
    is_hex.then(|| text.iter().fold(0, |sum, &byte| sum << 4 | digit(byte)))
}

/// At a fraction of what `format!` costs.
pub fn write_hex(text: &mut [u8], bytes: &[u8]) {
    for (pair, byte) in text.as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]);
    }
}

/// Puts `first` before the members that are kept. Invalid and repeated ones are left out, since
/// libraries drop the whole list over them.
pub fn rewrite_state(headers: &mut HeaderMap, first: Option<&[u8]>, keeps: impl Fn(&[u8]) -> bool) {
    let (mut state, mut keys) = (Vec::new(), Vec::new());
    let others = fields::members(headers, &TRACESTATE).filter(|member| keeps(member));
    for member in first.into_iter().chain(others) {
        let has_room =
            keys.len() < MAX_MEMBERS && state.len() + 1 + member.len() <= MAX_STATE_BYTES;
        let Some(key) = valid_key(member).filter(|key| has_room && !keys.contains(key)) else {
            continue;
        };
        if !state.is_empty() {
            state.push(b',');
        }
        state.extend_from_slice(member);
        keys.push(key);
    }
    set_state(headers, state);
}

pub fn set_state(headers: &mut HeaderMap, state: Vec<u8>) {
    let value = HeaderValue::try_from(state).ok().filter(|value| !value.is_empty());
    fields::set(headers, TRACESTATE, value);
}

fn valid_key(member: &[u8]) -> Option<&[u8]> {
    let (key, value) = member.split_at(memchr::memchr(b'=', member)?);
    let is_alphanumeric = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9');
    let is_valid = key.len() <= 256
        && key.first().is_some_and(is_alphanumeric)
        && key.iter().all(|byte| is_alphanumeric(byte) || b"_-*/@".contains(byte))
        && (2..=257).contains(&value.len())
        && value[1..].iter().all(|byte| matches!(byte, b' '..=b'~') && *byte != b'=');
    is_valid.then_some(key)
}
