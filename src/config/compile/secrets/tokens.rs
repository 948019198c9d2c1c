//! Compiles the secrets that a token endpoint issues: `oauth2`, `github_app` and `registry`.

use jsonwebtoken::Algorithm;

use super::context::SecretContext;
use crate::common::spanned::{Diagnostic, Position};
use crate::config::settings::{
    ClientAssertionSyntax, ClientAuthSyntax, GithubAppSyntax, JwtBearerSyntax, OAuth2Syntax,
    RegistrySyntax, TokenExchangeSyntax,
};
use crate::config::values::{line, optional, optional_line};
use crate::secrets::{self, ClientAssertion, OAuth2Flow, SourceEndpoint, SourceSpec};

impl OAuth2Syntax {
    pub fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<SourceSpec, Diagnostic> {
        let flow = match (&self.refresh_token, &self.jwt_bearer, &self.token_exchange) {
            (None, None, None) => OAuth2Flow::ClientCredentials,
            (Some(seed), None, None) => OAuth2Flow::RefreshToken(context.secret(seed)?),
            (None, Some(typed), None) => typed.compile(context)?,
            (None, None, Some(typed)) => typed.compile(context)?,
            _ => {
                let why = "give at most one of `refresh_token`, `jwt_bearer` and `token_exchange`";
                return Err(at.error(why));
            }
        };
        let has_assertion = self.client_assertion.is_some();
        let fault = if self.token_url.is_none() && self.jwt_bearer.is_none() {
            Some("the key `token_url` is missing")
        } else if self.client_secret.is_some() && self.client_id.is_none() {
            Some("`client_secret` needs a `client_id` beside it")
        } else if has_assertion && (self.client_id.is_none() || self.token_url.is_none()) {
            Some("`client_assertion` needs a `client_id` and a `token_url` beside it")
        } else if has_assertion && (self.client_secret.is_some() || self.client_auth.is_some()) {
            Some("`client_assertion` takes the place of `client_secret` and `client_auth`")
        } else if flow == OAuth2Flow::ClientCredentials
            && self.client_secret.is_none()
            && !has_assertion
        {
            Some(
                "the client credentials grant needs `client_id` and `client_secret`, or `client_id` and `client_assertion`",
            )
        } else if self.refresh_token.is_some() && self.revocation_url.is_some() {
            Some("`revocation_url` cannot go with `refresh_token`: a server may revoke both tokens")
        } else {
            None
        };
        if let Some(why) = fault {
            return Err(at.error(why));
        }
        Ok(SourceSpec::OAuth2(Box::new(secrets::OAuth2Spec {
            token_url: context.optional_url(&self.token_url)?,
            revocation_url: context.optional_url(&self.revocation_url)?,
            ca_file: context.path(&self.ca_file)?,
            client_id: optional_line(&self.client_id)?,
            client_secret: context.optional_secret(&self.client_secret)?,
            client_assertion: (self.client_assertion.as_ref())
                .map(|typed| typed.compile(typed.at, context))
                .transpose()?,
            secret_in_form: self.client_auth == Some(ClientAuthSyntax::Post),
            scopes: context.restriction_list(&self.scopes)?,
            audience: optional_line(&self.audience)?,
            resource: optional_line(&self.resource)?,
            flow,
        })))
    }
}

impl ClientAssertionSyntax {
    fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<ClientAssertion, Diagnostic> {
        let token = context.token(&self.token_file, &self.token)?;
        let options = [
            &self.certificate,
            &self.key_id,
            &self.audience,
            &self.algorithm,
        ];
        let first_option = options.into_iter().flatten().next();
        match (&self.private_key, token, first_option) {
            (None, Some(token), None) => Ok(ClientAssertion::Token(token)),
            (None, Some(_), Some(option)) => {
                Err(option.error("a token is sent as it is, so this goes with `private_key` only"))
            }
            (Some(private_key), None, _) => Ok(ClientAssertion::Signed(secrets::SignedAssertion {
                private_key: context.secret(private_key)?,
                certificate: context.optional_secret(&self.certificate)?,
                key_id: optional_line(&self.key_id)?,
                audience: optional_line(&self.audience)?,
                algorithm: optional(&self.algorithm, |name| match name {
                    "RS256" => Ok(Algorithm::RS256),
                    "PS256" => Ok(Algorithm::PS256),
                    "ES256" => Ok(Algorithm::ES256),
                    _ => Err("expected `RS256`, `PS256` or `ES256`"),
                })?,
            })),
            _ => Err(at.error("give exactly one of `private_key`, `token_file` and `token`")),
        }
    }
}

