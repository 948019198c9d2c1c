//! Signs operators in by OpenID Connect. The client makes the authorization request, with PKCE. The
//! gateway redeems the code, and the ID token is then the operator's bearer token.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Request, Uri};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};

use crate::access::identity::Identities;
use crate::common::text::{printable, truncate};
use crate::common::{Refusal, Secret};
use crate::net::upstream::{ApiClient, Dialer};
use crate::policy::JwtRule;

/// Starts the name of each such operator, and of no other.
pub const NAME_PREFIX: &str = "oidc:";
const DISCOVERY_TTL: Duration = Duration::from_secs(300);
/// Anyone can cause a call to the issuer, so few are made at once.
const MAX_CALLS: usize = 4;

pub struct OidcSettings {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub scope: String,
    /// A claim's name, or a JSON Pointer.
    pub groups_claim: String,
    pub roots: Vec<CertificateDer<'static>>,
}

pub struct Oidc {
    pub settings: OidcSettings,
    rule: Arc<JwtRule>,
    dialer: Arc<Dialer>,
    discovered: Mutex<Option<(Instant, Endpoints)>>,
    calls: Semaphore,
}

/// OpenID Connect Discovery 1.0 §3.
#[derive(Clone, Deserialize)]
pub struct Endpoints {
    pub issuer: String,
    pub authorization_endpoint: String,
    token_endpoint: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CodeGrant {
    code: String,
    code_verifier: String,
    redirect_uri: String,
}

pub struct SignedIn {
    pub name: String,
    pub groups: Vec<String>,
}

impl Oidc {
    pub fn new(settings: OidcSettings, dialer: Arc<Dialer>) -> Self {
        let rule = JwtRule {
            issuer: settings.issuer.clone(),
            audience: settings.client_id.clone(),
            claims: Vec::new(),
            sandbox_claim: None,
            params: BTreeMap::new(),
            jwks_url: None,
            jwks_file: None,
            roots: settings.roots.clone(),
            token_file: None,
        };
        Self {
            settings,
            rule: rule.into(),
            dialer,
            discovered: Mutex::default(),
            calls: Semaphore::new(MAX_CALLS),
        }
    }

    /// `None` if the token is not the issuer's.
    pub async fn verify(
        &self,
        identities: &Identities,
        token: &str,
    ) -> Option<Result<SignedIn, Refusal>> {
        let claims = identities.verify_jwt(token, &self.rule).await?;
        Some(claims.and_then(|claims| self.operator(&claims)))
    }

    pub async fn endpoints(&self) -> anyhow::Result<Endpoints> {
        let mut discovered = self.discovered.lock().await;
        if let Some((_, known)) = discovered
            .as_ref()
            .filter(|it| it.0.elapsed() < DISCOVERY_TTL)
        {
            return Ok(known.clone());
        }
        let issuer = &self.settings.issuer;
        let url = format!(
            "{}/.well-known/openid-configuration",
            issuer.trim_end_matches('/')
        );
        let document = self.call(Request::get(url).body(Bytes::new())?).await?;
        let found =
            Endpoints::deserialize(document).context("its discovery document lacks an endpoint")?;
        ensure!(
            found.issuer == *issuer,
            "its discovery document is another issuer's"
        );
        let urls = [&found.authorization_endpoint, &found.token_endpoint];
        ensure!(
            urls.iter().all(|url| url.starts_with("https://")),
            "its endpoints are not https URLs"
        );
        *discovered = Some((Instant::now(), found.clone()));
        Ok(found)
    }

    /// Returns the ID token, not yet verified.
    #[expect(clippy::disallowed_methods, reason = "authenticates to the issuer")]
    pub async fn redeem(&self, grant: &CodeGrant) -> anyhow::Result<String> {
        let _call =
            (self.calls.try_acquire().ok()).context("too many are signing in; try again")?;
        let OidcSettings {
            client_id,
            client_secret,
            ..
        } = &self.settings;
        let mut request = Request::post(self.endpoints().await?.token_endpoint)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", &grant.code),
            ("code_verifier", &grant.code_verifier),
            ("redirect_uri", &grant.redirect_uri),
        ];
        match client_secret {
            None => form.push(("client_id", client_id)),
            // RFC 6749 §2.3.1.
            Some(secret) => {
                let encode = |text: &str| {
                    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()))
                };
                let login = format!("{}:{}", encode(client_id), encode(secret.expose()));
                request = request.header(
                    AUTHORIZATION,
                    format!("Basic {}", BASE64_STANDARD.encode(login)),
                );
            }
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form)
            .finish();
        let tokens = self.call(request.body(body.into())?).await?;
        let token = tokens.get("id_token").and_then(Value::as_str);
        Ok(token
            .context("it gave no ID token; the scope must have `openid`")?
            .into())
    }

    #[expect(clippy::disallowed_methods, reason = "the operator names this server")]
    async fn call(&self, mut request: Request<Bytes>) -> anyhow::Result<Value> {
        let url: &Uri = request.uri();
        let api = ApiClient::new(self.dialer.clone(), url, self.settings.roots.clone())?;
        (request.headers_mut()).insert(ACCEPT, http::HeaderValue::from_static("application/json"));
        let response = api.call(request).await?;
        let (status, body) = (
            response.status(),
            serde_json::from_slice::<Value>(response.body()),
        );
        let error = body.as_ref().ok().and_then(|it| it.get("error")?.as_str());
        let error =
            String::from_iter(error.map(|code| format!(" ({})", printable(truncate(code, 40)))));
        ensure!(status.is_success(), "it answered {status}{error}");
        body.ok().context("its answer is not JSON")
    }

    /// An address names the operator only if the issuer vouches for it.
    fn operator(&self, claims: &Value) -> Result<SignedIn, Refusal> {
        let refuse = |why: &'static str| Refusal::Unauthenticated(why.into());
        let text = |name| claims.get(name).and_then(Value::as_str);
        if text("azp").is_some_and(|client| client != self.settings.client_id) {
            return Err(refuse("the token was issued to another client"));
        }
        let email =
            text("email").filter(|_| claims.get("email_verified") == Some(&Value::Bool(true)));
        let name = email
            .or(text("sub"))
            .ok_or_else(|| refuse("the token has no `sub`"))?;
        let groups = match JwtRule::claim(claims, &self.settings.groups_claim) {
            Some(Value::Array(groups)) => &groups[..],
            one => one.map_or(&[][..], std::slice::from_ref),
        };
        Ok(SignedIn {
            name: format!("{NAME_PREFIX}{}", printable(truncate(name, 256))),
            groups: Vec::from_iter(groups.iter().filter_map(Value::as_str).map(str::to_owned)),
        })
    }
}
