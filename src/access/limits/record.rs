//! One count as the store keeps it. Each process writes only its own part, as a total, so a write
//! whose outcome is unknown can be repeated.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::common::limit::Measure;
use crate::store::{MergeVersions, Store, StoreError};

pub const KIND: &str = "count";
/// The period end of a lifetime limit.
pub const NEVER: u64 = u64::MAX;
/// At this many entries, a new process first merges the entries of dead processes.
const COMPACT_AT: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct CountRecord {
    /// The end of the period. Times are in milliseconds since the Unix epoch.
    pub ends: u64,
    /// The total booked by dead processes.
    merged: u64,
    pub shares: BTreeMap<String, ProcessCount>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessCount {
    /// All that the process has used or may use without asking.
    pub booked: u64,
    /// The part of `booked` that requests in flight have reserved.
    pub open: u64,
    /// The part of `booked` taken ahead of need. Its unused rest is released by the time `due`.
    pub ahead: u64,
    pub due: u64,
}

/// The sum of the other processes' counts.
#[derive(Clone, Copy, Default)]
pub struct OtherProcesses {
    pub booked: u64,
    pub open: u64,
    pub ahead: u64,
}

impl CountRecord {
    pub fn new(ends: u64) -> Self {
        Self {
            ends,
            ..Self::default()
        }
    }

    pub fn others(&self, owner: &str, now: u64) -> OtherProcesses {
        let mut sum = OtherProcesses {
            booked: self.merged,
            ..OtherProcesses::default()
        };
        for (_, count) in self.shares.iter().filter(|(other, _)| *other != owner) {
            sum.booked = sum.booked.saturating_add(count.booked);
            sum.open = sum.open.saturating_add(count.open);
            sum.ahead += if now < count.due { count.ahead } else { 0 };
        }
        sum
    }

    /// Like `others`, but a dead process frees its concurrency slots and forfeits its reservations.
    pub async fn others_running(
        &self,
        store: &Store,
        measure: Measure,
        now: u64,
    ) -> Result<OtherProcesses, StoreError> {
        let mut sum = self.others(store.owner(), now);
        for (owner, count) in &self.shares {
            let slots = measure == Measure::Concurrent;
            let may_return = slots || count.open > 0;
            if may_return && owner != store.owner() && !store.is_running(owner).await? {
                sum.open = sum.open.saturating_sub(count.open);
                sum.booked -= if slots { count.booked } else { 0 };
            }
        }
        Ok(sum)
    }

    /// Keeps the record small however many processes come and go.
    pub async fn compact(&mut self, store: &Store, measure: Measure) -> Result<(), StoreError> {
        if self.shares.len() < COMPACT_AT || self.shares.contains_key(store.owner()) {
            return Ok(());
        }
        for (owner, count) in std::mem::take(&mut self.shares) {
            if store.is_running(&owner).await? {
                self.shares.insert(owner, count);
            } else if measure != Measure::Concurrent {
                self.merged = self.merged.saturating_add(count.booked);
            }
        }
        Ok(())
    }

    pub fn set(&mut self, owner: &str, count: ProcessCount) {
        match count.booked {
            0 => self.shares.remove(owner),
            _ => self.shares.insert(owner.to_owned(), count),
        };
    }

    pub fn is_empty(&self) -> bool {
        self.merged == 0 && self.shares.is_empty()
    }
}

/// After a loss of data, each process's count is the greater of the two versions.
pub fn merge(versions: MergeVersions<CountRecord>) -> Option<CountRecord> {
    let is_slots = versions.key.split('/').nth(1) == Some(Measure::Concurrent.name());
    if is_slots && versions.copy_is_newer {
        return versions.copy;
    }
    let is_current = |record: &CountRecord| now() < record.ends;
    let (copy, mut record) = match (versions.copy.filter(is_current), versions.stored) {
        (Some(copy), Some(stored)) if is_current(&stored) && !is_slots => (copy, stored),
        (_, Some(stored)) if is_current(&stored) => return Some(stored),
        (copy, stored) => return copy.or(stored),
    };
    // An entry that one version has merged and the other still lists is counted twice.
    record.merged = record.merged.max(copy.merged);
    for (owner, count) in copy.shares {
        let stored = record.shares.entry(owner).or_default();
        if count.booked > stored.booked {
            *stored = count;
        }
    }
    Some(record)
}

pub fn now() -> u64 {
    millis(UNIX_EPOCH.elapsed().unwrap_or_default())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(NEVER)
}

pub fn time(millis: u64) -> Option<SystemTime> {
    (millis != NEVER).then(|| UNIX_EPOCH + Duration::from_millis(millis))
}
