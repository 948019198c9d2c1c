//! Per-sandbox quotas on connections, requests and memory, so that one sandbox cannot starve the
//! others.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::access::marks::Marks;
use crate::common::Refusal;
use crate::common::runtime::capacity::{CapacityCounter, CapacityGuard};
use crate::common::runtime::token_bucket::TokenBucket;
use crate::net::stream::BufferSize;
use crate::net::upstream::Requester;
use crate::scan::inflate::DecoderMemory;

/// The default cap on a sandbox's connections and requests. A larger cap scales the amounts below.
pub const DEFAULT_CAP: usize = 4096;
/// How many requests or connections get large buffers, and how many more get medium ones.
const REQUEST_BUFFERS: [usize; 2] = [64, 1024];
const CONNECTION_BUFFERS: [usize; 2] = [128, 1024];
const LARGE_UPLOAD_WINDOWS: usize = 8;
/// Signing a certificate for a new host costs the gateway far more than it costs the client.
const NEW_HOSTS_BURST: u32 = 500;
const NEW_HOSTS_PER_SECOND: u32 = 20;
/// A preset expects few refusals. Beyond this rate they count as ordinary ones.
const QUIET_BURST: u32 = 100;
const QUIET_PER_SECOND: u32 = 1;
/// A call to `keystile.internal` reads or writes the store, which all sandboxes share.
const INTERNAL_BURST: u32 = 200;
const INTERNAL_PER_SECOND: u32 = 10;
/// The memory that a header field takes, beyond its name and value.
pub const FIELD_OVERHEAD: usize = 128;
/// Roughly the memory that h2 needs to hold a frame, beyond its payload.
pub const FRAME_OVERHEAD: usize = 256;
/// Headers up to this size are covered by the cap on requests.
const SMALL_HEADERS: usize = 16 * 1024;

/// Memory that smaller buffers cannot bound, and that therefore has a cap.
#[derive(Clone, Copy)]
pub enum MemoryKind {
    UnfinishedHeaders,
    LargeHeaders,
    /// Data from HTTP/2 clients that their origins have not yet accepted.
    Uploads,
    /// Refusals and response headers that HTTP/2 clients have not yet read.
    UnreadResponses,
}

pub struct Quotas {
    by_sandbox: Mutex<HashMap<Arc<str>, Arc<SandboxQuota>>>,
    /// Shared by all connections that have not authenticated.
    pub unauthenticated: Arc<SandboxQuota>,
    /// Requests in flight from all sandboxes. Each may need its own upstream socket.
    requests: CapacityCounter,
    max_requests: usize,
}

#[derive(Default)]
pub struct SandboxQuota {
    connections: CapacityCounter,
    requests: CapacityCounter,
    connection_buffers: [CapacityCounter; 2],
    request_buffers: [CapacityCounter; 2],
    large_upload_windows: CapacityCounter,
    /// Indexed by `MemoryKind`.
    memory: [CapacityCounter; 4],
    /// The memory of its brotli and zstd decoders.
    decoders: Arc<CapacityCounter>,
    new_hosts: Mutex<NewHostLimiter>,
    quiet_refusals: Mutex<Option<TokenBucket>>,
    internal_calls: Mutex<Option<TokenBucket>>,
    /// Held while one of its pushes takes a blocking thread.
    pub push_proofs: Arc<tokio::sync::Mutex<()>>,
    pub upstream: Arc<Requester>,
    /// A copy of the sandbox's marks, against which its open exchanges are checked.
    pub marks: ArcSwap<Marks>,
}

struct NewHostLimiter {
    bucket: TokenBucket,
    /// Hosts already counted. Many connections may ask for one before it has a certificate.
    recent: HashSet<Box<str>>,
}

/// Permission to use buffers of some size.
pub struct BufferAllowance {
    pub size: BufferSize,
    _guard: Option<CapacityGuard>,
}

/// Counts one connection against its sandbox's quota.
pub struct ConnectionSlot {
    pub quota: Arc<SandboxQuota>,
    pub buffers: BufferAllowance,
    _guard: CapacityGuard,
}

/// Counts one request in flight against its sandbox's quota and the gateway's cap.
pub struct RequestSlot {
    _in_sandbox: CapacityGuard,
    _in_gateway: CapacityGuard,
    large_headers: Option<Box<MemoryCharge>>,
}

/// Bytes of one kind that count against a sandbox's quota.
pub struct MemoryCharge {
    kind: MemoryKind,
    cap: usize,
    guard: CapacityGuard,
}

impl Quotas {
    pub fn new(max_requests: usize) -> Self {
        Self {
            by_sandbox: Mutex::default(),
            unauthenticated: Arc::default(),
            requests: CapacityCounter::default(),
            max_requests,
        }
    }

