//! Keys and passwords, which come from a file or a variable and are never shown.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::str::FromStr;

use http::HeaderValue;

use super::error::Fault;
use super::scalar::written_as_text;

const MIN_BYTES: usize = 32;
const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(Vec<u8>);

impl Secret {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn from_file(path: &Path) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)).map_err(
            |error| {
                let cause = format!("cannot read the secret {}: {error}", path.display());
                Fault::new(cause, "check the path; `openssl rand -hex 32` makes a new key")
            },
        )?;
        Ok(Self::new(&bytes))
    }

    /// The name stays out of the message, in case the key itself was written there.
    pub(super) fn from_variable(name: &str) -> Result<Self, Fault> {
        let unset = || {
            Fault::new("this variable is not set", "`env` takes a variable's name, not its value")
        };
        Ok(Self::new(&std::env::var_os(name).ok_or_else(unset)?.into_vec()))
    }

    /// Text is trimmed, so that a file's last newline does not make it another key than a variable.
    pub fn new(bytes: &[u8]) -> Self {
        Self(str::from_utf8(bytes).map_or(bytes, |text| text.trim().as_bytes()).to_vec())
    }

    pub(super) fn check_as_key(&self) -> Result<(), Fault> {
        if self.0.len() < MIN_BYTES {
            let cause =
                format!("the key has {} bytes, and needs at least {MIN_BYTES}", self.0.len());
            return Err(Fault::new(cause, "make one with `openssl rand -hex 32`"));
        }
        Ok(())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// A header's value, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hidden(pub HeaderValue);

written_as_text!(Hidden, { "type": ["string", "integer"], "examples": ["Bearer ${TOKEN}"] });

impl FromStr for Hidden {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let bad = |_| Fault::new("this is not a header's value", "leave out line breaks");
        let mut value = HeaderValue::from_str(text).map_err(bad)?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

impl fmt::Display for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}
