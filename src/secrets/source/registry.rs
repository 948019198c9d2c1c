//! Bearer tokens for a container registry, by the token protocol of the Distribution project.

use std::time::{Duration, SystemTime};

use http::Request;
use http::header::AUTHORIZATION;

use super::http_client::{self, Server};
use super::{Answer, Issuer, Needs};
use crate::common::sandbox::Params;
use crate::secrets::Registry;
use crate::secrets::lease::{Grant, Term, basic_auth};
use crate::secrets::template::Place;

/// The protocol's default when the response states no lifetime.
const DEFAULT_LIFE: Duration = Duration::from_secs(60);

pub struct Realm {
    pub spec: Registry,
    pub needs: Needs,
    pub server: Server,
}

impl Realm {
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn mint(&self, params: &Params) -> anyhow::Result<Grant> {
        let query = self.query(params)?;
        let mut request = Request::builder();
        if let Some((user, password)) = &self.spec.login {
            let password = self.needs.value(password).await?;
            request = request.header(AUTHORIZATION, basic_auth(user, password.expose())?);
        }
        let asked = SystemTime::now();
        let reply = self.server.call(request, &query, String::new()).await?;
        let reply = reply.success("the registry", &["/details", "/errors/0/message"])?;
        let token = http_client::secret_at(&reply, "/access_token")
            .or_else(|_| http_client::secret_at(&reply, "/token"))?;
        let life = http_client::seconds_at(&reply, "/expires_in").filter(|life| !life.is_zero());
        let term = Term::stated(asked, life.unwrap_or(DEFAULT_LIFE));
        Ok(Grant::new(token, term))
    }

    fn query(&self, params: &Params) -> anyhow::Result<String> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.spec.service.iter().map(|name| ("service", name)));
        for scope in &self.spec.scopes {
            query.append_pair("scope", &scope.fill(params, Place::Scope)?);
        }
        let has_query = self.spec.realm.url.contains('?');
        let mark = if has_query { '&' } else { '?' };
        Ok(format!("{mark}{}", query.finish()))
    }
}

impl Issuer for Realm {
    fn fetch<'a>(&'a self, params: &'a Params) -> Answer<'a, Grant> {
        Box::pin(self.mint(params))
    }
}
