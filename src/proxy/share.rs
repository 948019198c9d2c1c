//! Each sandbox's share of the gateway, so that one cannot crowd out the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::marks::Marks;
use crate::rate::Bucket;
use crate::refusal::Refusal;

/// Signing a certificate for a new host costs far more than asking for one.
const NEW_HOSTS_BURST: u32 = 500;
const NEW_HOSTS_PER_SECOND: u32 = 20;

#[derive(Default)]
pub struct Shares(Mutex<HashMap<Arc<str>, Arc<Share>>>);

pub struct Share {
    connections: Arc<AtomicUsize>,
    requests: Arc<AtomicUsize>,
    new_hosts: Mutex<Bucket>,
    /// A copy of the sandbox's marks, for its open streams to be held to.
    pub marks: ArcSwap<Marks>,
}

/// One place in a count, given back when dropped.
pub struct Place(Arc<AtomicUsize>);

impl Shares {
    pub fn of(&self, sandbox_id: &Arc<str>) -> Arc<Share> {
        let new = || {
            Arc::new(Share {
                connections: Arc::default(),
                requests: Arc::default(),
                marks: ArcSwap::default(),
                new_hosts: Mutex::new(Bucket::new(
                    NEW_HOSTS_BURST,
                    NEW_HOSTS_PER_SECOND,
                    Instant::now(),
                )),
            })
        };
        self.0
            .lock()
            .entry(sandbox_id.clone())
            .or_insert_with(new)
            .clone()
    }

    pub fn find(&self, sandbox_id: &str) -> Option<Arc<Share>> {
        self.0.lock().get(sandbox_id).cloned()
    }

    /// Forgets the sandboxes that have nothing open and nothing to wait out.
    pub fn sweep(&self, now: Instant) {
        self.0.lock().retain(|_, share| {
            let in_use = [&share.connections, &share.requests]
                .iter()
                .any(|count| count.load(Relaxed) > 0);
            in_use || Arc::strong_count(share) > 1 || !share.new_hosts.lock().is_full(now)
        });
    }
}

impl Share {
    pub fn connection(&self, cap: usize) -> Result<Place, Refusal> {
        Place::take(&self.connections, cap, "connections")
    }

    pub fn request(&self, cap: usize) -> Result<Place, Refusal> {
        Place::take(&self.requests, cap, "requests")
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

impl Place {
    fn take(count: &Arc<AtomicUsize>, cap: usize, what: &str) -> Result<Self, Refusal> {
        let place = Self(count.clone());
        if count.fetch_add(1, Relaxed) >= cap {
            return Err(Refusal::Overloaded(
                format!("this sandbox already has {cap} {what} open").into(),
            ));
        }
        Ok(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
