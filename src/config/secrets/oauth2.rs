//! A secret that an OAuth2 server mints.

use schemars::JsonSchema;
use serde::Deserialize;

use super::reader::{Reader, Text, optional_line};
use crate::config::error::{Fault, Position};
use crate::config::yaml::List;
use crate::secrets::{self, Flow, Source};

/// The grant is client credentials, unless `refresh_token`, `jwt_bearer` or `token_exchange` is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    /// The token endpoint. A Google service-account file names its own.
    token_url: Option<Text>,
    /// The client's id.
    client_id: Option<Text>,
    /// The name of a secret that holds the client's secret.
    client_secret: Option<Text>,
    /// Where the client's secret goes. Default: basic.
    client_auth: Option<ClientAuth>,
    /// What to ask for. Default: the server's choice.
    #[serde(default)]
    scopes: List<String>,
    /// Sent as the `audience` parameter.
    audience: Option<Text>,
    /// Sent as the `resource` parameter.
    resource: Option<Text>,
    /// The name of a secret that holds the first refresh token.
    refresh_token: Option<Text>,
    /// Prove who is asking with a signed JWT.
    jwt_bearer: Option<JwtBearer>,
    /// Trade another token for this one.
    token_exchange: Option<TokenExchange>,
    /// Where to revoke an access token that is no longer needed.
    revocation_url: Option<Text>,
    /// A PEM file of CA certificates to trust for the server.
    ca_file: Option<Text>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ClientAuth {
    /// In the Authorization header.
    Basic,
    /// In the form.
    Post,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct JwtBearer {
    /// The name of a secret that holds a key in PEM, or a Google service-account file.
    private_key: Text,
    /// The JWT's `kid`.
    key_id: Option<Text>,
    /// The JWT's `iss`. Default: the service account, or else `client_id`.
    issuer: Option<Text>,
    /// The JWT's `sub`. Default: the issuer, or none for a service account.
    subject: Option<Text>,
    /// The JWT's `aud`. Default: the token endpoint.
    audience: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TokenExchange {
    /// The name of a secret that holds the token to trade.
    subject_token: Text,
    /// A URN, or the last word of a standard one, such as `access_token`. Default: jwt.
    subject_token_type: Option<Text>,
    /// The name of a secret that holds the token of whoever acts for the subject.
    actor_token: Option<Text>,
    /// Default: jwt.
    actor_token_type: Option<Text>,
    /// Default: the server's choice.
    requested_token_type: Option<Text>,
}

impl OAuth2 {
    pub fn compile(&self, at: Position, reader: &mut Reader) -> Result<Source, Fault> {
        let flow = match (&self.refresh_token, &self.jwt_bearer, &self.token_exchange) {
            (None, None, None) => Flow::ClientCredentials,
            (Some(seed), None, None) => Flow::RefreshToken(reader.secret(seed)?),
            (None, Some(typed), None) => typed.compile(reader)?,
            (None, None, Some(typed)) => typed.compile(reader)?,
            _ => {
                let why = "give at most one of `refresh_token`, `jwt_bearer` and `token_exchange`";
                return Err(at.fault(why));
            }
        };
        let fault = if self.token_url.is_none() && self.jwt_bearer.is_none() {
            Some("the key `token_url` is missing")
        } else if self.client_secret.is_some() && self.client_id.is_none() {
            Some("`client_secret` needs a `client_id` beside it")
        } else if flow == Flow::ClientCredentials && self.client_secret.is_none() {
            Some("the client credentials grant needs `client_id` and `client_secret`")
        } else if self.refresh_token.is_some() && self.revocation_url.is_some() {
            Some("`revocation_url` cannot go with `refresh_token`: a server may revoke both tokens")
        } else {
            None
        };
        if let Some(why) = fault {
            return Err(at.fault(why));
        }
        Ok(Source::OAuth2(Box::new(secrets::OAuth2 {
            token_url: reader.optional_url(&self.token_url)?,
            revocation_url: reader.optional_url(&self.revocation_url)?,
            ca_file: reader.path(&self.ca_file)?,
            client_id: optional_line(&self.client_id)?,
            client_secret: reader.optional_secret(&self.client_secret)?,
            secret_in_form: self.client_auth == Some(ClientAuth::Post),
            scopes: reader.narrowing(&self.scopes)?,
            audience: optional_line(&self.audience)?,
            resource: optional_line(&self.resource)?,
            flow,
        })))
    }
}

impl JwtBearer {
    fn compile(&self, reader: &mut Reader) -> Result<Flow, Fault> {
        Ok(Flow::JwtBearer(secrets::JwtBearer {
            private_key: reader.secret(&self.private_key)?,
            key_id: optional_line(&self.key_id)?,
            issuer: optional_line(&self.issuer)?,
            subject: optional_line(&self.subject)?,
            audience: optional_line(&self.audience)?,
        }))
    }
}

impl TokenExchange {
    fn compile(&self, reader: &mut Reader) -> Result<Flow, Fault> {
        let urn = |kind: String| match kind.contains(':') {
            true => kind,
            false => format!("urn:ietf:params:oauth:token-type:{kind}"),
        };
        let kind = |typed| Ok::<_, Fault>(urn(optional_line(typed)?.unwrap_or("jwt".into())));
        let actor = reader.optional_secret(&self.actor_token)?;
        Ok(Flow::TokenExchange(secrets::TokenExchange {
            subject_token: reader.secret(&self.subject_token)?,
            subject_token_type: kind(&self.subject_token_type)?,
            actor: actor.zip(Some(kind(&self.actor_token_type)?)),
            requested_token_type: optional_line(&self.requested_token_type)?.map(urn),
        }))
    }
}
