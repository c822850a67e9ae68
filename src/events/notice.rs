//! What the sidecar itself says on a stream: that events were dropped, and why it closes.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::frames;
use super::policy::CloseReason;

/// A flood is taken to be over when nothing has been dropped for this long.
const QUIET: Duration = Duration::from_secs(1);

pub enum NoticeFormat {
    Json,
    /// With the namespaces seen so far, each as a packet's prefix.
    SocketIo(Vec<Box<str>>),
    Sse,
}

impl NoticeFormat {
    /// `name_at` is where a JSON message has its name.
    pub fn notice(&self, name: &str, name_at: &[String], channel: u8, dropped: u64) -> Box<[u8]> {
        let count = json!({ "dropped": dropped });
        let text = match self {
            Self::Sse => return format!("event: {name}\ndata: {count}\n\n").into_bytes().into(),
            Self::SocketIo(namespaces) => {
                let namespace = namespaces.get(usize::from(channel)).map_or("", AsRef::as_ref);
                format!("42{namespace}{}", json!([name, count]))
            }
            Self::Json if name_at == ["0"] => json!([name, count]).to_string(),
            Self::Json => {
                let named = name_at.iter().rfold(json!(name), |inner, step| json!({ step: inner }));
                let Value::Object(mut keys) = named else {
                    return frames::text(&named.to_string());
                };
                keys.entry("dropped").or_insert(dropped.into());
                Value::Object(keys).to_string()
            }
        };
        frames::text(&text)
    }

    pub fn close_message(&self, reason: CloseReason) -> Box<[u8]> {
        let (code, why) = reason.explained();
        match self {
            Self::Json | Self::SocketIo(_) => frames::close(code, why),
            Self::Sse => format!(": nearside closes this stream: {why}\n\n").into_bytes().into(),
        }
    }
}

/// Drops that the client has not been told of.
#[derive(Default)]
pub struct Losses {
    by_channel: Vec<u64>,
    first_and_last: Option<(Instant, Instant)>,
    last_notice: Option<Instant>,
}

impl Losses {
    pub fn add(&mut self, channel: u8, now: Instant) {
        let channel = usize::from(channel);
        self.by_channel.resize(self.by_channel.len().max(channel + 1), 0);
        self.by_channel[channel] += 1;
        self.first_and_last.get_or_insert((now, now)).1 = now;
    }

    /// When the flood is over, so that the page reloads once; or in the middle of a long one.
    pub fn due(&self, every: Duration) -> Option<Instant> {
        let (first, last) = self.first_and_last?;
        Some((last + QUIET).min(first + every).max(self.last_notice.map_or(first, |at| at + every)))
    }

    pub fn take(&mut self, now: Instant) -> impl Iterator<Item = (u8, u64)> + use<> {
        let told = std::mem::replace(self, Self { last_notice: Some(now), ..Self::default() });
        (0..=u8::MAX).zip(told.by_channel).filter(|(_, count)| *count > 0)
    }
}
