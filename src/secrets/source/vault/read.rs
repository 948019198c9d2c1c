//! A secret at a Vault path: a stored value, or a dynamic one with a lease.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::VaultSession;
use super::client::VaultEffect::{Idempotent, MayIssue};
use super::client::success;
use super::login::is_full_lifetime;
use crate::common::{Params, Secret};
use crate::secrets::lease::{FetchedSecret, Lease, LeaseFields, RenewalParams, Validity};
use crate::secrets::source::http_client::{SourceResponse, seconds_at};
use crate::secrets::source::{FetchContext, SecretSource, SourceFuture, SourceKind, json_fields};
use crate::secrets::template::ParamSyntax;
use crate::secrets::{VaultDataValue, VaultPath};

const DEFAULT_TTL: Duration = Duration::from_secs(120);

pub struct VaultSource {
    pub spec: VaultPath,
    pub fields: Vec<String>,
    pub ttl: Option<Duration>,
    pub vault: Arc<VaultSession>,
}

impl SecretSource for VaultSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(async {
            let (None, Ok(path)) = (&self.spec.data, self.path(&Params::new())) else {
                return SourceKind::Minted;
            };
            let mount = self.mount(&path).await.unwrap_or_default();
            match mount.pointer("/data/type").and_then(Value::as_str) {
                Some(engine) if !is_storage_engine(engine) => SourceKind::Minted,
                _ => SourceKind::Stored,
            }
        })
    }

    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let params = context.params();
            let path = self.path(params)?;
            let fetched = self.fetch_path(&path, params).await;
            fetched.with_context(|| format!("Vault path {path}"))
        })
    }

    fn renew<'a>(&'a self, fetched: &'a FetchedSecret) -> SourceFuture<'a, Option<Validity>> {
        Box::pin(async {
            let (Some(id), Some(renewal)) = (&fetched.lease_id, &fetched.renewal) else {
                return Ok(None);
            };
            // A lease expires with the token that created it, even if a later token renews it.
            if self.vault.token().await?.value() != &renewal.token {
                return Ok(None);
            }
            let body = json!({ "lease_id": id, "increment": renewal.lifetime.as_secs() });
            let requested_at = SystemTime::now();
            let (response, token) = self
                .vault
                .call(Idempotent, "sys/leases/renew", Some(&body))
                .await?;
            let granted = seconds_at(&success(response)?, "/lease_duration").unwrap_or_default();
            let renewed =
                is_full_lifetime(granted, renewal.lifetime) && token.value() == &renewal.token;
            Ok(renewed.then(|| {
                Validity::from_lifetime(requested_at, granted).capped_at(token.usable_until)
            }))
        })
    }

    #[expect(clippy::disallowed_methods, reason = "the handle is a lease's id")]
    fn revoke<'a>(&'a self, id: &'a Secret) -> SourceFuture<'a, ()> {
        Box::pin(async {
            let body = json!({ "lease_id": id.expose(), "sync": true });
            let (response, _) = self
                .vault
                .call(Idempotent, "sys/leases/revoke", Some(&body))
                .await?;
            success(response).map(drop).context("sys/leases/revoke")
        })
    }

    fn address(&self) -> String {
        self.vault.client.address()
    }
}

impl VaultSource {
    fn path(&self, params: &Params) -> anyhow::Result<String> {
        let path = self.spec.path.fill(params, ParamSyntax::Segment)?;
        Ok(path.trim_matches('/').into())
    }

