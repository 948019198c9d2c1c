//! A count of things or bytes in use, under a cap.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Count(Arc<AtomicUsize>);

/// A part of a count, given back when dropped.
pub struct Place {
    count: Arc<AtomicUsize>,
    size: usize,
}

impl Count {
    pub fn take(&self, size: usize, cap: usize) -> Option<Place> {
        let count = self.0.clone();
        let before = count.fetch_add(size, Relaxed);
        Some(Place { count, size }).filter(|_| before + size <= cap)
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.count.fetch_sub(self.size, Relaxed);
    }
}
