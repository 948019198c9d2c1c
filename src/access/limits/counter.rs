//! This process's side of one count.
//!
//! An amount is booked in the store before it is used, so a crash never restores budget. Under load
//! a counter books ahead, and most requests touch only memory. The unused part is released within
//! `FLUSH_INTERVAL`, and a process that finds too little waits for it, so the total stays exact.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::record::{self, Account, KIND, NEVER, Others, Share, millis};
use crate::common::limit::{Limit, Measure};
use crate::common::runtime::cold::rare;
use crate::store::{Entry, Error, Store};

/// How often `decay` and `flush` are called.
pub const TICK: Duration = Duration::from_secs(1);
/// An amount booked ahead is released within this time, unless its process has died.
const DUE_MS: u64 = 3000;
/// How far another replica's clock may be ahead of ours.
pub const SKEW: Duration = Duration::from_secs(2);
/// A counter with this many recent requests books ahead.
const BUSY: u64 = 32;
/// A counter books ahead at most 1/N of what is left, which bounds the loss in a crash.
const PARTS: u64 = 64;

/// Returns the milliseconds since the Unix epoch. Tests supply their own.
type Clock = fn() -> u64;

pub struct Counter {
    store: Store,
    key: String,
    measure: Measure,
    per: Option<Duration>,
    /// When the record of a lifetime count may be deleted.
    forget: Option<SystemTime>,
    pub clock: Clock,
    local: Mutex<Local>,
    /// Held while talking to the store.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Local {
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
    stored: Option<Share>,
    recent_requests: u64,
    recent_amount: u64,
    flush_queued: bool,
}

/// A reserved amount. Dropping it without `settle` releases all of it.
pub struct Hold {
    counter: Arc<Counter>,
    pub amount: u64,
    ends: u64,
    keep: u64,
}

/// Why an amount was not granted.
pub struct Short {
    pub left: u64,
    /// The amount would fit if requests in flight used less than they reserved.
    pub for_now: bool,
    pub renews_in: Option<Duration>,
}

enum Plan {
    Taken(u64),
    Book(Share),
    Short,
}

impl Counter {
    pub fn new(store: Store, key: String, limit: &Limit, forget: Option<SystemTime>) -> Self {
        Self {
            store,
            key,
            measure: limit.measure,
            per: limit.per,
            forget,
            clock: record::now,
            local: Mutex::new(Local {
                ceiling: limit.amount,
                ..Local::default()
            }),
            turn: tokio::sync::Mutex::new(()),
        }
    }

    /// Takes `amount` if the count then stays within `ceiling`.
    pub async fn take(
        self: &Arc<Self>,
        amount: u64,
        ceiling: u64,
    ) -> Result<Result<Hold, Short>, Error> {
        let ends = match self.take_booked(amount, ceiling) {
            Some(ends) => Ok(ends),
            None => rare(self.draw(amount, ceiling)).await?,
        };
        Ok(ends.map(|ends| Hold {
            counter: self.clone(),
            amount,
            ends,
            keep: 0,
        }))
    }

    /// Takes from memory alone. Returns the end of the period in which the amount counts.
    fn take_booked(&self, amount: u64, ceiling: u64) -> Option<u64> {
        self.local
            .lock()
            .take(self.measure, amount, ceiling, self.clock)
    }

    async fn draw(&self, amount: u64, ceiling: u64) -> Result<Result<u64, Short>, Error> {
        let patience = self.now() + DUE_MS;
        let _turn = self.turn.lock().await;
        loop {
            if let Some(ends) = self.take_booked(amount, ceiling) {
                return Ok(Ok(ends));
            }
            let (mut account, revision) = self.read().await?;
            let mut others = account.others(self.store.owner(), self.now());
            let mut plan = self.plan(amount, ceiling, others);
            if matches!(plan, Plan::Short) {
                others = (account.others_running(&self.store, self.measure, self.now())).await?;
                plan = self.plan(amount, ceiling, others);
            }
            match plan {
                Plan::Taken(ends) => return Ok(Ok(ends)),
                Plan::Book(share) => {
                    // Taken even if the period has just ended, or a very short period would admit
                    // nothing.
                    if self.write(&mut account, revision, share).await?
                        && self.local.lock().take_spare(self.measure, amount)
                    {
                        return Ok(Ok(account.ends));
                    }
                }
                Plan::Short => {
                    let (used, open) = {
                        let local = self.local.lock();
                        (local.used, local.open)
                    };
                    let total = others.booked.saturating_add(used);
                    let fits_without =
                        |part: u64| amount <= ceiling.saturating_sub(total.saturating_sub(part));
                    if fits_without(others.ahead) && self.now() < patience {
                        sleep(Duration::from_millis(50)).await;
                        continue;
                    }
                    let renews_in = Duration::from_millis(account.ends.saturating_sub(self.now()));
                    return Ok(Err(Short {
                        left: ceiling.saturating_sub(total),
                        for_now: fits_without(others.open.saturating_add(open)),
                        renews_in: self.per.map(|_| renews_in),
                    }));
                }
            }
        }
    }

    fn plan(&self, amount: u64, ceiling: u64, others: Others) -> Plan {
        let mut local = self.local.lock();
        if let Some(ends) = local.take(self.measure, amount, ceiling, self.clock) {
            return Plan::Taken(ends);
        }
        local.others = others.booked;
        let used = local.used.saturating_add(amount);
        let Some(left) = ceiling.checked_sub(others.booked.saturating_add(used)) else {
            return Plan::Short;
        };
        let mut share = Share {
            booked: used,
            open: local.open + reserved(self.measure, amount),
            ..Share::default()
        };
        if local.is_busy(self.measure) {
            if self.measure == Measure::Concurrent {
                share.booked += used.min(left / 2);
            } else {
                share.ahead = local.recent_amount.min(left / PARTS);
                share.booked += share.ahead;
                share.due = self.now() + DUE_MS;
            }
        }
        local.booked = local.booked.min(share.booked);
        Plan::Book(share)
    }

