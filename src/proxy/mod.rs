//! The data path. Every way in ends in `pipeline::handle`, which is the security argument.

mod accept;
mod answer;
mod body;
mod call;
mod client;
mod connect;
mod door;
mod exchange;
mod hop;
mod inbound;
mod leaks;
mod local_user;
mod loopback;
mod namespace;
mod on_drop;
mod peer;
mod pipeline;
mod relay;
mod reply;
mod report;
mod scope;
mod session;
mod share;
mod snapshot;
pub mod socks;
mod upload;
mod upload_window;
mod visitor;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

pub use accept::{BACKLOG, Listeners, accept};
pub use call::RefusalTap;
pub use client::Clients;
pub use door::Door;
pub use inbound::PublishedPort;
pub use namespace::Namespace;
pub use share::Shares;
pub use snapshot::Snapshot;
pub use watchdog::{follow_store, watch};

use crate::access::approval::Approvals;
use crate::access::identity::Identities;
use crate::access::limits::Limits;
use crate::common::sandbox::Sandbox;
use crate::net::tls::Interceptor;
use crate::net::upstream::Dialer;
use crate::store::Store;
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

/// What every connection shares.
pub struct Gateway {
    pub snapshot: ArcSwap<Snapshot>,
    pub interceptor: Interceptor,
    pub audit: audit::Log,
    pub metrics: Arc<Metrics>,
    pub identities: Arc<Identities>,
    pub store: Store,
    pub approvals: Arc<Approvals>,
    pub limits: Limits,
    /// For the gateway's own calls.
    pub dialer: Arc<Dialer>,
    pub clients: Clients,
    pub shares: Shares,
    pub settings: Settings,
    pub refusal_tap: std::sync::OnceLock<RefusalTap>,
}

pub struct Settings {
    /// Every client is this sandbox, with no login.
    pub sandbox: Option<Arc<Sandbox>>,
    /// That sandbox's network, if the gateway can see into it.
    pub namespace: Option<Arc<dyn Namespace>>,
    /// Whether a policy without roles may serve whoever connects.
    pub allow_anonymous: bool,
    /// The uids that a loopback listener serves without a login. `None` is all.
    pub local_users: Option<Vec<u32>>,
    pub max_connections: usize,
    /// For one sandbox's connections, and for its requests in flight.
    pub max_per_sandbox: Option<usize>,
    /// For a request head or a TLS handshake, once it is due.
    pub head_timeout: Duration,
    /// For a connection with no request.
    pub idle_timeout: Duration,
    /// Also print each request for a person to read.
    pub console: bool,
}
