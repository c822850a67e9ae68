//! An issuer's public keys (RFC 7517), and where they are.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::Jwk;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::error::Fault;
use super::scalar::written_as_text;
use super::{Algorithm, File, Url};

const MAX_KEYS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Jwks {
    Url(Url),
    File(File),
}

written_as_text!(Jwks, { "type": "string", "examples": ["https://id.example/jwks.json", "jwks.json"] });

const HINT: &str = r#"it takes JSON like `{"keys": [{"kty": "RSA", ...}]}`"#;

/// What a JWK Set holds.
pub struct SigningKeys {
    pub usable: Vec<Jwk>,
    /// A sentence for each key that is meant for signatures and can verify none here.
    pub unusable: Vec<String>,
}

impl Jwks {
    /// For a file, where a set with no usable key can only be a mistake.
    pub fn keys_in(json: &[u8]) -> Result<SigningKeys, Fault> {
        let keys = Self::read(json)?;
        if keys.usable.is_empty() {
            let cause = ["the JWK Set has no RSA, EC or Ed25519 signing key".to_owned()];
            let causes: Vec<_> =
                cause.into_iter().chain(keys.unusable.into_iter().take(3)).collect();
            return Err(Fault::new(causes.join("; "), HINT));
        }
        Ok(keys)
    }

    /// Keys that are meant for something else are ignored, as the RFC asks.
    pub fn read(json: &[u8]) -> Result<SigningKeys, Fault> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<Json>,
        }

        let set: Set =
            serde_json::from_slice(json).map_err(|_| Fault::new("it is not a JWK Set", HINT))?;
        let is_for_signatures = |key: &&Json| {
            key["use"].as_str().is_none_or(|purpose| purpose == "sig")
                && key["key_ops"].as_array().is_none_or(|all| all.contains(&"verify".into()))
        };
        let mut keys = SigningKeys { usable: Vec::new(), unusable: Vec::new() };
        for (key, place) in set.keys.iter().filter(is_for_signatures).zip(1..) {
            let is_full = keys.usable.len() == MAX_KEYS;
            match if is_full { Err(format!("the most is {MAX_KEYS} keys")) } else { read_key(key) }
            {
                Ok(usable) => keys.usable.push(usable),
                Err(why) if keys.unusable.len() < MAX_KEYS => {
                    let named = key["kid"]
                        .as_str()
                        .map(|id| format!("`{:.64}`", id.escape_debug().to_string()));
                    let name = named.unwrap_or(format!("number {place}"));
                    keys.unusable.push(format!("the issuer's key {name} cannot be used: {why}"));
                }
                Err(_) => {}
            }
        }

        Ok(keys)
    }
}

/// Takes what issuers publish against the RFC: padding, base64's other alphabet, and numbers with
/// too many or too few leading zeros.
fn read_key(key: &Json) -> Result<Jwk, String> {
    let (members, width): (&[&str], _) = match (key["kty"].as_str(), key["crv"].as_str()) {
        (Some("RSA"), _) => (&["n", "e"], 0),
        (Some("EC"), Some("P-256")) => (&["x", "y"], 32),
        (Some("EC"), Some("P-384")) => (&["x", "y"], 48),
        (Some("OKP"), Some("Ed25519")) => (&["x"], 32),
        _ => return Err("it is not RSA, P-256, P-384 or Ed25519".to_owned()),
    };
    let mut tidy = json!({ "kty": key["kty"] });
    for name in ["crv", "kid", "alg"].into_iter().filter(|name| key[name].is_string()) {
        tidy[name] = key[name].clone();
    }
    for &name in members {
        let text = key[name].as_str().ok_or_else(|| format!("it has no `{name}`"))?;
        let text = text.replace(['=', '\r', '\n', ' '], "").replace('+', "-").replace('/', "_");
        let bytes =
            BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| format!("`{name}` is not base64"))?;
        let digits = &bytes[bytes.iter().take_while(|byte| **byte == 0).count()..];
        match name {
            "n" if !(256..=1024).contains(&digits.len()) => {
                return Err("an RSA key needs 2048 to 8192 bits".to_owned());
            }
            "e" if digits.last().is_none_or(|last| last % 2 == 0) || digits == [1] => {
                return Err("`e` is no RSA exponent".to_owned());
            }
            // Padded with zeros, it could be a point of small order, for which anyone can sign.
            "x" | "y" if digits.len() + 8 < width => return Err(format!("`{name}` is too short")),
            "x" | "y" if digits.len() > width => return Err(format!("`{name}` is too long")),
            _ => {}
        }
        let zeros = vec![0; width.saturating_sub(digits.len())];
        tidy[name] = BASE64_URL_SAFE_NO_PAD.encode([&zeros, digits].concat()).into();
    }
    // RFC 9864's name for the same algorithm.
    if tidy["alg"] == "Ed25519" {
        tidy["alg"] = "EdDSA".into();
    }
    if tidy.get("alg").is_some_and(|name| Algorithm::deserialize(name).is_err()) {
        return Err("its `alg` is not one for signatures".to_owned());
    }
    serde_json::from_value(tidy).map_err(|_| "it is malformed".to_owned())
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
        let x = BASE64_URL_SAFE_NO_PAD.encode([7; 32]);
        let is_taken = |purpose: &str| {
            let set =
                format!(r#"{{"keys":[{{"kty":"OKP","crv":"Ed25519","x":"{x}",{purpose}}}]}}"#);
            Jwks::keys_in(set.as_bytes()).is_ok()
        };
        assert!(is_taken(r#""use":"sig""#) && is_taken(r#""key_ops":["verify"]"#));
        assert!(!is_taken(r#""use":"enc""#) && !is_taken(r#""key_ops":["wrapKey"]"#));
    }
}