    pub fn request_slot(
        &self,
        quota: &SandboxQuota,
        cap: usize,
        header_bytes: usize,
    ) -> Result<RequestSlot, Refusal> {
        let full =
            || Refusal::Overloaded("it has as many requests in flight as it can take".into());
        let total = &self.requests;
        let mut slot = RequestSlot {
            _in_sandbox: acquire_slot(&quota.requests, cap, "requests")?,
            _in_gateway: total.try_acquire(1, self.max_requests).ok_or_else(full)?,
            large_headers: None,
        };
        if header_bytes > SMALL_HEADERS {
            let charge = Box::new(quota.charge(MemoryKind::LargeHeaders, cap));
            // The headers are held twice: as received, and as they are sent.
            slot.large_headers.insert(charge).set(2 * header_bytes)?;
        }
        Ok(slot)
    }

    /// For a connection to a published port, which counts against that port's own cap.
    pub fn published_port_slot(&self, guard: CapacityGuard) -> ConnectionSlot {
        let quota = self.unauthenticated.clone();
        ConnectionSlot {
            buffers: BufferAllowance::take(&quota.connection_buffers, CONNECTION_BUFFERS, 0),
            quota,
            _guard: guard,
        }
    }

    /// The number of requests in flight from all sandboxes.
    pub fn requests(&self) -> usize {
        self.requests.get()
    }

    pub fn of(&self, sandbox_id: &Arc<str>) -> Arc<SandboxQuota> {
        let mut quotas = self.by_sandbox.lock();
        quotas.entry(sandbox_id.clone()).or_default().clone()
    }

    pub fn find(&self, sandbox_id: &str) -> Option<Arc<SandboxQuota>> {
        self.by_sandbox.lock().get(sandbox_id).cloned()
    }

    /// Forgets the sandboxes that have nothing open and whose rate limits have refilled.
    pub fn sweep(&self, now: Instant) {
        self.unauthenticated.new_hosts.lock().sweep(now);
        self.by_sandbox.lock().retain(|_, quota| {
            !quota.new_hosts.lock().sweep(now)
                || (quota.quiet_refusals.lock().as_mut()).is_some_and(|used| !used.is_full(now))
                || Arc::strong_count(quota) > 1
                || quota.requests.get() > 0
                || quota.upstream.has_idle_connections()
        });
    }
}

/// In each method, `cap` is the sandbox's cap on connections and on requests.
impl SandboxQuota {
    pub fn connection(self: &Arc<Self>, cap: usize) -> Result<ConnectionSlot, Refusal> {
        Ok(ConnectionSlot {
            _guard: acquire_slot(&self.connections, cap, "connections")?,
            buffers: BufferAllowance::take(&self.connection_buffers, CONNECTION_BUFFERS, cap),
            quota: self.clone(),
        })
    }

    pub fn request_buffers(&self, cap: usize) -> BufferAllowance {
        BufferAllowance::take(&self.request_buffers, REQUEST_BUFFERS, cap)
    }

    /// The size of an HTTP/2 connection's flow-control window.
    pub fn upload_window(&self, cap: usize) -> BufferAllowance {
        let guard = (self.large_upload_windows)
            .try_acquire(1, scale_with_sandbox_cap(LARGE_UPLOAD_WINDOWS, cap));
        BufferAllowance {
            size: (guard.as_ref()).map_or(BufferSize::Medium, |_| BufferSize::Large),
            _guard: guard,
        }
    }

    /// A charge of zero bytes, to be grown with `set`.
    pub fn charge(&self, kind: MemoryKind, cap: usize) -> MemoryCharge {
        let [unfinished, large, uploads, unread] = &self.memory;
        let (count, most) = match kind {
            MemoryKind::UnfinishedHeaders => (unfinished, 32 << 20),
            MemoryKind::LargeHeaders => (large, 64 << 20),
            MemoryKind::Uploads => (uploads, 128 << 20),
            MemoryKind::UnreadResponses => (unread, 32 << 20),
        };
        MemoryCharge {
            kind,
            cap: scale_with_sandbox_cap(most, cap),
            guard: count.empty_guard(),
        }
    }

    pub fn decoder_memory(&self) -> DecoderMemory {
        DecoderMemory::new(self.decoders.clone())
    }

    /// Never removes a mark, since a value read from the store may be older than this copy.
    pub fn add_marks(&self, marks: Marks) {
        if marks.iter().any(|mark| !self.marks.load().contains(mark)) {
            self.marks.rcu(|known| {
                let new = marks.iter().filter(|mark| !known.contains(mark));
                known.iter().chain(new).cloned().collect::<Marks>()
            });
        }
    }

    pub fn allows_quiet_refusal(&self) -> bool {
        let (now, mut bucket) = (Instant::now(), self.quiet_refusals.lock());
        (bucket.get_or_insert_with(|| TokenBucket::new(QUIET_BURST, QUIET_PER_SECOND, now)))
            .take(now)
    }

