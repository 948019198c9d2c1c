//! The authorization code grant with PKCE (RFC 7636).

use std::collections::HashMap;

use anyhow::{Context, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use url::Url;

use super::discovery::{LoginPlan, ServerMetadata, lists};
use super::error::LoginRefused;
use crate::common::Secret;
use crate::secrets::source::http_client::sanitize_message;
use crate::secrets::source::token_endpoint::{TokenForm, field};

/// One authorization request, and the values that its response is checked against.
pub struct CodeRequest {
    endpoint: Url,
    state: String,
    verifier: String,
}

impl CodeRequest {
    pub fn new(server: &ServerMetadata) -> anyhow::Result<Self> {
        let endpoint = server.authorization_endpoint.as_deref();
        let endpoint = endpoint.context("the server has no login by browser")?;
        ensure!(
            lists(&server.code_challenge_methods_supported, "S256") == Some(true),
            "the authorization server does not state that it supports PKCE with S256"
        );
        Ok(Self {
            endpoint: Url::parse(endpoint)?,
            state: random_text()?,
            verifier: random_text()?,
        })
    }

    /// The endpoint keeps its own parameters, but for those that are set here.
    pub fn url(&self, plan: &LoginPlan, client_id: &str, redirect_url: &str) -> Url {
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, self.verifier.as_bytes()));
        let mut ours = vec![
            ("response_type", "code".into()),
            ("client_id", client_id.into()),
            ("redirect_uri", redirect_url.into()),
            ("state", self.state.clone()),
            ("code_challenge", challenge),
            ("code_challenge_method", "S256".into()),
        ];
        ours.extend(plan.parameters());
        let given = || self.endpoint.query_pairs();
        // OpenID Connect Core §11.
        if plan.is_offline() && given().all(|(name, _)| name != "prompt") {
            ours.push(("prompt", "consent".into()));
        }
        let kept = given().filter(|(name, _)| ours.iter().all(|(own, _)| own != name));
        let mut url = self.endpoint.clone();
        (url.query_pairs_mut().clear().extend_pairs(kept)).extend_pairs(&ours);
        url
    }

    /// Checks the redirect's query, and returns the form that redeems its code.
    pub fn redeem(
        &self,
        server: &ServerMetadata,
        query: &str,
        redirect_url: &str,
    ) -> Result<TokenForm, LoginRefused> {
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
        let is_promised = server.authorization_response_iss_parameter_supported == Some(true);
        match (value("iss"), server.issuer.as_deref()) {
            (Some(stated), Some(issuer)) if stated != issuer => {
                let why = format!("the redirect's `iss` is not {issuer}, where this login began");
                return Err(refused(&why));
            }
            (None, _) if is_promised => {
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
        Ok(vec![
            field("grant_type", "authorization_code"),
            field("code", code),
            field("redirect_uri", redirect_url),
            field("code_verifier", &self.verifier),
        ])
    }
}

fn random_text() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    rand::fill(&mut bytes)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}
