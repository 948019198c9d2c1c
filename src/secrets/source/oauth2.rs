//! Access tokens from an OAuth2 token endpoint, by any of four grants.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use serde_json::{Map, Value};

use super::http_client::{self, SourceClient};
use super::{FetchContext, SecretSource, SourceDependencies, SourceFuture, jwt, refresh_token};
use crate::common::Secret;
use crate::secrets::lease::{FetchedSecret, Validity, basic_auth};
use crate::secrets::template::ParamSyntax;
use crate::secrets::{
    JwtBearerSpec, LeaseManager, OAuth2Flow, OAuth2Spec, SourceEndpoint, TokenExchangeSpec,
};

/// For a token whose response states no lifetime.
const DEFAULT_TTL: Duration = Duration::from_secs(600);

type TokenForm = Vec<(&'static str, Secret)>;

pub struct OAuth2Source {
    spec: OAuth2Spec,
    ttl: Option<Duration>,
    /// For revoking, which happens outside any fetch.
    needs: SourceDependencies,
    leases: Arc<LeaseManager>,
    /// The token endpoint, unless a service-account file names it.
    server: Option<SourceClient>,
}

impl SecretSource for OAuth2Source {
    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(self.mint(context))
    }

    /// RFC 7009.
    fn revoke<'a>(&'a self, token: &'a Secret) -> SourceFuture<'a, ()> {
        Box::pin(async {
            let hint = field("token_type_hint", "access_token");
            let server = self.server_at(&self.address());
            let form = vec![("token", token.clone()), hint];
            let context = FetchContext::new(&self.needs, None);
            self.post(&context, &server, form).await.map(drop)
        })
    }

    fn address(&self) -> String {
        self.spec.revocation_url.clone().unwrap_or_default()
    }
}

impl OAuth2Source {
    pub fn new(
        spec: OAuth2Spec,
        ttl: Option<Duration>,
        needs: &SourceDependencies,
        leases: &Arc<LeaseManager>,
    ) -> Self {
        let mut source = Self {
            spec,
            ttl,
            needs: needs.clone(),
            leases: leases.clone(),
            server: None,
        };
        source.server = (source.spec.token_url.as_ref()).map(|url| source.server_at(url));
        source
    }

    async fn mint(&self, context: &FetchContext<'_>) -> anyhow::Result<FetchedSecret> {
        let params = context.params();
        let spec = &self.spec;
        let scopes = (spec.scopes.iter()).map(|scope| scope.fill(params, ParamSyntax::Scope));
        let scope = scopes.collect::<Result<Vec<_>, _>>()?.join(" ");
        let mut form = TokenForm::new();
        form.extend((!scope.is_empty()).then(|| field("scope", &scope)));
        form.extend(spec.audience.iter().map(|text| field("audience", text)));
        form.extend(spec.resource.iter().map(|text| field("resource", text)));

        let requested_at = SystemTime::now();
        let response = match &spec.flow {
            OAuth2Flow::ClientCredentials => {
                form.push(field("grant_type", "client_credentials"));
                self.post(context, self.server()?, form).await?
            }
            OAuth2Flow::RefreshToken(seed) => self.refresh(context, seed, form).await?,
            OAuth2Flow::JwtBearer(flow) => self.jwt_bearer(context, flow, form).await?,
            OAuth2Flow::TokenExchange(flow) => self.exchange(context, flow, form).await?,
        };
        let token = http_client::secret_at(&response, "/access_token")?;
        let life = http_client::seconds_at(&response, "/expires_in").filter(|life| !life.is_zero());
        let validity = match life {
            Some(life) => Validity::from_lifetime(requested_at, life),
            None => Validity::from_ttl(self.ttl.unwrap_or(DEFAULT_TTL)),
        };
        Ok(FetchedSecret {
            revocation_handle: spec.revocation_url.as_ref().map(|_| token.clone()),
            ..FetchedSecret::new(token, validity)
        })
    }

    async fn refresh(
        &self,
        context: &FetchContext<'_>,
        seed: &str,
        mut form: TokenForm,
    ) -> anyhow::Result<Value> {
        let (seed, server) = (context.value(seed).await?, self.server()?);
        form.push(field("grant_type", "refresh_token"));
        let call = |token| {
            form.push(("refresh_token", token));
            self.post(context, server, form)
        };
        refresh_token::with_latest(&self.leases, seed, call).await
    }