    pub fn admit_internal_call(&self) -> Result<(), Refusal> {
        let (now, mut bucket) = (Instant::now(), self.internal_calls.lock());
        let new = || TokenBucket::new(INTERNAL_BURST, INTERNAL_PER_SECOND, now);
        let is_admitted = bucket.get_or_insert_with(new).take(now);
        is_admitted
            .then_some(())
            .ok_or_else(|| Refusal::RateLimited {
                why: "this sandbox calls the gateway itself too often".into(),
                retry_after: std::time::Duration::from_secs(1),
            })
    }

    pub fn admit_new_host(&self, name: &str) -> Result<(), Refusal> {
        let NewHostLimiter { bucket, recent } = &mut *self.new_hosts.lock();
        if recent.contains(name) || bucket.take(Instant::now()) && recent.insert(name.into()) {
            return Ok(());
        }
        let why = "this sandbox asks for new hosts too fast";
        Err(Refusal::Overloaded(why.into()))
    }
}

impl Default for NewHostLimiter {
    fn default() -> Self {
        Self {
            bucket: TokenBucket::new(NEW_HOSTS_BURST, NEW_HOSTS_PER_SECOND, Instant::now()),
            recent: HashSet::new(),
        }
    }
}

impl NewHostLimiter {
    /// Returns whether the limiter has refilled completely.
    fn sweep(&mut self, now: Instant) -> bool {
        self.recent = HashSet::new();
        self.bucket.is_full(now)
    }
}

impl BufferAllowance {
    fn take([large, medium]: &[CapacityCounter; 2], most: [usize; 2], cap: usize) -> Self {
        let [most_large, most_medium] = most.map(|most| scale_with_sandbox_cap(most, cap));
        let (size, _guard) = if let Some(guard) = large.try_acquire(1, most_large) {
            (BufferSize::Large, Some(guard))
        } else if let Some(guard) = medium.try_acquire(1, most_medium) {
            (BufferSize::Medium, Some(guard))
        } else {
            (BufferSize::Small, None)
        };
        Self { size, _guard }
    }
}

impl MemoryCharge {
    /// On a refusal, the charge keeps its size.
    pub fn set(&mut self, bytes: usize) -> Result<(), Refusal> {
        if self.guard.resize(bytes, self.cap) {
            return Ok(());
        }
        let why = match self.kind {
            MemoryKind::UnfinishedHeaders => {
                "too many of this sandbox's requests have unfinished headers"
            }
            MemoryKind::LargeHeaders => {
                "this sandbox has too many requests with large headers in flight"
            }
            MemoryKind::Uploads => "too many of this sandbox's uploads wait for their origins",
            MemoryKind::UnreadResponses => "too many of this sandbox's replies lie unread",
        };
        Err(Refusal::Overloaded(why.into()))
    }
}

fn scale_with_sandbox_cap(amount: usize, cap: usize) -> usize {
    amount.saturating_mul((cap / DEFAULT_CAP).max(1))
}

fn acquire_slot(count: &CapacityCounter, cap: usize, what: &str) -> Result<CapacityGuard, Refusal> {
    let full = || Refusal::Overloaded(format!("this sandbox already has {cap} {what} open").into());
    count.try_acquire(1, cap).ok_or_else(full)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn buffers_shrink_as_requests_add_up_and_grow_again() {
        let (quota, other) = (SandboxQuota::default(), SandboxQuota::default());
        let take = |_| quota.request_buffers(DEFAULT_CAP);
        let mut all: Vec<_> = (0..DEFAULT_CAP).map(take).collect();
        let windows: u32 = all.iter().map(|buffers| buffers.size.stream_window()).sum();
        assert_eq!(windows >> 20, 143);
        assert_eq!(other.request_buffers(DEFAULT_CAP).size, BufferSize::Large);
        all.remove(0);
        assert_eq!(quota.request_buffers(DEFAULT_CAP).size, BufferSize::Large);
    }

    #[test]
    fn many_connections_to_one_new_host_pay_once() {
        let quota = SandboxQuota::default();
        assert!((0..1200).all(|_| quota.admit_new_host("a.test").is_ok()));
        assert!((0..100_000).any(|n| quota.admit_new_host(&format!("{n}.test")).is_err()));
    }

    #[test]
    fn a_sandbox_with_nothing_open_is_forgotten() {
        let quotas = Quotas::new(1);
        let slots: Vec<_> = (0..1000)
            .map(|n| quotas.of(&n.to_string().into()).connection(1).unwrap())
            .collect();
        slots[0].quota.admit_new_host("a.test").unwrap();
        let later = Instant::now() + Duration::from_secs(1);
        quotas.sweep(later);
        assert_eq!(quotas.by_sandbox.lock().len(), 1000);
        drop(slots);
        quotas.sweep(later);
        assert!(quotas.by_sandbox.lock().is_empty());
    }
}
