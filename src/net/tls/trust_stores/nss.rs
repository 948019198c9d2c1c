//! A certificate database of NSS, where Chromium looks for the user's own roots. It is SQLite, with
//! a row for each PKCS #11 object and a column for each attribute, named `a` and its number in hex.

use anyhow::Context;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::{Connection, MAIN_DB, params_from_iter};
use rustls::pki_types::CertificateDer;

use crate::net::tls::der;

/// NSS makes the other files of its folder by itself.
pub const FILE: &str = "cert9.db";

const CKA_CLASS: u32 = 0x0;
const CKA_TOKEN: u32 = 0x1;
const CKA_PRIVATE: u32 = 0x2;
const CKA_LABEL: u32 = 0x3;
const CKA_VALUE: u32 = 0x11;
const CKA_CERTIFICATE_TYPE: u32 = 0x80;
const CKA_ISSUER: u32 = 0x81;
const CKA_SERIAL_NUMBER: u32 = 0x82;
const CKA_SUBJECT: u32 = 0x101;
const CKA_ID: u32 = 0x102;
const CKA_MODIFIABLE: u32 = 0x170;
const CKA_TRUST_SERVER_AUTH: u32 = 0xce53_6358;
const CKA_TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
const CKA_TRUST_CODE_SIGNING: u32 = 0xce53_635a;
const CKA_TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
const CKA_TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
const CKA_CERT_SHA1_HASH: u32 = 0xce53_63b4;
const CKA_CERT_MD5_HASH: u32 = 0xce53_63b5;
const CKA_NSS_EMAIL: u32 = 0xce53_4352;

const COLUMNS: [u32; 19] = [
    CKA_CLASS,
    CKA_TOKEN,
    CKA_PRIVATE,
    CKA_LABEL,
    CKA_VALUE,
    CKA_CERTIFICATE_TYPE,
    CKA_ISSUER,
    CKA_SERIAL_NUMBER,
    CKA_SUBJECT,
    CKA_ID,
    CKA_MODIFIABLE,
    CKA_TRUST_SERVER_AUTH,
    CKA_TRUST_CLIENT_AUTH,
    CKA_TRUST_CODE_SIGNING,
    CKA_TRUST_EMAIL_PROTECTION,
    CKA_TRUST_STEP_UP_APPROVED,
    CKA_CERT_SHA1_HASH,
    CKA_CERT_MD5_HASH,
    CKA_NSS_EMAIL,
];

const FALSE: &[u8] = &[0];
const TRUE: &[u8] = &[1];
const CKO_CERTIFICATE: &[u8] = &1_u32.to_be_bytes();
const CKC_X_509: &[u8] = &0_u32.to_be_bytes();
const CKO_NSS_TRUST: &[u8] = &0xce53_4353_u32.to_be_bytes();
const CKT_NSS_TRUSTED_DELEGATOR: &[u8] = &0xce53_4352_u32.to_be_bytes();
const CKT_NSS_MUST_VERIFY_TRUST: &[u8] = &0xce53_4353_u32.to_be_bytes();

/// Trusts each certificate to sign for TLS servers, as `certutil -A -t C,,` would.
pub fn encode(certificates: &[CertificateDer<'_>]) -> anyhow::Result<Vec<u8>> {
    let mut database = Connection::open_in_memory()?;
    let columns = COLUMNS.map(column).join(", ");
    database.execute_batch(&format!(
        "CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {columns})"
    ))?;
    for (index, certificate) in certificates.iter().enumerate() {
        let names = der::names(certificate).context("a CA certificate is not well formed")?;
        let label = format!("Keystile {index}");
        let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, certificate);
        let shared = [
            (CKA_TOKEN, TRUE),
            (CKA_PRIVATE, FALSE),
            (CKA_MODIFIABLE, TRUE),
            (CKA_LABEL, label.as_bytes()),
            (CKA_ISSUER, names.issuer),
            (CKA_SERIAL_NUMBER, names.serial),
        ];
        let content = [
            (CKA_CLASS, CKO_CERTIFICATE),
            (CKA_CERTIFICATE_TYPE, CKC_X_509),
            (CKA_VALUE, certificate),
            (CKA_SUBJECT, names.subject),
            (CKA_ID, hash.as_ref()),
        ];
        let trust = [
            (CKA_CLASS, CKO_NSS_TRUST),
            (CKA_CERT_SHA1_HASH, hash.as_ref()),
            (CKA_TRUST_SERVER_AUTH, CKT_NSS_TRUSTED_DELEGATOR),
            (CKA_TRUST_CLIENT_AUTH, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_CODE_SIGNING, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_EMAIL_PROTECTION, CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_STEP_UP_APPROVED, FALSE),
        ];
        insert(&database, &[&shared[..], &content].concat())?;
        insert(&database, &[&shared[..], &trust].concat())?;
    }
    Ok(database.serialize(MAIN_DB)?.to_vec())
}

fn insert(database: &Connection, attributes: &[(u32, &[u8])]) -> rusqlite::Result<usize> {
    let columns: Vec<_> = attributes.iter().map(|&(name, _)| column(name)).collect();
    let statement = format!(
        "INSERT INTO nssPublic (id, {}) VALUES ({}{})",
        columns.join(", "),
        database.last_insert_rowid() + 1,
        ", ?".repeat(columns.len()),
    );
    let values = attributes.iter().map(|&(_, value)| value);
    database.execute(&statement, params_from_iter(values))
}

fn column(attribute: u32) -> String {
    format!("a{attribute:x}")
}
