//! Signs a certificate with the issuer's name copied byte for byte.
//!
//! rcgen keeps a name as a map, so it cannot write `DC=corp, DC=example`, and clients find an
//! issuer by comparing bytes. So rcgen drafts the certificate, and this puts the name in and signs.

use rcgen::{
    CertificateParams, Issuer, KeyIdMethod, KeyPair, PublicKeyData, SignatureAlgorithm, SigningKey,
};
use rustls::pki_types::CertificateDer;

use crate::net::tls::TlsError;
use crate::net::tls::der::{SEQUENCE, elements, wrap};

const BIT_STRING: u8 = 0x03;

/// How a certificate refers to the CA that signed it.
pub struct IssuerName {
    pub subject: Vec<u8>,
    pub key_id: Vec<u8>,
}

pub fn sign(
    params: &CertificateParams,
    subject_key: &KeyPair,
    issuer: &IssuerName,
    issuer_key: &KeyPair,
) -> Result<CertificateDer<'static>, TlsError> {
    let mut stand_in = CertificateParams::default();
    stand_in.key_identifier_method = KeyIdMethod::PreSpecified(issuer.key_id.clone());
    let draft = params.signed_by(subject_key, &Issuer::new(stand_in, NullSigner(issuer_key)))?;
    let (body, algorithm) = with_issuer(draft.der(), &issuer.subject)
        .ok_or_else(|| TlsError::Mint("the draft is not well formed".into()))?;
    // A bit string opens with its count of unused bits.
    let signature = wrap(BIT_STRING, &[&[0], &issuer_key.sign(&body)?]);
    Ok(wrap(SEQUENCE, &[&body, algorithm, &signature]).into())
}

/// The part to be signed, and the signature algorithm (RFC 5280, section 4.1).
fn with_issuer<'a>(draft: &'a [u8], name: &[u8]) -> Option<(Vec<u8>, &'a [u8])> {
    let [body, algorithm, _] = elements(draft)?.try_into().ok()?;
    let mut fields = elements(body)?;
    // After the version, the serial number and the algorithm.
    *fields.get_mut(3)? = name;
    Some((wrap(SEQUENCE, &fields), algorithm))
}

/// Names a key's algorithm without the cost of a signature that would be thrown away.
struct NullSigner<'a>(&'a KeyPair);

impl SigningKey for NullSigner<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

impl PublicKeyData for NullSigner<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}
