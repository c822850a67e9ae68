//! What is said to a service's feed in Redis, and what the feed says.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Script, ScriptInvocation};

use super::{EVICT_AFTER, LEASE};
use crate::cache::invalidation::publish;
use crate::http::{Change, ChangeStamp, Subject};
use crate::net::THIS_SIDECAR;
use crate::redis::RedisSession;

pub(super) const SOURCE: &str = include_str!("keep_feed.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The default only asks.
#[derive(Debug, Clone, Default)]
pub struct FeedCommand {
    pub change: Option<Change>,
    /// How many pods the service is known to have. With fewer members, one of them tells nothing.
    pub replicas: usize,
    /// For a service that has answered through no member.
    pub veto_for: Duration,
    pub heartbeat: Option<Heartbeat>,
}

/// A provider's word that it has told of all its writes. Times are Redis's, and 0 is none.
#[derive(Debug, Clone, Copy)]
pub struct Heartbeat {
    pub vouched: u64,
    /// What Redis noted of its last heartbeat.
    pub acknowledged: u64,
    pub settle: Duration,
    pub is_leaving: bool,
    pub is_spare: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeedReply {
    pub stamp: ChangeStamp,
    pub time: u64,
    /// No write that is older than this is missing from the feed. Absent if none can say so.
    pub lag: Option<Duration>,
    pub members: usize,
    pub acknowledged: u64,
    /// What the members have.
    pub settle: Duration,
}

/// Names the message before it, so that a gap shows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedMessage {
    pub previous: ChangeStamp,
    pub stamp: ChangeStamp,
    pub change: Change,
}

pub(super) type RawReply = (u64, u64, i64, usize, u64, u64);

/// The name of a feed's channel, and of the key that holds its state.
pub fn channel(session: &RedisSession, service: &str) -> String {
    session.key_beside(&publish::channel(session, Some(service)), "feed")
}

pub fn micros(span: Duration) -> u64 {
    span.as_micros().try_into().unwrap_or(u64::MAX)
}

impl FeedCommand {
    pub async fn send(&self, session: &RedisSession, service: &str) -> Option<FeedReply> {
        let writes = publish::channel(session, Some(service));
        let mut script = SCRIPT.key(channel(session, service));
        script.key(session.key_beside(&writes, "members")).key(&writes);
        script
            .key(publish::covered_key(session, &writes))
            .key(session.key_beside(&writes, "spares"));
        self.add_arguments(&mut script, &THIS_SIDECAR);
        session.run::<RawReply>(script).await.map(FeedReply::from)
    }

    pub(super) fn add_arguments(&self, script: &mut ScriptInvocation<'_>, member: &str) {
        let text = match &self.change {
            None => String::new(),
            Some(Change::Unknown) => "?".to_owned(),
            Some(Change::Everything) => "*".to_owned(),
            Some(Change::Of(subjects)) => {
                subjects.iter().map(|own| format!("{:x}", own.0)).collect::<Vec<_>>().join(",")
            }
        };
        script.arg((text, self.replicas, micros(self.veto_for)));
        match self.heartbeat {
            Some(own) => script.arg((
                member,
                own.vouched,
                own.acknowledged,
                micros(own.settle),
                own.is_leaving,
                own.is_spare,
            )),
            None => script.arg(("", 0, 0, 0, false, false)),
        };
        script.arg((micros(LEASE), micros(EVICT_AFTER)));
    }
}

impl From<RawReply> for FeedReply {
    fn from((stamp, time, lag, members, acknowledged, settle): RawReply) -> Self {
        let lag = lag.try_into().ok().map(Duration::from_micros);
        Self { stamp, time, lag, members, acknowledged, settle: Duration::from_micros(settle) }
    }
}

impl FeedMessage {
    /// A change that cannot be read may be of a later format, and counts as unknown.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(payload).ok()?.splitn(3, ' ');
        let (previous, stamp) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let subject = |hex| u64::from_str_radix(hex, 16).ok().map(Subject);
        let change = match words.next()? {
            "*" => Change::Everything,
            list => list
                .split(',')
                .map(subject)
                .collect::<Option<_>>()
                .map_or(Change::Unknown, Change::Of),
        };
        Some(Self { previous, stamp, change })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_format_is_read_and_a_later_one_is_a_doubt() {
        let change = |text: &str| FeedMessage::parse(text.as_bytes()).map(|own| own.change);
        assert_eq!(change("5 9 1,ff"), Some(Change::Of(vec![Subject(1), Subject(255)])));
        assert_eq!(change("5 9 *"), Some(Change::Everything));
        assert_eq!([change("5 9 ?"), change("5 9 1 new")], [const { Some(Change::Unknown) }; 2]);
        assert_eq!(change("5"), None);
    }

    #[test]
    fn a_message_of_format_2_still_names_the_same_customer_and_path() {
        let written = include_str!("../../../tests/fixtures/0.2.0/feed-message.txt");
        let message = FeedMessage::parse(written.trim().as_bytes()).unwrap();
        let writer = crate::http::Caller {
            customer: Some("acme".parse().unwrap()),
            has_customers: true,
            ..Default::default()
        };
        let path = Change::at(&[crate::route::Extent::Path("/deals/7".into())]);
        assert_eq!(
            message.change,
            Change::by(&writer, crate::config::WritesAffect::Customer).and(path)
        );
    }
}
