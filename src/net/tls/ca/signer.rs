//! One CA certificate with its key: generates it, validates it, and signs leaves with it.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{GeneralName, ParsedExtension};

use super::exact_issuer::{self, IssuerName};
use crate::net::tls::TlsError;

pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// For clients whose clock is behind, by as much as a wrong time zone.
const BACKDATE: Duration = DAY;
const CA_LIFE: Duration = DAY.saturating_mul(3650);
const LEAF_LIFE: Duration = DAY.saturating_mul(7);
/// RFC 5280's `ub-common-name`.
const COMMON_NAME_LIMIT: usize = 64;

/// Makes a new root.
pub fn generate(now: SystemTime) -> Result<(CertificateDer<'static>, KeyPair), TlsError> {
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::default();
    // Some verifiers try only the first root of a name, and a rotation has two in the bundle.
    let name = format!("Keystile CA {}", hex::encode(random::<4>()?));
    params.distinguished_name = subject(Some(&name));
    params.serial_number = Some(serial()?);
    params.not_before = (now - BACKDATE).into();
    params.not_after = (now + CA_LIFE).into();
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok((params.self_signed(&key)?.into(), key))
}

/// A CA that has passed every check but `self_test`.
pub struct SigningCa {
    key: KeyPair,
    name: IssuerName,
    /// Its own certificate, then each one above it.
    chain: Vec<CertificateDer<'static>>,
    /// The part of the chain that is sent with a leaf: all but a root.
    intermediates: Vec<CertificateDer<'static>>,
    expires: SystemTime,
}

impl SigningCa {
    /// Takes the certificates in any order. The error says what is wrong with them.
    pub fn new(
        certificates: &[CertificateDer<'static>],
        key: &PrivateKeyDer<'_>,
        now: SystemTime,
    ) -> Result<Self, String> {
        let key = KeyPair::try_from(key).map_err(
            |_| "its key is not RSA of 2048 bits or more, nor EC on P-256, P-384 or P-521",
        )?;
        let parsed = (certificates.iter().map(|der| parse(der))).collect::<Result<Vec<_>, _>>()?;
        let own = (parsed.iter())
            .find(|cert| cert.public_key().subject_public_key.data == key.der_bytes())
            .ok_or("no certificate here matches the key")?;
        let name = check_signer(own)?;
        let chain = chain_from(own, &parsed);
        let mut expires = own.validity().not_after.to_datetime().into();
        for cert in &chain {
            expires = check_dates(cert, now)?.min(expires);
        }
        let owned = |cert: &&X509Certificate| CertificateDer::from(cert.as_raw().to_vec());
        let intermediates = chain.iter().filter(|cert| !is_root(cert));
        Ok(Self {
            key,
            name,
            intermediates: intermediates.map(owned).collect(),
            chain: chain.iter().map(owned).collect(),
            expires,
        })
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    /// When the first certificate of the chain to expire does so.
    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    /// Signs a test leaf and verifies it as a client would. A CA with name constraints cannot sign
    /// for every name, so the domains that it permits are tried too.
    pub fn self_test(&self, leaf_key: &KeyPair, now: SystemTime) -> Result<(), String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.chain.last().cloned());
        let time = now.duration_since(SystemTime::UNIX_EPOCH);
        let time = UnixTime::since_unix_epoch(time.unwrap_or_default());
        let algorithms = default_provider().signature_verification_algorithms.all;
        let attempt = |domain: &str| -> Result<(), Box<dyn std::error::Error>> {
            let host = format!("keystile.{}", domain.trim_start_matches('.'));
            let leaf = self.sign(&host, leaf_key, now)?;
            let leaf = ParsedCertificate::try_from(&leaf)?;
            let between = &self.intermediates;
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, between, time, algorithms)?;
            Ok(())
        };
        let chain = Vec::from_iter(self.chain.iter().flat_map(|der| parse(der)));
        let mut permitted = chain.iter().flat_map(|cert| permitted_domains(cert));
        if permitted.any(|domain| attempt(domain).is_ok()) {
            return Ok(());
        }
        attempt("invalid").map_err(|why| format!("clients would refuse what it signs: {why}"))
    }

    /// A leaf for a host name or IP literal, followed by the intermediates.
    pub fn mint(
        &self,
        host: &str,
        leaf_key: &KeyPair,
        now: SystemTime,
    ) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        let mut chain = vec![self.sign(host, leaf_key, now)?];
        chain.extend_from_slice(&self.intermediates);
        Ok(chain)
    }

    fn sign(
        &self,
        host: &str,
        leaf_key: &KeyPair,
        now: SystemTime,
    ) -> Result<CertificateDer<'static>, TlsError> {
        if now >= self.expires {
            return Err(TlsError::Mint("the CA has expired".into()));
        }
        let bracketed = host.strip_prefix('[').and_then(|ip| ip.strip_suffix(']'));
        let host = bracketed.unwrap_or(host).trim_end_matches('.');
        if ServerName::try_from(host).is_err() {
            return Err(TlsError::Mint("not a host name or an IP address".into()));
        }
        let mut params = CertificateParams::new([host.to_owned()])?;
        let named = host.len() <= COMMON_NAME_LIMIT && host.parse::<IpAddr>().is_err();
        params.distinguished_name = subject(named.then_some(host));
        params.serial_number = Some(serial()?);
        params.not_before = (now - BACKDATE).into();
        params.not_after = (now + LEAF_LIFE).min(self.expires).into();
        // Strict verifiers want both key identifiers; rcgen writes ours only with `ExplicitNoCa`.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        exact_issuer::sign(&params, leaf_key, &self.name, &self.key)
    }
}

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>, &'static str> {
    let parsed = x509_parser::parse_x509_certificate(der);
    Ok(parsed.map_err(|_| "not an X.509 certificate")?.1)
}

