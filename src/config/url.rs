//! The URLs of what the sidecar itself calls.

use std::fmt;
use std::str::FromStr;

use http::Uri;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use super::error::Fault;
use super::scalar::written_as_text;
use crate::route::Address;

/// Neither kind is repeated in an error, since a URL may hold a password.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Url {
    pub uri: Uri,
    pub address: Address,
}

written_as_text!(Url, { "type": "string", "examples": ["http://127.0.0.1:4317"] });

impl Url {
    pub fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }
}

impl FromStr for Url {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let bad = || Fault::new("this is not a URL", "write it like `https://host:port/path`");
        let uri: Uri = text.parse().map_err(|_| bad())?;
        let usual_port = match uri.scheme_str() {
            Some("http") => 80,
            Some("https") => 443,
            Some(_) => {
                return Err(Fault::new(
                    "only `http` and `https` URLs work here",
                    "write it like `https://host:port/path`",
                ));
            }
            None => return Err(bad()),
        };
        let authority = uri.authority().ok_or_else(bad)?;
        if authority.as_str().contains('@') {
            return Err(Fault::new("the URL has a user or a password", "leave them out"));
        }
        let has_port = authority.as_str().len() > authority.host().len();
        let port = if has_port { authority.port_u16().ok_or_else(bad)? } else { usual_port };
        let address = Address::from_host(authority.host(), port).ok_or_else(bad)?;
        Ok(Self { uri, address })
    }
}

/// Without the query, which may hold a key.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.uri.to_string();
        match whole.split_once('?') {
            Some((shown, _)) => write!(f, "{shown}?***"),
            None => f.write_str(&whole),
        }
    }
}

/// Shown without its password.
#[derive(Clone)]
pub struct RedisUrl {
    text: String,
    pub info: ConnectionInfo,
}

written_as_text!(RedisUrl, { "type": "string", "examples": ["redis://127.0.0.1:6379"] });

impl RedisUrl {
    /// With its password.
    pub fn secret(&self) -> &str {
        &self.text
    }

    pub fn is_tls(&self) -> bool {
        matches!(self.info.addr(), ConnectionAddr::TcpTls { .. })
    }
}

impl FromStr for RedisUrl {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let info = text.into_connection_info().ok().filter(|_| !text.contains('#'));
        let info = info.ok_or_else(|| {
            let hint = "write `redis://HOST:6379`, or `rediss://` for TLS; \
                        give a password with special characters as `cluster.password`";
            Fault::new("this is not a Redis URL", hint)
        })?;
        Ok(Self { text: text.to_owned(), info })
    }
}

impl PartialEq for RedisUrl {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, rest) = self.text.split_once("://").unwrap_or_default();
        let (login, place) = rest.rsplit_once('@').map_or(("", rest), |(_, place)| ("***@", place));
        write!(f, "{scheme}://{login}{}", place.split('?').next().unwrap_or_default())
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
