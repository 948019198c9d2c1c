//! One count as the store keeps it. Each process writes only its own part, as a total, so a write
//! whose outcome is unknown can be repeated.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::common::limit::Measure;
use crate::store::{Error, Store, Versions};

pub const KIND: &str = "count";
/// The period end of a lifetime limit.
pub const NEVER: u64 = u64::MAX;
/// At this many entries, a new process first merges the entries of dead processes.
const CROWD: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Account {
    /// The end of the period. Times are in milliseconds since the Unix epoch.
    pub ends: u64,
    /// The total booked by dead processes.
    merged: u64,
    pub shares: BTreeMap<String, Share>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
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
pub struct Others {
    pub booked: u64,
    pub open: u64,
    pub ahead: u64,
}

impl Account {
    pub fn new(ends: u64) -> Self {
        Self {
            ends,
            ..Self::default()
        }
    }

    pub fn others(&self, owner: &str, now: u64) -> Others {
        let mut sum = Others {
            booked: self.merged,
            ..Others::default()
        };
        for (_, share) in self.shares.iter().filter(|(other, _)| *other != owner) {
            sum.booked = sum.booked.saturating_add(share.booked);
            sum.open = sum.open.saturating_add(share.open);
            sum.ahead += if now < share.due { share.ahead } else { 0 };
        }
        sum
    }

    /// Like `others`, but a dead process frees its concurrency slots and forfeits its reservations.
    pub async fn others_running(
        &self,
        store: &Store,
        measure: Measure,
        now: u64,
    ) -> Result<Others, Error> {
        let mut sum = self.others(store.owner(), now);
        for (owner, share) in &self.shares {
            let slots = measure == Measure::Concurrent;
            let may_return = slots || share.open > 0;
            if may_return && owner != store.owner() && !store.is_running(owner).await? {
                sum.open = sum.open.saturating_sub(share.open);
                sum.booked -= if slots { share.booked } else { 0 };
            }
        }
        Ok(sum)
    }

    /// Keeps the record small however many processes come and go.
    pub async fn make_room(&mut self, store: &Store, measure: Measure) -> Result<(), Error> {
        if self.shares.len() < CROWD || self.shares.contains_key(store.owner()) {
            return Ok(());
        }
        for (owner, share) in std::mem::take(&mut self.shares) {
            if store.is_running(&owner).await? {
                self.shares.insert(owner, share);
            } else if measure != Measure::Concurrent {
                self.merged = self.merged.saturating_add(share.booked);
            }
        }
        Ok(())
    }

    pub fn set(&mut self, owner: &str, share: Share) {
        match share.booked {
            0 => self.shares.remove(owner),
            _ => self.shares.insert(owner.to_owned(), share),
        };
    }

    pub fn is_empty(&self) -> bool {
        self.merged == 0 && self.shares.is_empty()
    }
}

/// After a loss of data, each process's count is the greater of the two versions.
pub fn merge(versions: Versions<Account>) -> Option<Account> {
    let is_slots = versions.key.split('/').nth(1) == Some(Measure::Concurrent.name());
    if is_slots && versions.copy_is_newer {
        return versions.copy;
    }
    let is_current = |account: &Account| now() < account.ends;
    let (copy, mut account) = match (versions.copy.filter(is_current), versions.stored) {
        (Some(copy), Some(stored)) if is_current(&stored) && !is_slots => (copy, stored),
        (_, Some(stored)) if is_current(&stored) => return Some(stored),
        (copy, stored) => return copy.or(stored),
    };
    // An entry that one version has merged and the other still lists is counted twice.
    account.merged = account.merged.max(copy.merged);
    for (owner, share) in copy.shares {
        let stored = account.shares.entry(owner).or_default();
        if share.booked > stored.booked {
            *stored = share;
        }
    }
    Some(account)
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
