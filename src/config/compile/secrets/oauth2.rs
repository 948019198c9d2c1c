//! Compiles an `oauth2` secret: an access token.

use super::context::{Reader, optional_line};
use crate::common::spanned::{Fault, Position};
use crate::config::settings::secrets::{ClientAuth, JwtBearer, OAuth2, TokenExchange};
use crate::secrets::{self, Flow, Source};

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
