//! The authorization code grant with PKCE (RFC 7636).

use std::collections::HashMap;

use anyhow::{Context, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use url::Url;

use super::discovery::{LoginPlan, lists};
use super::error::LoginRefused;
use crate::common::Secret;
use crate::secrets::source::http_client::sanitize_message;

/// One authorization request, and the values that its response is checked against.
pub struct CodeRequest {
    endpoint: Url,
    issuer: Option<String>,
    /// The server says that it names itself in each redirect.
    promises_iss: bool,
    parameters: Vec<(&'static str, String)>,
    state: String,
    pub verifier: String,
}

impl CodeRequest {
    pub fn new(
        endpoint: Url,
        issuer: Option<String>,
        parameters: Vec<(&'static str, String)>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            endpoint,
            issuer,
            promises_iss: false,
            parameters,
            state: random_text()?,
            verifier: random_text()?,
        })
    }

    pub(super) fn for_login(plan: &LoginPlan) -> anyhow::Result<Self> {
        let server = &plan.server;
        let endpoint = server.authorization_endpoint.as_deref();
        let endpoint = Url::parse(endpoint.context("the server has no login by browser")?)?;
        ensure!(
            lists(&server.code_challenge_methods_supported, "S256") == Some(true),
            "the authorization server does not state that it supports PKCE with S256"
        );
        let mut parameters = plan.parameters();
        // OpenID Connect Core §11.
        if plan.is_offline() && endpoint.query_pairs().all(|(name, _)| name != "prompt") {
            parameters.push(("prompt", "consent".into()));
        }
        Ok(Self {
            promises_iss: server.authorization_response_iss_parameter_supported == Some(true),
            ..Self::new(endpoint, server.issuer.clone(), parameters)?
        })
    }

    /// The endpoint keeps its own parameters, but for those that are set here.
    pub fn url(&self, client_id: &str, redirect_url: &str) -> Url {
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, self.verifier.as_bytes()));
        let mut ours = vec![
            ("response_type", "code".into()),
            ("client_id", client_id.into()),
            ("redirect_uri", redirect_url.into()),
            ("state", self.state.clone()),
            ("code_challenge", challenge),
            ("code_challenge_method", "S256".into()),
        ];
        ours.extend_from_slice(&self.parameters);
        let given = self.endpoint.query_pairs();
        let kept = given.filter(|(name, _)| ours.iter().all(|(own, _)| own != name));
        let mut url = self.endpoint.clone();
        (url.query_pairs_mut().clear().extend_pairs(kept)).extend_pairs(&ours);
        url
    }

    /// Checks the redirect's query, and returns its code.
    pub fn code(&self, query: &str) -> Result<String, LoginRefused> {
        let refused = |why: &str| LoginRefused(why.into());
        let mut pairs = HashMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            if pairs.insert(name, value).is_some() {
                return Err(refused("the redirect repeats a parameter"));
            }
        }
        let value = |name: &str| pairs.get(name).map(|value| &**value);
        if value("state").map(Secret::new) != Some(Secret::new(&self.state)) {
            let why = "the redirect has the wrong `state`, so it does not answer this login";
            return Err(refused(why));
        }
        // RFC 9207 §2.4. Not even an error is believed before this check.
        match (value("iss"), self.issuer.as_deref()) {
            (Some(stated), Some(issuer)) if stated != issuer => {
                let why = format!("the redirect's `iss` is not {issuer}, where this login began");
                return Err(refused(&why));
            }
            (None, _) if self.promises_iss => {
                return Err(refused(
                    "the redirect lacks the `iss` that the server promises",
                ));
            }
            _ => {}
        }
        if let Some(error) = value("error") {
            let reasons = [error].into_iter().chain(value("error_description"));
            let reasons = Vec::from_iter(reasons.map(sanitize_message)).join(": ");
            return Err(refused(&format!("the server refused: {reasons}")));
        }
        let code = value("code").ok_or_else(|| refused("the redirect has no `code`"))?;
        Ok(code.into())
    }
}

fn random_text() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    rand::fill(&mut bytes)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}
