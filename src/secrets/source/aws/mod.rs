//! AWS keys, whether static, from the SDKs' chain or from STS, and values in Secrets Manager.

mod chain;
mod client;
mod connector;
mod process;
mod secrets_manager;
mod sts;
#[cfg(test)]
mod tests;

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;

use super::{
    FetchContext, LocalSources, SecretSource, SourceFuture, SourceKind, identity_token,
    json_fields, trimmed,
};
use crate::common::Params;
use crate::net::upstream::Dialer;
use crate::secrets::lease::{FOREVER, FetchedSecret, Validity};
use crate::secrets::sigv4::AwsKeys;
use crate::secrets::template::ParamSyntax;
use crate::secrets::{AwsRole, AwsSpec, LeaseManager, SecretsManagerSpec, Template};
use chain::CredentialChain;
use client::AwsClient;

/// Each read is billed.
const DEFAULT_TTL: Duration = Duration::from_secs(600);

pub struct AwsKeysSource {
    spec: AwsSpec,
    chain: Option<CredentialChain>,
    dialer: Arc<Dialer>,
}

pub struct SecretsManagerSource {
    pub spec: SecretsManagerSpec,
    pub fields: Vec<String>,
    pub ttl: Option<Duration>,
    pub dialer: Arc<Dialer>,
}

impl SecretSource for AwsKeysSource {
    fn invalidate(&self) {
        self.chain
            .iter()
            .for_each(CredentialChain::forget_shared_keys);
    }
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        let has_role = self.spec.web_identity.is_some() || self.spec.assume_role.is_some();
        Box::pin(ready(match (has_role, &self.chain) {
            (true, _) => SourceKind::Minted,
            (false, Some(_)) => SourceKind::Stored,
            (false, None) => SourceKind::Local,
        }))
    }

    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let (spec, params) = (&self.spec, context.params());
            let sts = || AwsClient::new(&spec.sts, &spec.region, &self.dialer);
            let (mut keys, mut validity) = match (&spec.web_identity, &self.chain) {
                (Some((token, wanted)), _) => {
                    let (token, wanted) =
                        (identity_token(context, token).await?, role(wanted, params)?);
                    let (keys, ends) = sts::web_identity(&sts()?, &token, &wanted).await?;
                    (keys, Validity::until(ends))
                }
                (None, Some(chain)) if spec.assume_role.is_some() => chain.shared_keys().await?,
                (None, Some(chain)) => chain.fetch().await?,
                (None, None) => self.static_keys(context).await?,
            };
            if let Some(wanted) = &spec.assume_role {
                let assumed = sts::assume_role(&sts()?, &keys, &role(wanted, params)?).await;
                if let (Err(_), Some(chain)) = (&assumed, &self.chain) {
                    chain.forget_shared_keys();
                }
                (keys, validity) = assumed.map(|(keys, ends)| (keys, Validity::until(ends)))?;
            }
            Ok(FetchedSecret::new(keys, validity))
        })
    }
}

impl AwsKeysSource {
    pub fn new(
        spec: AwsSpec,
        ttl: Option<Duration>,
        local: &LocalSources,
        leases: &Arc<LeaseManager>,
    ) -> Self {
        let placeholders = local.aws_placeholders.clone();
        let chain = || CredentialChain::new(spec.clone(), ttl, placeholders, leases.clone());
        Self {
            chain: spec.uses_chain().then(chain),
            dialer: leases.dialer.clone(),
            spec,
        }
    }

    #[expect(clippy::disallowed_methods, reason = "a key's id is a name")]
    async fn static_keys(&self, context: &FetchContext<'_>) -> anyhow::Result<(AwsKeys, Validity)> {
        let names = self.spec.keys.as_ref().context("it has no keys")?;
        let (mut validity, mut leased) = (Validity::from_ttl(FOREVER), None);
        for name in names.all() {
            let lease = context.lease(name).await?;
            validity = validity.capped_at(lease.usable_until);
            validity.expires_at = validity
                .expires_at
                .into_iter()
                .chain(lease.expires_at)
                .min();
            if lease.lineage.is_revocable() {
                let (first, other) = leased.get_or_insert_with(|| (name, lease.clone()));
                ensure!(
                    Arc::ptr_eq(other, &lease),
                    "`{first}` and `{name}` come from different leases, so AWS would reject them; \
                     list the parts in the `fields` of one secret"
                );
            }
        }
        let keys = AwsKeys {
            access_key_id: context.value(&names.access_key_id).await?.expose().into(),
            secret_access_key: context.value(&names.secret_access_key).await?,
            session_token: match &names.session_token {
                Some(name) => Some(context.value(name).await?),
                None => None,
            },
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
    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let (spec, params) = (&self.spec, context.params());
            let id = spec.secret_id.fill(params, ParamSyntax::Segment)?;
            let credentials = context.lease(&spec.credentials).await?;
            let keys = AwsKeys::from_fields(&credentials.fields).context("it needs AWS keys")?;
            let client = AwsClient::new(&spec.endpoint, &spec.region, &self.dialer)?;
            let value = secrets_manager::get(&client, &keys, &id, spec.field.as_deref()).await?;
            let validity = Validity::from_ttl(self.ttl.unwrap_or(DEFAULT_TTL));
            let fields = match &self.fields[..] {
                [] => trimmed(value.expose())?.into(),
                names => json_fields::several(&json_fields::parse(value.expose())?, names)?,
            };
            Ok(FetchedSecret::new(fields, validity))
        })
    }
}
