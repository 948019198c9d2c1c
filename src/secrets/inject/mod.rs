//! Injects a secret at the one location that the policy names. It never searches for placeholders.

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
use crate::common::{BODY_LIMIT, Body, Refusal, Sandbox, Secret, Target, boxed_cold};
use crate::net::http1::HeaderCase;
use crate::policy::{Credential, Inject, Permit};
use crate::protocols;

/// The lease that a request carried, if any.
pub struct InjectedLease(Option<Arc<Lease>>);

impl InjectedLease {
    /// Reports an origin's 401. This triggers an early fetch, unless the lease has been replaced.
    pub fn report_rejected(&self) {
        if let Some(lease) = &self.0 {
            lease.rejected.notify_one();
        }
    }
}

/// The last change to a request: adds the credential that its permit names, if any.
pub async fn inject(
    permit: &Permit,
    keyring: &SecretKeyring,
    sandbox: &Arc<Sandbox>,
    target: &Target,
    head: &mut Parts,
    mut body: Body,
) -> Result<(Body, InjectedLease), Refusal> {
    let Some(credential) = permit.credential() else {
        return Ok((body, InjectedLease(None)));
    };
    let mut secret = keyring.lease_for(&credential.secret, sandbox).await?;
    if !inject_in_head(&secret, credential, head)? {
        let request = Request::from_parts(head.clone(), body);
        let placed = inject_with_body(keyring, &mut secret, credential, sandbox, target, request);
        (*head, body) = boxed_cold(placed).await?.into_parts();
    }
    secret.count_use();
    Ok((body, InjectedLease(Some(secret.lease))))
}

/// Returns false for the injection styles that may have to read the body.
#[expect(clippy::disallowed_methods, reason = "to be injected")]
fn inject_in_head(
    secret: &LeasedSecret,
    credential: &Credential,
    head: &mut Parts,
) -> Result<bool, Refusal> {
    // A lease with several fields, such as AWS keys, is never sent as one value.
    let Some(value) = secret.value() else {
        return Ok(false);
    };
    let too_long = |_| Refusal::BadRequest("its URL is too long to carry the key".into());
    let prebuilt = secret.lease.headers.as_ref();
    let build = |prefix: &str| {
        sensitive_header([prefix, value.expose()].concat()).map_err(|_| unavailable(credential))
    };
    match &credential.inject {
        Inject::Bearer => {
            let header = prebuilt.map_or_else(|| build("Bearer "), |it| Ok(it.bearer.clone()))?;
            head.headers.insert(AUTHORIZATION, header);
        }
        Inject::Header { name, spelling } => {
            let header = prebuilt.map_or_else(|| build(""), |it| Ok(it.plain.clone()))?;
            head.headers.insert(name, header);
            HeaderCase::force(&mut head.extensions, spelling);
        }
        Inject::Basic { user } => {
            let header = basic_auth(user, value.expose()).map_err(|_| unavailable(credential))?;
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
        Inject::Postgres { .. } => return Err(unavailable(credential)),
        Inject::Sigv4 { .. } | Inject::Form { .. } | Inject::Json { .. } => return Ok(false),
    }
    Ok(true)
}

/// The sandbox controls how long its body takes, so `secret` may expire while the body is read.
async fn inject_with_body<'a>(
    keyring: &'a SecretKeyring,
    secret: &mut LeasedSecret<'a>,
    credential: &'a Credential,
    sandbox: &Arc<Sandbox>,
    target: &Target,
    request: Request<Body>,
) -> Result<Request<Body>, Refusal> {
    type Splice =
        fn(&protocols::BufferedBody, Option<&str>, &str, &Secret) -> Result<Vec<u8>, Refusal>;
    let (splice, field): (Splice, _) = match &credential.inject {
        Inject::Sigv4 { service, region } => {
            let keys = AwsKeys::from_fields(&secret.lease.fields)
                .ok_or_else(|| unavailable(credential))?;
            let signed =
                sigv4::resign(request, target, &keys, service, region, &sandbox.id).await?;
            return (secret.lease.is_live().then_some(signed))
                .ok_or_else(|| unavailable(credential));
        }
        Inject::Form { name } => (splice::form_field, name),
        Inject::Json { pointer } => (splice::json_field, pointer),
        _ => return Err(unavailable(credential)),
    };
    let (mut head, body) = request.into_parts();
    let mut buffered = buffer::read(body, BODY_LIMIT, &sandbox.id).await?;
    *secret = keyring.lease_for(&credential.secret, sandbox).await?;
    let value = secret.value().ok_or_else(|| unavailable(credential))?;
    let placed = {
        let body = protocols::BufferedBody::new(&head.headers, buffered.bytes(), BODY_LIMIT);
        splice(&body, head.uri.query(), field, value)?
    };
    buffered.replace(placed, &mut head.headers)?;
    Ok(Request::from_parts(head, buffered.into_body()))
}

fn unavailable(credential: &Credential) -> Refusal {
    Refusal::SecretUnavailable(credential.secret.clone())
}
