//! Which sandbox is calling, and whether it still may: tokens, networks, JWTs, revocations and
//! blocked hosts.
//!
//! The store holds the truth. Every change is written there and comes back through `follow`, so this
//! process learns of its own changes in the same way as of another's. Requests read only memory.

mod agenda;
mod blocks;
mod first_sights;
mod follow;
mod jwt;
mod keys;
mod login;
mod manage;
mod pass;
mod record;
mod table;
mod token;
mod unsaved;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use parking_lot::RwLock;

pub use blocks::Block;
pub use manage::{Error, Issued, Order};
pub use pass::Pass;
pub use record::Summary;
pub use token::{Digest, password, random_hex};
pub use unsaved::Applied;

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
    blocks: RwLock<blocks::Blocks>,
    unsaved: unsaved::Unsaved,
    issuers: keys::Issuers,
    anonymous: Arc<Sandbox>,
    position: tokio::sync::Mutex<follow::Position>,
    /// The store has not answered for a while, so a revocation may have been missed.
    stale: AtomicBool,
    gauges: follow::Gauges,
    first_sights: first_sights::FirstSights,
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
            issuers: keys::Issuers::new(dialer, metrics)?,
            anonymous: Arc::new(Sandbox::anonymous()),
            position: tokio::sync::Mutex::default(),
            stale: AtomicBool::new(false),
            gauges: follow::Gauges::new(metrics)?,
            first_sights: first_sights::FirstSights::default(),
        };
        (identities.load().await).context("cannot read the sandboxes in the store")?;
        Ok(Arc::new(identities))
    }
}

/// What becomes of sandboxes and blocks if the store loses data.
pub fn merges() -> Vec<Merge> {
    vec![
        Merge::with(record::KIND, record::merge).permanent_if(record::is_revoked),
        Merge::newest(blocks::KIND),
    ]
}

fn unauthenticated(why: &'static str) -> Refusal {
    Refusal::Unauthenticated(why.into())
}
