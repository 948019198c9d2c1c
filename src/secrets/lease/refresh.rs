//! The task that keeps one slot filled. It makes one call to the source at a time and never cancels
//! one: a value that was minted for a request that has gone must still be revoked.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Lease;
use super::dependencies::FetchContext;
use super::fetched::{FetchedSecret, time_until};
use super::lineage::Lineage;
use super::manager::RefreshConfig;
use super::slot::{LeaseSlot, SlotSignals, SlotState};
use super::source::SourceKind;
use super::telemetry::{LeaseAction, LeaseSubject};
use super::tracked::TrackedLease;
use super::unset::SecretUnset;
use crate::common::Sandbox;
use crate::common::runtime::tasks::supervised;

/// The log target of the warning about a missing secret. `run` hides it and prints its own.
pub const MISSING_TARGET: &str = "keystile::missing";

/// The shortest interval between scheduled fetches.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// The longest backoff before minting again after consecutive 401s.
const MAX_REJECTION_BACKOFF: Duration = Duration::from_secs(300);
/// A minted value that is unused for this long is left to expire.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

struct RefreshTask {
    config: Arc<RefreshConfig>,
    sandbox: Option<Arc<Sandbox>>,
    slot: Arc<SlotSignals>,
    kind: SourceKind,
    current: Option<TrackedLease>,
    retry: Duration,
}

/// Starts refreshing a new slot. Dropping it or cancelling `closing` revokes its lease.
pub fn spawn_refresh(
    config: &Arc<RefreshConfig>,
    sandbox: Option<Arc<Sandbox>>,
    closing: &CancellationToken,
) -> LeaseSlot {
    let lease_slot = LeaseSlot::new(closing.child_token());
    let (tasks, config, slot) = (&config.tasks, config.clone(), lease_slot.signals.clone());
    tasks.spawn(supervised("secret refresh", async move {
        let kind = match sandbox {
            Some(_) => SourceKind::Minted,
            None => config.kind().await,
        };
        let mut task = RefreshTask {
            config,
            sandbox,
            slot,
            kind,
            current: None,
            retry: MIN_INTERVAL,
        };
        task.run().await;
        Box::pin(task.finish()).await;
    }));
    lease_slot
}

impl RefreshTask {
    /// Returns when the slot has ended.
    async fn run(&mut self) -> Option<()> {
        let ended = self.slot.ended.clone();
        let (mut gap, mut rejected) = (self.min_refetch_gap(), false);
        let mut last_used: Option<Instant> = None;
        // A parent may be revoked for the sandbox's end before this slot hears of it.
        while !ended.is_cancelled() && self.sandbox.as_ref().is_none_or(|it| it.is_live()) {
            let is_parent = (self.current.iter()).any(|it| it.lineage.sustains_dependents());
            if self.slot.used.swap(false, Ordering::Relaxed) || is_parent {
                last_used = Some(Instant::now());
            }
            if self.kind == SourceKind::Minted
                && last_used.is_none_or(|used| used.elapsed() > IDLE_TIMEOUT)
            {
                (self.current.iter_mut()).for_each(TrackedLease::release_parents);
                ended.run_until_cancelled(self.wait_while_idle()).await?;
                last_used = Some(Instant::now());
            }
            self.withdraw_orphan();
            rejected |= self.slot.take_stale();
            // Boxed, since there may be thousands of these tasks, most of them waiting.
            let outcome = Box::pin(self.refresh(rejected)).await;
            let (failed, min_gap) = (outcome.is_err(), self.min_refetch_gap());
            let pause = outcome.unwrap_or_else(|error| self.record_failure(&error));
            let wait = self.wait_for_refresh(pause, if failed { min_gap } else { gap });
            let wait = async {
                tokio::select! {
                    was_rejected = wait => was_rejected,
                    () = self.wait_for_replacement() => false,
                    () = self.slot.wait_until_stale() => false,
                }
            };
            let was_rejected = ended.run_until_cancelled(wait).await?;
            rejected = was_rejected || (rejected && failed);
            gap = match rejected && self.kind == SourceKind::Minted {
                true => MAX_REJECTION_BACKOFF.min(gap * 2),
                false => min_gap,
            };
        }
        None
    }

    /// The shortest interval between fetches that requests trigger. A new GitHub token may get 401
    /// for a few seconds, and each minted value has a cost at its source.
    fn min_refetch_gap(&self) -> Duration {
        let is_minted = self.kind == SourceKind::Minted;
        Duration::from_secs(if is_minted { 5 } else { 1 })
    }

