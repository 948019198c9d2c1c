//! Which sandbox is calling, and whether it still may: tokens, networks, JWTs, certificates,
//! revocations and blocked hosts.
//!
//! The store is the source of truth. Every change is written there and read back by `store_sync`,
//! so this process learns of its own changes as it does of another's. Requests read only memory.

mod blocklist;
mod certificate;
mod children;
mod expiry;
mod expiry_queue;
mod jwks;
mod jwt;
mod labels;
mod login;
mod manage;
mod manage_blocks;
mod proof;
mod record;
mod registration;
mod store_sync;
mod table;
mod token;
mod unsaved;
mod verified;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use parking_lot::RwLock;
use prometheus::{IntGauge, IntGaugeVec};

pub use blocklist::BlockedHost;
pub use labels::check_labels;
pub use login::ClientCredentials;
pub use manage::{CreateSandbox, IdentityError, IssuedToken};
pub use record::SandboxSummary;
pub use token::{TokenDigest, password};
pub use unsaved::AppliedChange;
pub use verified::VerifiedIdentity;

use crate::common::{Refusal, Sandbox};
use crate::net::upstream::Dialer;
use crate::store::{MergeRule, Store};
use crate::telemetry::audit;
use crate::telemetry::metrics::{Metrics, opts};

/// Lives across reloads of the policy.
pub struct Identities {
    store: Store,
    audit: audit::AuditLog,
    table: RwLock<table::SandboxTable>,
    blocks: RwLock<blocklist::Blocklist>,
    unsaved: unsaved::UnsavedChanges,
    jwks: jwks::JwksCache,
    anonymous: Arc<Sandbox>,
    position: tokio::sync::Mutex<store_sync::SyncPosition>,
    /// The store has not answered for a while, so a revocation may have been missed.
    stale: AtomicBool,
    gauges: IdentityGauges,
    registrations: registration::Registrations,
}

impl Identities {
    pub async fn start(
        store: Store,
        dialer: Arc<Dialer>,
        audit: audit::AuditLog,
        metrics: &Metrics,
    ) -> anyhow::Result<Arc<Self>> {
        let identities = Self {
            store,
            audit,
            table: RwLock::default(),
            blocks: RwLock::default(),
            unsaved: unsaved::UnsavedChanges::default(),
            jwks: jwks::JwksCache::new(dialer, metrics)?,
            anonymous: Arc::new(Sandbox::anonymous()),
            position: tokio::sync::Mutex::default(),
            stale: AtomicBool::new(false),
            gauges: IdentityGauges::new(metrics)?,
            registrations: registration::Registrations::default(),
        };
        (identities.load().await).context("cannot read the sandboxes in the store")?;
        Ok(Arc::new(identities))
    }

    /// Lets the one sandbox of `run`, which has no record, have children.
    pub fn adopt(&self, sandbox: Arc<Sandbox>) {
        self.table.write().adopt(sandbox);
    }

    /// Runs until it is dropped.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.poll_store(), self.sweep(), self.retry_unsaved());
    }
}

struct IdentityGauges {
    sandboxes: IntGaugeVec,
    blocks: IntGauge,
    stale: IntGauge,
    lost: IntGauge,
    unsaved: IntGauge,
}

impl IdentityGauges {
    fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let sandboxes = opts("sandboxes", "Live sandboxes, by how they are identified.");
        Ok(Self {
            sandboxes: metrics.register(IntGaugeVec::new(sandboxes, &["kind"]))?,
            blocks: metrics.gauge("blocked_hosts", "Hosts blocked by `keystile block`.")?,
            lost: metrics.gauge(
                "store_lost",
                "1 while the store has lost data and that has not been accepted.",
            )?,
            unsaved: metrics.gauge(
                "store_unsaved",
                "Revocations and blocks that are in force here and not yet in the store.",
            )?,
            stale: metrics.gauge(
                "sandboxes_stale",
                "1 while sandboxes are refused because the store cannot be read.",
            )?,
        })
    }
}

/// How sandboxes and blocks are merged after the store loses data.
pub fn merge_rules() -> Vec<MergeRule> {
    vec![
        MergeRule::with(record::KIND, record::merge).permanent_if(record::is_revoked),
        MergeRule::newest(blocklist::KIND),
    ]
}

fn unauthenticated(why: &'static str) -> Refusal {
    Refusal::Unauthenticated(why.into())
}
