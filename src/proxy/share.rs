//! Each sandbox's share of the gateway, so that one cannot crowd out the others.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use http::request::Parts;
use parking_lot::Mutex;

use super::hop;
use crate::access::marks::Marks;
use crate::common::refusal::Refusal;
use crate::common::runtime::capacity::{Count, Place};
use crate::common::runtime::token_bucket::Bucket;
use crate::net::stream::BufferSize;
use crate::net::upstream::Tenant;

/// The default cap on a sandbox's connections and requests. One that may have several times as
/// many gets that multiple of the amounts below.
pub const DEFAULT_CAP: usize = 4096;
/// How many get large buffers, and how many more get medium ones.
const REQUEST_BUFFERS: [usize; 2] = [64, 1024];
const CONNECTION_BUFFERS: [usize; 2] = [128, 1024];
const LARGE_UPLOAD_WINDOWS: usize = 8;
/// Signing a certificate for a new host costs far more than asking for one.
const NEW_HOSTS_BURST: u32 = 500;
const NEW_HOSTS_PER_SECOND: u32 = 20;
/// An agent makes few of the requests that its preset expects to be refused. More are probes.
const QUIET_BURST: u32 = 100;
const QUIET_PER_SECOND: u32 = 1;
/// What a header field takes in memory, beside its name and value.
pub const FIELD_OVERHEAD: usize = 128;
/// Headers up to this size are covered by the cap on requests.
const SMALL_HEAD: usize = 16 * 1024;

/// Memory that smaller buffers cannot bound, and that therefore has a cap.
#[derive(Clone, Copy)]
pub enum Memory {
    UnfinishedHeads,
    LargeHeads,
    /// What HTTP/2 clients may have sent that their origins have yet to take.
    Uploads,
    /// Refusals and replies' headers that wait for HTTP/2 clients to read on.
    UnreadHeads,
}

pub struct Shares {
    by_sandbox: Mutex<HashMap<Arc<str>, Arc<Share>>>,
    /// For all the connections that have not logged in.
    pub strangers: Arc<Share>,
    /// Of all sandboxes. Each may need a socket, however few connections they came on.
    requests: Count,
    max_requests: usize,
}

#[derive(Default)]
pub struct Share {
    connections: Count,
    requests: Count,
    connection_buffers: [Count; 2],
    request_buffers: [Count; 2],
    large_upload_windows: Count,
    /// By `Memory`.
    memory: [Count; 4],
    new_hosts: Mutex<NewHosts>,
    quiet_refusals: Mutex<Option<Bucket>>,
    pub upstream: Arc<Tenant>,
    /// A copy of the sandbox's marks, for its open streams to be held to.
    pub marks: ArcSwap<Marks>,
}

struct NewHosts {
    bucket: Bucket,
    /// Paid for. Many connections may ask for one host before it has its certificate.
    recent: HashSet<Box<str>>,
}

/// The right to buffers of some size.
pub struct Buffers {
    pub size: BufferSize,
    _place: Option<Place>,
}

/// A connection's part of its sandbox's share.
pub struct Seat {
    pub share: Arc<Share>,
    pub buffers: Buffers,
    _place: Place,
}

/// Some of a sandbox's memory of one kind.
pub struct Charge {
    kind: Memory,
    cap: usize,
    place: Place,
}

impl Shares {
    pub fn new(max_requests: usize) -> Self {
        Self {
            by_sandbox: Mutex::default(),
            strangers: Arc::default(),
            requests: Count::default(),
            max_requests,
        }
    }

    pub fn request(&self) -> Result<Place, Refusal> {
        let full =
            || Refusal::Overloaded("it has as many requests in flight as it can take".into());
        self.requests.take(1, self.max_requests).ok_or_else(full)
    }

    /// For a connection that is no sandbox's, and has its place under a cap of its own.
    pub fn seat_apart(&self, place: Place) -> Seat {
        Seat {
            share: self.strangers.clone(),
            buffers: Buffers::take(&self.strangers.connection_buffers, CONNECTION_BUFFERS, 0),
            _place: place,
        }
    }

