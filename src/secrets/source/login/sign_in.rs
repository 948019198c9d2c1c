//! Signs in, and stores the tokens. Nothing is stored until the server has issued them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio::time::timeout;
use url::Url;

use super::VARIANT;
use super::browser::CodeRequest;
use super::device::DeviceRequest;
use super::discovery::{self, LoginPlan};
use super::error::LoginRefused;
use super::pinned::PinnedLogin;
use super::redirect::RedirectListener;
use super::registration::LoginClient;
use super::servers::LoginServers;
use crate::common::Secret;
use crate::net::tls;
use crate::net::upstream::Dialer;
use crate::secrets::lease::ensure_injectable;
use crate::secrets::source::http_client::secret_at;
use crate::secrets::source::refresh_token::Grant;
use crate::secrets::source::token_endpoint::{TokenForm, access_token, field};
use crate::secrets::stored::StoredSecrets;
use crate::secrets::{LoginNetwork, LoginSpec, StoreBinding};

/// What the user has to do.
pub enum LoginPrompt<'a> {
    Open(&'a Url),
    EnterCode(&'a Url, &'a str),
}

pub struct SignIn<'a> {
    pub spec: &'a LoginSpec,
    pub client_secret: Option<Secret>,
    pub dialer: &'a Arc<Dialer>,
    /// Use a device code even if the server has a login by browser.
    pub by_device: bool,
    /// How long the user has to answer.
    pub timeout: Duration,
    pub prompt: fn(LoginPrompt),
}

/// Tokens that are not yet stored.
pub struct IssuedLogin {
    login: PinnedLogin,
    response: Value,
    /// Set for a login that cannot be refreshed.
    pub expires_at: Option<SystemTime>,
}

impl SignIn<'_> {
    #[expect(clippy::disallowed_methods, reason = "to be encrypted")]
    pub async fn run(&self) -> anyhow::Result<IssuedLogin> {
        let network = self.network()?;
        let servers = LoginServers {
            network: &network,
            dialer: self.dialer,
        };
        let plan = discovery::plan(self.spec, &servers).await?;
        let (client, response) = match plan.server.authorization_endpoint {
            Some(_) if !self.by_device => self.by_browser(&plan, &servers).await?,
            _ => self.by_device_code(&plan, &servers).await?,
        };
        let (token, validity) = access_token(&response, SystemTime::now(), None)?;
        ensure_injectable(&token).context("the server's access token cannot be used")?;
        let kind = response.get("token_type").and_then(Value::as_str);
        ensure!(
            !kind.is_some_and(|kind| kind.eq_ignore_ascii_case("dpop")),
            "the server issued a DPoP token, and the gateway can send only bearer tokens"
        );
        let refresh_token = secret_at(&response, "/refresh_token").ok();
        Ok(IssuedLogin {
            expires_at: validity.expires_at.filter(|_| refresh_token.is_none()),
            login: PinnedLogin {
                token_url: plan.server.token_endpoint,
                revocation_url: plan.server.revocation_endpoint,
                resource: plan.resource,
                network,
                client,
                access_token: token.expose().into(),
                refresh_token: refresh_token.map(|token| token.expose().into()),
            },
            response,
        })
    }

    fn network(&self) -> anyhow::Result<LoginNetwork> {
        let mut network = self.spec.network.clone();
        if let Some(path) = &self.spec.ca_file {
            let roots = tls::read_certificates(path)?.into_iter();
            (network.roots).extend(roots.map(|root| BASE64_STANDARD.encode(root)));
        }
        Ok(network)
    }

    async fn by_browser(
        &self,
        plan: &LoginPlan,
        servers: &LoginServers<'_>,
    ) -> anyhow::Result<(LoginClient, Value)> {
        let request = CodeRequest::for_login(plan)?;
        let listener = RedirectListener::bind(self.spec.redirect_url.as_deref()).await?;
        let redirect_url = listener.url.clone();
        let client = self.client(plan, Some(&redirect_url), servers).await?;
        let url = request.url(&client.id, &redirect_url);
        (self.prompt)(LoginPrompt::Open(&url));
        let query = self.wait_for_user(listener.receive()).await?;
        let form = vec![
            field("grant_type", "authorization_code"),
            field("code", &request.code(&query)?),
            field("redirect_uri", &redirect_url),
            field("code_verifier", &request.verifier),
        ];
        let response = request_token(plan, &client, servers, form).await?;
        Ok((client, response))
    }

    async fn by_device_code(
        &self,
        plan: &LoginPlan,
        servers: &LoginServers<'_>,
    ) -> anyhow::Result<(LoginClient, Value)> {
        let endpoint = plan.server.device_authorization_endpoint.as_deref();
        let endpoint = endpoint.context("the server has no login by device code")?;
        let client = self.client(plan, None, servers).await?;
        let parameters = plan.parameters();
        let form = parameters.iter().map(|(name, value)| field(name, value));
        let (server, caller) = (servers.client(endpoint)?, client.authenticate(None));
        let response = caller.post(&server, form.collect()).await;
        let response = response.with_context(|| format!("cannot get a code from {endpoint}"))?;
        let request = DeviceRequest::new(&response, endpoint)?;
        (self.prompt)(LoginPrompt::EnterCode(&request.url, &request.user_code));
        let polls = request.wait(|form| request_token(plan, &client, servers, form));
        let response = self.wait_for_user(polls).await?;
        Ok((client, response))
    }

    async fn client(
        &self,
        plan: &LoginPlan,
        redirect_url: Option<&str>,
        servers: &LoginServers<'_>,
    ) -> anyhow::Result<LoginClient> {
        let secret = self.client_secret.as_ref();
        LoginClient::obtain(self.spec, secret, plan, redirect_url, servers).await
    }

    async fn wait_for_user<T>(
        &self,
        answer: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let limit = humantime::format_duration(self.timeout);
        let abandoned = |_| LoginRefused(format!("nobody completed the login within {limit}"));
        timeout(self.timeout, answer).await.map_err(abandoned)?
    }
}

async fn request_token(
    plan: &LoginPlan,
    client: &LoginClient,
    servers: &LoginServers<'_>,
    mut form: TokenForm,
) -> anyhow::Result<Value> {
    form.extend(plan.resource.iter().map(|text| field("resource", text)));
    let server = servers.client(&plan.server.token_endpoint)?;
    client.authenticate(None).post(&server, form).await
}

impl IssuedLogin {
    /// The login that this replaces is forgotten but not revoked: a server may count both as one
    /// grant, and end them together.
    pub async fn save(
        &self,
        stored: StoredSecrets<'_>,
        binding: &StoreBinding,
    ) -> anyhow::Result<()> {
        let (store, seed) = (stored.store(), self.login.seed());
        let replaced = match stored.own(binding).await? {
            Some(entry) => stored.decrypt(&entry).await?,
            None => None,
        };
        let replaced = replaced.and_then(|value| PinnedLogin::decode(&value).ok()?.seed());
        if let Some(seed) = &seed {
            let grant = Grant::new(seed);
            grant.start(store, VARIANT, &self.response).await?;
        }
        let value = self.login.encode()?;
        stored.put(binding, &value, self.expires_at).await?;
        if let Some(old) = replaced.filter(|old| Some(old) != seed.as_ref()) {
            Grant::new(&old).forget(store).await?;
        }
        Ok(())
    }
}
