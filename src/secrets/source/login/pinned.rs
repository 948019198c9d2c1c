//! What a login keeps in the store. Its tokens go only to the endpoints recorded here, whatever a
//! policy or a server says later.

use std::sync::Arc;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::registration::LoginClient;
use super::servers::LoginServers;
use crate::common::Secret;
use crate::net::upstream::Dialer;
use crate::secrets::LoginNetwork;

/// A released format: add fields, never rename them.
#[derive(Serialize, Deserialize)]
pub struct PinnedLogin {
    pub token_url: String,
    pub revocation_url: Option<String>,
    pub resource: Option<String>,
    pub network: LoginNetwork,
    pub client: LoginClient,
    /// The first tokens. Those that replace them are kept with their `Grant`.
    pub access_token: String,
    pub refresh_token: Option<String>,
}

impl PinnedLogin {
    /// The parser's message is dropped, since it may quote a token.
    #[expect(clippy::disallowed_methods, reason = "parsed for its tokens")]
    pub fn decode(value: &Secret) -> anyhow::Result<Self> {
        let login = serde_json::from_str(value.expose()).ok();
        login.context("the stored login is not readable")
    }

    pub fn encode(&self) -> anyhow::Result<Secret> {
        Ok(Secret::new(serde_json::to_string(self)?))
    }

    pub fn seed(&self) -> Option<Secret> {
        self.refresh_token.as_ref().map(Secret::new)
    }

    pub fn servers<'a>(&'a self, dialer: &'a Arc<Dialer>) -> LoginServers<'a> {
        let network = &self.network;
        LoginServers { network, dialer }
    }
}