    /// RFC 7523. The key is in PEM, or in a Google service-account file.
    #[expect(clippy::disallowed_methods, reason = "signs with the key")]
    async fn jwt_bearer(
        &self,
        context: &FetchContext<'_>,
        flow: &JwtBearerSpec,
        mut form: TokenForm,
    ) -> anyhow::Result<Value> {
        let key = context.value(&flow.private_key).await?;
        let file: Value = serde_json::from_str(key.expose()).unwrap_or_default();
        let from_key_file = |name| file.get(name).and_then(Value::as_str);
        let own;
        let server = match (&self.server, from_key_file("token_uri")) {
            (None, Some(url)) => {
                let secure = url.starts_with("https://");
                ensure!(secure, "the key file's `token_uri` is not an https URL");
                own = self.server_at(url);
                &own
            }
            _ => self.server()?,
        };
        let issuer = (flow.issuer.as_deref())
            .or(from_key_file("client_email"))
            .or(self.spec.client_id.as_deref())
            .context("set `issuer` or `client_id`, since the key is no service-account file")?;
        let audience = flow.audience.as_deref().or(from_key_file("token_uri"));
        let mut claims = Map::new();
        let mut claim = |name: &str, value: &str| claims.insert(name.into(), value.into());
        claim("iss", issuer);
        claim("aud", audience.unwrap_or(&server.endpoint.url));
        if let Some(subject) = &flow.subject {
            claim("sub", subject);
        }
        if file.is_object() {
            // Google takes the scope in the assertion, and a subject only for delegation.
            for (name, scope) in form.extract_if(.., |(name, _)| *name == "scope") {
                claim(name, scope.expose());
            }
        } else {
            claim("sub", flow.subject.as_deref().unwrap_or(issuer));
            claim("jti", &format!("{:032x}", fastrand::u128(..)));
        }
        let key_id = flow.key_id.as_deref().or(from_key_file("private_key_id"));
        let pem = from_key_file("private_key").unwrap_or(key.expose());
        form.push(("assertion", jwt::sign(pem, key_id.map(Into::into), claims)?));
        form.push(grant_type("jwt-bearer"));
        self.post(context, server, form).await
    }

    /// RFC 8693.
    async fn exchange(
        &self,
        context: &FetchContext<'_>,
        flow: &TokenExchangeSpec,
        mut form: TokenForm,
    ) -> anyhow::Result<Value> {
        form.push(grant_type("token-exchange"));
        let subject_token = context.value(&flow.subject_token).await?;
        form.push(("subject_token", subject_token));
        form.push(field("subject_token_type", &flow.subject_token_type));
        if let Some((token, kind)) = &flow.actor {
            form.push(("actor_token", context.value(token).await?));
            form.push(field("actor_token_type", kind));
        }
        let requested = flow.requested_token_type.iter();
        form.extend(requested.map(|kind| field("requested_token_type", kind)));
        self.post(context, self.server()?, form).await
    }

    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn post(
        &self,
        context: &FetchContext<'_>,
        server: &SourceClient,
        mut form: TokenForm,
    ) -> anyhow::Result<Value> {
        let mut request = Request::builder()
            .method(Method::POST)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let secret = match &self.spec.client_secret {
            Some(name) => Some(context.value(name).await?),
            None => None,
        };
        match (&self.spec.client_id, secret) {
            (Some(id), Some(secret)) if !self.spec.secret_in_form => {
                // RFC 6749 §2.3.1.
                let encode = |text: &str| -> String {
                    form_urlencoded::byte_serialize(text.as_bytes()).collect()
                };
                let login = basic_auth(&encode(id), &encode(secret.expose()))?;
                request = request.header(AUTHORIZATION, login);
            }
            (id, secret) => {
                form.extend(id.iter().map(|id| field("client_id", id)));
                form.extend(secret.map(|secret| ("client_secret", secret)));
            }
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form.iter().map(|(name, value)| (name, value.expose())))
            .finish();
        let response = server.call(request, "", body).await?;
        let reasons = ["/error", "/error_description"];
        response.success("the authorization server", &reasons)
    }

    fn server(&self) -> anyhow::Result<&SourceClient> {
        (self.server.as_ref()).context("set `token_url`, since the key is no service-account file")
    }

    fn server_at(&self, url: &str) -> SourceClient {
        let (url, ca_file) = (url.into(), self.spec.ca_file.clone());
        SourceClient::new(SourceEndpoint { url, ca_file }, &self.leases.dialer)
    }
}

fn field(name: &'static str, text: &str) -> (&'static str, Secret) {
    (name, Secret::new(text))
}

fn grant_type(name: &str) -> (&'static str, Secret) {
    let urn = format!("urn:ietf:params:oauth:grant-type:{name}");
    field("grant_type", &urn)
}
