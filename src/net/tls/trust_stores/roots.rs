//! The roots that origins are verified with: the system's, and never the gateway's own CA.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use super::verifier::CaFileVerifier;
use crate::net::tls::TlsError;

#[derive(Clone)]
pub struct TrustRoots {
    roots: Arc<RootCertStore>,
    ours: RootCertStore,
}

impl TrustRoots {
    /// For a client that has no CA. A gateway takes `CertificateAuthority::origin_roots`.
    pub fn system() -> Self {
        Self::new(system_roots(), &[]).warn_if_empty()
    }

    /// For a client that speaks no TLS.
    pub fn none() -> Self {
        Self::new(Vec::new(), &[])
    }

    pub fn warn_if_empty(self) -> Self {
        if self.roots.is_empty() {
            tracing::warn!("found no system root certificates; install them or set SSL_CERT_FILE");
        }
        self
    }

    /// Leaves out `certificates`, which may be installed system-wide or be in the file that
    /// SSL_CERT_FILE names. Otherwise the CA's key would be enough to pose as an origin and
    /// collect its secret.
    pub(in crate::net::tls) fn new(
        system: Vec<CertificateDer<'static>>,
        certificates: &[CertificateDer<'static>],
    ) -> Self {
        let (mut roots, mut ours) = (RootCertStore::empty(), RootCertStore::empty());
        roots.add_parsable_certificates(system);
        ours.add_parsable_certificates(certificates.iter().cloned());
        Self {
            roots: without(roots, &ours),
            ours,
        }
    }

    /// Trusts `extra` too. The caller sets ALPN.
    pub fn client_config(
        &self,
        extra: &[CertificateDer<'static>],
    ) -> Result<ClientConfig, TlsError> {
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?;
        let mut named = Vec::new();
        for der in extra {
            let mut alone = RootCertStore::empty();
            alone.add(der.clone())?;
            named.extend((!without(alone, &self.ours).is_empty()).then(|| der.clone()));
        }
        let builder = if named.is_empty() {
            builder.with_root_certificates(self.roots.clone())
        } else {
            let verifier = Arc::new(CaFileVerifier::new(self.roots.clone(), named));
            (builder.dangerous()).with_custom_certificate_verifier(verifier)
        };
        Ok(builder.with_no_client_auth())
    }
}

/// Compares keys, since one key can have several certificates.
fn without(mut store: RootCertStore, ours: &RootCertStore) -> Arc<RootCertStore> {
    store.roots.retain(|root| {
        (ours.roots.iter()).all(|our| our.subject_public_key_info != root.subject_public_key_info)
    });
    Arc::new(store)
}

pub fn system_roots() -> Vec<CertificateDer<'static>> {
    let found = rustls_native_certs::load_native_certs();
    for error in &found.errors {
        tracing::debug!("skipped among the system's roots: {error}");
    }
    found.certs
}
