//! Access tokens from an OAuth2 token endpoint, by any of four grants.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};

use super::client_assertion;
use super::http_client::SourceClient;
use super::refresh_token::Grant;
use super::token_endpoint::{ClientProof, OAuth2Client, TokenForm, access_token, field};
use super::{FetchContext, SecretSource, SourceDependencies, SourceFuture, jwt};
use crate::common::Secret;
use crate::secrets::lease::FetchedSecret;
use crate::secrets::template::ParamSyntax;
use crate::secrets::{
    JwtBearerSpec, LeaseManager, OAuth2Flow, OAuth2Spec, SourceEndpoint, TokenExchangeSpec,
};

pub struct OAuth2Source {
    spec: OAuth2Spec,
    ttl: Option<Duration>,
    /// For revoking and masking, which happen outside any fetch.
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

    fn uses_grants(&self) -> bool {
        matches!(self.spec.flow, OAuth2Flow::RefreshToken(_))
    }

    fn seed_of<'a>(&'a self, grant_id: &'a str) -> BoxFuture<'a, Option<Secret>> {
        Box::pin(async move {
            let OAuth2Flow::RefreshToken(name) = &self.spec.flow else {
                return None;
            };
            // Without a sandbox there is no value of a per-sandbox secret.
            let seed = FetchContext::new(&self.needs, None).value(name).await.ok();
            let seed = seed.or_else(|| self.leases.shared_tokens()?.supplied.seed_of(grant_id));
            seed.filter(|seed| Grant::new(seed).id() == grant_id)
        })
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
            OAuth2Flow::RefreshToken(seed) => {
                return self.refresh(context, seed, &scope, form).await;
            }
            OAuth2Flow::JwtBearer(flow) => self.jwt_bearer(context, flow, form).await?,
            OAuth2Flow::TokenExchange(flow) => self.exchange(context, flow, form).await?,
        };
        let (token, validity) = access_token(&response, requested_at, self.ttl)?;
        Ok(FetchedSecret {
            revocation_handle: spec.revocation_url.as_ref().map(|_| token.clone()),
            ..FetchedSecret::new(token, validity)
        })
    }

    async fn refresh(
        &self,
        context: &FetchContext<'_>,
        seed: &str,
        scope: &str,
        mut form: TokenForm,
    ) -> anyhow::Result<FetchedSecret> {
        let (spec, server) = (&self.spec, self.server()?);
        let grant = Grant::new(&context.value(seed).await?);
        let variant = (
            &spec.token_url,
            &spec.client_id,
            scope,
            &spec.audience,
            &spec.resource,
        );
        let variant = serde_json::to_string(&variant)?;
        // Before the refresh begins, since requests wait for that.
        let client = self.client(context).await?;
        form.push(field("grant_type", "refresh_token"));
        let call = |token| {
            form.push(("refresh_token", token));
            client.post(server, form)
        };
        (grant.access_token(&self.leases, &variant, self.ttl, call)).await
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

    async fn post(
        &self,
        context: &FetchContext<'_>,
        server: &SourceClient,
        form: TokenForm,
    ) -> anyhow::Result<Value> {
        self.client(context).await?.post(server, form).await
    }

    async fn client(&self, context: &FetchContext<'_>) -> anyhow::Result<OAuth2Client> {
        let spec = &self.spec;
        let proof = match &spec.client_secret {
            Some(name) if spec.secret_in_form => ClientProof::Post(context.value(name).await?),
            Some(name) => ClientProof::Basic(context.value(name).await?),
            None => match &spec.client_assertion {
                Some(assertion) => {
                    ClientProof::Assertion(client_assertion::build(context, spec, assertion).await?)
                }
                None => ClientProof::None,
            },
        };
        let id = spec.client_id.clone();
        Ok(OAuth2Client { id, proof })
    }

    fn server(&self) -> anyhow::Result<&SourceClient> {
        (self.server.as_ref()).context("set `token_url`, since the key is no service-account file")
    }

    fn server_at(&self, url: &str) -> SourceClient {
        let (url, ca_file) = (url.into(), self.spec.ca_file.clone());
        SourceClient::new(SourceEndpoint { url, ca_file }, &self.leases.dialer)
    }
}

fn grant_type(name: &str) -> (&'static str, Secret) {
    let urn = format!("urn:ietf:params:oauth:grant-type:{name}");
    field("grant_type", &urn)
}
