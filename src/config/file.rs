//! A file that the config names. The loader reads it, so a change to it is a change of config.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::CertifiedKey;
use webpki::{EndEntityCert, KeyUsage, anchor_from_trusted_cert};

use super::error::Fault;
use super::scalar::written_as_text;

const MAX_BYTES: u64 = 2 << 20;

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        // Its first use gathers entropy for tens of milliseconds, which no handshake should wait for.
        let _ = provider.secure_random.fill(&mut [0]);
        provider.into()
    });
    Arc::clone(&PROVIDER)
}

/// Only its path is ever shown.
#[derive(Clone, PartialEq, Eq)]
pub struct File {
    pub(super) path: PathBuf,
    bytes: Arc<[u8]>,
}

written_as_text!(File, { "type": "string" });

impl File {
    /// For content that came from elsewhere than a disk.
    pub fn of(name: &str, text: &str) -> Self {
        Self { path: name.into(), bytes: text.as_bytes().into() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn read(&mut self) -> Result<(), Fault> {
        let mut bytes = Vec::new();
        std::fs::File::open(&self.path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                Fault::new(format!("cannot read {self}: {error}"), "check the path")
            })?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Fault::new(format!("{self} is larger than 2 MiB"), "check the path"));
        }
        self.bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into();
        Ok(())
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Fault> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        // As anchors, since a root may be of X.509 version 1. `with_key` is stricter with a leaf.
        let found = found.ok().filter(|all| {
            !all.is_empty() && all.iter().all(|one| anchor_from_trusted_cert(one).is_ok())
        });
        found.ok_or_else(|| {
            let hint = "it takes PEM, which starts with `-----BEGIN CERTIFICATE-----`";
            Fault::new(format!("{self} holds no valid certificate"), hint)
        })
    }

    /// For a certificate's file.
    pub fn with_key(&self, key: &Self) -> Result<CertifiedKey, Fault> {
        CertifiedKey::from_der(self.certificates()?, key.private_key()?, &provider()).map_err(
            |error| {
                Fault::new(
                    format!("{key} is not a key for {self}: {error}"),
                    "replace the two together",
                )
            },
        )
    }

    /// For a certificate's file: what a peer that trusts `ca` would have against it.
    pub fn refusal_by(&self, ca: &Self) -> Option<webpki::Error> {
        let (chain, roots) = (self.certificates().ok()?, ca.certificates().ok()?);
        let (leaf, intermediates) = chain.split_first()?;
        let roots: Vec<_> = roots.iter().flat_map(anchor_from_trusted_cert).collect();
        let (all, usage) =
            (provider().signature_verification_algorithms.all, KeyUsage::server_auth());
        let leaf = EndEntityCert::try_from(leaf).ok()?;
        leaf.verify_for_usage(all, &roots, intermediates, UnixTime::now(), usage, None, None).err()
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, Fault> {
        PrivateKeyDer::from_pem_slice(&self.bytes).map_err(|_| {
            Fault::new(format!("{self} holds no private key"), "it takes PEM with no passphrase")
        })
    }
}

impl FromStr for File {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        // The text is not repeated, in case it is a key.
        if text.is_empty() || text.contains("-----BEGIN") || text.starts_with('{') {
            return Err(Fault::new(
                "this is not a path",
                "put the content in a file, and name that",
            ));
        }
        Ok(Self { path: Path::new(text).to_owned(), bytes: Arc::default() })
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// kube's client takes the process's default, and it does not matter who set that.
#[cfg(feature = "control")]
pub fn install_provider() {
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}
