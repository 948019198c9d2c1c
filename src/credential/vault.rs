//! Reads key-value secrets from Vault or OpenBao.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::VaultSettings;
use super::lease::sensitive;
use super::source::read_file;
use crate::tls;
use crate::upstream::{Api, Dialer};

const PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');

pub struct Vault {
    pub settings: VaultSettings,
    dialer: Arc<Dialer>,
    /// The client, and any path in the address that comes before `/v1`.
    api: OnceCell<(Api, String)>,
}

/// A setting from the environment. `BAO_` wins, as it does for OpenBao's own client.
fn variable(name: &str) -> Option<String> {
    let read = |prefix| {
        std::env::var(format!("{prefix}_{name}"))
            .ok()
            .filter(|value| !value.is_empty())
    };
    read("BAO").or_else(|| read("VAULT"))
}

impl Vault {
    pub fn new(settings: VaultSettings, dialer: Arc<Dialer>) -> Self {
        Self {
            settings,
            dialer,
            api: OnceCell::new(),
        }
    }

    /// `path` is what either `vault kv get` or `vault read` would take.
    pub async fn read(&self, path: &str, field: &str) -> anyhow::Result<String> {
        let path = path.trim_matches('/');
        let mut reply = match self.kv2_mount(path).await? {
            None => self.get(path).await?,
            Some(mount) => {
                let key = path.strip_prefix(&mount).unwrap_or_default();
                // `secret/data/x` is nearly always the API's path for `x`, but may name `data/x`.
                let as_given = if key.starts_with("data/") {
                    self.get(path).await?
                } else {
                    Err(StatusCode::NOT_FOUND)
                };
                match as_given {
                    Err(StatusCode::NOT_FOUND) => self.get(&format!("{mount}data/{key}")).await?,
                    found => found,
                }
            }
        }
        .map_err(|status| anyhow::anyhow!("{}", explain(status)))?;
        let is_kv2 = reply.pointer("/data/metadata/version").is_some();
        let data = reply.pointer_mut(if is_kv2 { "/data/data" } else { "/data" });
        match data.and_then(|data| data.get_mut(field)).map(Value::take) {
            Some(Value::String(value)) => Ok(value),
            Some(_) => bail!("its field `{field}` is not text"),
            None => bail!("it has no field `{field}`"),
        }
    }

    /// The mount, ending in a slash, if `path` lies in a version 2 engine. Vault tells this to
    /// any token that has some right under the mount.
    async fn kv2_mount(&self, path: &str) -> anyhow::Result<Option<String>> {
        let Ok(reply) = self.get(&format!("sys/internal/ui/mounts/{path}")).await? else {
            return Ok(None);
        };
        let text = |pointer| reply.pointer(pointer).and_then(Value::as_str);
        Ok(text("/data/path")
            .filter(|_| text("/data/options/version") == Some("2"))
            .map(Into::into))
    }

    async fn get(&self, path: &str) -> anyhow::Result<Result<Value, StatusCode>> {
        let (api, prefix) = self.api.get_or_try_init(async || self.connect()).await?;
        let mut request = Request::get(format!("{prefix}/v1/{}", utf8_percent_encode(path, PATH)))
            .header("x-vault-request", "true")
            .header(
                "x-vault-token",
                sensitive(self.token().await?.trim().into())?,
            );
        if let Some(namespace) = self
            .settings
            .namespace
            .clone()
            .or_else(|| variable("NAMESPACE"))
        {
            request = request.header("x-vault-namespace", namespace);
        }
        let reply = api.call(request.body(Bytes::new())?).await?;
        if !reply.status().is_success() {
            return Ok(Err(reply.status()));
        }
        Ok(Ok(
            serde_json::from_slice(reply.body()).context("the reply is not JSON")?
        ))
    }

    fn connect(&self) -> anyhow::Result<(Api, String)> {
        let address = self.settings.address.clone().or_else(|| variable("ADDR"));
        let address = address.context("set `vault.address` in the policy, or VAULT_ADDR")?;
        let url: Uri = address
            .trim()
            .parse()
            .context("Vault's address is not a URL")?;
        let ca_file = self
            .settings
            .ca_file
            .clone()
            .or_else(|| variable("CACERT").map(PathBuf::from));
        let roots = ca_file
            .map(|path| tls::read_certificates(&path))
            .transpose()?;
        let api = Api::new(self.dialer.clone(), &url, roots.unwrap_or_default())?;
        Ok((api, url.path().trim_end_matches('/').into()))
    }

    async fn token(&self) -> anyhow::Result<String> {
        match &self.settings.token_file {
            Some(path) => read_file(path.clone()).await,
            None => {
                variable("TOKEN").context("set `vault.token_file` in the policy, or VAULT_TOKEN")
            }
        }
    }
}

fn explain(status: StatusCode) -> String {
    let meaning = match status.as_u16() {
        403 => ": the token is wrong or expired, or its policy does not allow this path",
        404 => ": there is no such secret, or it was deleted",
        503 => ": Vault is sealed or down",
        _ => "",
    };
    format!("Vault answered {}{meaning}", status.as_u16())
}
