//! An issuer's key, and the tokens that it signs.

use std::time::SystemTime;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

pub struct Key(String, pub Ed25519KeyPair);

impl Key {
    pub fn new(id: &str) -> Self {
        Self(
            id.to_owned(),
            Ed25519KeyPair::from_seed_unchecked(&rand::random::<[u8; 32]>()).unwrap(),
        )
    }

    pub fn jwk(&self) -> Value {
        let x = BASE64.encode(self.1.public_key());
        json!({ "kty": "OKP", "crv": "Ed25519", "kid": self.0, "x": x })
    }

    pub fn jwks(&self) -> String {
        json!({ "keys": [{ "kty": "unheard-of" }, self.jwk()] }).to_string()
    }

    /// A good token, but for `changes`.
    pub fn token(&self, changes: &Value) -> String {
        self.signed(&json!({ "alg": "EdDSA", "kid": self.0 }), changes)
    }

    pub fn signed(&self, header: &Value, changes: &Value) -> String {
        let mut claims =
            json!({ "iss": "id", "aud": ["web", "api"], "exp": unix_time() + 600, "sub": "ann" });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let text = [header, &claims].map(|part| BASE64.encode(part.to_string())).join(".");
        format!("{text}.{}", BASE64.encode(self.1.sign(text.as_bytes())))
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
