//! Splits and builds the DER encoding of X.509 certificates.

use x509_parser::asn1_rs::{Any, FromDer};

pub const SEQUENCE: u8 = 0x30;
const VERSION: u8 = 0xa0;

/// The fields that identify a certificate, each with its DER header.
pub struct CertificateNames<'a> {
    pub serial: &'a [u8],
    pub issuer: &'a [u8],
    pub subject: &'a [u8],
}

pub fn names(certificate: &[u8]) -> Option<CertificateNames<'_>> {
    let fields = elements(elements(certificate)?.first()?)?;
    // A version 1 certificate leaves its version out.
    let mut fields = fields.into_iter().skip_while(|f| f.starts_with(&[VERSION]));
    Some(CertificateNames {
        serial: fields.next()?,
        issuer: fields.nth(1)?,
        subject: fields.nth(1)?,
    })
}

/// The members of a sequence, each with its header.
pub fn elements(sequence: &[u8]) -> Option<Vec<&[u8]>> {
    let mut rest = Any::from_der(sequence).ok()?.1.data;
    let mut found = Vec::new();
    while !rest.is_empty() {
        let (after, _) = Any::from_der(rest).ok()?;
        found.push(rest.get(..rest.len() - after.len())?);
        rest = after;
    }
    Some(found)
}

/// Encodes one element from its tag and content.
pub fn wrap(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let digits = content.len().to_be_bytes().into_iter();
    let mut length: Vec<u8> = digits.skip_while(|&digit| digit == 0).collect();
    if content.is_empty() {
        length.push(0);
    } else if content.len() >= 0x80 {
        length.insert(0, 0x80 | length.len() as u8);
    }
    [&[tag], length.as_slice(), &content].concat()
}
