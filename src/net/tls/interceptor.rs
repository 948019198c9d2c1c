//! The TLS server configuration for intercepted connections, with certificates minted on demand.

use std::fmt;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::ticketer::LazyTicketer;
use super::{CertificateAuthority, TlsError};

pub struct TlsInterceptor {
    authority: Arc<CertificateAuthority>,
    shared: Arc<ServerConfig>,
}

impl TlsInterceptor {
    pub fn new(authority: Arc<CertificateAuthority>) -> Result<Self, TlsError> {
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SniCertResolver(authority.clone())));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // Tickets need no server-side cache, so one sandbox cannot evict another's sessions.
        config.ticketer = Arc::new(LazyTicketer::default());
        let shared = Arc::new(config);
        Ok(Self { authority, shared })
    }

    /// Mints a certificate for any SNI name, so the caller must check that name first.
    pub fn by_sni(&self) -> Arc<ServerConfig> {
        self.shared.clone()
    }

    pub fn has_leaf(&self, host: &str) -> bool {
        self.authority.has_leaf(host)
    }

    /// For a client that sends no SNI. The ticket keys are shared, so resumption still works.
    pub fn for_host(&self, host: &str) -> Result<Arc<ServerConfig>, TlsError> {
        let mut config = ServerConfig::clone(&self.shared);
        config.cert_resolver = Arc::new(SingleCertAndKey::from(self.authority.leaf(host)?));
        Ok(Arc::new(config))
    }
}

struct SniCertResolver(Arc<CertificateAuthority>);

impl ResolvesServerCert for SniCertResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let leaf = self.0.leaf(hello.server_name()?);
        leaf.inspect_err(|error| tracing::warn!("{error}")).ok()
    }
}

impl fmt::Debug for SniCertResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SniCertResolver")
    }
}
