//! Ordinary TLS for a server of nearside's own, which asks for no client certificate.

use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::TlsError;
use super::accept::HANDSHAKE_TIMEOUT;
use crate::config::{File, provider};
use crate::net::Stream;

#[derive(Clone)]
pub struct Server(TlsAcceptor);

impl Server {
    pub fn new(cert: &File, key: &File) -> Result<Self, TlsError> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(cert.with_key(key)?)));
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn accept(&self, stream: Stream) -> io::Result<Stream> {
        Ok(Stream::tls(timeout(HANDSHAKE_TIMEOUT, self.0.accept(stream)).await??.into()))
    }
}
