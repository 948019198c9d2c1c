//! Which sandbox is calling, and whether it still may: tokens, networks, JWTs, revocations and
//! blocked hosts.
//!
//! The store is the source of truth. Every change is written there and read back by `sync`, so this
//! process learns of its own changes as it does of another's. Requests read only memory.

mod blocklist;
mod blocks;
mod expiry_queue;
mod jwks;
mod jwt;
mod login;
mod manage;
mod record;
mod registration;
mod sweep;
mod sync;
mod table;
mod token;
mod unsaved;
mod verified;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use parking_lot::RwLock;

pub use blocklist::BlockedHost;
pub use manage::{CreateSandbox, Error, IssuedToken};
pub use record::SandboxSummary;
pub use token::{TokenDigest, password, random_hex};
pub use unsaved::AppliedChange;
pub use verified::VerifiedIdentity;

use crate::common::{Refusal, Sandbox};
use crate::net::upstream::Dialer;
use crate::store::{MergeRule, Store};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

/// Lives across reloads of the policy.
pub struct Identities {
    store: Store,
    audit: audit::AuditLog,
    table: RwLock<table::SandboxTable>,
    blocks: RwLock<blocklist::Blocklist>,
    unsaved: unsaved::UnsavedChanges,
    jwks: jwks::JwksCache,
    anonymous: Arc<Sandbox>,
    position: tokio::sync::Mutex<sync::SyncPosition>,
    /// The store has not answered for a while, so a revocation may have been missed.
    stale: AtomicBool,
    gauges: sweep::IdentityGauges,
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
            gauges: sweep::IdentityGauges::new(metrics)?,
            registrations: registration::Registrations::default(),
        };
        (identities.load().await).context("cannot read the sandboxes in the store")?;
        Ok(Arc::new(identities))
    }

    /// Runs until it is dropped.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.poll_store(), self.sweep(), self.retry_unsaved());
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
