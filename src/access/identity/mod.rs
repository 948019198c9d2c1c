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

pub use blocklist::Block;
pub use manage::{Error, Issued, Order};
pub use record::Summary;
pub use token::{Digest, password, random_hex};
pub use unsaved::Applied;
pub use verified::Pass;

use crate::common::refusal::Refusal;
use crate::common::sandbox::Sandbox;
use crate::net::upstream::Dialer;
use crate::store::{Merge, Store};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;

/// Lives across reloads of the policy.
pub struct Identities {
    store: Store,
    audit: audit::Log,
    table: RwLock<table::Table>,
    blocks: RwLock<blocklist::Blocks>,
    unsaved: unsaved::Unsaved,
    issuers: jwks::Issuers,
    anonymous: Arc<Sandbox>,
    position: tokio::sync::Mutex<sync::Position>,
    /// The store has not answered for a while, so a revocation may have been missed.
    stale: AtomicBool,
    gauges: sweep::Gauges,
    first_sights: registration::FirstSights,
}

impl Identities {
    pub async fn start(
        store: Store,
        dialer: Arc<Dialer>,
        audit: audit::Log,
        metrics: &Metrics,
    ) -> anyhow::Result<Arc<Self>> {
        let identities = Self {
            store,
            audit,
            table: RwLock::default(),
            blocks: RwLock::default(),
            unsaved: unsaved::Unsaved::default(),
            issuers: jwks::Issuers::new(dialer, metrics)?,
            anonymous: Arc::new(Sandbox::anonymous()),
            position: tokio::sync::Mutex::default(),
            stale: AtomicBool::new(false),
            gauges: sweep::Gauges::new(metrics)?,
            first_sights: registration::FirstSights::default(),
        };
        (identities.load().await).context("cannot read the sandboxes in the store")?;
        Ok(Arc::new(identities))
    }

    /// Runs until it is dropped.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.follow(), self.sweep(), self.retry_unsaved());
    }
}

/// How sandboxes and blocks are merged after the store loses data.
pub fn merges() -> Vec<Merge> {
    vec![
        Merge::with(record::KIND, record::merge).permanent_if(record::is_revoked),
        Merge::newest(blocklist::KIND),
    ]
}

fn unauthenticated(why: &'static str) -> Refusal {
    Refusal::Unauthenticated(why.into())
}
