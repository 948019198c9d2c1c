//! AWS keys, static or from STS, and values in Secrets Manager.

mod client;
mod secrets_manager;
mod sts;
#[cfg(test)]
mod tests;

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::BoxFuture;

use super::{Answer, Issuer, Kind, Needs, trimmed};
use crate::common::sandbox::Params;
use crate::net::upstream::Dialer;
use crate::secrets::lease::{Grant, Term};
use crate::secrets::sigv4::Keys;
use crate::secrets::template::Place;
use crate::secrets::{Aws, AwsKeys, AwsRole, SecretsManager, Template};
use client::AwsClient;

/// How often static keys are read again from the secrets that hold them.
const POLL: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_secs(5);
/// Each read is billed.
const DEFAULT_TTL: Duration = Duration::from_secs(600);

pub struct Signer {
    pub spec: Aws,
    pub needs: Needs,
    pub dialer: Arc<Dialer>,
}

pub struct Stored {
    pub spec: SecretsManager,
    pub ttl: Option<Duration>,
    pub needs: Needs,
    pub dialer: Arc<Dialer>,
}

impl Issuer for Signer {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        let is_given = self.spec.web_identity.is_none() && self.spec.assume_role.is_none();
        Box::pin(ready(if is_given { Kind::Local } else { Kind::Minted }))
    }

    fn fetch<'a>(&'a self, params: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async {
            let spec = &self.spec;
            let sts = || AwsClient::new(&spec.sts, &spec.region, &self.dialer);
            let (mut keys, mut term) = match &spec.web_identity {
                Some((token, wanted)) => {
                    let (token, wanted) = (self.needs.token(token).await?, role(wanted, params)?);
                    let (keys, ends) = sts::web_identity(&sts()?, &token, &wanted).await?;
                    (keys, Term::ending(ends))
                }
                None => {
                    self.given(spec.keys.as_ref().context("it has no keys")?)
                        .await?
                }
            };
            if let Some(wanted) = &spec.assume_role {
                let assumed = sts::assume_role(&sts()?, &keys, &role(wanted, params)?).await?;
                (keys, term) = (assumed.0, Term::ending(assumed.1));
            }
            Ok(Grant::new(keys, term))
        })
    }
}

impl Signer {
    #[expect(clippy::disallowed_methods, reason = "a key's id is a name")]
    async fn given(&self, names: &AwsKeys) -> anyhow::Result<(Keys, Term)> {
        let id = self.needs.lease(&names.access_key_id).await?;
        let key = self.needs.lease(&names.secret_access_key).await?;
        let mut term = (Term::polled(POLL, GRACE).at_most(id.usable)).at_most(key.usable);
        let mut session_token = None;
        if let Some(name) = &names.session_token {
            let token = self.needs.lease(name).await?;
            (session_token, term) = (Some(token.value().clone()), term.at_most(token.usable));
        }
        let keys = Keys {
            access_key_id: id.value().expose().into(),
            secret_access_key: key.value().clone(),
            session_token,
        };
        Ok((keys, term))
    }
}

fn role(spec: &AwsRole, params: &Params) -> anyhow::Result<sts::Role> {
    let fill = |text: &Template| text.fill(params, Place::AwsPolicy);
    let session_name = spec.session_name.as_ref().map(fill).transpose()?;
    Ok(sts::Role {
        arn: spec.arn.clone(),
        session_name: session_name.unwrap_or("keystile".into()),
        duration: spec.duration,
        external_id: spec.external_id.clone(),
        policy: spec.policy.as_ref().map(fill).transpose()?,
        policy_arns: (spec.policy_arns.iter().map(fill)).collect::<Result<_, _>>()?,
    })
}

impl Issuer for Stored {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(ready(Kind::Stored))
    }

    #[expect(clippy::disallowed_methods, reason = "trimmed")]
    fn fetch<'a>(&'a self, params: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async {
            let spec = &self.spec;
            let id = spec.secret_id.fill(params, Place::Segment)?;
            let credentials = self.needs.lease(&spec.credentials).await?;
            let keys = Keys::from_fields(&credentials.fields).context("it needs AWS keys")?;
            let client = AwsClient::new(&spec.endpoint, &spec.region, &self.dialer)?;
            let value = secrets_manager::get(&client, &keys, &id, spec.field.as_deref()).await?;
            let term = Term::assumed(self.ttl.unwrap_or(DEFAULT_TTL));
            Ok(Grant::new(trimmed(value.expose())?, term))
        })
    }
}
