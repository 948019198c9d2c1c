//! Calls an OAuth2 server's token or revocation endpoint as a client, and reads the response.

use std::time::{Duration, SystemTime};

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use serde_json::Value;

use super::http_client::{self, SourceClient};
use crate::common::Secret;
use crate::secrets::lease::{Validity, basic_auth};

/// For a token whose response states no lifetime.
const DEFAULT_TTL: Duration = Duration::from_secs(600);
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub type TokenForm = Vec<(&'static str, Secret)>;

pub struct OAuth2Client {
    pub id: Option<String>,
    pub proof: ClientProof,
}

/// How a client authenticates: RFC 6749 §2.3.1 and RFC 7523 §2.2.
pub enum ClientProof {
    None,
    Basic(Secret),
    Post(Secret),
    Assertion(Secret),
}

/// An error response: RFC 6749 §5.2.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct TokenEndpointError {
    code: Option<String>,
    message: String,
}

impl OAuth2Client {
    #[expect(clippy::disallowed_methods, reason = "sent to the source")]
    pub async fn post(&self, server: &SourceClient, mut form: TokenForm) -> anyhow::Result<Value> {
        let mut request = Request::builder()
            .method(Method::POST)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        if !matches!(self.proof, ClientProof::Basic(_)) {
            form.extend(self.id.iter().map(|id| field("client_id", id)));
        }
        match &self.proof {
            ClientProof::None => {}
            ClientProof::Basic(secret) => {
                let encode = |text: &str| -> String {
                    form_urlencoded::byte_serialize(text.as_bytes()).collect()
                };
                let id = self.id.as_deref().unwrap_or_default();
                let login = basic_auth(&encode(id), &encode(secret.expose()))?;
                request = request.header(AUTHORIZATION, login);
            }
            ClientProof::Post(secret) => form.push(("client_secret", secret.clone())),
            ClientProof::Assertion(jwt) => {
                form.push(field("client_assertion_type", ASSERTION_TYPE));
                form.push(("client_assertion", jwt.clone()));
            }
        }
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(form.iter().map(|(name, value)| (name, value.expose())))
            .finish();
        let response = server.call(request, "", body).await?;
        let body = response.0.body();
        let code = body.get("error").and_then(Value::as_str);
        // GitHub and Slack report errors with the status 200.
        if response.0.status().is_success()
            && (code.is_none() || body.get("access_token").is_some())
        {
            return Ok(response.0.into_body());
        }
        let error = response.error(
            "the authorization server",
            &["/error", "/error_description"],
        );
        let (code, message) = (code.map(Into::into), error.to_string());
        Err(TokenEndpointError { code, message }.into())
    }
}

/// The `error` of the response that made `OAuth2Client::post` fail, such as `invalid_grant`.
pub fn error_code(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<TokenEndpointError>()?.code.as_deref()
}

/// Reads a token response: RFC 6749 §5.1.
pub fn access_token(
    response: &Value,
    requested_at: SystemTime,
    ttl: Option<Duration>,
) -> anyhow::Result<(Secret, Validity)> {
    let token = http_client::secret_at(response, "/access_token")?;
    let life = http_client::seconds_at(response, "/expires_in").filter(|life| !life.is_zero());
    let validity = match life {
        Some(life) => Validity::from_lifetime(requested_at, life),
        None => Validity::from_ttl(ttl.unwrap_or(DEFAULT_TTL)),
    };
    Ok((token, validity))
}

pub fn field(name: &'static str, text: &str) -> (&'static str, Secret) {
    (name, Secret::new(text))
}
