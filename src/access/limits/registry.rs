//! The counters that this process has in use.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;

use super::counter::{Counter, Reservation};
use super::metrics::LimitMetrics;
use super::{format, record};
use crate::common::limit::Limit;
use crate::common::{Refusal, Sandbox};
use crate::store::{Store, StoreError};

/// How long counts outlive their sandbox. It exceeds any clock skew between replicas.
const RETENTION: Duration = Duration::from_secs(60 * 60);

pub struct CounterRegistry {
    pub store: Store,
    pub metrics: LimitMetrics,
    counters: RwLock<HashMap<CounterKey, CounterEntry>>,
}

type CounterEntry = (Arc<Counter>, Arc<Limit>);

/// The limit's counter, and the family's id unless the limit is shared.
type CounterKey = (Arc<str>, Option<Arc<str>>);

impl CounterRegistry {
    pub fn new(store: Store, metrics: LimitMetrics) -> Self {
        Self {
            store,
            metrics,
            counters: RwLock::default(),
        }
    }

    pub async fn reserve(
        &self,
        sandbox: &Sandbox,
        limit: &Arc<Limit>,
        amount: u64,
    ) -> Result<Reservation, Refusal> {
        let taken = (self.counter(sandbox, limit).reserve(amount, limit.amount)).await?;
        taken.map_err(|shortfall| {
            self.metrics.limit_reached(limit);
            format::refusal(limit, amount, &shortfall)
        })
    }

    pub fn counter(&self, sandbox: &Sandbox, limit: &Arc<Limit>) -> Arc<Counter> {
        let sandbox = sandbox.root();
        let owner = (!limit.shared).then(|| sandbox.id.clone());
        let key = (limit.counter.clone(), owner);
        if let Some((counter, _)) = self.counters.read().get(&key) {
            return counter.clone();
        }
        let forget = sandbox.expires.filter(|_| !limit.shared);
        let forget = forget.map(|expires| expires + RETENTION);
        let counter = Counter::new(self.store.clone(), store_key(sandbox, limit), limit, forget);
        let mut counters = self.counters.write();
        let (counter, _) = (counters.entry(key)).or_insert((Arc::new(counter), limit.clone()));
        counter.clone()
    }

    pub async fn forget(&self, sandbox: &Sandbox, limit: &Limit) -> Result<(), StoreError> {
        let key = (limit.counter.clone(), Some(sandbox.id.clone()));
        let counter = self.counters.write().remove(&key);
        if let Some((counter, _)) = counter {
            // Otherwise a write in flight would recreate the record.
            counter.flush().await?;
        }
        let store_key = store_key(sandbox, limit);
        self.store.delete(record::KIND, &store_key).await.map(drop)
    }

    /// Releases what was booked ahead, and drops idle counters.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let counters: Vec<_> = self.counters.read().values().cloned().collect();
        for (counter, limit) in counters {
            counter.decay();
            counter.flush().await?;
            if limit.shared {
                self.metrics.set_used_ratio(&limit, counter.ratio());
            }
        }
        // Shared counters are few, and stay for their metric.
        self.counters.write().retain(|_, (counter, limit)| {
            limit.shared || Arc::strong_count(counter) > 1 || !counter.is_idle()
        });
        Ok(())
    }
}

/// The key of a count in the store.
pub fn store_key(sandbox: &Sandbox, limit: &Limit) -> String {
    let owner = if limit.shared {
        "all"
    } else {
        sandbox.family_id()
    };
    format!("{owner}/{}", limit.counter)
}
