//! A fact, which is an answer that is propagated with a request, and its encoding.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderName, StatusCode};
use tokio::time::Instant;

use super::marks::{ServiceId, WriteStamp};
use crate::http::{Digest, StoredResponse, Variant};

/// Milliseconds since 1970: the one kind of time that means the same in another pod.
pub type WallTime = u64;

/// A fact dated further in the future than this comes from a clock that cannot be trusted.
pub const MAX_CLOCK_SKEW: WallTime = 1000;

pub fn wall_time() -> WallTime {
    millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[derive(Debug, Clone)]
pub struct Fact {
    pub key: Digest,
    pub service: ServiceId,
    /// The service's write stamp when the answer was requested.
    pub stamp: Option<WriteStamp>,
    pub born: WallTime,
    pub expires: WallTime,
    pub variant: Variant,
    pub answer: Arc<StoredResponse>,
}

impl Fact {
    pub fn is_live(&self, now: WallTime) -> bool {
        now < self.expires && self.born <= now + MAX_CLOCK_SKEW
    }

    /// A receiver applies its own `ttl` too, counted from the origin's answer.
    pub fn is_younger_than(&self, ttl: Duration, now: WallTime) -> bool {
        now < self.born.saturating_add(millis(ttl))
    }

    pub fn encode(&self, output: &mut Vec<u8>) -> Option<()> {
        output.put_slice(&self.key.0);
        for number in [self.service.0, self.stamp.unwrap_or(0), self.born, self.expires] {
            output.put_u64(number);
        }
        output.put_u16(self.answer.status.as_u16());
        let names = self.variant.names.iter().map(HeaderName::as_str).collect::<Vec<_>>().join(",");
        put_part(output, names.as_bytes())?;
        if !names.is_empty() {
            output.put_slice(&self.variant.values.0);
        }
        put_part(output, &self.answer.lines)?;
        output.put_slice(&self.answer.body);
        Some(())
    }

    pub fn decode(mut input: Bytes) -> Option<Self> {
        let key = take_digest(&mut input)?;
        let mut number = || input.try_get_u64().ok();
        let (service, stamp, born, expires) = (number()?, number()?, number()?, number()?);
        let status = StatusCode::from_u16(input.try_get_u16().ok()?).ok()?;
        let names = take_part(&mut input)?;
        let names = names.split(|&byte| byte == b',').filter(|name| !name.is_empty());
        let names: Box<[_]> =
            names.map(|name| HeaderName::from_bytes(name).ok()).collect::<Option<_>>()?;
        let values = if names.is_empty() { Digest::default() } else { take_digest(&mut input)? };
        let lines = take_part(&mut input)?;
        Some(Self {
            key,
            service: ServiceId(service),
            stamp: Some(stamp).filter(|&stamp| stamp != 0),
            born,
            expires,
            variant: Variant { names, values },
            answer: Arc::new(StoredResponse::checked(status, lines, input, Instant::now())?),
        })
    }
}

pub fn put_part(output: &mut Vec<u8>, part: &[u8]) -> Option<()> {
    output.put_u16(part.len().try_into().ok()?);
    output.put_slice(part);
    Some(())
}

pub fn take_part(input: &mut Bytes) -> Option<Bytes> {
    let length = input.try_get_u16().ok()?.into();
    (length <= input.len()).then(|| input.split_to(length))
}

fn take_digest(input: &mut Bytes) -> Option<Digest> {
    let mut digest = Digest::default();
    input.try_copy_to_slice(&mut digest.0).ok()?;
    Some(digest)
}
