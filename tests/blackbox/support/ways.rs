//! Every way from a caller to one app, so that a test can send the same traffic down each.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use super::{Authority, Sidecar};

/// The identity of both ends of the link.
pub const LINKED: &str = "spiffe://ways/linked";

/// Requests must have `Host: app`.
pub struct Ways {
    /// Has an inbound port to the app, and calls it as a service.
    pub near: Sidecar,
    /// Calls `near`'s inbound port as a service.
    pub far: Sidecar,
    /// The two ends of a link, the caller's first.
    linked: [Sidecar; 2],
    app: String,
}

impl Ways {
    pub async fn to(app: impl Display) -> Self {
        Self::prepared(app, |_, _| {}).await
    }

    pub async fn prepared(app: impl Display, prepare: impl Fn(&mut Command, &Path)) -> Self {
        // One worker, so that all requests share one pool.
        let calling = |endpoint: &dyn Display, more: &str| {
            format!(
                "workers: 1\noutbound: {{ listen: '127.0.0.1:0', unlisted: deny }}\n\
                 services: {{ app: {{ endpoints: ['{endpoint}'], listen: '127.0.0.1:0', {more} }} }}\n"
            )
        };
        let inbound = format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}");
        let near = Sidecar::start_with(&(calling(&app, "") + &inbound), &prepare).await;
        let far = Sidecar::start_with(&calling(&near.inbound(), ""), &prepare).await;
        let authority = Authority::new("ways");
        let meshed = async |config: String| {
            let tls = "\ntls: { cert: tls.crt, key: tls.key, ca: ca.crt, mode: strict }";
            let prepare = |command: &mut Command, home: &Path| {
                authority.issue_into(home, LINKED);
                prepare(command, home);
            };
            Sidecar::start_with(&(config + tls), prepare).await
        };
        let server = meshed(format!("workers: 1\n{inbound}")).await;
        let client = meshed(calling(&server.inbound(), &format!("identity: '{LINKED}'"))).await;
        Self { near, far, linked: [client, server], app: app.to_string() }
    }

    pub fn direct(&self) -> SocketAddr {
        self.app.parse().unwrap()
    }

    /// Inbound, outbound, a chain of both, and the same on mutual TLS.
    pub fn proxied(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        announced([
            ("inbound", self.near.inbound()),
            ("outbound", self.near.outbound()),
            ("a chain", self.far.outbound()),
            ("a link", self.linked[0].outbound()),
        ])
    }

    /// The same, for clients that cannot choose their `Host`.
    pub fn own_ports(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        announced([
            ("inbound", self.near.inbound()),
            ("outbound", self.near.address("services.app")),
            ("a chain", self.far.address("services.app")),
            ("a link", self.linked[0].address("services.app")),
        ])
    }
}

/// So that the output of a failed test says which way it was on.
fn announced(ways: [(&'static str, SocketAddr); 4]) -> impl Iterator<Item = SocketAddr> {
    ways.into_iter().map(|(name, address)| {
        println!("through {name}");
        address
    })
}