    /// In flight, from all sandboxes.
    pub fn requests(&self) -> usize {
        self.requests.get()
    }

    pub fn of(&self, sandbox_id: &Arc<str>) -> Arc<Share> {
        let mut shares = self.by_sandbox.lock();
        shares.entry(sandbox_id.clone()).or_default().clone()
    }

    pub fn find(&self, sandbox_id: &str) -> Option<Arc<Share>> {
        self.by_sandbox.lock().get(sandbox_id).cloned()
    }

    /// Forgets the sandboxes that have nothing open and nothing to wait out.
    pub fn sweep(&self, now: Instant) {
        self.strangers.new_hosts.lock().sweep(now);
        self.by_sandbox.lock().retain(|_, share| {
            !share.new_hosts.lock().sweep(now)
                || (share.quiet_refusals.lock().as_mut()).is_some_and(|used| !used.is_full(now))
                || Arc::strong_count(share) > 1
                || share.requests.get() > 0
                || share.upstream.has_idle_connections()
        });
    }
}

/// In each method, `cap` is the sandbox's cap on connections and on requests.
impl Share {
    pub fn connection(self: &Arc<Self>, cap: usize) -> Result<Seat, Refusal> {
        Ok(Seat {
            _place: take(&self.connections, cap, "connections")?,
            buffers: Buffers::take(&self.connection_buffers, CONNECTION_BUFFERS, cap),
            share: self.clone(),
        })
    }

    pub fn request(&self, cap: usize) -> Result<Place, Refusal> {
        take(&self.requests, cap, "requests")
    }

    pub fn request_buffers(&self, cap: usize) -> Buffers {
        Buffers::take(&self.request_buffers, REQUEST_BUFFERS, cap)
    }

    /// For what the client may send ahead on an HTTP/2 connection.
    pub fn upload_window(&self, cap: usize) -> Buffers {
        let place = (self.large_upload_windows).take(1, scaled(LARGE_UPLOAD_WINDOWS, cap));
        Buffers {
            size: (place.as_ref()).map_or(BufferSize::Medium, |_| BufferSize::Large),
            _place: place,
        }
    }

    /// Of no bytes so far.
    pub fn charge(&self, kind: Memory, cap: usize) -> Charge {
        let [unfinished, large, uploads, unread] = &self.memory;
        let (count, most) = match kind {
            Memory::UnfinishedHeads => (unfinished, 32 << 20),
            Memory::LargeHeads => (large, 64 << 20),
            Memory::Uploads => (uploads, 128 << 20),
            Memory::UnreadHeads => (unread, 32 << 20),
        };
        Charge {
            kind,
            cap: scaled(most, cap),
            place: count.empty(),
        }
    }

    /// For as long as a request is in flight.
    pub fn head(&self, head: &Parts, cap: usize) -> Result<Option<Box<Charge>>, Refusal> {
        let size = hop::head_size(head) + FIELD_OVERHEAD * head.headers.len();
        if size <= SMALL_HEAD {
            return Ok(None);
        }
        let mut charge = self.charge(Memory::LargeHeads, cap);
        // They are held as they came, and as they go out.
        charge.set(2 * size)?;
        Ok(Some(Box::new(charge)))
    }

    /// Adds and never removes, since a reading of the store may be older than what is here.
    pub fn add_marks(&self, marks: Marks) {
        if marks.iter().any(|mark| !self.marks.load().contains(mark)) {
            self.marks.rcu(|known| {
                let new = marks.iter().filter(|mark| !known.contains(mark));
                known.iter().chain(new).cloned().collect::<Marks>()
            });
        }
    }

    pub fn may_be_quiet(&self) -> bool {
        let (now, mut bucket) = (Instant::now(), self.quiet_refusals.lock());
        (bucket.get_or_insert_with(|| Bucket::new(QUIET_BURST, QUIET_PER_SECOND, now))).take(now)
    }

