//! Installation tokens of a GitHub App.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use serde_json::{Map, Value, json};

use super::http_client::{self, SourceClient, SourceResponse};
use super::{FetchContext, SecretSource, SourceFuture, jwt};
use crate::common::Secret;
use crate::secrets::GithubAppSpec;
use crate::secrets::lease::{FetchedSecret, Validity, time_until};
use crate::secrets::template::ParamSyntax;

/// A token lasts an hour by GitHub's clock, whatever ours says.
const MAX_LIFE: Duration = Duration::from_secs(3600);

pub struct GithubAppSource {
    pub spec: GithubAppSpec,
    pub server: SourceClient,
}

impl GithubAppSource {
    #[expect(clippy::disallowed_methods, reason = "signs with the key")]
    async fn mint(&self, context: &FetchContext<'_>) -> anyhow::Result<FetchedSecret> {
        let params = context.params();
        let spec = &self.spec;
        let mut narrowed = Map::new();
        if !spec.repositories.is_empty() {
            let names =
                (spec.repositories.iter()).map(|name| name.fill(params, ParamSyntax::Segment));
            narrowed.insert("repositories".into(), names.collect::<Result<_, _>>()?);
        }
        if !spec.permissions.is_empty() {
            narrowed.insert("permissions".into(), json!(spec.permissions));
        }
        let key = context.value(&spec.private_key).await?;
        let claims = Map::from_iter([("iss".into(), spec.app_id.as_str().into())]);
        let proof = jwt::sign(key.expose(), None, claims)?;

        let path = format!("/app/installations/{}/access_tokens", spec.installation_id);
        let (requested_at, body) = (SystemTime::now(), Value::from(narrowed).to_string());
        let response = self.call(Method::POST, &path, &proof, body).await?;
        let response = response.success("GitHub", &["/message"])?;
        let token = http_client::secret_at(&response, "/token")?;
        let ends = response.get("expires_at").and_then(Value::as_str);
        let ends = ends.and_then(http_client::parse_rfc3339);
        let lifetime = time_until(ends.context("the reply has no expiry")?).min(MAX_LIFE);
        Ok(FetchedSecret {
            revocation_handle: Some(token.clone()),
            ..FetchedSecret::new(token, Validity::from_lifetime(requested_at, lifetime))
        })
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        token: &Secret,
        body: String,
    ) -> anyhow::Result<SourceResponse> {
        let request = Request::builder()
            .method(method)
            .header(ACCEPT, "application/vnd.github+json")
            .header(CONTENT_TYPE, "application/json")
            .header(AUTHORIZATION, http_client::bearer(token)?);
        self.server.call(request, path, body).await
    }
}

impl SecretSource for GithubAppSource {
    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(self.mint(context))
    }

    fn revoke<'a>(&'a self, token: &'a Secret) -> SourceFuture<'a, ()> {
        Box::pin(async {
            let call = self.call(Method::DELETE, "/installation/token", token, String::new());
            match call.await? {
                gone if gone.status() == 401 => Ok(()),
                response => response.success("GitHub", &["/message"]).map(drop),
            }
        })
    }

    fn address(&self) -> String {
        self.spec.api.url.clone()
    }
}
