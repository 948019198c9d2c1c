//! Finds the role and the sandbox that a client certificate stands for.

use std::sync::Arc;
use std::time::SystemTime;

use rustls::pki_types::CertificateDer;

use super::record::SandboxKind;
use super::registration::{SandboxCandidate, TWO_ROLES};
use super::unauthenticated;
use crate::common::Refusal;
use crate::net::tls::VerifiedCertificate;
use crate::policy::Policy;

pub struct CertificateLogin<'p> {
    pub candidate: SandboxCandidate<'p>,
    pub certificate: Arc<VerifiedCertificate>,
}

/// `None` if the certificate is valid, but has no name that a role accepts.
pub fn verify<'p>(
    policy: &'p Policy,
    chain: &[CertificateDer<'_>],
) -> Result<Option<CertificateLogin<'p>>, Refusal> {
    let index = policy.role_index();
    let certificate = VerifiedCertificate::new(chain, index.client_cas(), SystemTime::now());
    let certificate = certificate.map_err(unauthenticated)?;
    let named = (index.certificate_rules())
        .filter_map(|(role, rule)| Some((role, rule.matching_name(&certificate)?.to_owned())));
    // A team's role cannot shut out one of the policy's own.
    let (own, of_teams): (Vec<_>, Vec<_>) = named.partition(|(role, _)| role.team.is_none());
    let mut matching = if own.is_empty() { of_teams } else { own }.into_iter();
    let Some((role, name)) = matching.next() else {
        return Ok(None);
    };
    if matching.any(|(other, _)| other.name != role.name) {
        return Err(unauthenticated(TWO_ROLES));
    }
    let candidate = SandboxCandidate {
        subject: Some(name.clone()),
        ..SandboxCandidate::plain(SandboxKind::Certificate, role, name)
    };
    Ok(Some(CertificateLogin {
        candidate,
        certificate: certificate.into(),
    }))
}
