//! Measures idle time from a periodic check, so that the data path need not read a clock.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Tells for how long an observed value has stayed the same.
#[derive(Default)]
pub struct IdleTimer<T>(Mutex<Option<(T, Instant)>>);

impl<T: PartialEq> IdleTimer<T> {
    pub fn reset(&self) {
        *self.0.lock() = None;
    }

    pub fn observe(&self, value: T, now: Instant) -> Duration {
        match &mut *self.0.lock() {
            Some((seen, since)) if *seen == value => now.duration_since(*since),
            other => {
                *other = Some((value, now));
                Duration::ZERO
            }
        }
    }
}
