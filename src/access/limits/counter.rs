//! This process's side of one count.
//!
//! An amount is booked in the store before it is used, so a crash never restores budget. Under load
//! a counter books ahead, and most requests touch only memory. The unused part is released within
//! `FLUSH_INTERVAL`, and a process that finds too little waits for it, so the total stays exact.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::record::{self, CountRecord, KIND, NEVER, OtherProcesses, ProcessCount, millis};
use crate::common::boxed_cold;
use crate::common::limit::{Limit, Measure};
use crate::store::{Store, StoreEntry, StoreError};

/// How often `decay` and `flush` are called.
pub const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// An amount booked ahead is released within this time, unless its process has died.
const RELEASE_DUE_MS: u64 = 3000;
/// How far another replica's clock may be ahead of ours.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(2);
/// A counter with this many recent requests books ahead.
const BUSY_REQUESTS: u64 = 32;
/// A counter books ahead at most 1/N of what is left, which bounds the loss in a crash.
const AHEAD_DIVISOR: u64 = 64;

/// Returns the milliseconds since the Unix epoch. Tests supply their own.
type MillisClock = fn() -> u64;

pub struct Counter {
    store: Store,
    key: String,
    measure: Measure,
    per: Option<Duration>,
    /// When the record of a lifetime count may be deleted.
    delete_at: Option<SystemTime>,
    pub clock: MillisClock,
    local: Mutex<LocalCount>,
    /// Held while talking to the store.
    store_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct LocalCount {
    /// The end of the period that the other fields describe.
    ends: u64,
    /// The amount in use, including reservations.
    used: u64,
    open: u64,
    /// The store is certain to hold at least this much for this process.
    booked: u64,
    /// The limit at the last request.
    ceiling: u64,
    /// Other processes' use at the last read of the store.
    others: u64,
    /// This process's count in the store. `None` while a write's outcome is unknown.
    stored: Option<ProcessCount>,
    recent_requests: u64,
    recent_amount: u64,
    flush_queued: bool,
}

/// A reserved amount. Dropping it without `settle` releases all of it.
pub struct Reservation {
    counter: Arc<Counter>,
    pub amount: u64,
    ends: u64,
    charged: u64,
}

/// Why an amount was not granted.
pub struct Shortfall {
    pub left: u64,
    /// The amount would fit if requests in flight used less than they reserved.
    pub is_temporary: bool,
    pub renews_in: Option<Duration>,
}

enum BookingPlan {
    Taken(u64),
    Book(ProcessCount),
    Shortfall,
}

impl Counter {
    pub fn new(store: Store, key: String, limit: &Limit, delete_at: Option<SystemTime>) -> Self {
        Self {
            store,
            key,
            measure: limit.measure,
            per: limit.per,
            delete_at,
            clock: record::now,
            local: Mutex::new(LocalCount {
                ceiling: limit.amount,
                ..LocalCount::default()
            }),
            store_lock: tokio::sync::Mutex::new(()),
        }
    }

    /// Takes `amount` if the count then stays within `ceiling`.
    pub async fn reserve(
        self: &Arc<Self>,
        amount: u64,
        ceiling: u64,
    ) -> Result<Result<Reservation, Shortfall>, StoreError> {
        let ends = match self.take_booked(amount, ceiling) {
            Some(ends) => Ok(ends),
            None => boxed_cold(self.book(amount, ceiling)).await?,
        };
        Ok(ends.map(|ends| Reservation {
            counter: self.clone(),
            amount,
            ends,
            charged: 0,
        }))
    }

    /// Takes from memory alone. Returns the end of the period in which the amount counts.
    fn take_booked(&self, amount: u64, ceiling: u64) -> Option<u64> {
        let mut local = self.local.lock();
        local.take(self.measure, amount, ceiling, self.clock)
    }