    /// Revokes the current value if what it was derived from is being revoked.
    fn withdraw_orphan(&mut self) {
        if let Some(orphan) = self.current.take_if(|it| it.lineage.is_orphaned()) {
            orphan.lineage.mark_replaced();
            self.config.tasks.spawn(orphan.revoke());
        }
    }

    async fn wait_while_idle(&self) {
        self.slot.state.send_replace(SlotState {
            is_idle: true,
            ..SlotState::default()
        });
        self.count_change();
        self.slot.fetch_requested.notified().await;
    }

    /// Waits until another process or secret replaces the current value, if that is shared.
    async fn wait_for_replacement(&self) {
        let lease = self.slot.state.borrow().lease.clone();
        match lease.and_then(|lease| lease.gate.clone()) {
            Some(gate) => gate.replaced().await,
            None => std::future::pending().await,
        }
    }

    /// Waits for `pause`, or at least `gap` if a request needs a new value sooner. Returns whether
    /// the current value was rejected.
    async fn wait_for_refresh(&self, pause: Duration, gap: Duration) -> bool {
        let due = Instant::now() + pause.max(MIN_INTERVAL);
        let lease = self.slot.state.borrow().lease.clone();
        let rejected = async {
            match &lease {
                Some(lease) => lease.rejected.notified().await,
                None => std::future::pending().await,
            }
        };
        let missed = async {
            // Ignore requests that the last fetch has already satisfied.
            self.slot.fetch_requested.notified().await;
            while self.slot.state.borrow().live().is_some() {
                self.slot.fetch_requested.notified().await;
            }
        };
        let (failing, soonest) = (self.slot.state.borrow().failure.is_some(), sleep(gap));
        let outdated = async {
            match &self.current {
                // After a failure, the backoff decides when the new parent is tried again.
                Some(TrackedLease { lineage, .. }) if failing => lineage.orphaned().await,
                Some(TrackedLease { lineage, .. }) => tokio::select! {
                    () = lineage.orphaned() => {}
                    () = lineage.parent_replaced() => {}
                },
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = outdated => false,
            () = rejected => {
                tokio::select! { () = soonest => {}, () = sleep_until(due) => {} }
                true
            }
            () = missed => {
                if failing {
                    tokio::select! { () = soonest => {}, () = sleep_until(due) => {} }
                } else {
                    sleep(MIN_INTERVAL).await;
                }
                false
            }
            () = sleep_until(due) => false,
        }
    }

    /// Renews the lease or fetches a new one, and returns the delay until the next refresh.
    async fn refresh(&mut self, rejected: bool) -> anyhow::Result<Duration> {
        if !rejected && let Some(pause) = self.renew().await {
            return Ok(pause);
        }
        let gate = self
            .current
            .as_ref()
            .and_then(|it| it.fetched.gate.as_ref());
        if let Some(gate) = gate.filter(|_| rejected) {
            gate.set_rejected(true);
        }
        let (config, sandbox) = (self.config.clone(), self.sandbox.clone());
        let context = FetchContext::new(&config.needs, sandbox.as_ref());
        let outcome = match config.source.fetch(&context).await {
            Ok(fetched) => self.accept(fetched, &context.parents(), rejected).await,
            Err(error) => Err(error),
        };
        config.leases.count_fetch(&config.name, outcome.is_ok());
        outcome
    }

    async fn renew(&mut self) -> Option<Duration> {
        let tracked = self.current.as_mut()?;
        let validity = match self.config.source.renew(&tracked.fetched).await {
            Ok(validity) => validity?,
            Err(error) => {
                let cause = self.config.leases.masked_error(&error);
                tracing::debug!("cannot renew {}: {cause}", self.subject());
                return None;
            }
        };
        tracked.extend(validity).await;
        let (fetched, lineage) = (tracked.fetched.clone(), tracked.lineage.clone());
        let pause = self.publish(&fetched, lineage).ok()?;
        self.record_event(LeaseAction::Renewed, &fetched);
        Some(pause)
    }

    async fn accept(
        &mut self,
        mut fetched: FetchedSecret,
        parents: &[Lineage],
        rejected: bool,
    ) -> anyhow::Result<Duration> {
        fetched.fields.apply(&self.config.field_use);
        let same = |tracked: &&mut TrackedLease| tracked.fetched.is_same(&fetched);
        if let Some(tracked) = self.current.as_mut().filter(same) {
            tracked.extend(fetched.validity).await;
            tracked.fetched.gate.clone_from(&fetched.gate);
            tracked.set_parents(parents);
            let lineage = tracked.lineage.clone();
            return self.publish(&fetched, lineage);
        }
        // A source that was down at startup could not report its kind.
        let is_leased = fetched.lease_id.is_some() && fetched.validity.expires_at.is_some();
        if self.kind == SourceKind::Stored && is_leased {
            self.kind = SourceKind::Minted;
            self.slot.used.store(true, Ordering::Relaxed);
        }
        // The value is masked and recorded before it can be sent.
        let mut tracked = TrackedLease::new(&self.config, self.subject(), fetched.clone()).await;
        tracked.set_parents(parents);
        let pause = match self.publish(&fetched, tracked.lineage.clone()) {
            Ok(pause) => pause,
            Err(error) => {
                tracked.revoke().await;
                return Err(error);
            }
        };
        self.count_change();
        let action = match fetched.validity.expires_at {
            Some(_) => LeaseAction::Issued,
            None => LeaseAction::Read,
        };
        self.record_event(action, &fetched);
        if let Some(old) = self.current.replace(tracked) {
            old.retire(rejected, self.slot.ended.clone());
        }
        Ok(pause)
    }

    fn publish(&mut self, fetched: &FetchedSecret, lineage: Lineage) -> anyhow::Result<Duration> {
        let mut fetched = fetched.clone();
        if let Some(ttl) = self.config.ttl {
            fetched.validity = fetched.validity.capped_at(SystemTime::now() + ttl);
        }
        let lease = Lease::new(&fetched, self.config.is_injected, lineage)?;
        ensure!(lease.is_live(), "it had expired when it arrived");
        let was_failing = self.slot.state.borrow().failure.is_some();
        self.slot.settle(|state| {
            *state = SlotState {
                lease: Some(Arc::new(lease)),
                ..SlotState::default()
            }
        });
        if was_failing {
            tracing::info!("{} can be read again", self.subject());
        }
        self.retry = MIN_INTERVAL;
        Ok(time_until(fetched.validity.refresh_at))
    }

    fn record_failure(&mut self, error: &anyhow::Error) -> Duration {
        let cause = self.config.leases.masked_error(error);
        let unset = error.downcast_ref::<SecretUnset>().cloned();
        let state = &self.slot.state;
        let before = state.borrow().failure.clone();
        let usable = state.borrow().live().map(|live| live.usable_until);
        if before.as_ref() != Some(&cause) {
            let line = format!("cannot read {}: {cause}", self.subject());
            match self.kind {
                _ if unset.is_some() => tracing::warn!(target: MISSING_TARGET, "{cause}"),
                SourceKind::Local => tracing::warn!(target: MISSING_TARGET, "{line}"),
                _ => tracing::warn!("{line}"),
            }
        }
        if before.is_none() && self.kind != SourceKind::Local {
            (self.config.leases).record_event(LeaseAction::Failed, &self.subject(), None, None);
        }
        self.slot.settle(|state| {
            state.failure = Some(cause);
            state.failing_since.get_or_insert_with(SystemTime::now);
            state
                .lease
                .take_if(|it| it.is_replaced() || unset.is_some());
            state.unset = unset.map(Box::new);
        });
        let pause = self.retry.mul_f64(1.0 + fastrand::f64() / 4.0);
        self.retry = MAX_RETRY.min(self.retry * 2);
        // However long the outage, retry before the last good value expires.
        usable.map_or(pause, |usable| pause.min(time_until(usable) / 2))
    }

    async fn finish(mut self) {
        if let Some(tracked) = &self.current {
            tracked.lineage.end_dependents().await;
        }
        self.slot.state.send_modify(|state| {
            state.failure = Some("it is no longer kept".into());
            // A stored value stays, since revoking another secret may need it.
            if self.kind == SourceKind::Minted {
                state.lease = None;
            }
        });
        if let Some(tracked) = self.current.take() {
            tracked.revoke().await;
        }
    }

    fn count_change(&self) {
        if self.sandbox.is_none() {
            self.config.leases.changes.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn record_event(&self, action: LeaseAction, fetched: &FetchedSecret) {
        if self.kind != SourceKind::Local {
            let (id, ends) = (fetched.lease_id.as_deref(), fetched.validity.expires_at);
            (self.config.leases).record_event(action, &self.subject(), id, ends);
        }
    }

    fn subject(&self) -> LeaseSubject {
        let sandbox = self.sandbox.as_ref();
        LeaseSubject {
            secret: self.config.name.clone(),
            sandbox: sandbox.map(|sandbox| sandbox.name.clone()),
            sandbox_id: sandbox.map(|sandbox| sandbox.id.clone()),
        }
    }
}
