//! The task that keeps one slot filled. It makes one call to the source at a time and never cancels
//! one: a value that was minted for a request that has gone must still be revoked.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Lease;
use super::config::Job;
use super::fetched::{Grant, left};
use super::slot::{Shared, Slot, State};
use super::source::Kind;
use super::telemetry::{Action, Subject};
use super::tracked::Held;
use crate::common::runtime::tasks::supervised;
use crate::common::sandbox::{Params, Sandbox};

/// The log target of the warning about a missing secret. `run` hides it and prints its own.
pub const MISSING_TARGET: &str = "keystile::missing";

/// The shortest interval between scheduled fetches.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// The longest backoff before minting again after consecutive 401s.
const MAX_GAP: Duration = Duration::from_secs(300);
/// A minted value that is unused for this long is left to expire.
const IDLE: Duration = Duration::from_secs(3600);

struct Keeper {
    job: Arc<Job>,
    sandbox: Option<Arc<Sandbox>>,
    slot: Arc<Shared>,
    kind: Kind,
    current: Option<Held>,
    retry: Duration,
}

/// Starts refreshing a new slot. Dropping it or cancelling `closing` revokes its lease.
pub fn keep(job: &Arc<Job>, sandbox: Option<Arc<Sandbox>>, closing: &CancellationToken) -> Slot {
    let kept = Slot::new(closing.child_token());
    let (tasks, job, slot) = (&job.tasks, job.clone(), kept.shared().clone());
    tasks.spawn(supervised("secret refresh", async move {
        let kind = match sandbox {
            Some(_) => Kind::Minted,
            None => job.issuer.kind().await,
        };
        let mut keeper = Keeper {
            job,
            sandbox,
            slot,
            kind,
            current: None,
            retry: MIN_PAUSE,
        };
        keeper.run().await;
        Box::pin(keeper.finish()).await;
    }));
    kept
}

impl Keeper {
    /// Returns when the slot has ended.
    async fn run(&mut self) -> Option<()> {
        let ended = self.slot.ended.clone();
        let (mut gap, mut rejected) = (self.least_gap(), false);
        let mut last_used: Option<Instant> = None;
        while !ended.is_cancelled() {
            if self.slot.used.swap(false, Ordering::Relaxed) {
                last_used = Some(Instant::now());
            }
            if self.kind == Kind::Minted && last_used.is_none_or(|used| used.elapsed() > IDLE) {
                ended.run_until_cancelled(self.rest()).await?;
                last_used = Some(Instant::now());
            }
            // Boxed, since there may be thousands of these tasks, most of them waiting.
            let outcome = Box::pin(self.refresh(rejected)).await;
            let (failed, least_gap) = (outcome.is_err(), self.least_gap());
            let pause = outcome.unwrap_or_else(|error| self.fail(&error));
            let turned_down = self.pause(pause, if failed { least_gap } else { gap });
            let turned_down = ended.run_until_cancelled(turned_down).await?;
            rejected = turned_down || (rejected && failed);
            gap = match rejected && self.kind == Kind::Minted {
                true => MAX_GAP.min(gap * 2),
                false => least_gap,
            };
        }
        None
    }

    /// The shortest interval between fetches that requests trigger. A new GitHub token may get 401
    /// for a few seconds, and each minted value has a cost at its source.
    fn least_gap(&self) -> Duration {
        Duration::from_secs(if self.kind == Kind::Minted { 5 } else { 1 })
    }

    async fn rest(&self) {
        self.slot.state.send_replace(State {
            resting: true,
            ..State::default()
        });
        self.note_change();
        self.slot.wanted.notified().await;
    }

