//! Groups of flags, and value parsers, that several commands share.

mod admin;
mod audit_log;
mod audit_selection;
mod ca;
mod gateway;
mod network;
mod policy;
mod state;

use std::net::{AddrParseError, SocketAddr};
use std::time::Duration;

use anyhow::ensure;

pub use admin::AdminFlags;
pub use audit_selection::AuditSelection;
pub use ca::CaFlags;
pub use gateway::GatewayFlags;
pub use network::NetworkFlags;
pub use policy::{DEFAULT_POLICY_FILE, PolicyFlags, load_policy};
pub use state::StateFlags;

/// Parses `IP` or `IP:PORT`. The default port is 53.
pub fn parse_name_server(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse()
        .or_else(|_| Ok(SocketAddr::new(text.parse()?, 53)))
}

pub fn parse_positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}
