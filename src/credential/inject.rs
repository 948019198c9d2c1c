//! Sets the secret in the one place that the policy names. Placeholders are never searched for.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Keyring;
use super::lease::{Lease, sensitive};
use crate::policy::{Auth, Inject, Permit};
use crate::refusal::Refusal;
use crate::upstream::Spelling;

/// All but the unreserved characters of RFC 3986 §2.3.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The last change to a request. It uses up the permit, so that one verdict sends one secret.
pub async fn inject(permit: Permit, keyring: &Keyring, head: &mut Parts) -> Result<(), Refusal> {
    let credential = permit
        .service()
        .and_then(|service| service.credential.as_ref());
    let Some(credential) = credential.filter(|_| permit.auth() == Auth::Inject) else {
        return Ok(());
    };
    let slot = keyring.slot(&credential.secret);
    let slot = slot.ok_or_else(|| Refusal::SecretUnavailable(credential.secret.clone()))?;
    let lease = slot.lease().await?;
    let style = &credential.inject;
    if !matches!(
        style,
        Inject::Bearer | Inject::Header { .. } | Inject::Basic { .. } | Inject::Query { .. }
    ) {
        return Err(Refusal::SecretUnavailable(credential.secret.clone()));
    }
    place(&lease, style, head)
        .map_err(|_| Refusal::BadRequest("its URL is too long to carry the key".into()))
}

#[expect(clippy::disallowed_methods, reason = "to be injected")]
fn place(lease: &Lease, style: &Inject, head: &mut Parts) -> Result<(), http::Error> {
    match style {
        Inject::Bearer => {
            head.headers.insert(AUTHORIZATION, lease.bearer.clone());
        }
        Inject::Header { name, spelling } => {
            head.headers.insert(name, lease.plain.clone());
            head.extensions.insert(Spelling(spelling.clone()));
        }
        Inject::Basic { user } => {
            let pair = STANDARD.encode(format!("{user}:{}", lease.value.expose()));
            head.headers
                .insert(AUTHORIZATION, sensitive(format!("Basic {pair}"))?);
        }
        Inject::Query { name } => {
            let name = utf8_percent_encode(name, RESERVED);
            let value = utf8_percent_encode(lease.value.expose(), RESERVED);
            let mark = if head.uri.query().is_some() { '&' } else { '?' };
            head.uri = format!("{}{mark}{name}={value}", head.uri).try_into()?;
        }
        _ => {}
    }
    Ok(())
}
