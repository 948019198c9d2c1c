//! Where and how a gateway runs. What it allows is set by the policy.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Listen;
use crate::common::Sandbox;
use crate::net::tls;
use crate::net::upstream::ParentProxy;
use crate::telemetry::{audit, otlp};
use crate::{config, proxy, store};

pub type PolicyValidator = Arc<dyn Fn(&config::Config) -> anyhow::Result<()> + Send + Sync>;

pub struct AppOptions {
    pub source: config::PolicySource,
    /// Called before a policy takes effect, at start-up and at each reload.
    pub validate_policy: PolicyValidator,
    pub state_dir: PathBuf,
    pub listen: Listen,
    pub tls: Option<Arc<tls::RenewableCert>>,
    pub admin: SocketAddr,
    pub admin_tls: Option<Arc<tls::RenewableCert>>,
    /// A file of named tokens for the admin API.
    pub operators: Option<PathBuf>,
    pub oidc: Option<super::admin::OidcSettings>,
    /// The proxy's URL as sandboxes see it, if that is not the listen address.
    pub advertise: Option<String>,
    pub transparent: Vec<SocketAddr>,
    pub postgres_listen: Vec<SocketAddr>,
    pub connector_listen: Option<SocketAddr>,
    pub connector_tls: Option<Arc<tls::RenewableCert>>,
    /// Pre-bound listeners for a sandbox that `run` started.
    pub listeners: Vec<(std::net::TcpListener, proxy::ListenerKind)>,
    pub dns_listen: Vec<SocketAddr>,
    pub dns_answers: Vec<IpAddr>,
    /// Without roles, the other users that a loopback listener serves. Empty adds none.
    pub agent_uids: Vec<u32>,
    pub store: store::StoreLocation,
    /// Every client is this sandbox, with no login.
    pub sandbox: Option<Arc<Sandbox>>,
    pub imported_ca: Option<tls::ImportedCa>,
    /// The CA, if the caller has opened it already.
    pub authority: Option<tls::CertificateAuthority>,
    pub audit_log: audit::LogDestination,
    pub audit_key: Option<PathBuf>,
    /// Its name in each audit record.
    pub gateway_name: Option<String>,
    pub audit_rotation: audit::Rotation,
    pub otlp: Option<otlp::OtlpCollector>,
    pub dns: Option<SocketAddr>,
    pub parent: Option<ParentProxy>,
    pub proxy: proxy::ProxySettings,
}

impl AppOptions {
    /// With the admin listener on a free loopback port.
    pub fn new(source: config::PolicySource, state_dir: PathBuf, listen: Listen) -> Self {
        Self {
            source,
            validate_policy: Arc::new(|_| Ok(())),
            listen,
            tls: None,
            admin: ([127, 0, 0, 1], 0).into(),
            admin_tls: None,
            operators: None,
            oidc: None,
            gateway_name: None,
            advertise: None,
            transparent: Vec::new(),
            postgres_listen: Vec::new(),
            connector_listen: None,
            connector_tls: None,
            listeners: Vec::new(),
            dns_listen: Vec::new(),
            dns_answers: Vec::new(),
            agent_uids: Vec::new(),
            store: store::StoreLocation::default(),
            sandbox: None,
            imported_ca: None,
            authority: None,
            audit_log: audit::LogDestination::File(state_dir.join("audit.jsonl")),
            audit_key: None,
            audit_rotation: audit::Rotation::default(),
            otlp: None,
            state_dir: state_dir.clone(),
            dns: None,
            parent: None,
            proxy: proxy::ProxySettings {
                sandbox: None,
                namespace: None,
                allow_anonymous: false,
                advertise: String::new(),
                local_users: None,
                spool_folder: state_dir.as_path().into(),
                max_per_sandbox: None,
                max_connections: 400,
                head_timeout: Duration::from_secs(30),
                idle_timeout: Duration::from_secs(10 * 60),
                console: false,
            },
        }
    }
}

/// Keystile's folder under the platform's folder for state.
pub fn default_state_dir() -> Option<PathBuf> {
    let parent = dirs::state_dir().or_else(dirs::data_local_dir)?;
    Some(parent.join("keystile"))
}