    /// Waits for `pause`, or at least `gap` if a request needs a new value sooner. Returns whether
    /// the current value was rejected.
    async fn pause(&self, pause: Duration, gap: Duration) -> bool {
        let due = Instant::now() + pause.max(MIN_PAUSE);
        let lease = self.slot.state.borrow().lease.clone();
        let rejected = async {
            match &lease {
                Some(lease) => lease.rejected.notified().await,
                None => std::future::pending().await,
            }
        };
        let missed = async {
            // Ignore requests that the last fetch has already satisfied.
            self.slot.wanted.notified().await;
            while self.slot.state.borrow().live().is_some() {
                self.slot.wanted.notified().await;
            }
        };
        let (failing, soonest) = (self.slot.state.borrow().failure.is_some(), sleep(gap));
        tokio::select! {
            biased;
            () = rejected => {
                tokio::select! { () = soonest => {}, () = sleep_until(due) => {} }
                true
            }
            () = missed => {
                if failing {
                    tokio::select! { () = soonest => {}, () = sleep_until(due) => {} }
                } else {
                    sleep(MIN_PAUSE).await;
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
        let none = Params::new();
        let params = self
            .sandbox
            .as_ref()
            .map_or(&none, |sandbox| &sandbox.params);
        let outcome = match self.job.issuer.fetch(params).await {
            Ok(grant) => self.take(grant, rejected).await,
            Err(error) => Err(error),
        };
        self.job.leases.count_fetch(&self.job.name, outcome.is_ok());
        outcome
    }

    async fn renew(&mut self) -> Option<Duration> {
        let held = self.current.as_mut()?;
        let term = match self.job.issuer.renew(&held.grant).await {
            Ok(term) => term?,
            Err(error) => {
                let cause = self.job.leases.cause(&error);
                tracing::debug!("cannot renew {}: {cause}", self.subject());
                return None;
            }
        };
        held.extend(term).await;
        let grant = held.grant.clone();
        let pause = self.publish(&grant).ok()?;
        self.note(Action::Renewed, &grant);
        Some(pause)
    }

    async fn take(&mut self, grant: Grant, rejected: bool) -> anyhow::Result<Duration> {
        let same = |held: &&mut Held| held.grant.is_same(&grant);
        if let Some(held) = self.current.as_mut().filter(same) {
            held.extend(grant.term).await;
            return self.publish(&grant);
        }
        // A source that was down at startup could not report its kind.
        if self.kind == Kind::Stored && grant.id.is_some() && grant.term.ends.is_some() {
            self.kind = Kind::Minted;
            self.slot.used.store(true, Ordering::Relaxed);
        }
        // The value is masked and recorded before it can be sent.
        let held = Held::new(&self.job, self.subject(), grant.clone()).await;
        let pause = match self.publish(&grant) {
            Ok(pause) => pause,
            Err(error) => {
                held.revoke().await;
                return Err(error);
            }
        };
        self.note_change();
        let action = match grant.term.ends {
            Some(_) => Action::Issued,
            None => Action::Read,
        };
        self.note(action, &grant);
        if let Some(old) = self.current.replace(held) {
            old.retire(rejected, self.slot.ended.clone());
        }
        Ok(pause)
    }

    fn publish(&mut self, grant: &Grant) -> anyhow::Result<Duration> {
        let mut grant = grant.clone();
        if let Some(ttl) = self.job.ttl {
            grant.term = grant.term.at_most(SystemTime::now() + ttl);
        }
        let lease = Lease::new(&grant, self.job.sent)?;
        ensure!(lease.is_live(), "it had expired when it arrived");
        let before = self.slot.state.send_replace(State {
            lease: Some(Arc::new(lease)),
            ..State::default()
        });
        if before.failure.is_some() {
            tracing::info!("{} can be read again", self.subject());
        }
        self.retry = MIN_PAUSE;
        Ok(left(grant.term.refresh))
    }

    fn fail(&mut self, error: &anyhow::Error) -> Duration {
        let cause = self.job.leases.cause(error);
        let (before, usable) = {
            let state = self.slot.state.borrow();
            (state.failure.clone(), state.live().map(|live| live.usable))
        };
        if before.as_ref() != Some(&cause) {
            let line = format!("cannot read {}: {cause}", self.subject());
            match self.kind {
                Kind::Local => tracing::warn!(target: MISSING_TARGET, "{line}"),
                _ => tracing::warn!("{line}"),
            }
        }
        if before.is_none() && self.kind != Kind::Local {
            (self.job.leases).note(Action::Failed, &self.subject(), None, None);
        }
        self.slot
            .state
            .send_modify(|state| state.failure = Some(cause));
        let pause = self.retry.mul_f64(1.0 + fastrand::f64() / 4.0);
        self.retry = MAX_RETRY.min(self.retry * 2);
        // However long the outage, retry before the last good value expires.
        usable.map_or(pause, |usable| pause.min(left(usable) / 2))
    }

    async fn finish(mut self) {
        self.slot.state.send_modify(|state| {
            state.failure = Some("it is no longer kept".into());
            // A stored value stays, since revoking another secret may need it.
            if self.kind == Kind::Minted {
                state.lease = None;
            }
        });
        if let Some(held) = self.current.take() {
            held.revoke().await;
        }
    }

    fn note_change(&self) {
        if self.sandbox.is_none() {
            self.job.leases.changes.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn note(&self, action: Action, grant: &Grant) {
        if self.kind != Kind::Local {
            let (id, ends) = (grant.id.as_deref(), grant.term.ends);
            self.job.leases.note(action, &self.subject(), id, ends);
        }
    }

    fn subject(&self) -> Subject {
        let sandbox = self.sandbox.as_ref();
        Subject {
            secret: self.job.name.clone(),
            sandbox: sandbox.map(|sandbox| sandbox.name.clone()),
            sandbox_id: sandbox.map(|sandbox| sandbox.id.clone()),
        }
    }
}