    async fn book(&self, amount: u64, ceiling: u64) -> Result<Result<u64, Shortfall>, StoreError> {
        let deadline = self.now() + RELEASE_DUE_MS;
        let _store_lock = self.store_lock.lock().await;
        loop {
            if let Some(ends) = self.take_booked(amount, ceiling) {
                return Ok(Ok(ends));
            }
            let (mut record, revision) = self.read().await?;
            let mut others = record.others(self.store.owner(), self.now());
            let mut plan = self.plan(amount, ceiling, others);
            if matches!(plan, BookingPlan::Shortfall) {
                others = (record.others_running(&self.store, self.measure, self.now())).await?;
                plan = self.plan(amount, ceiling, others);
            }
            match plan {
                BookingPlan::Taken(ends) => return Ok(Ok(ends)),
                BookingPlan::Book(count) => {
                    // Taken even if the period has just ended, or a very short period would admit
                    // nothing.
                    if self.write(&mut record, revision, count).await?
                        && self.local.lock().take_spare(self.measure, amount)
                    {
                        return Ok(Ok(record.ends));
                    }
                }
                BookingPlan::Shortfall => {
                    let (used, open) = {
                        let local = self.local.lock();
                        (local.used, local.open)
                    };
                    let total = others.booked.saturating_add(used);
                    let fits_without =
                        |part: u64| amount <= ceiling.saturating_sub(total.saturating_sub(part));
                    if fits_without(others.ahead) && self.now() < deadline {
                        sleep(Duration::from_millis(50)).await;
                        continue;
                    }
                    let renews_in = Duration::from_millis(record.ends.saturating_sub(self.now()));
                    return Ok(Err(Shortfall {
                        left: ceiling.saturating_sub(total),
                        is_temporary: fits_without(others.open.saturating_add(open)),
                        renews_in: self.per.map(|_| renews_in),
                    }));
                }
            }
        }
    }

    fn plan(&self, amount: u64, ceiling: u64, others: OtherProcesses) -> BookingPlan {
        let mut local = self.local.lock();
        if let Some(ends) = local.take(self.measure, amount, ceiling, self.clock) {
            return BookingPlan::Taken(ends);
        }
        local.others = others.booked;
        let used = local.used.saturating_add(amount);
        let Some(left) = ceiling.checked_sub(others.booked.saturating_add(used)) else {
            return BookingPlan::Shortfall;
        };
        let mut count = ProcessCount {
            booked: used,
            open: local.open + estimated_part(self.measure, amount),
            ..ProcessCount::default()
        };
        if local.is_busy(self.measure) {
            if self.measure == Measure::Concurrent {
                count.booked += used.min(left / 2);
            } else {
                count.ahead = local.recent_amount.min(left / AHEAD_DIVISOR);
                count.booked += count.ahead;
                count.due = self.now() + RELEASE_DUE_MS;
            }
        }
        local.booked = local.booked.min(count.booked);
        BookingPlan::Book(count)
    }

    /// Writes the amount that is really in use to the store.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let _store_lock = self.store_lock.lock().await;
        self.local.lock().flush_queued = false;
        while !self.local.lock().is_flushed(self.clock) {
            let (mut record, revision) = self.read().await?;
            let count = {
                let mut local = self.local.lock();
                if local.is_flushed(self.clock) {
                    break;
                }
                local.booked = local.booked.min(local.used);
                local.in_use()
            };
            if self.write(&mut record, revision, count).await? {
                break;
            }
        }
        Ok(())
    }

    /// Reads the record. A period that would outlast a new one began before the clock was set back,
    /// so it is shortened. Its use still counts.
    async fn fetch(&self) -> Result<Option<StoreEntry<CountRecord>>, StoreError> {
        loop {
            let entry = self.store.get::<CountRecord>(KIND, &self.key).await?;
            match (entry, self.per) {
                (Some(mut entry), Some(per)) if entry.value.ends > self.latest_end() => {
                    entry.value.ends = self.now() + millis(per);
                    let (revision, ends) = (Some(entry.revision), record::time(entry.value.ends));
                    let write = (self.store).swap(KIND, &self.key, revision, &entry.value, ends);
                    write.await?;
                }
                (entry, _) => return Ok(entry),
            }
        }
    }

    fn now(&self) -> u64 {
        (self.clock)()
    }

    fn latest_end(&self) -> u64 {
        (self.per).map_or(NEVER, |per| {
            self.now().saturating_add(millis(per + MAX_CLOCK_SKEW))
        })
    }

    async fn read(&self) -> Result<(CountRecord, Option<u64>), StoreError> {
        let entry = self.fetch().await?;
        let revision = entry.as_ref().map(|entry| entry.revision);
        let (mut local, now) = (self.local.lock(), self.now());
        let record = match entry.filter(|entry| now < entry.value.ends) {
            Some(entry) => entry.value,
            // If the store has lost the record, our part of it is booked again.
            None if now < local.ends && local.used > 0 => {
                CountRecord::new(match self.per.filter(|_| local.ends > self.latest_end()) {
                    Some(per) => now + millis(per),
                    None => local.ends,
                })
            }
            None => CountRecord::new(self.per.map_or(NEVER, |per| now + millis(per))),
        };
        let count = record.shares.get(self.store.owner());
        let count = count.copied().unwrap_or_default();
        if record.ends < local.ends && now < record.ends && local.ends > self.latest_end() {
            // The same period, shortened by `fetch`.
            local.ends = record.ends;
        }
        if local.ends != record.ends {
            (local.ends, local.used, local.open) = (record.ends, count.booked, 0);
        }
        local.booked = local.booked.min(count.booked);
        local.stored = Some(count);
        local.others = record.others(self.store.owner(), now).booked;
        Ok((record, revision))
    }

