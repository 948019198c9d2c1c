//! Clients' certificates. The handshake proves only that a client holds its certificate's key.
//! The chain is verified at login, where the policy is known and a refusal can be recorded.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::GeneralName;

const MAX_NAME: usize = 512;
const MAX_CHAIN: usize = 8;
const FOREIGN: &str = "its client certificate is not from a CA that a role names";
const MALFORMED: &str = "its client certificate is malformed";

/// A CA that clients' certificates may lead to.
#[derive(Clone, Debug)]
pub struct ClientCa {
    /// The SHA-256 of its certificate.
    pub id: Arc<str>,
    verifier: Option<Arc<dyn ClientCertVerifier>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NameKind {
    Uri,
    Dns,
    CommonName,
}

/// What a CA vouches for.
#[derive(Serialize, Deserialize)]
pub struct VerifiedCertificate {
    pub names: Vec<(NameKind, String)>,
    /// The ids of the CAs that its chain leads to.
    pub cas: Vec<Arc<str>>,
    pub expires: SystemTime,
}

impl ClientCa {
    /// One that cannot be parsed vouches for nobody.
    pub fn new(certificate: CertificateDer<'static>) -> Self {
        let id = hex::encode(digest(&SHA256, &certificate)).into();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates([certificate]);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), default_provider().into());
        let verifier = verifier.build().ok();
        Self { id, verifier }
    }
}

impl PartialEq for ClientCa {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl VerifiedCertificate {
    /// The error is for the client to read.
    pub fn new<'a>(
        chain: &[CertificateDer<'_>],
        cas: impl IntoIterator<Item = &'a ClientCa>,
        now: SystemTime,
    ) -> Result<Self, &'static str> {
        let (leaf, intermediates) = (chain.split_first())
            .filter(|_| chain.len() <= MAX_CHAIN)
            .ok_or("its client certificate comes with more than 7 others")?;
        let time = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        let (mut vouching, mut failure) = (Vec::new(), FOREIGN);
        for (id, verifier) in cas
            .into_iter()
            .filter_map(|it| Some((&it.id, it.verifier.as_ref()?)))
        {
            match verifier.verify_client_cert(leaf, intermediates, time) {
                Ok(_) => vouching.push(id.clone()),
                Err(error) => failure = explain(&error).unwrap_or(failure),
            }
        }
        if vouching.is_empty() {
            return Err(failure);
        }
        // An expired certificate that came along was not part of the verified chain.
        let ends = chain
            .iter()
            .filter_map(not_after)
            .filter(|&end| end + Duration::from_secs(1) > now);
        Ok(Self {
            names: names(leaf).ok_or(MALFORMED)?,
            cas: vouching,
            expires: ends.min().ok_or(MALFORMED)?,
        })
    }
}

fn explain(error: &Error) -> Option<&'static str> {
    use CertificateError as E;
    Some(match error {
        Error::InvalidCertificate(E::UnknownIssuer | E::BadSignature) => return None,
        Error::InvalidCertificate(E::Expired | E::ExpiredContext { .. }) => {
            "its client certificate has expired"
        }
        Error::InvalidCertificate(E::NotValidYet | E::NotValidYetContext { .. }) => {
            "its client certificate is not valid yet"
        }
        _ => {
            "its client certificate is a CA's, is not meant for clients, or breaks a constraint of its CA"
        }
    })
}

fn not_after(der: &CertificateDer<'_>) -> Option<SystemTime> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let seconds = certificate.validity().not_after.timestamp();
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().ok()?))
}

fn names(der: &CertificateDer<'_>) -> Option<Vec<(NameKind, String)>> {
    let (_, leaf) = x509_parser::parse_x509_certificate(der).ok()?;
    let (mut uris, mut names) = (Vec::new(), Vec::new());
    let alternatives = leaf.subject_alternative_name().ok()?;
    for name in alternatives.iter().flat_map(|it| &it.value.general_names) {
        match name {
            GeneralName::URI(uri) => uris.push((NameKind::Uri, uri.to_string())),
            GeneralName::DNSName(host) => names.push((NameKind::Dns, host.to_ascii_lowercase())),
            _ => {}
        }
    }
    let common = leaf
        .subject()
        .iter_common_name()
        .map(|it| it.as_str().unwrap_or_default());
    let common = Vec::from_iter(common.map(|it| (NameKind::CommonName, it.to_owned())));
    // With two of either, it is unclear who is meant. SPIFFE's X509-SVID §2 requires one URI.
    names.extend(
        [uris, common]
            .into_iter()
            .filter(|all| all.len() == 1)
            .flatten(),
    );
    names.retain(|(_, name)| {
        (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control)
    });
    Some(names)
}

/// Asks for a certificate, and takes any or none.
#[derive(Debug)]
pub(super) struct KeyPossession(WebPkiSupportedAlgorithms);

impl KeyPossession {
    pub fn new() -> Self {
        Self(default_provider().signature_verification_algorithms)
    }
}

impl ClientCertVerifier for KeyPossession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
