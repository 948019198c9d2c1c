//! Injects secrets at the locations that the policy names. It never searches for placeholders.

pub mod postgres;
pub mod remove;
mod splice;
pub mod strip;

use std::sync::Arc;

use http::Request;
use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::utf8_percent_encode;

use super::RESERVED;
use super::keyring::{LeasedSecret, SecretKeyring};
use super::lease::{Lease, basic_auth, sensitive_header};
use super::sigv4::{self, AwsKeys};
use crate::common::body::buffer;
use crate::common::{BODY_LIMIT, Body, Refusal, Sandbox, Target, boxed_cold};
use crate::net::http1::HeaderCase;
use crate::policy::{BasicAuth, Credential, Inject, Injection, Permit};
use crate::protocols;

/// The leases that a request carried.
pub enum InjectedLease {
    None,
    One(Arc<Lease>),
    Several(Box<[Arc<Lease>]>),
}

impl InjectedLease {
    /// Reports an origin's 401. This triggers an early fetch, unless the lease has been replaced.
    /// The origin does not say which secret was at fault, so all are fetched.
    pub fn report_rejected(&self) {
        let leases: &[Arc<Lease>] = match self {
            Self::None => &[],
            Self::One(lease) => std::slice::from_ref(lease),
            Self::Several(leases) => leases,
        };
        leases.iter().for_each(|lease| lease.rejected.notify_one());
    }
}

/// The last change to a request: adds the credential that its permit names, if any.
pub async fn inject(
    permit: &Permit,
    keyring: &SecretKeyring,
    sandbox: &Arc<Sandbox>,
    target: &Target,
    head: &mut Parts,
    body: Body,
) -> Result<(Body, InjectedLease), Refusal> {
    let Some(credential) = permit.credential() else {
        return Ok((body, InjectedLease::None));
    };
    if let [injection] = &credential.injections[..]
        && !may_read_body(&injection.inject)
    {
        let secret = keyring.lease_for(&injection.secret, sandbox).await?;
        inject_in_head(&secret, injection, head)?;
        secret.count_use();
        return Ok((body, InjectedLease::One(secret.lease)));
    }
    boxed_cold(inject_all(credential, keyring, sandbox, target, head, body)).await
}

async fn inject_all(
    credential: &Credential,
    keyring: &SecretKeyring,
    sandbox: &Arc<Sandbox>,
    target: &Target,
    head: &mut Parts,
    mut body: Body,
) -> Result<(Body, InjectedLease), Refusal> {
    let (injections, names) = (&credential.injections, Vec::from_iter(credential.secrets()));
    let mut secrets = keyring.lease_all(&names, sandbox).await?;
    let is_in_body =
        |it: &Injection| matches!(it.inject, Inject::Form { .. } | Inject::Json { .. });
    if injections.iter().any(is_in_body) {
        let mut buffered = buffer::read(body, BODY_LIMIT, sandbox.family_id()).await?;
        // The sandbox controls how long its body takes, so a lease may have expired meanwhile.
        secrets = keyring.lease_all(&names, sandbox).await?;
        for (injection, secret) in injections.iter().zip(&secrets) {
            if let Some(placed) = inject_in_body(secret, injection, head, buffered.bytes())? {
                buffered.replace(placed, &mut head.headers)?;
            }
        }
        body = buffered.into_body();
    }
    for (injection, secret) in injections.iter().zip(&secrets) {
        if !may_read_body(&injection.inject) {
            inject_in_head(secret, injection, head)?;
        }
    }
    // Last, since the signature covers the rest.
    for (injection, secret) in injections.iter().zip(&secrets) {
        if let Inject::Sigv4 { service, region } = &injection.inject {
            let keys = AwsKeys::from_fields(&secret.lease.fields);
            let keys = keys.ok_or_else(|| unavailable(injection))?;
            let request = Request::from_parts(head.clone(), body);
            let signed =
                sigv4::resign(request, target, &keys, service, region, sandbox.family_id());
            (*head, body) = signed.await?.into_parts();
        }
    }
    let mut all = injections.iter().zip(&secrets);
    if let Some((expired, _)) = all.find(|(_, secret)| !secret.lease.is_live()) {
        return Err(unavailable(expired));
    }
    let mut leases = Vec::new();
    for secret in secrets {
        if !leases.iter().any(|it| Arc::ptr_eq(it, &secret.lease)) {
            secret.count_use();
            leases.push(secret.lease);
        }
    }
    Ok((body, InjectedLease::Several(leases.into())))
}

