//! Installation tokens of a GitHub App.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use serde_json::{Map, Value, json};

use super::http_client::{self, Reply, Server};
use super::{Answer, Issuer, Needs, jwt};
use crate::common::sandbox::Params;
use crate::common::secret::Secret;
use crate::secrets::GithubApp;
use crate::secrets::lease::{Grant, Term, left};
use crate::secrets::template::Place;

/// A token lasts an hour by GitHub's clock, whatever ours says.
const MAX_LIFE: Duration = Duration::from_secs(3600);

pub struct App {
    pub spec: GithubApp,
    pub needs: Needs,
    pub server: Server,
}

impl App {
    #[expect(clippy::disallowed_methods, reason = "signs with the key")]
    async fn mint(&self, params: &Params) -> anyhow::Result<Grant> {
        let spec = &self.spec;
        let mut narrowed = Map::new();
        if !spec.repositories.is_empty() {
            let names = (spec.repositories.iter()).map(|name| name.fill(params, Place::Segment));
            narrowed.insert("repositories".into(), names.collect::<Result<_, _>>()?);
        }
        if !spec.permissions.is_empty() {
            narrowed.insert("permissions".into(), json!(spec.permissions));
        }
        let key = self.needs.value(&spec.private_key).await?;
        let claims = Map::from_iter([("iss".into(), spec.app_id.as_str().into())]);
        let proof = jwt::sign(key.expose(), None, claims)?;

        let path = format!("/app/installations/{}/access_tokens", spec.installation_id);
        let (asked, body) = (SystemTime::now(), Value::from(narrowed).to_string());
        let reply = self.call(Method::POST, &path, &proof, body).await?;
        let reply = reply.success("GitHub", &["/message"])?;
        let token = http_client::secret_at(&reply, "/token")?;
        let ends = reply.get("expires_at").and_then(Value::as_str);
        let ends = ends
            .and_then(http_client::time)
            .context("the reply has no expiry")?;
        Ok(Grant {
            handle: Some(token.clone()),
            ..Grant::new(token, Term::stated(asked, left(ends).min(MAX_LIFE)))
        })
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        token: &Secret,
        body: String,
    ) -> anyhow::Result<Reply> {
        let request = Request::builder()
            .method(method)
            .header(ACCEPT, "application/vnd.github+json")
            .header(CONTENT_TYPE, "application/json")
            .header(AUTHORIZATION, http_client::bearer(token)?);
        self.server.call(request, path, body).await
    }
}

impl Issuer for App {
    fn fetch<'a>(&'a self, params: &'a Params) -> Answer<'a, Grant> {
        Box::pin(self.mint(params))
    }

    fn revoke<'a>(&'a self, token: &'a Secret) -> Answer<'a, ()> {
        Box::pin(async {
            let call = self.call(Method::DELETE, "/installation/token", token, String::new());
            match call.await? {
                gone if gone.status() == 401 => Ok(()),
                reply => reply.success("GitHub", &["/message"]).map(drop),
            }
        })
    }

    fn address(&self) -> String {
        self.spec.api.url.clone()
    }
}
