//! How to reach Vault: the policy's `vault` block, completed as Vault's own client would.

use std::path::PathBuf;

use super::variable;
use crate::secrets::spec::VaultSettings;

#[derive(Clone)]
pub struct VaultAccess {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// Only without `ca_file`.
    pub ca_folder: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub server_name: Option<String>,
    /// Where `vault login` saves its token, if no other token or login is given.
    pub home_token: Option<PathBuf>,
}

impl VaultAccess {
    pub fn of(settings: &VaultSettings) -> Self {
        let path = |name| std::path::absolute(env_setting(name)?).ok();
        // The gateway dials only TCP.
        let agent = || env_setting("AGENT_ADDR").filter(|url| !url.starts_with("unix:"));
        let ca_file = settings.ca_file.clone().or_else(|| path("CACERT"));
        let has_token = settings.login.is_some()
            || settings.token_file.is_some()
            || env_setting("TOKEN").is_some();
        let home = dirs::home_dir().filter(|_| !has_token);
        Self {
            address: (settings.address.clone().or_else(agent)).or_else(|| env_setting("ADDR")),
            namespace: (settings.namespace.clone()).or_else(|| env_setting("NAMESPACE")),
            ca_folder: path("CAPATH").filter(|_| ca_file.is_none()),
            ca_file,
            client_cert: (settings.client_cert.clone()).or_else(|| path("CLIENT_CERT")),
            client_key: (settings.client_key.clone()).or_else(|| path("CLIENT_KEY")),
            server_name: (settings.server_name.clone()).or_else(|| env_setting("TLS_SERVER_NAME")),
            home_token: home.map(|home| home.join(".vault-token")),
        }
    }
}

/// A setting from the environment. `BAO_` wins, as it does for OpenBao's own client.
pub fn env_setting(name: &str) -> Option<String> {
    variable(&format!("BAO_{name}")).or_else(|| variable(&format!("VAULT_{name}")))
}