    pub fn new_host(&self, name: &str) -> Result<(), Refusal> {
        let NewHosts { bucket, recent } = &mut *self.new_hosts.lock();
        if recent.contains(name) || bucket.take(Instant::now()) && recent.insert(name.into()) {
            return Ok(());
        }
        Err(Refusal::Overloaded(
            "this sandbox asks for new hosts too fast".into(),
        ))
    }
}

impl Default for NewHosts {
    fn default() -> Self {
        Self {
            bucket: Bucket::new(NEW_HOSTS_BURST, NEW_HOSTS_PER_SECOND, Instant::now()),
            recent: HashSet::new(),
        }
    }
}

impl NewHosts {
    /// Says whether it is as good as new.
    fn sweep(&mut self, now: Instant) -> bool {
        self.recent = HashSet::new();
        self.bucket.is_full(now)
    }
}

impl Buffers {
    fn take([large, medium]: &[Count; 2], most: [usize; 2], cap: usize) -> Self {
        let [most_large, most_medium] = most.map(|most| scaled(most, cap));
        let taken = (large.take(1, most_large).map(|it| (BufferSize::Large, it)))
            .or_else(|| Some((BufferSize::Medium, medium.take(1, most_medium)?)));
        let (size, _place) = taken.unzip();
        Self {
            size: size.unwrap_or(BufferSize::Small),
            _place,
        }
    }
}

impl Charge {
    /// A refusal leaves it as it was.
    pub fn set(&mut self, bytes: usize) -> Result<(), Refusal> {
        if self.place.resize(bytes, self.cap) {
            return Ok(());
        }
        let why = match self.kind {
            Memory::UnfinishedHeads => {
                "too many of this sandbox's requests have unfinished headers"
            }
            Memory::LargeHeads => "this sandbox has too many requests with large headers in flight",
            Memory::Uploads => "too many of this sandbox's uploads wait for their origins",
            Memory::UnreadHeads => "too many of this sandbox's replies lie unread",
        };
        Err(Refusal::Overloaded(why.into()))
    }
}

fn scaled(amount: usize, cap: usize) -> usize {
    amount.saturating_mul((cap / DEFAULT_CAP).max(1))
}

fn take(count: &Count, cap: usize, what: &str) -> Result<Place, Refusal> {
    let full = || Refusal::Overloaded(format!("this sandbox already has {cap} {what} open").into());
    count.take(1, cap).ok_or_else(full)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn buffers_shrink_as_requests_add_up_and_grow_again() {
        let (share, other) = (Share::default(), Share::default());
        let mut all: Vec<_> = (0..DEFAULT_CAP)
            .map(|_| share.request_buffers(DEFAULT_CAP))
            .collect();
        let windows: u32 = all.iter().map(|buffers| buffers.size.window()).sum();
        assert_eq!(windows >> 20, 143);
        assert_eq!(other.request_buffers(DEFAULT_CAP).size, BufferSize::Large);
        all.remove(0);
        assert_eq!(share.request_buffers(DEFAULT_CAP).size, BufferSize::Large);
    }

    #[test]
    fn many_connections_to_one_new_host_pay_once() {
        let share = Share::default();
        assert!((0..1200).all(|_| share.new_host("a.test").is_ok()));
        assert!((0..100_000).any(|n| share.new_host(&format!("{n}.test")).is_err()));
    }

    #[test]
    fn a_sandbox_with_nothing_open_is_forgotten() {
        let shares = Shares::new(1);
        let seats: Vec<_> = (0..1000)
            .map(|n| shares.of(&n.to_string().into()).connection(1).unwrap())
            .collect();
        seats[0].share.new_host("a.test").unwrap();
        let later = Instant::now() + Duration::from_secs(1);
        shares.sweep(later);
        assert_eq!(shares.by_sandbox.lock().len(), 1000);
        drop(seats);
        shares.sweep(later);
        assert!(shares.by_sandbox.lock().is_empty());
    }
}