fn may_read_body(inject: &Inject) -> bool {
    matches!(
        inject,
        Inject::Sigv4 { .. } | Inject::Form { .. } | Inject::Json { .. }
    )
}

#[expect(clippy::disallowed_methods, reason = "to be injected")]
fn inject_in_head(
    secret: &LeasedSecret,
    injection: &Injection,
    head: &mut Parts,
) -> Result<(), Refusal> {
    // A lease with several fields, such as AWS keys, is never sent as one value.
    let value = secret.value().ok_or_else(|| unavailable(injection))?;
    let too_long = |_| Refusal::BadRequest("its URL is too long to carry the key".into());
    let prebuilt = secret.lease.headers.as_ref();
    let build = |prefix: &str| {
        sensitive_header([prefix, value.expose()].concat()).map_err(|_| unavailable(injection))
    };
    match &injection.inject {
        Inject::Bearer => {
            let header = prebuilt.map_or_else(|| build("Bearer "), |it| Ok(it.bearer.clone()))?;
            head.headers.insert(AUTHORIZATION, header);
        }
        Inject::Header {
            name,
            spelling,
            prefix,
        } => {
            let prebuilt = prebuilt.filter(|_| prefix.is_empty());
            let header = prebuilt.map_or_else(|| build(prefix), |it| Ok(it.plain.clone()))?;
            head.headers.insert(name, header);
            HeaderCase::force(&mut head.extensions, spelling);
        }
        Inject::Basic(login) => {
            let (user, password) = match login {
                BasicAuth::User(user) => (&**user, value.expose()),
                BasicAuth::Password(password) => (value.expose(), &**password),
                BasicAuth::UserField(field) => {
                    let user = secret.field(field).ok_or_else(|| unavailable(injection))?;
                    (user.expose(), value.expose())
                }
            };
            let header = basic_auth(user, password).map_err(|_| unavailable(injection))?;
            head.headers.insert(AUTHORIZATION, header);
        }
        Inject::Query { name } => {
            let name = utf8_percent_encode(name, RESERVED);
            let value = utf8_percent_encode(value.expose(), RESERVED);
            let uri = &mut head.uri;
            let mark = if uri.query().is_some() { '&' } else { '?' };
            *uri = (format!("{uri}{mark}{name}={value}").try_into()).map_err(too_long)?;
        }
        Inject::Path { segment, prefix } => {
            let uri = &mut head.uri;
            let placed = splice::path_segment(&uri.to_string(), *segment, prefix, value)?;
            *uri = placed.try_into().map_err(too_long)?;
        }
        Inject::Postgres { .. } => return Err(unavailable(injection)),
        _ => return Err(unavailable(injection)),
    }
    Ok(())
}

/// The new body, or `None` if this secret goes elsewhere.
fn inject_in_body(
    secret: &LeasedSecret,
    injection: &Injection,
    head: &Parts,
    bytes: &[u8],
) -> Result<Option<Vec<u8>>, Refusal> {
    let body = protocols::BufferedBody::new(&head.headers, bytes, BODY_LIMIT);
    let value = || secret.value().ok_or_else(|| unavailable(injection));
    let query = head.uri.query();
    match &injection.inject {
        Inject::Form { name } => splice::form_field(&body, query, name, value()?).map(Some),
        Inject::Json { pointer } => splice::json_field(&body, query, pointer, value()?).map(Some),
        _ => Ok(None),
    }
}

fn unavailable(injection: &Injection) -> Refusal {
    Refusal::SecretUnavailable(injection.secret.clone())
}
