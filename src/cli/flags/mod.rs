//! Groups of flags, and value parsers, that several commands share.

mod admin;
mod audit_log;
mod audit_selection;
mod gateway;
mod network;
mod oidc;
mod policy;

use std::net::{AddrParseError, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::net::tls;

pub use admin::AdminFlags;
pub use audit_selection::AuditSelection;
pub use gateway::GatewayFlags;
pub use network::NetworkFlags;
pub use oidc::OidcFlags;
pub use policy::{DEFAULT_POLICY_FILE, PolicyFlags};

#[derive(Clone, clap::Args)]
pub struct StateFlags {
    /// Folder for the CA, the admin token and the store [default: the platform's state folder]
    #[arg(long, env = "KEYSTILE_STATE_DIR", value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

impl StateFlags {
    pub fn dir(&self) -> anyhow::Result<PathBuf> {
        let dir = (self.state_dir.clone())
            .or_else(crate::app::default_state_dir)
            .context("there is no home folder to keep state in; pass --state-dir")?;
        Ok(std::path::absolute(dir)?)
    }
}

#[derive(clap::Args)]
pub struct CaFlags {
    /// Sign with this CA (PEM): a root, or an intermediate with its chain [default: make one]
    #[arg(long, env = "KEYSTILE_CA_CERT", value_name = "FILE")]
    #[arg(requires = "ca_key")]
    ca_cert: Option<PathBuf>,
    /// That CA's private key (PEM): RSA or EC, with no passphrase
    #[arg(long, env = "KEYSTILE_CA_KEY", value_name = "FILE")]
    #[arg(requires = "ca_cert")]
    ca_key: Option<PathBuf>,
}

impl CaFlags {
    pub fn imported(&self) -> Option<tls::ImportedCa> {
        let (cert, key) = self.ca_cert.clone().zip(self.ca_key.clone())?;
        Some(tls::ImportedCa { cert, key })
    }
}

/// Parses `IP` or `IP:PORT`. The default port is 53.
pub fn parse_name_server(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse()
        .or_else(|_| Ok(SocketAddr::new(text.parse()?, 53)))
}

pub fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

pub fn parse_positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}
