//! Holds the start of a request's body, so that a server can judge it before the app sees any.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::check::CheckResult;
use crate::config::Authorize;
use crate::http::{Body, Problem, Request, fields};
use crate::memory::HeldBytes;

/// The longest silence within a body.
const MAX_PAUSE: Duration = Duration::from_mins(1);
/// A rule that is only observed must not hang a caller who waits for an answer before it sends more.
const MAX_OBSERVED_PAUSE: Duration = Duration::from_secs(1);
/// A gRPC call is a stream if it has not ended this long after its head or its first message.
const GRPC_STREAM_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct HeldUpload {
    bytes: Bytes,
    end: UploadEnd,
    /// At the least, as its head stated.
    stated_length: usize,
}

/// Why no more was read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum UploadEnd {
    #[default]
    Whole,
    /// It is too long, or a stream.
    More,
    NoRoom,
}

pub(super) struct ShownBody {
    pub bytes: Bytes,
    pub is_partial: bool,
}

impl HeldUpload {
    /// Reads as much as any of the rules will be shown. The request keeps all of its body.
    pub async fn read<'a>(
        request: &mut Request,
        rules: impl Iterator<Item = &'a Authorize>,
    ) -> Result<Self, Problem> {
        let stated_length = request.body().bytes_to_come();
        let (mut limit, mut is_observed) = (0, true);
        for (rule, max) in rules.filter_map(|rule| Some((rule, rule.body?.bytes()))) {
            if stated_length <= max || rule.takes_partial_bodies() {
                (limit, is_observed) = (limit.max(max), is_observed && rule.is_observed());
            }
        }
        if limit == 0 || request.body().is_empty() {
            return Ok(Self { stated_length, ..Self::default() });
        }
        if fields::has(request.headers(), &EXPECT) {
            request.pass_on_interim(StatusCode::CONTINUE, &HeaderMap::new());
        }
        let is_grpc = request.is_grpc();
        let (bytes, end) = hold(request.body_mut(), limit, is_grpc, is_observed).await?;
        Ok(Self { bytes, end, stated_length })
    }

    /// `None` for a rule that looks at no body.
    pub fn shown_to(&self, rule: &Authorize) -> Result<Option<ShownBody>, CheckResult> {
        let Some(max) = rule.body.map(crate::config::Size::bytes) else { return Ok(None) };
        let is_long = self.stated_length.max(self.bytes.len()) > max;
        let is_partial = is_long || self.end == UploadEnd::More;
        if is_partial && !rule.takes_partial_bodies() {
            return Err(CheckResult::TooLarge);
        }
        if self.end == UploadEnd::NoRoom && self.bytes.len() < max {
            return Err(CheckResult::Failed("there is no memory to hold the body".to_owned()));
        }
        let bytes = self.bytes.slice(..max.min(self.bytes.len()));
        Ok(Some(ShownBody { bytes, is_partial }))
    }
}

async fn hold(
    body: &mut Body,
    limit: usize,
    is_grpc: bool,
    is_observed: bool,
) -> Result<(Bytes, UploadEnd), Problem> {
    let (mut held, mut trailers, mut stream_at) = (HeldBytes::default(), None, None);
    let end = loop {
        if held.len() > limit {
            break UploadEnd::More;
        }
        if body.is_empty() || trailers.is_some() {
            break UploadEnd::Whole;
        }
        if !held.may_grow_for_needed_work() {
            break UploadEnd::NoRoom;
        }
        let (now, may_be_stream) = (Instant::now(), is_grpc && !is_in_first_message(&held));
        let until = match may_be_stream {
            true if held.is_empty() => now + GRPC_STREAM_AFTER,
            true => *stream_at.get_or_insert(now + GRPC_STREAM_AFTER),
            false => now + if is_observed { MAX_OBSERVED_PAUSE } else { MAX_PAUSE },
        };
        match timeout_at(until, body.frame()).await {
            Ok(None) => *body = Body::Empty,
            Ok(Some(frame)) => match frame.map_err(|_| Problem::bad_body())?.into_data() {
                Ok(piece) => held.extend(&piece),
                Err(last) => trailers = Some(last),
            },
            Err(_) if may_be_stream || is_observed => break UploadEnd::More,
            Err(_) => {
                let detail = "the request's body stopped coming";
                return Err(Problem::refusal(StatusCode::REQUEST_TIMEOUT, detail));
            }
        }
    };
    let (bytes, rest) = (held.freeze(), std::mem::take(body));
    *body = if end == UploadEnd::Whole && trailers.is_none() {
        Body::Whole(bytes.clone())
    } else {
        let data = (!bytes.is_empty()).then(|| Frame::data(bytes.clone()));
        Body::resumed(data.into_iter().chain(trailers).collect::<VecDeque<_>>(), rest)
    };
    Ok((bytes, end))
}

fn is_in_first_message(bytes: &[u8]) -> bool {
    match bytes.split_first_chunk() {
        Some((&[_, a, b, c, d], message)) => {
            message.len() < u32::from_be_bytes([a, b, c, d]) as usize
        }
        None => !bytes.is_empty(),
    }
}