    async fn write(
        &self,
        record: &mut CountRecord,
        revision: Option<u64>,
        count: ProcessCount,
    ) -> Result<bool, StoreError> {
        record.compact(&self.store, self.measure).await?;
        record.set(self.store.owner(), count);
        let expires = match record.is_empty() {
            true => Some(SystemTime::now()),
            false => record::time(record.ends).or(self.delete_at),
        };
        self.local.lock().stored = None;
        let write = self.store.swap(KIND, &self.key, revision, record, expires);
        let written = write.await?;
        if written {
            let mut local = self.local.lock();
            (local.booked, local.stored) = (count.booked, Some(count));
        }
        Ok(written)
    }

    /// Returns the use of all processes, and when the period ends.
    pub async fn total(&self) -> Result<(u64, Option<SystemTime>), StoreError> {
        let _store_lock = self.store_lock.lock().await;
        let (record, revision) = self.read().await?;
        let others = (record.others_running(&self.store, self.measure, self.now())).await?;
        let used = others.booked.saturating_add(self.local.lock().used);
        Ok((used, revision.and(record::time(record.ends))))
    }

    /// The fraction of the limit that was in use at the last read of the store.
    pub fn ratio(&self) -> f64 {
        let local = self.local.lock();
        match self.now() < local.ends {
            true => local.others.saturating_add(local.used) as f64 / local.ceiling.max(1) as f64,
            false => 0.0,
        }
    }

    /// Halves the measures of recent load.
    pub fn decay(&self) {
        let mut local = self.local.lock();
        local.recent_requests /= 2;
        local.recent_amount /= 2;
    }

    /// Whether there is no recent load and nothing to flush.
    pub fn is_idle(&self) -> bool {
        let local = self.local.lock();
        local.recent_requests == 0 && local.is_flushed(self.clock)
    }

    fn settle(self: &Arc<Self>, reservation: &Reservation) {
        let mut local = self.local.lock();
        let reserved = estimated_part(self.measure, reservation.amount);
        // Use belongs to the period in which it was admitted.
        if local.ends != reservation.ends
            || (reservation.charged == reservation.amount && reserved == 0)
        {
            return;
        }
        local.used =
            (local.used.saturating_sub(reservation.amount)).saturating_add(reservation.charged);
        local.open = local.open.saturating_sub(reserved);
        if !local.is_busy(self.measure)
            && !std::mem::replace(&mut local.flush_queued, true)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let counter = self.clone();
            // The periodic flush retries a failure.
            runtime.spawn(async move { counter.flush().await });
        }
    }
}

impl LocalCount {
    fn take(
        &mut self,
        measure: Measure,
        amount: u64,
        ceiling: u64,
        now: MillisClock,
    ) -> Option<u64> {
        // A reload may have lowered the ceiling since the booking.
        self.ceiling = ceiling;
        let total = self.others.saturating_add(self.used).saturating_add(amount);
        let valid = total <= ceiling && (self.ends == NEVER || now() < self.ends);
        (valid && self.take_spare(measure, amount)).then_some(self.ends)
    }

    fn take_spare(&mut self, measure: Measure, amount: u64) -> bool {
        let fits = self.used.saturating_add(amount) <= self.booked;
        if fits {
            self.used += amount;
            self.open += estimated_part(measure, amount);
            self.recent_requests += 1;
            self.recent_amount = self.recent_amount.saturating_add(amount);
        }
        fits
    }

    /// Model calls are slow and costly, and refusals are few, so those are never booked ahead.
    fn is_busy(&self, measure: Measure) -> bool {
        self.recent_requests >= BUSY_REQUESTS
            && !measure.is_metered()
            && measure != Measure::Refusals
    }

    fn in_use(&self) -> ProcessCount {
        ProcessCount {
            booked: self.used,
            open: self.open,
            ..ProcessCount::default()
        }
    }

    fn is_flushed(&self, now: MillisClock) -> bool {
        self.ends <= now() || self.stored == Some(self.in_use())
    }
}

/// The part of an amount that is an estimate, and may be released.
fn estimated_part(measure: Measure, amount: u64) -> u64 {
    if measure.is_metered() { amount } else { 0 }
}

impl Reservation {
    /// Charges `used`, which may be more or less than the reserved amount.
    pub fn settle(mut self, used: u64) {
        self.charged = used;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.counter.settle(self);
    }
}