    /// Writes the amount that is really in use to the store.
    pub async fn flush(&self) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        self.local.lock().flush_queued = false;
        while !self.local.lock().is_flushed(self.clock) {
            let (mut account, revision) = self.read().await?;
            let share = {
                let mut local = self.local.lock();
                if local.is_flushed(self.clock) {
                    break;
                }
                local.booked = local.booked.min(local.used);
                local.share()
            };
            if self.write(&mut account, revision, share).await? {
                break;
            }
        }
        Ok(())
    }

    /// Reads the record. A period that would outlast a new one began before the clock was set back,
    /// so it is shortened. Its use still counts.
    async fn fetch(&self) -> Result<Option<Entry<Account>>, Error> {
        loop {
            match (self.store.get::<Account>(KIND, &self.key).await?, self.per) {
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
        (self.per).map_or(NEVER, |per| self.now().saturating_add(millis(per + SKEW)))
    }

    async fn read(&self) -> Result<(Account, Option<u64>), Error> {
        let entry = self.fetch().await?;
        let revision = entry.as_ref().map(|entry| entry.revision);
        let (mut local, now) = (self.local.lock(), self.now());
        let account = match entry.filter(|entry| now < entry.value.ends) {
            Some(entry) => entry.value,
            // If the store has lost the record, our part of it is booked again.
            None if now < local.ends && local.used > 0 => {
                Account::new(match self.per.filter(|_| local.ends > self.latest_end()) {
                    Some(per) => now + millis(per),
                    None => local.ends,
                })
            }
            None => Account::new(self.per.map_or(NEVER, |per| now + millis(per))),
        };
        let share = account.shares.get(self.store.owner());
        let share = share.copied().unwrap_or_default();
        if account.ends < local.ends && now < account.ends && local.ends > self.latest_end() {
            // The same period, shortened by `fetch`.
            local.ends = account.ends;
        }
        if local.ends != account.ends {
            (local.ends, local.used, local.open) = (account.ends, share.booked, 0);
        }
        local.booked = local.booked.min(share.booked);
        local.stored = Some(share);
        local.others = account.others(self.store.owner(), now).booked;
        Ok((account, revision))
    }

    async fn write(
        &self,
        account: &mut Account,
        revision: Option<u64>,
        share: Share,
    ) -> Result<bool, Error> {
        account.make_room(&self.store, self.measure).await?;
        account.set(self.store.owner(), share);
        let expires = match account.is_empty() {
            true => Some(SystemTime::now()),
            false => record::time(account.ends).or(self.forget),
        };
        self.local.lock().stored = None;
        let written = (self.store.swap(KIND, &self.key, revision, account, expires)).await?;
        if written {
            let mut local = self.local.lock();
            (local.booked, local.stored) = (share.booked, Some(share));
        }
        Ok(written)
    }

    /// Returns the use of all processes, and when the period ends.
    pub async fn total(&self) -> Result<(u64, Option<SystemTime>), Error> {
        let _turn = self.turn.lock().await;
        let (account, revision) = self.read().await?;
        let others = (account.others_running(&self.store, self.measure, self.now())).await?;
        let used = others.booked.saturating_add(self.local.lock().used);
        Ok((used, revision.and(record::time(account.ends))))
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
    pub fn tick(&self) {
        let mut local = self.local.lock();
        local.recent_requests /= 2;
        local.recent_amount /= 2;
    }

    /// Whether there is no recent load and nothing to flush.
    pub fn is_idle(&self) -> bool {
        let local = self.local.lock();
        local.recent_requests == 0 && local.is_flushed(self.clock)
    }

    fn settle(self: &Arc<Self>, hold: &Hold) {
        let mut local = self.local.lock();
        let reserved = reserved(self.measure, hold.amount);
        // Use belongs to the period in which it was admitted.
        if local.ends != hold.ends || (hold.keep == hold.amount && reserved == 0) {
            return;
        }
        local.used = (local.used.saturating_sub(hold.amount)).saturating_add(hold.keep);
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

impl Local {
    fn take(&mut self, measure: Measure, amount: u64, ceiling: u64, now: Clock) -> Option<u64> {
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
            self.open += reserved(measure, amount);
            self.recent_requests += 1;
            self.recent_amount = self.recent_amount.saturating_add(amount);
        }
        fits
    }

    /// Model calls are slow and costly, and refusals are few, so those are never booked ahead.
    fn is_busy(&self, measure: Measure) -> bool {
        self.recent_requests >= BUSY && !measure.is_metered() && measure != Measure::Refusals
    }

    fn share(&self) -> Share {
        Share {
            booked: self.used,
            open: self.open,
            ..Share::default()
        }
    }

    fn is_flushed(&self, now: Clock) -> bool {
        self.ends <= now() || self.stored == Some(self.share())
    }
}

/// The part of an amount that is an estimate, and may be released.
fn reserved(measure: Measure, amount: u64) -> u64 {
    if measure.is_metered() { amount } else { 0 }
}

impl Hold {
    /// Charges `used`, which may be more or less than the reserved amount.
    pub fn settle(mut self, used: u64) {
        self.keep = used;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.counter.settle(self);
    }
}
