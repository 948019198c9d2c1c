//! A count of things in use, under a cap.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Count(Arc<AtomicUsize>);

/// One place in a count, given back when dropped.
pub struct Place(Arc<AtomicUsize>);

impl Count {
    pub fn take(&self, cap: usize) -> Option<Place> {
        let place = Place(self.0.clone());
        (self.0.fetch_add(1, Relaxed) < cap).then_some(place)
    }

    pub fn is_zero(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