/// What strict verifiers, such as Python's from 3.13, ask of the CA that signed a leaf.
fn check_signer(cert: &X509Certificate) -> Result<IssuerName, &'static str> {
    if !cert.is_ca() {
        return Err("not a CA certificate; issue it with basicConstraints=critical,CA:TRUE");
    }
    match cert.key_usage() {
        Ok(Some(usage)) if usage.value.key_cert_sign() => {}
        // What `openssl req -x509` makes by default, and most clients take.
        Ok(None) => tracing::warn!(
            "strict clients, such as Python from 3.13, will refuse this CA; \
             issue it with keyUsage=critical,keyCertSign"
        ),
        _ => {
            return Err(
                "this CA may not sign certificates; issue it with keyUsage=critical,keyCertSign",
            );
        }
    }
    let key_id = cert
        .iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
    Ok(IssuerName {
        subject: cert.subject().as_raw().to_vec(),
        key_id: key_id.ok_or(
            "strict clients would refuse this CA; issue it with subjectKeyIdentifier=hash",
        )?,
    })
}

fn chain_from<'a, 'der>(
    own: &'a X509Certificate<'der>,
    all: &'a [X509Certificate<'der>],
) -> Vec<&'a X509Certificate<'der>> {
    let mut chain = vec![own];
    while let Some(last) = chain.last().filter(|last| !is_root(last)) {
        let parent = (all.iter()).find(|cert| {
            cert.subject().as_raw() == last.issuer().as_raw() && !chain.contains(cert)
        });
        let Some(parent) = parent else {
            tracing::warn!("the CA's chain lacks its root, which some clients need; append it");
            break;
        };
        chain.push(parent);
    }
    chain
}

fn is_root(cert: &X509Certificate) -> bool {
    cert.subject().as_raw() == cert.issuer().as_raw()
}

/// Returns the certificate's expiry, or an error if it is not valid now.
fn check_dates(cert: &X509Certificate, now: SystemTime) -> Result<SystemTime, String> {
    let (start, end) = (cert.validity().not_before, cert.validity().not_after);
    let name = crate::common::text::printable(&cert.subject().to_string());
    if now < start.to_datetime() {
        return Err(format!("\"{name}\" is not valid until {start}"));
    }
    if now >= end.to_datetime() {
        return Err(format!("\"{name}\" expired on {end}"));
    }
    Ok(end.to_datetime().into())
}

fn permitted_domains<'a>(cert: &'a X509Certificate) -> impl Iterator<Item = &'a str> {
    let constraints = cert.name_constraints().ok().flatten();
    let subtrees = constraints.and_then(|found| found.value.permitted_subtrees.as_ref());
    (subtrees.into_iter().flatten()).filter_map(|subtree| match subtree.base {
        GeneralName::DNSName(domain) => Some(domain),
        _ => None,
    })
}

fn subject(common_name: Option<&str>) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::OrganizationName, "Keystile");
    if let Some(common_name) = common_name {
        name.push(DnType::CommonName, common_name);
    }
    name
}

/// Random, since rcgen would derive the serial from the key, which all leaves share.
fn serial() -> Result<SerialNumber, TlsError> {
    Ok(SerialNumber::from_slice(&random::<16>()?))
}

fn random<const N: usize>() -> Result<[u8; N], TlsError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| TlsError::Mint("no source of randomness".into()))?;
    Ok(bytes)
}
