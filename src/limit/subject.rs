//! Whom a limit counts a request against.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

use http::HeaderValue;

use super::table::Id;
use crate::config::Per;
use crate::http::Caller;
use crate::route::{PathReadings, Peer};

/// Whoever has one IPv6 address has the rest of its /64.
const IPV6_NETWORK_BYTES: usize = 8;

pub struct LimitSubject<'a> {
    pub caller: &'a Caller,
    pub client: Peer<'a>,
    pub path: &'a PathReadings<'a>,
    /// The label of the request's route.
    pub route: &'a str,
}

impl LimitSubject<'_> {
    pub(super) fn has(&self, per: &[Per]) -> bool {
        per.iter().all(|part| match part {
            Per::User => self.caller.user.is_some(),
            Per::Customer => self.caller.customer.is_some() || per.contains(&Per::User),
            Per::Identity => self.client.identity.is_some(),
            Per::Ip | Per::Path | Per::Route => true,
        })
    }

    pub(super) fn id(&self, per: &[Per]) -> Id {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        if per.is_empty() {
            return Id::SHARED;
        }
        let mut hasher = HASHER.build_hasher();
        self.describe(per, |bytes| hasher.write(bytes));
        Id(hasher.finish())
    }

    /// The same in every sidecar and every version, and keeps names out of Redis.
    pub(super) fn digest(&self, per: &[Per]) -> u128 {
        let mut hasher = blake3::Hasher::new();
        self.describe(per, |bytes| _ = hasher.update(bytes));
        let mut digest = [0; 16];
        hasher.finalize_xof().fill(&mut digest);
        u128::from_be_bytes(digest)
    }

    fn describe(&self, per: &[Per], mut write: impl FnMut(&[u8])) {
        let mut part = |kind: u8, bytes: &[u8]| {
            let [_, high, middle, low] =
                u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
            write(&[kind, high, middle, low]);
            write(bytes);
        };
        let Caller { customer, user, .. } = self.caller;
        if per.contains(&Per::Customer) || per.contains(&Per::User) {
            part(b'c', customer.as_ref().map_or(b"", HeaderValue::as_bytes));
        }
        if per.contains(&Per::User) {
            part(b'u', user.as_ref().map_or(b"", HeaderValue::as_bytes));
        }
        match self.client.address {
            _ if !per.contains(&Per::Ip) => {}
            IpAddr::V4(address) => part(b'i', &address.octets()),
            IpAddr::V6(address) => part(b'i', &address.octets()[..IPV6_NETWORK_BYTES]),
        }
        if per.contains(&Per::Identity) {
            part(b's', self.client.identity.unwrap_or_default().as_bytes());
        }
        if per.contains(&Per::Route) {
            part(b'r', self.route.as_bytes());
        }
        if per.contains(&Per::Path) {
            part(b'p', b"");
            self.path.segments().for_each(|segment| part(b'/', &segment.to_ascii_lowercase()));
        }
    }
}
