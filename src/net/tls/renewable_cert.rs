//! The gateway's own certificates, as a server or a client, in files that can be renewed in place.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::client::ResolvesClientCert;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, NoClientAuth, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, SignatureScheme};

use super::client_cert::KeyPossession;
use super::{TlsError, read_certificates, read_key};

#[derive(Debug)]
pub struct RenewableCert {
    cert: PathBuf,
    key: PathBuf,
    current: ArcSwap<CertifiedKey>,
}

/// TLS on the proxy's own port. Clients are asked for a certificate only if a role takes one.
pub struct ProxyTls {
    pub plain: Arc<ServerConfig>,
    pub asking_for_certificate: Arc<ServerConfig>,
}

impl RenewableCert {
    pub fn open(cert: PathBuf, key: PathBuf) -> Result<Arc<Self>, TlsError> {
        let current = ArcSwap::from_pointee(read(&cert, &key)?);
        Ok(Arc::new(Self { cert, key, current }))
    }

    pub fn config(self: &Arc<Self>) -> Result<Arc<ServerConfig>, TlsError> {
        self.config_with(Arc::new(NoClientAuth))
    }

    pub fn proxy_tls(self: &Arc<Self>) -> Result<Arc<ProxyTls>, TlsError> {
        Ok(Arc::new(ProxyTls {
            plain: self.config()?,
            asking_for_certificate: self.config_with(Arc::new(KeyPossession::new()))?,
        }))
    }

    pub fn current(&self) -> Arc<CertifiedKey> {
        self.current.load_full()
    }

    fn config_with(
        self: &Arc<Self>,
        clients: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, TlsError> {
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }

    /// Loads a renewed certificate. On an error the last good one stays in use.
    pub fn refresh(&self) -> Result<(), TlsError> {
        if read_certificates(&self.cert)? != self.current.load().cert {
            self.current.store(Arc::new(read(&self.cert, &self.key)?));
        }
        Ok(())
    }
}

fn read(cert: &Path, key: &Path) -> Result<CertifiedKey, TlsError> {
    let pair = CertifiedKey::from_der(
        read_certificates(cert)?,
        read_key(key)?,
        &default_provider(),
    );
    pair.map_err(|why| TlsError::file(key, format!("it does not go with the certificate: {why}")))
}

impl ResolvesServerCert for RenewableCert {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

/// Servers ask seldom, so the files are checked each time.
impl ResolvesClientCert for RenewableCert {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        if let Err(error) = self.refresh() {
            tracing::warn!("the last good client certificate stays: {error}");
        }
        Some(self.current())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