    async fn fetch_path(&self, path: &str, params: &Params) -> anyhow::Result<FetchedSecret> {
        let requested_at = SystemTime::now();
        let (response, token) = match &self.spec.data {
            Some(data) => {
                self.vault
                    .call(MayIssue, path, Some(&object(data, params)?))
                    .await?
            }
            None => self.read(path).await?,
        };
        let response = success(response)?;
        let id = response.get("lease_id").and_then(Value::as_str);
        let Some(id) = id.filter(|id| !id.is_empty()) else {
            let validity = Validity::from_ttl(self.ttl.unwrap_or(DEFAULT_TTL));
            return Ok(FetchedSecret::new(self.fields(&response)?, validity));
        };
        let handle = Secret::new(id);
        let fields = match self.fields(&response) {
            Ok(fields) => fields,
            Err(error) => {
                // Each retry would otherwise leave a live credential behind.
                let _ = self.revoke(&handle).await;
                return Err(error);
            }
        };
        let life = seconds_at(&response, "/lease_duration").unwrap_or_default();
        let renewable = response.get("renewable") == Some(&true.into());
        Ok(FetchedSecret {
            fields,
            validity: Validity::from_lifetime(requested_at, life).capped_at(token.usable_until),
            revocation_handle: Some(handle),
            lease_id: Some(id.into()),
            gate: None,
            renewal: renewable.then(|| RenewalParams {
                lifetime: life,
                token: token.value().clone(),
            }),
        })
    }

    /// Accepts a path as either `vault kv get` or `vault read` would.
    async fn read(&self, path: &str) -> anyhow::Result<(SourceResponse, Arc<Lease>)> {
        let mount = self.mount(path).await?;
        let text = |pointer| mount.pointer(pointer).and_then(Value::as_str);
        let (Some(mount), Some("2")) = (text("/data/path"), text("/data/options/version")) else {
            let is_stored = text("/data/type").is_some_and(is_storage_engine);
            let effect = if is_stored { Idempotent } else { MayIssue };
            return self.vault.call(effect, path, None).await;
        };
        let (mount, key) =
            split_at_mount(path, mount).context("it names no secret in its mount")?;
        // `secret/data/x` is nearly always the API's path for `x`, but may name `data/x`.
        if key.starts_with("data/") {
            let as_given = self.vault.call(Idempotent, path, None).await?;
            if as_given.0.status() != 404 {
                return Ok(as_given);
            }
        }
        self.vault
            .call(Idempotent, &format!("{mount}data/{key}"), None)
            .await
    }

    /// The mount that holds `path`, or null. Any token with some right under it may ask.
    async fn mount(&self, path: &str) -> anyhow::Result<Value> {
        let path = format!("sys/internal/ui/mounts/{path}");
        match self.vault.call(Idempotent, &path, None).await? {
            (response, _) if matches!(response.status(), 400 | 403 | 404) => Ok(Value::Null),
            (response, _) => success(response),
        }
    }

    fn fields(&self, response: &Value) -> anyhow::Result<LeaseFields> {
        let is_kv2 = response.pointer("/data/metadata/version").is_some();
        let data = response.pointer(if is_kv2 { "/data/data" } else { "/data" });
        let data = data.context("the reply is not a secret in JSON")?;
        match &self.spec.field {
            Some(name) => json_fields::one(data, name).map(Into::into),
            None => json_fields::several(data, &self.fields),
        }
    }
}

fn is_storage_engine(engine: &str) -> bool {
    matches!(engine, "kv" | "generic" | "cubbyhole")
}

/// Splits `path` into its mount and the key. Vault names a mount in a child namespace by its path
/// from the root, while `path` starts below the gateway's own namespace.
fn split_at_mount<'a>(path: &'a str, mount: &str) -> Option<(&'a str, &'a str)> {
    let tails = std::iter::successors(Some(mount), |mount| Some(mount.split_once('/')?.1));
    let mut tails = tails.filter(|tail| !tail.is_empty());
    path.split_at_checked(tails.find(|tail| path.starts_with(tail))?.len())
}

fn object(fields: &[(String, VaultDataValue)], params: &Params) -> anyhow::Result<Value> {
    let field = |(name, data): &(String, _)| Ok((name.clone(), value(data, params)?));
    fields.iter().map(field).collect()
}

fn value(data: &VaultDataValue, params: &Params) -> anyhow::Result<Value> {
    match data {
        VaultDataValue::Text(text) => Ok(text.fill(params, ParamSyntax::VaultData)?.into()),
        VaultDataValue::List(items) => items.iter().map(|item| value(item, params)).collect(),
        VaultDataValue::Map(fields) => object(fields, params),
        VaultDataValue::Plain(plain) => Ok(plain.clone()),
    }
}
