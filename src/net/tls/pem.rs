//! Certificates and keys in PEM files. No error quotes a file's content, which may be a key.

use std::io::ErrorKind;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::TlsError;
use crate::common::text_file;

const FILE_LIMIT: u64 = 4 << 20;

/// Every certificate in a file; there is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    certificates(&read(path)?).map_err(|why| TlsError::file(path, why))
}

/// The first private key in a file: PKCS#8, PKCS#1 or SEC1.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    key(&read(path)?).map_err(|why| TlsError::file(path, why))
}

pub fn read(path: &Path) -> Result<String, TlsError> {
    text_file::read(path, FILE_LIMIT).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => {
            TlsError::file(path, "not PEM text; convert DER or PKCS#12 to PEM")
        }
        _ => TlsError::file(path, error),
    })
}

pub fn certificates(text: &str) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| "a PEM block is damaged or cut short")?;
    if found.is_empty() {
        return Err("holds no certificate (no BEGIN CERTIFICATE line)");
    }
    let parses = |der: &CertificateDer| x509_parser::parse_x509_certificate(der).is_ok();
    if !found.iter().all(parses) {
        return Err("a CERTIFICATE block is not an X.509 certificate");
    }
    Ok(found)
}

pub fn key(text: &str) -> Result<PrivateKeyDer<'static>, &'static str> {
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err("the key has a passphrase; remove it with `openssl pkey`");
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| "holds no whole private key (no BEGIN ... PRIVATE KEY block)")
}

pub fn encode_certificates(certificates: &[CertificateDer<'_>]) -> String {
    (certificates.iter())
        .map(|der| encode("CERTIFICATE", der))
        .collect()
}

pub fn encode(label: &str, der: &[u8]) -> String {
    let mut text = format!("-----BEGIN {label}-----\n");
    for line in der.chunks(48) {
        STANDARD.encode_string(line, &mut text);
        text.push('\n');
    }
    text + &format!("-----END {label}-----\n")
}
