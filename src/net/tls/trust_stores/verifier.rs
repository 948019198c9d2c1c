//! Verifies a server for which the operator has named certificates in a `ca_file`.
//!
//! Private servers often have what OpenSSL accepts and the web's PKI does not: a self-signed
//! certificate that says it is a CA, a name only in the subject, or no extensions at all. Those pass
//! only under a named certificate, never under the system's roots.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{GeneralName, X509Certificate, X509Version};

#[derive(Debug)]
pub struct CaFileVerifier {
    system: Arc<RootCertStore>,
    named: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl CaFileVerifier {
    pub fn new(system: Arc<RootCertStore>, named: Vec<CertificateDer<'static>>) -> Self {
        Self {
            system,
            named,
            algorithms: default_provider().signature_verification_algorithms,
        }
    }

    fn verify_named(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = parse(der)?;
        let mut is_constrained = false;
        if !self.named.iter().any(|named| named == der) {
            let issuer = self.find_issuer(der, &leaf, intermediates, now)?;
            let has_constraints = |der| parse(der).map_or(true, |it| has_name_constraints(&it));
            is_constrained =
                has_name_constraints(&issuer) || intermediates.iter().any(has_constraints);
        }
        check_dates(&leaf, now)?;
        let usage = leaf.extended_key_usage().map_err(bad_encoding)?;
        if usage.is_some_and(|usage| !usage.value.server_auth) {
            return Err(CertificateError::InvalidPurpose.into());
        }
        if leaf.version() != X509Version::V1 {
            // This also refuses an unknown critical extension.
            let parsed = ParsedCertificate::try_from(der)?;
            // Name constraints are checked against alternative names only.
            if is_constrained || has_alternative_host(&leaf) {
                return verify_server_name(&parsed, name);
            }
        }
        match !is_constrained && has_common_name(&leaf, name) {
            true => Ok(()),
            false => Err(CertificateError::NotValidForName.into()),
        }
    }

    /// The named certificate, root or intermediate, that the leaf's chain leads to.
    fn find_issuer(
        &self,
        der: &CertificateDer<'_>,
        leaf: &X509Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<X509Certificate<'_>, Error> {
        let mut failure = Error::from(CertificateError::UnknownIssuer);
        let chain: Vec<_> = intermediates.iter().flat_map(parse).collect();
        for named in &self.named {
            let issuer = parse(named)?;
            let is_issuer =
                |it: &X509Certificate| it.issuer().as_raw() == issuer.subject().as_raw();
            if !may_issue(&issuer) || !(is_issuer(leaf) || chain.iter().any(is_issuer)) {
                continue;
            }
            let verified = if is_issuer(leaf) && self.has_signed(&issuer, leaf) {
                Ok(())
            } else {
                let mut roots = RootCertStore::empty();
                roots.add(named.clone())?;
                self.verify_chain(der, &roots, intermediates, now)
            };
            match verified.and_then(|()| check_dates(&issuer, now)) {
                Ok(()) => return Ok(issuer),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// For a leaf that webpki would not take: of version 1, or marked as a CA.
    fn has_signed(&self, issuer: &X509Certificate<'_>, leaf: &X509Certificate<'_>) -> bool {
        let (signed, signature) = (leaf.tbs_certificate.as_ref(), &leaf.signature_value.data);
        (leaf.version() == X509Version::V1 || leaf.is_ca())
            && !has_name_constraints(issuer)
            && is_signed_by(issuer, self.algorithms.all, signed, signature)
    }

    fn verify_chain(
        &self,
        der: &CertificateDer<'_>,
        roots: &RootCertStore,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let (leaf, algorithms) = (ParsedCertificate::try_from(der)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, algorithms)
    }
}

impl ServerCertVerifier for CaFileVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Err(failure) = self.verify_named(leaf, intermediates, name, now) {
            let is_unknown = failure == CertificateError::UnknownIssuer.into();
            (self.verify_chain(leaf, &self.system, intermediates, now))
                .map_err(|error| if is_unknown { error } else { failure })?;
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    /// Uses the key alone, since webpki reads no certificate of version 1.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let mut mapping = self.algorithms.mapping.iter();
        let algorithms = mapping.find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = algorithms.map(|(_, all)| *all).unwrap_or_default();
        match is_signed_by(&parse(leaf)?, algorithms, message, signed.signature()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(leaf)?;
        let key = leaf.public_key().raw.into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    let parsed = x509_parser::parse_x509_certificate(der).map_err(bad_encoding);
    parsed.map(|(_, certificate)| certificate)
}

fn bad_encoding<E>(_: E) -> Error {
    CertificateError::BadEncoding.into()
}

/// Tries each of `algorithms` that is for the signer's kind of key.
fn is_signed_by(
    signer: &X509Certificate<'_>,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let info = signer.public_key();
    let key = &info.subject_public_key.data;
    let kind = info.raw.strip_suffix(&**key).unwrap_or_default();
    algorithms.iter().any(|algorithm| {
        memchr::memmem::find(kind, &algorithm.public_key_alg_id()).is_some()
            && algorithm.verify_signature(key, message, signature).is_ok()
    })
}

/// A server's own certificate vouches for that server alone. The cases are those of OpenSSL's
/// `X509_check_ca`.
fn may_issue(certificate: &X509Certificate<'_>) -> bool {
    match (certificate.basic_constraints(), certificate.key_usage()) {
        (Ok(Some(constraints)), _) => constraints.value.ca,
        (Ok(None), Ok(Some(usage))) => usage.value.key_cert_sign(),
        _ => {
            certificate.version() == X509Version::V1
                && certificate.subject().as_raw() == certificate.issuer().as_raw()
        }
    }
}

fn has_name_constraints(certificate: &X509Certificate<'_>) -> bool {
    !matches!(certificate.name_constraints(), Ok(None))
}

fn check_dates(certificate: &X509Certificate<'_>, now: UnixTime) -> Result<(), Error> {
    let (validity, now) = (certificate.validity(), now.as_secs().cast_signed());
    if now < validity.not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > validity.not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }
    Ok(())
}

fn has_alternative_host(leaf: &X509Certificate<'_>) -> bool {
    let is_host = |name: &_| matches!(name, GeneralName::DNSName(_) | GeneralName::IPAddress(_));
    (leaf.subject_alternative_name()).map_or(true, |found| {
        found.is_some_and(|names| names.value.general_names.iter().any(is_host))
    })
}

/// RFC 2818 §3.1: the last common name counts. A wildcard is one label, and needs two after it.
fn has_common_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> bool {
    let Some(Ok(common)) = leaf
        .subject()
        .iter_common_name()
        .last()
        .map(|it| it.as_str())
    else {
        return false;
    };
    match (name, common.strip_prefix("*.")) {
        (ServerName::IpAddress(ip), _) => common.parse() == Ok(IpAddr::from(*ip)),
        (_, None) => common.eq_ignore_ascii_case(&name.to_str()),
        (_, Some(parent)) => (name.to_str().split_once('.'))
            .is_some_and(|(_, rest)| parent.contains('.') && rest.eq_ignore_ascii_case(parent)),
    }
}
