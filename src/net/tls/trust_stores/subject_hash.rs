//! The name under which OpenSSL looks for a certificate in a folder: `openssl x509 -subject_hash`.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use x509_parser::asn1_rs::{Any, FromDer, Tag};

use crate::net::tls::der::{self, SEQUENCE};

const SET: u8 = 0x31;
const UTF8_STRING: u8 = 0x0c;

pub fn subject_hash(certificate: &[u8]) -> Option<String> {
    let mut canonical = Vec::new();
    for part in der::elements(der::names(certificate)?.subject)? {
        let attributes = der::elements(part)?.into_iter().map(canonical_attribute);
        let mut attributes = attributes.collect::<Option<Vec<_>>>()?;
        attributes.sort();
        canonical.extend(der::wrap(SET, &[&attributes.concat()]));
    }
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &canonical);
    let word = u32::from_le_bytes(*hash.as_ref().first_chunk()?);
    Some(format!("{word:08x}"))
}

/// Normalises the attribute's text to lower-case UTF-8 with single spaces.
fn canonical_attribute(attribute: &[u8]) -> Option<Vec<u8>> {
    let [kind, value] = der::elements(attribute)?.try_into().ok()?;
    let (_, value) = Any::from_der(value).ok()?;
    let text = match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::VisibleString => {
            String::from_utf8_lossy(value.data)
        }
        Tag::T61String => encoding_rs::mem::decode_latin1(value.data),
        Tag::BmpString => (encoding_rs::UTF_16BE.decode_without_bom_handling(value.data)).0,
        _ => return Some(attribute.to_vec()),
    };
    let words: Vec<_> = text.split_ascii_whitespace().collect();
    let text = words.join(" ").to_ascii_lowercase();
    let value = der::wrap(UTF8_STRING, &[text.as_bytes()]);
    Some(der::wrap(SEQUENCE, &[kind, &value]))
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    #[test]
    fn the_hash_is_openssls() {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        (params.distinguished_name).push(DnType::OrganizationName, " Ünï  CORP ");
        (params.distinguished_name).push(DnType::CommonName, "Root CA");
        let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
        assert_eq!(super::subject_hash(certificate.der()).unwrap(), "7280d805");
    }
}
