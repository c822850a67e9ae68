//! Reads `X-Forwarded-For`.

use std::net::{IpAddr, SocketAddr};

use http::{HeaderMap, HeaderName};

use crate::route::{Peer, Peers};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// From the right: each proxy vouches for the entry that it added, and the client wrote the rest.
pub fn client(headers: &HeaderMap, peer: Peer<'_>, proxies: &[Peers]) -> IpAddr {
    let lines = || headers.get_all(FORWARDED_FOR).into_iter().rev();
    let mut client = peer.address;
    if peer.is_among(proxies) {
        for entry in lines().flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b',')) {
            let Some(vouched_for) = address(entry) else { break };
            client = vouched_for;
            if !Peer::from(client).is_among(proxies) {
                break;
            }
        }
    }
    client.to_canonical()
}

fn address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?.trim();
    let with_port = || text.parse::<SocketAddr>().ok().map(|address| address.ip());
    text.trim_matches(['[', ']']).parse().ok().or_else(with_port)
}
