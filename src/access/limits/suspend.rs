//! Suspension of a sandbox that keeps breaking the rules.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use moka::sync::Cache;
use serde::{Deserialize, Serialize};

use super::counter::MAX_CLOCK_SKEW;
use super::registry::{self, CounterRegistry};
use crate::common::limit::Limit;
use crate::common::{Refusal, Sandbox, boxed_cold};
use crate::store::StoreError;
use crate::telemetry::audit;

pub const KIND: &str = "suspension";
/// How long a suspension by another process may go unnoticed.
const CACHE_TTL: Duration = Duration::from_millis(500);

pub struct Suspensions {
    audit: audit::AuditLog,
    /// By family id and counter.
    known: Cache<(Arc<str>, Arc<str>), Option<Suspension>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Suspension {
    /// The limit that was reached. Raising it lifts the suspension.
    refusals: u64,
    until: Option<SystemTime>,
}

impl Suspensions {
    pub fn new(audit: audit::AuditLog) -> Self {
        let known = Cache::builder().time_to_live(CACHE_TTL).build();
        Self { audit, known }
    }

    pub async fn check(
        &self,
        registry: &CounterRegistry,
        sandbox: &Sandbox,
        limit: &Limit,
    ) -> Result<(), Refusal> {
        let key = (sandbox.family_id().clone(), limit.counter.clone());
        let known = match self.known.get(&key) {
            Some(known) => known,
            None => {
                let stored = boxed_cold(read(registry, sandbox, limit)).await?;
                // Keeps a suspension that this process cached during the read.
                (self.known).get_with(key, || stored)
            }
        };
        let Some(suspension) = known.filter(|known| known.is_active(limit)) else {
            return Ok(());
        };
        let until = (suspension.until.map(humantime::format_rfc3339_seconds))
            .map(|until| format!(" until {until}"))
            .unwrap_or_default();
        let why =
            format!("this sandbox is suspended{until}, since it reached the limit of {limit}");
        Err(Refusal::Suspended(why.into()))
    }

    pub async fn count(
        &self,
        registry: &CounterRegistry,
        sandbox: &Sandbox,
        limit: &Arc<Limit>,
    ) -> Result<(), StoreError> {
        let counter = registry.counter(sandbox, limit);
        if let Ok(reservation) = counter.reserve(1, limit.amount).await? {
            reservation.settle(1);
            if counter.total().await?.0 < limit.amount {
                return Ok(());
            }
        }
        let (store, store_key) = (&registry.store, registry::store_key(sandbox, limit));
        let stored = store.get::<Suspension>(KIND, &store_key).await?;
        if (stored.as_ref()).is_some_and(|entry| entry.value.is_active(limit)) {
            return Ok(());
        }
        let suspension = Suspension {
            refusals: limit.amount,
            until: limit.per.map(|per| SystemTime::now() + per),
        };
        let revision = stored.map(|entry| entry.revision);
        let expires = suspension.until.or(sandbox.root().expires);
        let write = store.swap(KIND, &store_key, revision, &suspension, expires);
        let is_new = write.await?;
        let key = (sandbox.family_id().clone(), limit.counter.clone());
        self.known.insert(key, Some(suspension));
        if is_new {
            registry.metrics.limit_reached(limit);
            let event = serde_json::json!({
                "action": "suspended",
                "sandbox": sandbox.name,
                "sandbox_id": sandbox.id,
                "role": sandbox.role,
                "until": suspension.until.map(audit::timestamp),
            });
            self.audit.record("sandbox", &event);
        }
        Ok(())
    }
}

/// A suspension that would outlast a new one began before the clock was set back, and is shortened.
async fn read(
    registry: &CounterRegistry,
    sandbox: &Sandbox,
    limit: &Limit,
) -> Result<Option<Suspension>, StoreError> {
    let (store, store_key) = (&registry.store, registry::store_key(sandbox, limit));
    let Some(mut entry) = store.get::<Suspension>(KIND, &store_key).await? else {
        return Ok(None);
    };
    let latest = limit.per.map(|per| SystemTime::now() + per);
    if latest.is_some_and(|latest| entry.value.until > Some(latest + MAX_CLOCK_SKEW)) {
        entry.value.until = latest;
        let revision = Some(entry.revision);
        let write = store.swap(KIND, &store_key, revision, &entry.value, latest);
        write.await?;
    }
    Ok(Some(entry.value))
}

impl Suspension {
    fn is_active(&self, limit: &Limit) -> bool {
        limit.amount <= self.refusals && self.until.is_none_or(|until| SystemTime::now() < until)
    }
}
