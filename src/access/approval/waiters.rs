//! Caps the number of held requests. Each polls the store, and duplicates share one approval, so
//! the cap on pending approvals does not bound them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::record::HOLDS;
use crate::store::Store;

const MAX_HELD: usize = 1000;
const MAX_HELD_PER_SANDBOX: usize = 50;

/// The sandbox id of each held request.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<Arc<str>>>);

pub struct WaiterSlot<'a> {
    waiters: &'a Waiters,
    sandbox_id: Arc<str>,
}

impl Waiters {
    /// `None` at the cap. The request is then not held, and its client is told to retry.
    pub fn try_acquire(&self, sandbox_id: &Arc<str>) -> Option<WaiterSlot<'_>> {
        let mut held = self.0.lock();
        let own = held.iter().filter(|id| *id == sandbox_id).count();
        (held.len() < MAX_HELD && own < MAX_HELD_PER_SANDBOX).then(|| {
            held.push(sandbox_id.clone());
            WaiterSlot {
                waiters: self,
                sandbox_id: sandbox_id.clone(),
            }
        })
    }
}

impl Drop for WaiterSlot<'_> {
    fn drop(&mut self) {
        let mut held = self.waiters.0.lock();
        if let Some(index) = held.iter().position(|id| *id == self.sandbox_id) {
            held.swap_remove(index);
        }
    }
}

/// Tells the operators of every replica that a client is waiting, until it is dropped.
pub struct HoldMarker {
    store: Store,
    key: String,
}

impl HoldMarker {
    pub async fn put(store: &Store, approval_id: &str, at_most: Duration) -> Self {
        let marker = Self {
            store: store.clone(),
            key: format!("{approval_id}:{:x}", fastrand::u64(..)),
        };
        // Without it, the card only says too early that the client has left.
        let _ = store
            .put(HOLDS, &marker.key, &true, Some(SystemTime::now() + at_most))
            .await;
        marker
    }
}

impl Drop for HoldMarker {
    fn drop(&mut self) {
        let (store, key) = (self.store.clone(), std::mem::take(&mut self.key));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { store.delete(HOLDS, &key).await });
        }
    }
}
