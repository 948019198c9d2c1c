//! Vault's HTTP API.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use http::header::{CONTENT_TYPE, LOCATION};
use http::{Method, Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::common::Secret;
use crate::net::upstream::Dialer;
use crate::secrets::lease::sensitive_header;
use crate::secrets::source::http_client::{SourceClient, SourceResponse};
use crate::secrets::{SourceEndpoint, VaultSettings};

const PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');

pub struct VaultClient {
    server: Option<SourceClient>,
    namespace: Option<String>,
}

/// A setting from the environment. `BAO_` wins, as it does for OpenBao's own client.
pub fn env_setting(name: &str) -> Option<String> {
    let read = |prefix| {
        let value = std::env::var(format!("{prefix}_{name}")).ok()?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    };
    read("BAO").or_else(|| read("VAULT"))
}

impl VaultClient {
    pub fn new(settings: &VaultSettings, dialer: &Arc<Dialer>) -> Self {
        let url = settings.address.clone().or_else(|| env_setting("ADDR"));
        let ca_file =
            (settings.ca_file.clone()).or_else(|| env_setting("CACERT").map(PathBuf::from));
        Self {
            server: url.map(|url| SourceClient::new(SourceEndpoint { url, ca_file }, dialer)),
            namespace: (settings.namespace.clone()).or_else(|| env_setting("NAMESPACE")),
        }
    }

    pub fn address(&self) -> String {
        let url = self.server.as_ref().map(|server| &*server.endpoint.url);
        let namespace = self.namespace.as_deref();
        [url, namespace].map(Option::unwrap_or_default).join(" ")
    }

    pub async fn lookup_self(&self, token: &Secret) -> anyhow::Result<SourceResponse> {
        self.call("auth/token/lookup-self", Some(token), None).await
    }

    /// Reads `path`, or writes `body` to it.
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    pub async fn call(
        &self,
        path: &str,
        token: Option<&Secret>,
        body: Option<&Value>,
    ) -> anyhow::Result<SourceResponse> {
        let server = self.server.as_ref();
        let server = server.context("set `vault.address` in the policy, or VAULT_ADDR")?;
        let request = || {
            let mut request = Request::builder().header("x-vault-request", "true");
            // A caching Vault Agent or Proxy answers equal requests with one lease.
            request = request.header("x-keystile-nonce", format!("{:032x}", fastrand::u128(..)));
            if body.is_some() {
                request = (request.method(Method::POST)).header(CONTENT_TYPE, "application/json");
            }
            if let Some(token) = token {
                request = request.header("x-vault-token", sensitive_header(token.expose().into())?);
            }
            if let Some(namespace) = &self.namespace {
                request = request.header("x-vault-namespace", namespace);
            }
            anyhow::Ok(request)
        };
        let text = || body.map(Value::to_string).unwrap_or_default();
        let path = format!("/v1/{}", utf8_percent_encode(path, PATH));
        let response = server.call(request()?, &path, text()).await?;
        if response.status() != 307 {
            return Ok(response);
        }
        // A standby node has not acted on the request, and redirects to the active node.
        let location = response.0.headers().get(LOCATION);
        let active = location.and_then(|url| url.to_str().ok());
        let active = active.context("Vault redirected without saying where")?;
        ensure!(
            active.starts_with("https://")
                || [active, &server.endpoint.url].map(|url| url.starts_with("http://"))
                    == [true; 2],
            "Vault redirected to an address that is not https"
        );
        let server = server.with_url(active.into());
        server.call(request()?, "", text()).await
    }
}

/// The body of a success, or an error that says what the status means for Vault.
pub fn success(response: SourceResponse) -> anyhow::Result<Value> {
    let status = response.status();
    let meaning = match status {
        403 => "the token is wrong or expired, or its policy does not allow this",
        404 => "there is no such path, or the secret was deleted",
        503 => "it is sealed or down",
        _ => return response.success("Vault", &["/errors/0"]),
    };
    bail!("Vault answered {status}: {meaning}")
}
