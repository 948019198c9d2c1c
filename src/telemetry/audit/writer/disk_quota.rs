//! Each client's quota of the log's disk. A client's records may take as much space as is still
//! free, so it gets at most half of what the others leave.

use std::collections::HashMap;

/// The minimum quota, so that a disk filled by something else is reported as a full disk.
const MIN_QUOTA: u64 = 32 * 1024;
/// Past this many clients, those that have written least are forgotten.
const MAX_CLIENTS: usize = 10_000;

#[derive(Default)]
pub struct DiskQuota {
    /// `None` where the log cannot fill a disk.
    free: Option<u64>,
    used: HashMap<String, u64>,
    total: u64,
}

pub struct DiskSpace {
    pub free: u64,
    /// The size of the log with its rotated files, if it was measured.
    pub stored: Option<u64>,
}

impl DiskQuota {
    pub fn charge(&mut self, client: &str, bytes: u64) {
        let Some(free) = &mut self.free else { return };
        *free = free.saturating_sub(bytes);
        self.total += bytes;
        if let Some(used) = self.used.get_mut(client) {
            *used += bytes;
            return;
        }
        if self.used.len() >= MAX_CLIENTS {
            let mut sizes: Vec<_> = self.used.values().copied().collect();
            let median = *sizes.select_nth_unstable(MAX_CLIENTS / 2).1;
            self.used.retain(|_, used| *used > median);
        }
        self.used.insert(client.into(), bytes);
    }

    pub fn is_exceeded(&self, client: &str) -> bool {
        let Some(quota) = self.free.map(|free| free.max(MIN_QUOTA)) else {
            return false;
        };
        self.total > quota && self.used.get(client).is_some_and(|&used| used > quota)
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Updates the free space. If records were deleted or moved, every client's use is scaled down.
    pub fn update_space(&mut self, space: Option<DiskSpace>) {
        self.free = space.as_ref().map(|space| space.free);
        let stored = space.and_then(|space| space.stored);
        if let Some(stored) = stored.filter(|&stored| stored < self.total) {
            let kept = stored as f64 / self.total as f64;
            (self.used.values_mut()).for_each(|used| *used = (*used as f64 * kept) as u64);
            self.total = stored;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn with_free(free: u64) -> DiskQuota {
        let mut quota = DiskQuota::default();
        quota.update_space(Some(DiskSpace { free, stored: None }));
        quota
    }

    /// How many MiB the client gets to write.
    fn fill(quota: &mut DiskQuota, client: &str) -> u64 {
        let mut written = 0;
        while !quota.is_exceeded(client) {
            quota.charge(client, 1024);
            written += 1024;
        }
        (written + MIB / 2) / MIB
    }

    #[test]
    fn each_gets_half_of_what_is_left_until_the_log_is_moved_away() {
        let mut quota = with_free(64 * MIB);
        assert_eq!(["a", "b", "a"].map(|c| fill(&mut quota, c)), [32, 16, 0]);
        let (free, stored) = (64 * MIB, Some(0));
        quota.update_space(Some(DiskSpace { free, stored }));
        assert_eq!(fill(&mut quota, "a"), 32);
    }

    #[test]
    fn many_clients_do_not_evict_a_heavy_writer() {
        let mut quota = with_free(64 * MIB);
        fill(&mut quota, "heavy");
        (0..3 * MAX_CLIENTS).for_each(|n| quota.charge(&n.to_string(), 100));
        assert!(quota.is_exceeded("heavy") && quota.used.len() <= MAX_CLIENTS);
    }
}
