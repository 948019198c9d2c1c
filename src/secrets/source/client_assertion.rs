//! The JWT with which an OAuth2 client authenticates in place of a secret: RFC 7523 §2.2.

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, Header};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Map, Value};

use super::jwt::{self, JwtKey};
use super::{FetchContext, identity_token};
use crate::common::Secret;
use crate::secrets::{ClientAssertion, OAuth2Spec, SignedAssertion};

/// Call it for each request: a server accepts a `jti` once, and a token's file is replaced.
pub async fn build(
    context: &FetchContext<'_>,
    client: &OAuth2Spec,
    assertion: &ClientAssertion,
) -> anyhow::Result<Secret> {
    match assertion {
        ClientAssertion::Token(token) => identity_token(context, token).await,
        ClientAssertion::Signed(signed) => sign(context, client, signed).await,
    }
}

/// OpenID Connect's `private_key_jwt`. With a certificate, the header is as Microsoft Entra asks.
#[expect(clippy::disallowed_methods, reason = "signs with the key")]
async fn sign(
    context: &FetchContext<'_>,
    client: &OAuth2Spec,
    spec: &SignedAssertion,
) -> anyhow::Result<Secret> {
    let pem = context.value(&spec.private_key).await?;
    let key = JwtKey::from_pem(pem.expose())?;
    let certificates = match &spec.certificate {
        Some(name) => Some(context.value(name).await?),
        None => Some(pem.clone()).filter(|pem| pem.expose().contains("BEGIN CERTIFICATE")),
    };
    let thumbprint = certificates.map(|it| thumbprint(it.expose(), pem.expose()));
    let is_rsa = key.algorithm == Algorithm::RS256;
    let algorithm = spec.algorithm.unwrap_or(match thumbprint {
        Some(_) if is_rsa => Algorithm::PS256,
        _ => key.algorithm,
    });
    ensure!(
        is_rsa != (algorithm == Algorithm::ES256),
        "the private key is not of the kind that {algorithm:?} needs"
    );
    let mut header = Header::new(algorithm);
    (header.kid, header.x5t_s256) = (spec.key_id.clone(), thumbprint.transpose()?);
    let audience = spec.audience.as_ref().or(client.token_url.as_ref());
    let claims: [(&str, Value); 5] = [
        ("iss", client.client_id.clone().into()),
        ("sub", client.client_id.clone().into()),
        ("aud", audience.cloned().into()),
        ("jti", uuid::Uuid::new_v4().to_string().into()),
        ("nbf", jwt::backdated_now()?.into()),
    ];
    key.sign(&header, Map::from_iter(claims.map(|(k, v)| (k.into(), v))))
}

/// The `x5t#S256` of the key's own certificate, wherever in a chain that is.
fn thumbprint(certificates: &str, key: &str) -> anyhow::Result<String> {
    let key = PrivateKeyDer::from_pem_slice(jwt::with_line_breaks(key).as_bytes()).ok();
    let key = key.and_then(|key| any_supported_type(&key).ok());
    let key = key.context("the private key is too short, or of an unknown kind")?;
    let certificates = jwt::with_line_breaks(certificates);
    let all = Vec::from_iter(CertificateDer::pem_slice_iter(certificates.as_bytes()).flatten());
    ensure!(!all.is_empty(), "the certificate is not in PEM");
    let is_own = |certificate: &CertificateDer<'static>| {
        let info = x509_parser::parse_x509_certificate(certificate).ok();
        let own = key.public_key();
        (info.zip(own)).is_some_and(|((_, parsed), own)| parsed.public_key().raw == own.as_ref())
    };
    let own = all.into_iter().find(is_own);
    let own = own.ok_or_else(|| anyhow!("the certificate is not that of the private key"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, &own)))
}
