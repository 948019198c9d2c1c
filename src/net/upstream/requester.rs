//! Who uses the pool, and each one's quota of idle connections, DNS lookups and replay buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tokio::sync::Semaphore;

use crate::common::runtime::capacity::{Count, FairPlace};
use crate::net::descriptors;
use crate::net::stream::BufferSize;

const MAX_IDLE_EACH: usize = 1024;
/// Further lookups queue, since each takes sockets and the resolver's time.
const MAX_LOOKUPS_EACH: usize = 128;
/// The cap on all bytes of request bodies that are buffered for a retry.
const MAX_KEPT: usize = 128 << 20;

/// A sandbox, or one of the gateway's own clients.
pub struct Tenant {
    pub(super) id: u64,
    pub(super) lookups: Semaphore,
    idle: Count,
    kept: Count,
}

/// Who sends a request, with what buffer size, and where to report that it was sent.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub tenant: &'a Arc<Tenant>,
    pub buffers: BufferSize,
    /// True if the origin may have processed the request.
    pub sent: &'a AtomicBool,
}

/// The usage of all requesters together.
pub(super) struct Totals {
    idle: Count,
    max_idle: usize,
    kept: Count,
}

/// One body's part of the quota for replay buffers.
pub(super) struct KeptBytes(FairPlace);

impl Default for Tenant {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Relaxed),
            lookups: Semaphore::new(MAX_LOOKUPS_EACH),
            idle: Count::default(),
            kept: Count::default(),
        }
    }
}

impl Tenant {
    /// Whether any idle connection counts against this requester.
    pub fn has_idle_connections(&self) -> bool {
        self.idle.get() > 0
    }
}

impl Totals {
    pub fn new() -> Self {
        Self {
            idle: Count::default(),
            max_idle: descriptors::for_spare_links(),
            kept: Count::default(),
        }
    }

    /// An idle connection counts against the requester that used it last.
    pub fn idle_place(&self, tenant: &Tenant) -> Option<FairPlace> {
        let mut place = FairPlace::empty(&tenant.idle, &self.idle);
        (tenant.idle.get() < MAX_IDLE_EACH && place.grow(1, self.max_idle)).then_some(place)
    }

    pub fn kept_bytes(&self, tenant: &Tenant) -> KeptBytes {
        KeptBytes(FairPlace::empty(&tenant.kept, &self.kept))
    }
}

impl KeptBytes {
    pub fn grow(&mut self, bytes: usize) -> bool {
        self.0.grow(bytes, MAX_KEPT)
    }
}
