//! Seals entries so that only the mesh can read or make one.
//!
//! An entry is `1.` and then, in unpadded base64url: 4 bytes that name the key, a 24-byte nonce,
//! and the XChaCha20-Poly1305 ciphertext. Nonces that long are safe to draw at random for ever.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};

const PREFIX: &str = "1.";
const ID_BYTES: usize = 4;
const NONCE_BYTES: usize = 24;

/// The first key seals, and all of them open.
pub struct Keyring(Vec<SealingKey>);

struct SealingKey {
    id: [u8; ID_BYTES],
    cipher: XChaCha20Poly1305,
}

/// Why an entry was ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryError {
    Malformed,
    UnknownVersion,
    UnknownKey,
    Forged,
    Expired,
}

impl EntryError {
    pub const NAMES: [&str; 5] =
        ["malformed", "unknown_version", "unknown_key", "forged", "expired"];
}

impl Keyring {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        let key = |secret| {
            let [a, b, c, d, ..] = blake3::derive_key("nearside context v1 key id", secret);
            let cipher = XChaCha20Poly1305::new(
                &blake3::derive_key("nearside context v1 key", secret).into(),
            );
            SealingKey { id: [a, b, c, d], cipher }
        };
        Self(secrets.map(key).collect())
    }

    pub fn seal(&self, plain: &[u8]) -> Option<Bytes> {
        let key = self.0.first()?;
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed = key.cipher.encrypt(&nonce.into(), plain).ok()?;
        let mut entry = PREFIX.to_owned();
        URL_SAFE_NO_PAD.encode_string([&key.id[..], &nonce, &sealed].concat(), &mut entry);
        Some(entry.into())
    }

    pub fn open(&self, entry: &[u8]) -> Result<Bytes, EntryError> {
        let Some(encoded) = entry.strip_prefix(PREFIX.as_bytes()) else {
            let digits = entry.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let is_versioned = digits > 0 && entry.get(digits) == Some(&b'.');
            return Err(if is_versioned {
                EntryError::UnknownVersion
            } else {
                EntryError::Malformed
            });
        };
        let bytes = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| EntryError::Malformed)?;
        let (id, rest) = bytes.split_first_chunk::<ID_BYTES>().ok_or(EntryError::Malformed)?;
        let (nonce, sealed) =
            rest.split_first_chunk::<NONCE_BYTES>().ok_or(EntryError::Malformed)?;
        let key = self.0.iter().find(|key| key.id == *id).ok_or(EntryError::UnknownKey)?;
        key.cipher
            .decrypt(&(*nonce).into(), sealed)
            .map(Bytes::from)
            .map_err(|_| EntryError::Forged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyring(secrets: &[&str]) -> Keyring {
        Keyring::new(secrets.iter().map(|secret| secret.as_bytes()))
    }

    #[test]
    fn the_first_key_seals_and_any_opens() {
        let entry = keyring(&["new", "old"]).seal(b"fact").unwrap();
        assert_eq!(keyring(&["old", "new"]).open(&entry).unwrap(), "fact");
        assert_eq!(keyring(&["old"]).open(&entry), Err(EntryError::UnknownKey));
    }

    #[test]
    fn no_changed_or_shortened_entry_opens() {
        let keyring = keyring(&["key"]);
        let entry = keyring.seal(b"fact").unwrap();
        for at in 0..entry.len() {
            let mut changed = entry.to_vec();
            changed[at] = if changed[at] == b'A' { b'B' } else { b'A' };
            assert!(keyring.open(&changed).is_err() && keyring.open(&entry[..at]).is_err());
        }
    }
}
