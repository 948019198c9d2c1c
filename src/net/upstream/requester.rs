//! The users of the pool, and each one's quota of idle connections, DNS lookups and replay buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::sync::Semaphore;

use crate::common::runtime::capacity::{CapacityCounter, FairShareGuard};
use crate::net::descriptors;
use crate::net::stream::BufferSize;

const MAX_IDLE_EACH: usize = 1024;
/// Further lookups queue, since each takes sockets and the resolver's time.
const MAX_LOOKUPS_EACH: usize = 128;

/// A sandbox, or one of the gateway's own clients.
pub struct Requester {
    pub(super) id: u64,
    pub(super) lookups: Semaphore,
    pub(super) connector_streams: CapacityCounter,
    idle: CapacityCounter,
    replay_bytes: CapacityCounter,
}

/// Who sends a request, with what buffer size, and where to report that it was sent.
#[derive(Clone, Copy)]
pub struct SendContext<'a> {
    pub requester: &'a Arc<Requester>,
    pub buffers: BufferSize,
    /// The response must then stay out of a parent proxy's cache.
    pub has_secret: bool,
    /// True if the origin may have processed the request.
    pub sent: &'a AtomicBool,
}

/// The usage of all requesters together.
pub(super) struct PoolTotals {
    idle: CapacityCounter,
    max_idle: usize,
    replay_bytes: CapacityCounter,
}

impl Default for Requester {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Relaxed),
            lookups: Semaphore::new(MAX_LOOKUPS_EACH),
            connector_streams: CapacityCounter::default(),
            idle: CapacityCounter::default(),
            replay_bytes: CapacityCounter::default(),
        }
    }
}

impl Requester {
    /// Whether any idle connection counts against this requester.
    pub fn has_idle_connections(&self) -> bool {
        self.idle.get() > 0
    }
}

impl PoolTotals {
    pub fn new() -> Self {
        Self {
            idle: CapacityCounter::default(),
            max_idle: descriptors::for_idle_connections(),
            replay_bytes: CapacityCounter::default(),
        }
    }

    /// An idle connection counts against the requester that used it last.
    pub fn idle_slot(&self, requester: &Requester) -> Option<FairShareGuard> {
        let mut slot = FairShareGuard::empty(&requester.idle, &self.idle);
        (requester.idle.get() < MAX_IDLE_EACH && slot.grow(1, self.max_idle)).then_some(slot)
    }

    /// One body's part of the quota for replay buffers.
    pub fn replay_budget(&self, requester: &Requester) -> FairShareGuard {
        FairShareGuard::empty(&requester.replay_bytes, &self.replay_bytes)
    }
}
