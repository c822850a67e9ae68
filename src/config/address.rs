//! How addresses to listen on and to connect to are written.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use super::error::Fault;
use super::scalar::{not_a, written_as_text};
use crate::route::Address;

/// An address to listen on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

written_as_text!(Listen, { "type": "string", "examples": ["0.0.0.0:6470", "[::1]:6470"] });

impl Listen {
    pub const fn loopback(port: u16) -> Self {
        Self(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port))
    }

    /// Whether the two cannot both be bound. `[::]` takes IPv4 as well.
    pub fn clashes_with(self, other: Self) -> bool {
        let covers = |a: IpAddr, b: IpAddr| a.is_unspecified() && (a.is_ipv6() || b.is_ipv4());
        let (a, b) = (self.0.ip(), other.0.ip());
        self.0.port() != 0
            && self.0.port() == other.0.port()
            && (a == b || covers(a, b) || covers(b, a))
    }
}

impl FromStr for Listen {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let (host, port) = split_port(text)?;
        match host {
            "localhost" => Ok(Self::loopback(port)),
            "" => Ok(Self((Ipv4Addr::UNSPECIFIED, port).into())),
            _ => text.parse().map(Self).map_err(|_| {
                let hint = "give an IP address or `localhost`, like `0.0.0.0:6470` or `[::1]:6470`";
                not_a("an address to listen on", text, hint)
            }),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

written_as_text!(Address, {
    "type": "string",
    "examples": ["127.0.0.1:8080", "users.prod.svc:80", "unix:/run/app.sock"]
});

impl FromStr for Address {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        const HINT: &str = "write it like `127.0.0.1:8080`, `[::1]:8080` or `unix:/run/app.sock`";
        if let Some(path) = text.strip_prefix("unix:") {
            return match path.strip_prefix("//").unwrap_or(path) {
                "" => Err(not_a("an address", text, HINT)),
                path => Ok(Self::Unix(Path::new(path).into())),
            };
        }
        if text.starts_with("https://") {
            return Err(not_a(
                "a plain HTTP address",
                text,
                "write `HOST:443`, and give the service `tls: {}`",
            ));
        }
        let bare = text.strip_prefix("http://").map_or(text, |url| url.trim_end_matches('/'));
        let (host, port) = split_port(bare)?;
        Self::from_host(host, port)
            .filter(|_| port != 0)
            .ok_or_else(|| not_a("an address", text, HINT))
    }
}

fn split_port(text: &str) -> Result<(&str, u16), Fault> {
    if text.parse::<u16>().is_ok() {
        return Err(Fault::new(
            format!("`{text}` has no host"),
            format!("write `127.0.0.1:{text}`"),
        ));
    }
    text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?))).ok_or_else(
        || not_a("a host and port", text, "end it with a port up to 65535, like `:8080`"),
    )
}
