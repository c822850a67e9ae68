//! An issuer's public keys (RFC 7517), and where they are.

use std::fmt;
use std::str::FromStr;

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, KeyOperations, PublicKeyUse};
use serde::Deserialize;

use super::error::Fault;
use super::scalar::written_as_text;
use super::{File, Url};

const MAX_KEYS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Jwks {
    Url(Url),
    File(File),
}

written_as_text!(Jwks, { "type": "string", "examples": ["https://id.example/jwks.json", "jwks.json"] });

impl Jwks {
    /// The keys that can verify a signature. The RFC asks that others be ignored.
    pub fn keys_in(json: &[u8]) -> Result<Vec<Jwk>, Fault> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<serde_json::Value>,
        }
        let hint = r#"it takes JSON like `{"keys": [{"kty": "RSA", ...}]}`"#;
        let set: Set =
            serde_json::from_slice(json).map_err(|_| Fault::new("it is not a JWK Set", hint))?;
        let verifies = |key: &Jwk| {
            !matches!(
                key.algorithm,
                AlgorithmParameters::OctetKey(_) | AlgorithmParameters::Other(_)
            ) && matches!(key.common.public_key_use, None | Some(PublicKeyUse::Signature))
                && key
                    .common
                    .key_operations
                    .as_ref()
                    .is_none_or(|all| all.contains(&KeyOperations::Verify))
        };
        let keys = set.keys.into_iter().filter_map(|key| serde_json::from_value(key).ok());
        let keys: Vec<_> = keys.filter(verifies).take(MAX_KEYS).collect();
        if keys.is_empty() {
            return Err(Fault::new("the JWK Set has no RSA, EC or Ed25519 signing key", hint));
        }
        Ok(keys)
    }
}

impl FromStr for Jwks {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        match text.strip_prefix("file://") {
            None if text.contains("://") => text.parse().map(Self::Url),
            path => path.unwrap_or(text).parse().map(Self::File),
        }
    }
}

impl fmt::Display for Jwks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::File(file) => file.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_is_meant_for_something_else_verifies_nothing() {
        let is_taken = |purpose: &str| {
            let set = format!(r#"{{"keys":[{{"kty":"RSA","n":"AQAB","e":"AQAB",{purpose}}}]}}"#);
            Jwks::keys_in(set.as_bytes()).is_ok()
        };
        assert!(is_taken(r#""use":"sig""#) && is_taken(r#""key_ops":["verify"]"#));
        assert!(!is_taken(r#""use":"enc""#) && !is_taken(r#""key_ops":["wrapKey"]"#));
    }
}
