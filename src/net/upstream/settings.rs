//! The settings for reaching a service's origins. Only equal settings share connections.

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rustls::ClientConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::common::Host;
use crate::net::tls::{RenewableCert, TlsError};

pub const MAX_RESPONSE_HEAD: usize = 128 * 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct UpstreamSettings {
    /// Dial here instead, keeping the request's host for TLS.
    pub address: Option<(Host, u16)>,
    /// The connector that dials in the gateway's place.
    pub via: Option<Arc<str>>,
    /// Networks that may be dialled although they are not public.
    pub networks: Vec<IpNet>,
    /// Trusted beside the system's roots.
    pub roots: Vec<CertificateDer<'static>>,
    pub client: Option<ClientIdentity>,
    /// For a server on this machine or its link, which a parent proxy must not be asked for.
    pub bypasses_parent: bool,
    pub timeouts: UpstreamTimeouts,
}

/// The client certificate and key that the gateway presents to an origin.
#[derive(Clone, Debug)]
pub struct ClientIdentity {
    first: Arc<CertifiedKey>,
    /// Its files, unless a reload of the policy takes up their changes.
    files: Option<Arc<RenewableCert>>,
}

impl ClientIdentity {
    /// Fails unless the key is that of the first certificate.
    pub fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, rustls::Error> {
        let certified = CertifiedKey::from_der(chain, key, &default_provider())?;
        Ok(Self {
            first: certified.into(),
            files: None,
        })
    }

    /// Has a random key in place of one that is not at hand, for a policy that is only reviewed.
    pub fn unusable(chain: Vec<CertificateDer<'static>>) -> Result<Self, TlsError> {
        let key = PrivateKeyDer::Pkcs8(rcgen::KeyPair::generate()?.serialize_der().into());
        let key = default_provider().key_provider.load_private_key(key)?;
        Ok(Self {
            first: CertifiedKey::new(chain, key).into(),
            files: None,
        })
    }

    /// Each handshake shows the certificate that the file holds by then.
    pub fn read(cert: &Path, key: &Path) -> Result<Self, TlsError> {
        let files = RenewableCert::open(cert.into(), key.into())?;
        Ok(Self {
            first: files.current(),
            files: Some(files),
        })
    }

    pub fn install(&self, config: &mut ClientConfig) {
        config.client_auth_cert_resolver = match &self.files {
            Some(files) => {
                // A resumed session would go on under the old certificate.
                config.resumption = rustls::client::Resumption::disabled();
                files.clone()
            }
            None => Arc::new(SingleCertAndKey::from(self.first.clone())),
        };
    }
}

impl PartialEq for ClientIdentity {
    fn eq(&self, other: &Self) -> bool {
        self.first.cert == other.first.cert
    }
}

impl Eq for ClientIdentity {}

impl Hash for ClientIdentity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.first.cert.hash(state);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UpstreamTimeouts {
    /// For name resolution, TCP and TLS together.
    pub connect: Duration,
    /// From the last byte of the request to the response headers.
    pub response: Duration,
    /// Between bytes, in either direction, once the response has begun.
    pub idle: Duration,
}

impl Default for UpstreamTimeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(10),
            response: Duration::from_secs(15 * 60),
            idle: Duration::from_secs(15 * 60),
        }
    }
}
