//! Each sandbox's share of the gateway, so that one cannot crowd out the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::count::{Count, Place};
use crate::marks::Marks;
use crate::rate::Bucket;
use crate::refusal::Refusal;

/// Signing a certificate for a new host costs far more than asking for one.
const NEW_HOSTS_BURST: u32 = 500;
const NEW_HOSTS_PER_SECOND: u32 = 20;
/// Room for a large reply on each stream of one HTTP/2 connection.
const MIN_UNREAD: usize = 160 << 20;
const UNREAD_PER_REQUEST: usize = 40 << 10;

pub struct Shares {
    by_sandbox: Mutex<HashMap<Arc<str>, Arc<Share>>>,
    /// Of all sandboxes. Each may need a socket, however few connections they came on.
    requests: Count,
    max_requests: usize,
}

pub struct Share {
    connections: Count,
    requests: Count,
    /// Bytes of bodies that wait for the sandbox, or for its origins, to read on.
    unread: Count,
    new_hosts: Mutex<Bucket>,
    /// A copy of the sandbox's marks, for its open streams to be held to.
    pub marks: ArcSwap<Marks>,
}

impl Shares {
    pub fn new(max_requests: usize) -> Self {
        Self {
            by_sandbox: Mutex::default(),
            requests: Count::default(),
            max_requests,
        }
    }

    pub fn request(&self) -> Result<Place, Refusal> {
        let full =
            || Refusal::Overloaded("it has as many requests in flight as it can take".into());
        self.requests.take(1, self.max_requests).ok_or_else(full)
    }

    /// In flight, from all sandboxes.
    pub fn requests(&self) -> usize {
        self.requests.get()
    }

    pub fn of(&self, sandbox_id: &Arc<str>) -> Arc<Share> {
        let new = || {
            Arc::new(Share {
                connections: Count::default(),
                requests: Count::default(),
                unread: Count::default(),
                marks: ArcSwap::default(),
                new_hosts: Mutex::new(Bucket::new(
                    NEW_HOSTS_BURST,
                    NEW_HOSTS_PER_SECOND,
                    Instant::now(),
                )),
            })
        };
        self.by_sandbox
            .lock()
            .entry(sandbox_id.clone())
            .or_insert_with(new)
            .clone()
    }

    pub fn find(&self, sandbox_id: &str) -> Option<Arc<Share>> {
        self.by_sandbox.lock().get(sandbox_id).cloned()
    }

    /// Forgets the sandboxes that have nothing open and nothing to wait out.
    pub fn sweep(&self, now: Instant) {
        self.by_sandbox.lock().retain(|_, share| {
            let in_use = share.connections.get() + share.requests.get() > 0;
            in_use || Arc::strong_count(share) > 1 || !share.new_hosts.lock().is_full(now)
        });
    }
}

impl Share {
    pub fn connection(&self, cap: usize) -> Result<Place, Refusal> {
        take(&self.connections, cap, "connections")
    }

    pub fn request(&self, cap: usize) -> Result<Place, Refusal> {
        take(&self.requests, cap, "requests")
    }

    /// `requests` is the cap on those.
    pub fn unread(&self, bytes: usize, requests: usize) -> Result<Place, Refusal> {
        let cap = requests.saturating_mul(UNREAD_PER_REQUEST).max(MIN_UNREAD);
        let full = || {
            Refusal::Overloaded("too many of this sandbox's replies and uploads lie unread".into())
        };
        self.unread.take(bytes, cap).ok_or_else(full)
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

    pub fn new_host(&self) -> Result<(), Refusal> {
        let allowed = self.new_hosts.lock().take(Instant::now());
        allowed.then_some(()).ok_or(Refusal::Overloaded(
            "this sandbox asks for new hosts too fast".into(),
        ))
    }
}

fn take(count: &Count, cap: usize, what: &str) -> Result<Place, Refusal> {
    let full = || Refusal::Overloaded(format!("this sandbox already has {cap} {what} open").into());
    count.take(1, cap).ok_or_else(full)
}
