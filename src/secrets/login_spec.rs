//! A `login` secret, as the policy describes it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Without `token_url`, the endpoints are discovered from `mcp`, or else from `issuer`.
#[derive(Clone, Debug, PartialEq)]
pub struct LoginSpec {
    pub mcp: Option<String>,
    pub issuer: Option<String>,
    pub authorization_url: Option<String>,
    pub device_url: Option<String>,
    pub token_url: Option<String>,
    pub revocation_url: Option<String>,
    pub redirect_url: Option<String>,
    /// Without one, a client is registered at each login.
    pub client_id: Option<String>,
    pub client_secret: Option<Arc<str>>,
    /// `None` leaves it to the server's metadata.
    pub secret_in_form: Option<bool>,
    pub scopes: Vec<String>,
    pub resource: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub network: LoginNetwork,
}

/// How a login reaches its servers. It is stored with the tokens, so it is a released format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoginNetwork {
    /// The host and port to dial, for each origin that the policy names.
    pub named: BTreeMap<String, (String, u16)>,
    /// The private networks in which other origins may be.
    pub networks: Vec<IpNet>,
    /// Certificates that are trusted beside the system's, in Base64.
    pub roots: Vec<String>,
}

impl LoginSpec {
    /// The URLs that the policy names.
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        let urls = [
            &self.mcp,
            &self.issuer,
            &self.authorization_url,
            &self.device_url,
            &self.token_url,
            &self.revocation_url,
        ];
        urls.into_iter().filter_map(Option::as_deref)
    }
}
