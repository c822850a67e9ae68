//! A provider's sidecar among those that announce its service's writes.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::command::{FeedReply, Heartbeat, micros};
use super::{EVICT_AFTER, LEASE};
use crate::http::ChangeStamp;

/// The service whose writes a sidecar announces.
#[derive(Clone)]
pub struct ProvidedService {
    pub name: Arc<str>,
    pub settle: Duration,
    /// This pod is known not to be among its endpoints, as when it is not ready.
    pub is_spare: bool,
}

pub struct Membership {
    pub service: ProvidedService,
    pub is_leaving: bool,
    /// Redis's last reply to a heartbeat, and when it came.
    last: Option<(FeedReply, Instant)>,
}

impl Membership {
    pub fn new(service: ProvidedService) -> Self {
        Self { service, is_leaving: false, last: None }
    }

    /// It must go out with every change that is unsent at `now`.
    pub fn heartbeat(&self, now: Instant) -> Heartbeat {
        // The reply took a while to come, so Redis's clock is at least this far.
        let redis_time = |(reply, at): (FeedReply, Instant)| reply.time + micros(now - at);
        Heartbeat {
            vouched: self.last.map_or(0, redis_time),
            acknowledged: self.last.map_or(0, |(reply, _)| reply.acknowledged),
            settle: self.service.settle,
            is_spare: self.service.is_spare,
            is_leaving: self.is_leaving,
        }
    }

    /// Says whether to send another at once, since the first heartbeat could vouch for nothing.
    pub fn acknowledge(&mut self, reply: FeedReply, now: Instant) -> bool {
        self.last.replace((reply, now)).is_none()
    }

    /// `None` once Redis may have forgotten this sidecar, and so gives leases without its word.
    pub fn stamp(&self, now: Instant) -> Option<ChangeStamp> {
        let (reply, at) = self.last?;
        (now + LEASE < at + EVICT_AFTER).then_some(reply.stamp)
    }
}
