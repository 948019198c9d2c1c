//! The OAuth client of a login: the one that the policy names, or else a new one (RFC 7591).

use anyhow::{Context, bail};
use http::Request;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::discovery::{LoginPlan, lists};
use super::servers::LoginServers;
use crate::common::Secret;
use crate::secrets::LoginSpec;
use crate::secrets::source::token_endpoint::{ClientProof, OAuth2Client};

pub const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
const BASIC: &str = "client_secret_basic";
const POST: &str = "client_secret_post";

#[derive(Serialize, Deserialize)]
pub struct LoginClient {
    pub id: String,
    secret: Option<String>,
    secret_in_form: bool,
}

impl LoginClient {
    /// `redirect_url` is `None` for the device grant.
    #[expect(clippy::disallowed_methods, reason = "to be encrypted")]
    pub async fn obtain(
        spec: &LoginSpec,
        secret: Option<&Secret>,
        plan: &LoginPlan,
        redirect_url: Option<&str>,
        servers: &LoginServers<'_>,
    ) -> anyhow::Result<Self> {
        let Some(id) = spec.client_id.clone() else {
            return register(plan, redirect_url, servers).await;
        };
        let methods = &plan.server.token_endpoint_auth_methods_supported;
        Ok(Self {
            id,
            secret: secret.map(|secret| secret.expose().into()),
            secret_in_form: (spec.secret_in_form).unwrap_or(lists(methods, BASIC) == Some(false)),
        })
    }

    /// `current_secret` is the policy's, which may have been rotated since the login.
    pub fn authenticate(&self, current_secret: Option<Secret>) -> OAuth2Client {
        OAuth2Client {
            id: Some(self.id.clone()),
            proof: match current_secret.or(self.secret.as_ref().map(Secret::new)) {
                Some(secret) if self.secret_in_form => ClientProof::Post(secret),
                Some(secret) => ClientProof::Basic(secret),
                None => ClientProof::None,
            },
        }
    }
}

async fn register(
    plan: &LoginPlan,
    redirect_url: Option<&str>,
    servers: &LoginServers<'_>,
) -> anyhow::Result<LoginClient> {
    let server = &plan.server;
    let endpoint = server.registration_endpoint.as_deref().context(
        "the authorization server does not register clients by itself; register one there, and \
         put its id in `client_id`",
    )?;
    let is_offered = |list, item: &str| lists(list, item) != Some(false);
    let methods = &server.token_endpoint_auth_methods_supported;

    let method = (["none", BASIC, POST]
        .into_iter()
        .find(|method| is_offered(methods, method)))
    .context("the authorization server takes neither public clients nor client secrets")?;
    let mut grants = vec![redirect_url.map_or(DEVICE_GRANT, |_| "authorization_code")];
    if is_offered(&server.grant_types_supported, "refresh_token") {
        grants.push("refresh_token");
    }
    let mut metadata = json!({
        "client_name": "Keystile",
        "application_type": "native",
        "token_endpoint_auth_method": method,
        "grant_types": grants,
        "redirect_uris": Vec::from_iter(redirect_url),
        "response_types": Vec::from_iter(redirect_url.map(|_| "code")),
    });
    let scopes = plan.scopes.iter().map(String::as_str);
    let scopes: Vec<_> = (scopes.filter(|it| is_offered(&server.scopes_supported, it))).collect();
    if let Some(metadata) = metadata.as_object_mut().filter(|_| !scopes.is_empty()) {
        metadata.insert("scope".into(), scopes.join(" ").into());
    }
    let request = Request::post("/").header(CONTENT_TYPE, "application/json");
    let response = servers.call(endpoint, request, metadata.to_string());
    let registered = (response.await?)
        .success(
            "the authorization server",
            &["/error", "/error_description"],
        )
        .context("cannot register a client; if you have one, put its id in `client_id`")?;
    let text = |name| registered.get(name).and_then(Value::as_str);
    let secret = text("client_secret").map(Into::into);
    let (secret, secret_in_form) = match text("token_endpoint_auth_method").unwrap_or(method) {
        BASIC => (secret, false),
        POST => (secret, true),
        // Some servers issue a secret regardless, and then expect it in the form.
        "none" => (secret.filter(|secret: &String| !secret.is_empty()), true),
        other => bail!("the server registered a client that authenticates by `{other}`"),
    };
    let id = text("client_id").context("the server's registration has no `client_id`")?;
    Ok(LoginClient {
        id: id.into(),
        secret,
        secret_in_form,
    })
}
