//! The connections to one origin that wait to be used again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::link::Link;
use crate::count::{Count, Place};
use crate::descriptors;
use crate::stream::Stream;

const IDLE: Duration = Duration::from_secs(55);
const MAX_PER_ORIGIN: usize = 128;

/// Bounds what waits on all shelves together. A connection that finds no place is closed.
pub struct Spares {
    count: Count,
    cap: usize,
}

pub struct Shelf {
    spares: Arc<Spares>,
    kept: Mutex<Vec<Kept>>,
}

struct Kept {
    link: Link,
    last_used: Instant,
    _place: Place,
}

/// A connection in use. It must outlive the reply's body, and goes back on its shelf when dropped.
pub struct Loan {
    link: Option<Link>,
    shelf: Option<Arc<Shelf>>,
}

impl Spares {
    pub fn new() -> Self {
        Self {
            count: Count::default(),
            cap: descriptors::for_spare_links(),
        }
    }
}

impl Shelf {
    pub fn new(spares: Arc<Spares>) -> Self {
        Self {
            spares,
            kept: Mutex::default(),
        }
    }

    /// The most recently used connection that fits, so that spare ones go idle and close. One that
    /// can be shared stays here.
    pub fn take(&self, fits: impl Fn(&Link) -> bool) -> Option<Link> {
        let mut all = self.kept.lock();
        let (index, kept) = (all.iter_mut().enumerate())
            .rfind(|(_, kept)| fits(&kept.link) && kept.link.has_room())?;
        let shared = kept
            .link
            .share()
            .inspect(|_| kept.last_used = Instant::now());
        Some(shared.unwrap_or_else(|| all.remove(index).link))
    }

    pub fn put(&self, link: Link) {
        let mut all = self.kept.lock();
        if all.len() < MAX_PER_ORIGIN
            && let Some(_place) = self.spares.count.take(1, self.spares.cap)
        {
            all.push(Kept {
                link,
                last_used: Instant::now(),
                _place,
            });
        }
    }

    /// Says how many are left.
    pub fn sweep(&self, now: Instant) -> usize {
        let mut all = self.kept.lock();
        all.retain(|kept| !kept.link.is_closed() && now.duration_since(kept.last_used) < IDLE);
        all.len()
    }
}

impl Loan {
    /// With no shelf, the connection is not used again.
    pub(super) fn new(link: Link, shelf: Option<Arc<Shelf>>) -> Self {
        Self {
            link: Some(link),
            shelf,
        }
    }

    /// The bare connection, after a 101.
    pub fn upgrade(&mut self) -> Option<Stream> {
        self.link.as_mut()?.upgrade()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some(link), Some(shelf)) = (self.link.take().filter(Link::is_free), &self.shelf) {
            shelf.put(link);
        }
    }
}
