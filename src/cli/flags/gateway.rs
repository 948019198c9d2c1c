//! Flags of the commands that run a gateway.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use super::audit_log::AuditFlags;
use super::{CaFlags, NetworkFlags, PolicyFlags, StateFlags};
use crate::app::{self, Listen};
use crate::cli::acceptance::Acceptance;
use crate::cli::output::logging;
use crate::store::StoreLocation;
use crate::telemetry::audit::LogDestination;

#[derive(clap::Args)]
pub struct GatewayFlags {
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    ca: CaFlags,
    /// Audit log, or - for standard output [default: a file in the state folder]
    #[arg(long, env = "KEYSTILE_AUDIT_LOG", value_name = "FILE")]
    pub audit_log: Option<PathBuf>,
    #[command(flatten)]
    audit: AuditFlags,
    /// Where sandboxes, approvals and budgets are kept: embedded, or a redis:// or rediss:// URL
    ///
    /// The URL takes ?password_file=FILE, ca_file=FILE, client_cert=FILE, client_key=FILE and
    /// prefix=TEXT. The password may also be in KEYSTILE_STORE_PASSWORD.
    #[arg(long, env = "KEYSTILE_STORE", value_name = "URL")]
    #[arg(default_value = "embedded", hide_env_values = true)]
    store: StoreLocation,
    #[command(flatten)]
    network: NetworkFlags,
    /// Serve whoever reaches the port without a login: other users, and other machines
    #[arg(long, env = "KEYSTILE_ALLOW_ANONYMOUS", value_parser = clap::builder::BoolishValueParser::new())]
    allow_anonymous: bool,
    /// Most client connections at once
    #[arg(long, env = "KEYSTILE_MAX_CONNECTIONS", value_name = "N")]
    #[arg(default_value = "20000")]
    max_connections: NonZeroUsize,
    /// Time that a client has for a request's headers or a TLS handshake
    #[arg(long, env = "KEYSTILE_HEAD_TIMEOUT", value_name = "D", default_value = "30s", value_parser = humantime::parse_duration)]
    head_timeout: Duration,
    /// Time after which a client's connection with no request in flight is closed
    #[arg(long, env = "KEYSTILE_IDLE_TIMEOUT", value_name = "D", default_value = "10m", value_parser = humantime::parse_duration)]
    idle_timeout: Duration,
    /// How much to say on standard error [default: info for serve, warn for run]
    #[arg(long, env = "KEYSTILE_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: Option<logging::LogLevel>,
}

impl GatewayFlags {
    pub fn options(&self, listen: Listen) -> anyhow::Result<app::AppOptions> {
        let mut options = self.options_without_acceptance(listen)?;
        if self.policy.is_implicit() {
            let acceptance = Acceptance::obtain(&options.source.load()?, true, &options.state_dir)?;
            options.validate_policy = acceptance.into_validator();
        }
        Ok(options)
    }

    /// The caller must obtain the policy's `Acceptance` and set `validate_policy`.
    pub fn options_without_acceptance(&self, listen: Listen) -> anyhow::Result<app::AppOptions> {
        let mut options = app::AppOptions::new(self.policy.source(), self.state.dir()?, listen);
        match &self.audit_log {
            Some(path) if path.as_os_str() == "-" => options.audit_log = LogDestination::Stdout,
            Some(path) => options.audit_log = LogDestination::File(path.clone()),
            None => {}
        }
        self.audit.apply(&mut options)?;
        options.imported_ca = self.ca.imported();
        options.store = self.store.clone();
        options.dns = self.network.dns;
        options.parent = self.network.parent()?;
        options.proxy.max_connections = app::connection_cap(self.max_connections.get());
        options.proxy.allow_anonymous = self.allow_anonymous;
        options.proxy.head_timeout = self.head_timeout;
        options.proxy.idle_timeout = self.idle_timeout;
        Ok(options)
    }

    /// Files named by these flags that a sandbox must not read.
    pub fn private_files(&self) -> Vec<PathBuf> {
        let ca_key = self.ca.imported().map(|imported| imported.key);
        let parent_password = self.network.parent_proxy_password_file.clone();
        let files = [ca_key, parent_password].into_iter();
        let files = files.chain(self.store.private_files());
        files.chain(self.audit.private_files()).flatten().collect()
    }
}
