//! A secret at a Vault path: a stored value, or a dynamic one with a lease.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::Vault;
use super::client::success;
use super::login::is_full;
use crate::common::sandbox::Params;
use crate::common::secret::Secret;
use crate::secrets::lease::{Grant, Lease, Renewal, Term};
use crate::secrets::source::http_client::{Reply, seconds_at};
use crate::secrets::source::{Answer, Issuer, Kind, trimmed};
use crate::secrets::template::Place;
use crate::secrets::{Datum, VaultPath};

const DEFAULT_TTL: Duration = Duration::from_secs(120);

pub struct Read {
    pub spec: VaultPath,
    pub ttl: Option<Duration>,
    pub vault: Arc<Vault>,
}

impl Issuer for Read {
    fn kind(&self) -> BoxFuture<'_, Kind> {
        Box::pin(async {
            let (None, Ok(path)) = (&self.spec.data, self.path(&Params::new())) else {
                return Kind::Minted;
            };
            let mount = self.mount(&path).await.unwrap_or_default();
            match mount.pointer("/data/type").and_then(Value::as_str) {
                None | Some("kv" | "generic" | "cubbyhole") => Kind::Stored,
                Some(_) => Kind::Minted,
            }
        })
    }

    fn fetch<'a>(&'a self, params: &'a Params) -> Answer<'a, Grant> {
        Box::pin(async {
            let path = self.path(params)?;
            let grant = self.fetch_path(&path, params).await;
            grant.with_context(|| format!("Vault path {path}"))
        })
    }

    fn renew<'a>(&'a self, grant: &'a Grant) -> Answer<'a, Option<Term>> {
        Box::pin(async {
            let (Some(id), Some(renewal)) = (&grant.id, &grant.renewal) else {
                return Ok(None);
            };
            // A lease expires with the token that created it, even if a later token renews it.
            if self.vault.token().await?.value() != &renewal.token {
                return Ok(None);
            }
            let body = json!({ "lease_id": id, "increment": renewal.life.as_secs() });
            let asked = SystemTime::now();
            let (reply, token) = self.vault.call("sys/leases/renew", Some(&body)).await?;
            let granted = seconds_at(&success(reply)?, "/lease_duration").unwrap_or_default();
            let renewed = is_full(granted, renewal.life) && token.value() == &renewal.token;
            Ok(renewed.then(|| Term::stated(asked, granted).at_most(token.usable)))
        })
    }

    #[expect(clippy::disallowed_methods, reason = "the handle is a lease's id")]
    fn revoke<'a>(&'a self, id: &'a Secret) -> Answer<'a, ()> {
        Box::pin(async {
            let body = json!({ "lease_id": id.expose(), "sync": true });
            let (reply, _) = self.vault.call("sys/leases/revoke", Some(&body)).await?;
            success(reply).map(drop).context("sys/leases/revoke")
        })
    }

    fn address(&self) -> String {
        self.vault.client.address()
    }
}

impl Read {
    fn path(&self, params: &Params) -> anyhow::Result<String> {
        let path = self.spec.path.fill(params, Place::Segment)?;
        Ok(path.trim_matches('/').into())
    }

    async fn fetch_path(&self, path: &str, params: &Params) -> anyhow::Result<Grant> {
        let asked = SystemTime::now();
        let (reply, token) = match &self.spec.data {
            Some(data) => self.vault.call(path, Some(&object(data, params)?)).await?,
            None => self.read(path).await?,
        };
        let reply = success(reply)?;
        let id = reply.get("lease_id").and_then(Value::as_str);
        let Some(id) = id.filter(|id| !id.is_empty()) else {
            let term = Term::assumed(self.ttl.unwrap_or(DEFAULT_TTL));
            return Ok(Grant::new(self.field(&reply)?, term));
        };
        let handle = Secret::new(id);
        let value = match self.field(&reply) {
            Ok(value) => value,
            Err(error) => {
                // Each retry would otherwise leave a live credential behind.
                let _ = self.revoke(&handle).await;
                return Err(error);
            }
        };
        let life = seconds_at(&reply, "/lease_duration").unwrap_or_default();
        let renewable = reply.get("renewable") == Some(&true.into());
        Ok(Grant {
            fields: value.into(),
            term: Term::stated(asked, life).at_most(token.usable),
            handle: Some(handle),
            id: Some(id.into()),
            renewal: renewable.then(|| Renewal {
                life,
                token: token.value().clone(),
            }),
        })
    }

    /// Accepts a path as either `vault kv get` or `vault read` would.
    async fn read(&self, path: &str) -> anyhow::Result<(Reply, Arc<Lease>)> {
        let mount = self.mount(path).await?;
        let text = |pointer| mount.pointer(pointer).and_then(Value::as_str);
        let (Some(mount), Some("2")) = (text("/data/path"), text("/data/options/version")) else {
            return self.vault.call(path, None).await;
        };
        let key = path.strip_prefix(mount).unwrap_or_default();
        // `secret/data/x` is nearly always the API's path for `x`, but may name `data/x`.
        if key.starts_with("data/") {
            let as_given = self.vault.call(path, None).await?;
            if as_given.0.status() != 404 {
                return Ok(as_given);
            }
        }
        self.vault.call(&format!("{mount}data/{key}"), None).await
    }

    /// The mount that holds `path`, or null. Any token with some right under it may ask.
    async fn mount(&self, path: &str) -> anyhow::Result<Value> {
        let path = format!("sys/internal/ui/mounts/{path}");
        match self.vault.call(&path, None).await? {
            (reply, _) if matches!(reply.status(), 400 | 403 | 404) => Ok(Value::Null),
            (reply, _) => success(reply),
        }
    }

    fn field(&self, reply: &Value) -> anyhow::Result<Secret> {
        let name = &self.spec.field;
        let is_kv2 = reply.pointer("/data/metadata/version").is_some();
        let data = reply.pointer(if is_kv2 { "/data/data" } else { "/data" });
        match data.context("the reply is not a secret in JSON")?.get(name) {
            Some(Value::String(value)) => trimmed(value),
            Some(_) => bail!("its field `{name}` is not text"),
            None => bail!("it has no field `{name}`"),
        }
    }
}

fn object(fields: &[(String, Datum)], params: &Params) -> anyhow::Result<Value> {
    let field = |(name, datum): &(String, Datum)| Ok((name.clone(), value(datum, params)?));
    fields.iter().map(field).collect()
}

fn value(datum: &Datum, params: &Params) -> anyhow::Result<Value> {
    match datum {
        Datum::Text(text) => Ok(text.fill(params, Place::VaultData)?.into()),
        Datum::List(items) => items.iter().map(|item| value(item, params)).collect(),
        Datum::Map(fields) => object(fields, params),
        Datum::Plain(plain) => Ok(plain.clone()),
    }
}
