//! Bearer tokens for a container registry, by the token protocol of the Distribution project.

use std::time::{Duration, SystemTime};

use http::Request;
use http::header::AUTHORIZATION;

use super::http_client::{self, SourceClient};
use super::{FetchContext, SecretSource, SourceFuture};
use crate::common::Params;
use crate::secrets::RegistrySpec;
use crate::secrets::lease::{FetchedSecret, Validity, basic_auth};
use crate::secrets::template::ParamSyntax;

/// The protocol's default when the response states no lifetime.
const DEFAULT_LIFE: Duration = Duration::from_secs(60);

pub struct RegistrySource {
    pub spec: RegistrySpec,
    pub server: SourceClient,
}

impl RegistrySource {
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    async fn mint(&self, context: &FetchContext<'_>) -> anyhow::Result<FetchedSecret> {
        let params = context.params();
        let query = self.query(params)?;
        let mut request = Request::builder();
        if let Some((user, password)) = &self.spec.login {
            let password = context.value(password).await?;
            request = request.header(AUTHORIZATION, basic_auth(user, password.expose())?);
        }
        let requested_at = SystemTime::now();
        let response = self.server.call(request, &query, String::new()).await?;
        let response = response.success("the registry", &["/details", "/errors/0/message"])?;
        let token = http_client::secret_at(&response, "/access_token")
            .or_else(|_| http_client::secret_at(&response, "/token"))?;
        let life = http_client::seconds_at(&response, "/expires_in").filter(|life| !life.is_zero());
        let validity = Validity::from_lifetime(requested_at, life.unwrap_or(DEFAULT_LIFE));
        Ok(FetchedSecret::new(token, validity))
    }

    fn query(&self, params: &Params) -> anyhow::Result<String> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.spec.service.iter().map(|name| ("service", name)));
        for scope in &self.spec.scopes {
            query.append_pair("scope", &scope.fill(params, ParamSyntax::Scope)?);
        }
        let has_query = self.spec.realm.url.contains('?');
        let mark = if has_query { '&' } else { '?' };
        Ok(format!("{mark}{}", query.finish()))
    }
}

impl SecretSource for RegistrySource {
    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(self.mint(context))
    }
}
