//! Certificate authorities that the tests own.

use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Http;

/// Signs the origins' certificates; policies trust it as `origin-ca.pem`.
pub static ORIGIN_CA: LazyLock<Authority> = LazyLock::new(|| Authority::root("Origin CA"));
/// Stands for the system's roots.
pub(super) static PUBLIC_CA: LazyLock<Authority> = LazyLock::new(|| Authority::root("Public CA"));

pub struct Authority {
    pub pem: String,
    pub key_pem: String,
}

impl Authority {
    pub fn root(name: &str) -> Self {
        let key = KeyPair::generate().unwrap();
        Self {
            pem: ca_params(name).self_signed(&key).unwrap().pem(),
            key_pem: key.serialize_pem(),
        }
    }

    pub fn intermediate(&self, name: &str) -> Self {
        let key = KeyPair::generate().unwrap();
        let certificate = ca_params(name).signed_by(&key, &self.issuer()).unwrap();
        Self {
            pem: certificate.pem(),
            key_pem: key.serialize_pem(),
        }
    }

    /// A client's settings that trust this authority alone.
    pub fn trust(&self) -> Arc<rustls::ClientConfig> {
        client_config(&self.pem, Http::H1)
    }

    /// Serves `a.test`, its subdomains, `b.test` and `c.test`.
    pub(super) fn server_config(&self, http: Http) -> Arc<rustls::ServerConfig> {
        let names = ["a.test", "*.a.test", "b.test", "c.test"].map(String::from);
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(names).unwrap();
        let leaf = params.signed_by(&key, &self.issuer()).unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = rustls::ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![leaf.der().clone()], key)
            .unwrap();
        config.alpn_protocols = alpn(http);
        Arc::new(config)
    }

    fn issuer(&self) -> Issuer<'static, KeyPair> {
        Issuer::from_ca_cert_pem(&self.pem, KeyPair::from_pem(&self.key_pem).unwrap()).unwrap()
    }
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

pub fn client_config(roots_pem: &str, http: Http) -> Arc<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates(roots_pem));
    let mut config = rustls::ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = alpn(http);
    Arc::new(config)
}

pub fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes());
    certificates.map(Result::unwrap).collect()
}

fn alpn(http: Http) -> Vec<Vec<u8>> {
    match http {
        Http::H1 => vec![b"http/1.1".to_vec()],
        Http::H2 => vec![b"h2".to_vec()],
    }
}
