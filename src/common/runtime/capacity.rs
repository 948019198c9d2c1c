//! Counters for slots or bytes in use under a cap, with guards that release them on drop.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct CapacityCounter(Arc<AtomicUsize>);

/// Holds `size` units of a counter, and releases them when dropped.
pub struct CapacityGuard {
    count: Arc<AtomicUsize>,
    size: usize,
}

/// Holds units of both one owner's counter and a total. An owner must leave as much of the total
/// free as it holds, so that a few owners cannot starve the rest.
pub struct FairShareGuard {
    own: CapacityGuard,
    total: CapacityGuard,
}

impl CapacityCounter {
    pub fn try_acquire(&self, size: usize, cap: usize) -> Option<CapacityGuard> {
        let mut guard = self.empty_guard();
        guard.resize(size, cap).then_some(guard)
    }

    pub fn empty_guard(&self) -> CapacityGuard {
        CapacityGuard {
            count: self.0.clone(),
            size: 0,
        }
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl CapacityGuard {
    /// Returns false and changes nothing if growing would take the counter past `cap`.
    #[must_use]
    pub fn resize(&mut self, size: usize, cap: usize) -> bool {
        if size > self.size {
            let grown = |count: usize| Some(count + (size - self.size)).filter(|&it| it <= cap);
            if self.count.fetch_update(Relaxed, Relaxed, grown).is_err() {
                return false;
            }
            self.size = size;
        }
        self.shrink_to(size);
        true
    }

    pub fn shrink_to(&mut self, size: usize) {
        if size < self.size {
            self.count.fetch_sub(self.size - size, Relaxed);
            self.size = size;
        }
    }
}

impl Drop for CapacityGuard {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl FairShareGuard {
    pub fn empty(own: &CapacityCounter, total: &CapacityCounter) -> Self {
        Self {
            own: own.empty_guard(),
            total: total.empty_guard(),
        }
    }

    /// `cap` applies to the total, not to the owner's counter.
    #[must_use]
    pub fn grow(&mut self, more: usize, cap: usize) -> bool {
        let size = self.own.size + more;
        let kept_free = self.own.count.load(Relaxed) + more;
        self.total.resize(size, cap.saturating_sub(kept_free)) && self.own.resize(size, usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_that_cannot_grow_keeps_its_size() {
        let count = CapacityCounter::default();
        let mut guard = count.try_acquire(3, 4).unwrap();
        assert!(count.try_acquire(2, 4).is_none() && !guard.resize(5, 4));
        assert_eq!(count.get(), 3);
        assert!(guard.resize(2, 0));
        assert_eq!(count.get(), 2);
        drop(guard);
        assert_eq!(count.get(), 0);
    }

    #[test]
    fn each_owner_gets_half_of_what_the_others_leave() {
        let total = CapacityCounter::default();
        let mut guards =
            [(); 3].map(|()| FairShareGuard::empty(&CapacityCounter::default(), &total));
        let taken = (guards.each_mut()).map(|it| (0..).take_while(|_| it.grow(1, 16)).count());
        assert_eq!(taken, [8, 4, 2]);
        drop(guards);
        assert_eq!(total.get(), 0);
    }
}
