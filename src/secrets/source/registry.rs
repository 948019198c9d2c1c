//! Bearer tokens for a container registry, by the token protocol of the Distribution project.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::Request;
use http::header::AUTHORIZATION;

use super::http_client::{self, Server};
use super::{Answer, Issuer, Needs};
use crate::common::sandbox::Params;
use crate::net::upstream::Dialer;
use crate::secrets::Registry;
use crate::secrets::lease::{Grant, Term, basic_auth};
use crate::secrets::template::Place;

/// What the protocol promises when the reply names no life.
const DEFAULT_LIFE: Duration = Duration::from_secs(60);

pub struct Realm {
    spec: Registry,
    needs: Needs,
    server: Server,
}

impl Realm {
    pub fn new(spec: Registry, needs: Needs, dialer: &Arc<Dialer>) -> Self {
        let server = Server::new(spec.realm.clone(), dialer);
        Self {
            spec,
            needs,
            server,
        }
    }

    #[expect(clippy::disallowed_methods, reason = "shown to the source")]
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
