//! Gateway-wide caps on the memory and disk that request bodies take, shared fairly by sandboxes.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::common::Refusal;

pub static MEMORY: BodyBudget = BodyBudget::new(256 << 20);

pub struct BodyBudget {
    cap: AtomicUsize,
    used: Mutex<BudgetUsage>,
}

struct BudgetUsage {
    total: usize,
    by_owner: BTreeMap<Box<str>, usize>,
}

/// Bytes that are charged to a budget until this is dropped.
pub struct Reservation {
    pub(super) budget: &'static BodyBudget,
    pub(super) owner: Box<str>,
    size: usize,
}

impl BodyBudget {
    pub(super) const fn new(cap: usize) -> Self {
        let used = Mutex::new(BudgetUsage {
            total: 0,
            by_owner: BTreeMap::new(),
        });
        Self {
            cap: AtomicUsize::new(cap),
            used,
        }
    }

    pub(super) fn raise_cap(&self, cap: usize) {
        self.cap.fetch_max(cap, Relaxed);
    }

    /// An empty reservation. `owner` is the sandbox's id.
    pub fn reserve(&'static self, owner: &str) -> Reservation {
        Reservation {
            budget: self,
            owner: owner.into(),
            size: 0,
        }
    }

    #[cfg(test)]
    pub(super) fn held_by(&self, owner: &str) -> Option<usize> {
        self.used.lock().by_owner.get(owner).copied()
    }
}

impl Reservation {
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn grow(&mut self, more: usize) -> Result<(), Refusal> {
        let mut used = self.budget.used.lock();
        let own = used.by_owner.get(&self.owner).unwrap_or(&0) + more;
        let full = |why: &'static str| Err(Refusal::Overloaded(why.into()));
        let cap = self.budget.cap.load(Relaxed);
        if own > cap / 2 {
            return full("this sandbox has too many large bodies under inspection at once");
        }
        // An owner must leave as much free as it holds, so that a few cannot starve the rest.
        if used.total + more + own > cap {
            return full("it has too many large bodies under inspection at once");
        }
        used.total += more;
        used.by_owner.insert(self.owner.clone(), own);
        self.size += more;
        Ok(())
    }

    /// Grows in steps, for a caller that allocates in many small pieces.
    pub fn grow_to(&mut self, size: usize) -> Result<(), Refusal> {
        match size.next_multiple_of(64 << 10).saturating_sub(self.size) {
            0 => Ok(()),
            more => self.grow(more),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = self.budget.used.lock();
        used.total -= self.size;
        if let Some(own) = used.by_owner.get_mut(&self.owner) {
            *own -= self.size;
            if *own == 0 {
                used.by_owner.remove(&self.owner);
            }
        }
    }
}
