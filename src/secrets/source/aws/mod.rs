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

use super::{SecretSource, SourceDependencies, SourceFuture, SourceKind, trimmed};
use crate::common::Params;
use crate::net::upstream::Dialer;
use crate::secrets::lease::{FetchedSecret, Validity};
use crate::secrets::sigv4::AwsKeys;
use crate::secrets::template::ParamSyntax;
use crate::secrets::{AwsRole, AwsSpec, SecretsManagerSpec, Template};
use client::AwsClient;

/// How often static keys are read again from the secrets that hold them.
const POLL: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_secs(5);
/// Each read is billed.
const DEFAULT_TTL: Duration = Duration::from_secs(600);

pub struct AwsKeysSource {
    pub spec: AwsSpec,
    pub needs: SourceDependencies,
    pub dialer: Arc<Dialer>,
}

pub struct SecretsManagerSource {
    pub spec: SecretsManagerSpec,
    pub ttl: Option<Duration>,
    pub needs: SourceDependencies,
    pub dialer: Arc<Dialer>,
}

impl SecretSource for AwsKeysSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        let is_static = self.spec.web_identity.is_none() && self.spec.assume_role.is_none();
        Box::pin(ready(match is_static {
            true => SourceKind::Local,
            false => SourceKind::Minted,
        }))
    }

    fn fetch<'a>(&'a self, params: &'a Params) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let spec = &self.spec;
            let sts = || AwsClient::new(&spec.sts, &spec.region, &self.dialer);
            let (mut keys, mut validity) = match &spec.web_identity {
                Some((token, wanted)) => {
                    let (token, wanted) = (self.needs.token(token).await?, role(wanted, params)?);
                    let (keys, ends) = sts::web_identity(&sts()?, &token, &wanted).await?;
                    (keys, Validity::until(ends))
                }
                None => self.static_keys().await?,
            };
            if let Some(wanted) = &spec.assume_role {
                let assumed = sts::assume_role(&sts()?, &keys, &role(wanted, params)?).await?;
                (keys, validity) = (assumed.0, Validity::until(assumed.1));
            }
            Ok(FetchedSecret::new(keys, validity))
        })
    }
}

impl AwsKeysSource {
    #[expect(clippy::disallowed_methods, reason = "a key's id is a name")]
    async fn static_keys(&self) -> anyhow::Result<(AwsKeys, Validity)> {
        let names = self.spec.keys.as_ref().context("it has no keys")?;
        let id = self.needs.lease(&names.access_key_id).await?;
        let key = self.needs.lease(&names.secret_access_key).await?;
        let mut validity =
            (Validity::polled(POLL, GRACE).capped_at(id.usable_until)).capped_at(key.usable_until);
        let mut session_token = None;
        if let Some(name) = &names.session_token {
            let token = self.needs.lease(name).await?;
            session_token = Some(token.value().clone());
            validity = validity.capped_at(token.usable_until);
        }
        let keys = AwsKeys {
            access_key_id: id.value().expose().into(),
            secret_access_key: key.value().clone(),
            session_token,
        };
        Ok((keys, validity))
    }
}

fn role(spec: &AwsRole, params: &Params) -> anyhow::Result<sts::RoleRequest> {
    let fill = |text: &Template| text.fill(params, ParamSyntax::AwsPolicy);
    let session_name = spec.session_name.as_ref().map(fill).transpose()?;
    Ok(sts::RoleRequest {
        arn: spec.arn.clone(),
        session_name: session_name.unwrap_or("keystile".into()),
        duration: spec.duration,
        external_id: spec.external_id.clone(),
        policy: spec.policy.as_ref().map(fill).transpose()?,
        policy_arns: (spec.policy_arns.iter().map(fill)).collect::<Result<_, _>>()?,
    })
}

impl SecretSource for SecretsManagerSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Stored))
    }

    #[expect(clippy::disallowed_methods, reason = "trimmed")]
    fn fetch<'a>(&'a self, params: &'a Params) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let spec = &self.spec;
            let id = spec.secret_id.fill(params, ParamSyntax::Segment)?;
            let credentials = self.needs.lease(&spec.credentials).await?;
            let keys = AwsKeys::from_fields(&credentials.fields).context("it needs AWS keys")?;
            let client = AwsClient::new(&spec.endpoint, &spec.region, &self.dialer)?;
            let value = secrets_manager::get(&client, &keys, &id, spec.field.as_deref()).await?;
            let validity = Validity::from_ttl(self.ttl.unwrap_or(DEFAULT_TTL));
            Ok(FetchedSecret::new(trimmed(value.expose())?, validity))
        })
    }
}
