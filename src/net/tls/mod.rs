//! TLS on both sides of the gateway: the CA for intercepted connections, and the roots that origins
//! are verified with.

mod ca;
mod client_cert;
mod der;
mod interceptor;
mod pem;
mod renewable_cert;
#[cfg(test)]
mod tests;
mod ticketer;
mod trust_stores;

use std::path::{Path, PathBuf};

pub use ca::authority::{CertificateAuthority, ImportedCa};
pub use ca::commands::{CaSummary, describe, ensure_published, init, rotate};
pub use ca::state_dir::{BUNDLE_FILE, CA_FILE, JAVA_STORE_FILE};
pub use client_cert::{ClientCa, NameKind, VerifiedCertificate};
pub use interceptor::TlsInterceptor;
pub use pem::{encode_certificates, read_certificates, read_key};
pub use renewable_cert::{ProxyTls, RenewableCert};
pub use trust_stores::nss;
pub use trust_stores::roots::TrustRoots;
pub use trust_stores::subject_hash::subject_hash;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{}: {why}", crate::common::text::printable(&path.to_string_lossy()))]
    File { path: PathBuf, why: String },
    #[error("cannot make a certificate: {0}")]
    Mint(String),
    #[error("cannot rotate the CA: {0}")]
    Rotate(String),
    #[error("cannot set up TLS: {0}")]
    Setup(rustls::Error),
}

impl TlsError {
    fn file(path: &Path, why: impl ToString) -> Self {
        let (path, why) = (path.to_owned(), why.to_string());
        Self::File { path, why }
    }
}

impl From<rcgen::Error> for TlsError {
    fn from(error: rcgen::Error) -> Self {
        Self::Mint(error.to_string())
    }
}

impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> Self {
        Self::Setup(error)
    }
}
