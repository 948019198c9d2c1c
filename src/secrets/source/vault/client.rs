//! Vault's HTTP API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::header::{CONTENT_TYPE, LOCATION};
use http::{Method, Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::server::VaultServer;
use crate::common::Secret;
use crate::net::upstream::Dialer;
use crate::secrets::VaultSettings;
use crate::secrets::ambient::vault::VaultAccess;
use crate::secrets::lease::sensitive_header;
use crate::secrets::source::http_client::SourceResponse;

const PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.');
/// Vault's own client retries twice, and waits 1 to 1.5 s times the retry's number.
const RETRIES: u32 = 2;
const RETRY_WAIT: Duration = Duration::from_secs(1);

pub struct VaultClient {
    pub server: VaultServer,
}

/// What a second, equal call would do.
#[derive(Clone, Copy, PartialEq)]
pub enum VaultEffect {
    Idempotent,
    /// It may create another lease or token, as even a read of a dynamic secret does.
    MayIssue,
}

impl VaultClient {
    pub fn new(settings: &VaultSettings, dialer: &Arc<Dialer>) -> Self {
        let server = VaultServer::new(VaultAccess::of(settings), dialer);
        Self { server }
    }

    pub fn address(&self) -> String {
        let access = &self.server.access;
        let parts = [access.address.as_deref(), access.namespace.as_deref()];
        parts.map(Option::unwrap_or_default).join(" ")
    }

    pub async fn lookup_self(&self, token: &Secret) -> anyhow::Result<SourceResponse> {
        let path = "auth/token/lookup-self";
        (self.call(VaultEffect::Idempotent, path, Some(token), None)).await
    }

    /// Reads `path`, or writes `body` to it. An empty token is left out, for an agent to add its own.
    pub async fn call(
        &self,
        effect: VaultEffect,
        path: &str,
        token: Option<&Secret>,
        body: Option<&Value>,
    ) -> anyhow::Result<SourceResponse> {
        let mut retries = 0;
        loop {
            let response = self.call_once(path, token, body).await;
            match &response {
                Ok(got) if retries < RETRIES && effect.may_retry(got.status()) => retries += 1,
                Ok(_) => return response,
                Err(_) => {
                    self.server.expire().await;
                    return response;
                }
            }
            tokio::time::sleep(RETRY_WAIT.mul_f64(1.0 + fastrand::f64() / 2.0) * retries).await;
        }
    }

    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn call_once(
        &self,
        path: &str,
        token: Option<&Secret>,
        body: Option<&Value>,
    ) -> anyhow::Result<SourceResponse> {
        let server = self.server.client().await?;
        let request = || {
            let mut request = Request::builder().header("x-vault-request", "true");
            // A caching Vault Agent or Proxy answers equal requests with one lease.
            request = request.header("x-keystile-nonce", format!("{:032x}", fastrand::u128(..)));
            if body.is_some() {
                request = (request.method(Method::POST)).header(CONTENT_TYPE, "application/json");
            }
            if let Some(token) = token.filter(|token| !token.expose().is_empty()) {
                request = request.header("x-vault-token", sensitive_header(token.expose().into())?);
            }
            if let Some(namespace) = &self.server.access.namespace {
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
        let server = self.server.client_for(active).await?;
        server.call(request()?, "", text()).await
    }
}

impl VaultEffect {
    /// 412 (a node that lags), 429 and 503 say that nothing was done. After any other 5xx, as from
    /// a load balancer, a lease may exist whose id was lost, and each retry would add one.
    fn may_retry(self, status: u16) -> bool {
        match status {
            412 | 429 | 503 => true,
            500 | 502..=599 => self == Self::Idempotent,
            _ => false,
        }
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