impl JwtBearerSyntax {
    fn compile(&self, context: &mut SecretContext) -> Result<OAuth2Flow, Diagnostic> {
        Ok(OAuth2Flow::JwtBearer(secrets::JwtBearerSpec {
            private_key: context.secret(&self.private_key)?,
            key_id: optional_line(&self.key_id)?,
            issuer: optional_line(&self.issuer)?,
            subject: optional_line(&self.subject)?,
            audience: optional_line(&self.audience)?,
        }))
    }
}

impl TokenExchangeSyntax {
    fn compile(&self, context: &mut SecretContext) -> Result<OAuth2Flow, Diagnostic> {
        let urn = |kind: String| match kind.contains(':') {
            true => kind,
            false => format!("urn:ietf:params:oauth:token-type:{kind}"),
        };
        let kind = |typed| Ok::<_, Diagnostic>(urn(optional_line(typed)?.unwrap_or("jwt".into())));
        let actor = context.optional_secret(&self.actor_token)?;
        Ok(OAuth2Flow::TokenExchange(secrets::TokenExchangeSpec {
            subject_token: context.secret(&self.subject_token)?,
            subject_token_type: kind(&self.subject_token_type)?,
            actor: actor.zip(Some(kind(&self.actor_token_type)?)),
            requested_token_type: optional_line(&self.requested_token_type)?.map(urn),
        }))
    }
}

const GITHUB_API: &str = "https://api.github.com";

impl GithubAppSyntax {
    pub fn compile(&self, context: &mut SecretContext) -> Result<SourceSpec, Diagnostic> {
        if let Some(name) = (self.repositories.items.iter()).find(|name| name.contains('/')) {
            let why = "give the repository's name alone; its owner is the installation's";
            return Err(name.error(why));
        }
        if let Some(empty) = self.permissions.as_ref().filter(|map| map.0.is_empty()) {
            let why = "an empty map would narrow nothing; fill it or remove the key";
            return Err(empty.error(why));
        }
        let permissions = self.permissions.iter().flat_map(|map| &map.0);
        let permissions = permissions.map(|(name, level)| match level.as_str() {
            "read" | "write" | "admin" => Ok((line(name)?, level.value.clone())),
            _ => Err(level.error("expected `read`, `write` or `admin`")),
        });
        Ok(SourceSpec::GithubApp(secrets::GithubAppSpec {
            api: context.endpoint(&self.api_url, GITHUB_API, &self.ca_file)?,
            app_id: line(&self.app_id)?,
            installation_id: self.installation_id,
            private_key: context.secret(&self.private_key)?,
            repositories: context.restriction_list(&self.repositories)?,
            permissions: permissions.collect::<Result<_, _>>()?,
        }))
    }
}

impl RegistrySyntax {
    pub fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<SourceSpec, Diagnostic> {
        let login = match (&self.username, &self.password) {
            (Some(user), Some(password)) => Some((line(user)?, context.secret(password)?)),
            (None, None) => None,
            _ => return Err(at.error("`username` and `password` go together")),
        };
        Ok(SourceSpec::Registry(secrets::RegistrySpec {
            realm: SourceEndpoint {
                url: context.url(&self.realm)?,
                ca_file: context.path(&self.ca_file)?,
            },
            service: optional_line(&self.service)?,
            login,
            scopes: context.restriction_list(&self.scope)?,
        }))
    }
}
