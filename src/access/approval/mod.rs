//! Holds a request until a person decides.
//!
//! An approval is stored under the request's fingerprint, so duplicates and retries find the same
//! one on any replica. Using it is a compare-and-swap, which only one of them wins.

mod consent;
mod decide;
mod fingerprint;
mod grants;
mod preview;
mod record;
mod waiters;
mod webhook;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderMap;
use prometheus::{IntCounterVec, IntGauge};
use serde_json::json;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub use consent::{Approved, Consent};
pub use decide::{ApprovalError, OperatorDecision};
pub use record::{Approval, ApprovalDetails};
pub use webhook::WebhookClient;

use super::actor::RoleScope;
use super::identity::Identities;
use crate::common::{Refusal, Sandbox, Target};
use crate::policy::{ApprovalRequired, Policy};
use crate::scan::mask::Masker;
use crate::store::{MergeRule, Store, StoreEntry};
use crate::telemetry::audit;
use crate::telemetry::metrics::Metrics;
use fingerprint::scope;
use record::{APPROVALS, ApprovalGrant, ApprovalState, GRANTS, PREVIEWS, rfc3339};

/// A sandbox that has none waiting may go up to twice this, so that others cannot shut it out.
const MAX_WAITING: usize = 500;
const MAX_WAITING_PER_SANDBOX: usize = 20;
const UNANSWERED: &str = "nobody answered in time";
/// How often a held request looks for a decision that was made through another process.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct ApprovalQueue {
    store: Store,
    audit: audit::AuditLog,
    /// Makes counting and adding one step, so that the caps hold.
    adding: Mutex<()>,
    waiters: waiters::Waiters,
    decided: Notify,
    draining: CancellationToken,
    waiting: IntGauge,
    events: IntCounterVec,
}

pub struct ApprovalRequest<'a> {
    pub sandbox: &'a Sandbox,
    pub policy: &'a Policy,
    pub ask: &'a ApprovalRequired,
    pub target: &'a Target,
    /// The path must be kept out of logs and webhooks.
    pub hides_path: bool,
    /// The store has the sandbox, unlike that of `run` or an anonymous one.
    pub is_registered: bool,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
    /// What the body does, if its bytes do not show that.
    pub summary: Option<String>,
    /// Masks the gateway's secrets in what the operator sees.
    pub masker: &'a Masker,
}

impl ApprovalQueue {
    pub fn new(
        store: Store,
        audit: audit::AuditLog,
        metrics: &Metrics,
    ) -> prometheus::Result<Self> {
        Ok(Self {
            store,
            audit,
            adding: Mutex::default(),
            waiters: waiters::Waiters::default(),
            decided: Notify::new(),
            draining: CancellationToken::new(),
            waiting: metrics.gauge("approvals_waiting", "Requests that wait for a decision.")?,
            events: metrics.counters(
                "approvals_total",
                "Steps in the life of approvals.",
                &["action"],
            )?,
        })
    }

    /// Waits for a decision for up to the policy's `hold`. `approval_id` is set once there is an
    /// approval, and `announce` is called if that approval is new.
    ///
    /// Dropping the future, as when the client disconnects, does not use up the approval.
    pub async fn hold(
        self: &Arc<Self>,
        request: &ApprovalRequest<'_>,
        approval_id: &OnceLock<Arc<str>>,
        announce: impl Fn(&Approval),
    ) -> Result<Consent, Refusal> {
        let deadline = Instant::now() + request.policy.approvals().hold;
        let scope = scope(request.policy, request.ask, request.target);
        let (target, headers, body) = (request.target, request.headers, request.body);
        let key = fingerprint::digest(&request.sandbox.id, &scope, target, headers, body);
        let grant_key = record::grant_key(&request.sandbox.id, &scope);
        let waiter_slot = self.waiters.try_acquire(request.sandbox.family_id());
        let mut marker = None;
        loop {
            let decided = self.decided.notified();
            let entry = self.store.get::<Approval>(APPROVALS, &key).await?;
            if let Some(StoreEntry { value, .. }) = &entry
                && value.state == ApprovalState::Rejected
            {
                return Err(value.rejection());
            }
            // A rule also asks about ambiguous requests, but a grant covers only unambiguous ones.
            if request.ask.is_plain()
                && request.target.readings().nth(1).is_none()
                && let Some(grant) = self.store.get::<ApprovalGrant>(GRANTS, &grant_key).await?
            {
                // The grant also settles this request's own approval.
                if let Some(entry) = entry.filter(|entry| entry.value.state != ApprovalState::Used)
                {
                    self.consume(entry).await?;
                }
                let approver = grant.value.details.and_then(|it| it.operator);
                return Ok(Consent::granted(
                    &grant.value.approval,
                    approver.as_deref(),
                    scope,
                ));
            }
            let id = match entry {
                Some(entry) if entry.value.state == ApprovalState::Approved => {
                    if let Some(consent) = Consent::take(self, entry).await? {
                        return Ok(consent);
                    }
                    continue;
                }
                Some(entry) if entry.value.is_overdue() => {
                    self.expire(entry, UNANSWERED).await?;
                    continue;
                }
                Some(entry) if entry.value.state == ApprovalState::Pending => entry.value.id,
                used => {
                    let revision = used.map(|entry| entry.revision);
                    let added = self.add(request, &key, &scope, revision).await?;
                    added.inspect(&announce);
                    continue;
                }
            };
            approval_id.get_or_init(|| id.as_str().into());
            if waiter_slot.is_none() || Instant::now() >= deadline || self.draining.is_cancelled() {
                return Err(Refusal::ApprovalPending(id.into()));
            }
            if !request.sandbox.is_live() {
                return Err(Refusal::Unauthenticated("its sandbox has ended".into()));
            }
            if marker.is_none() {
                marker = Some(
                    waiters::HoldMarker::put(&self.store, &id, deadline - Instant::now()).await,
                );
            }
            let _ = timeout_at(deadline.min(Instant::now() + POLL_INTERVAL), decided).await;
        }
    }

    /// Undoes the use of an approval whose request was not sent.
    async fn release(&self, key: &str, id: &str) {
        if let Ok(Some(entry)) = self.store.get::<Approval>(APPROVALS, key).await
            && entry.value.state == ApprovalState::Used
            && entry.value.id == id
            && entry.value.granted_until.is_none()
        {
            let restore = |approval: &mut Approval| approval.state = ApprovalState::Approved;
            let _ = self.update(entry, "returned", restore).await;
        }
    }

    /// Tells held clients to retry, which another replica can serve.
    pub fn drain(&self) {
        self.draining.cancel();
        self.decided.notify_waiters();
    }

    /// Stores a new pending approval. `None` if a duplicate of the request did so first.
    async fn add(
        &self,
        request: &ApprovalRequest<'_>,
        key: &str,
        scope: &str,
        revision: Option<u64>,
    ) -> Result<Option<Approval>, Refusal> {
        let _adding = self.adding.lock().await;
        let waiting = self.pending().await?;
        if waiting.iter().any(|entry| entry.key == key) {
            return Ok(None);
        }
        let is_own = |entry: &&StoreEntry<Approval>| {
            entry.value.family_id() == &**request.sandbox.family_id()
        };
        let own = waiting.iter().filter(is_own).count();
        if own >= MAX_WAITING_PER_SANDBOX
            || waiting.len() >= MAX_WAITING * if own == 0 { 2 } else { 1 }
        {
            return Err(Refusal::Overloaded(
                "too many requests already wait for approval".into(),
            ));
        }
        let mut approval = Approval::new(request, scope);
        // Never before an older one of its own.
        approval.turn = (waiting
            .iter()
            .filter(is_own)
            .map(|it| it.value.turn + 1)
            .max())
        .unwrap_or(0);
        let expires = Some(approval.stored_until());
        let preview = preview::render(request);
        self.store
            .put(PREVIEWS, &approval.id, &preview, expires)
            .await?;
        let write = self
            .store
            .swap(APPROVALS, key, revision, &approval, expires);
        if !write.await? {
            self.store.delete(PREVIEWS, &approval.id).await?;
            return Ok(None);
        }
        self.waiting.inc();
        self.record_event("requested", &approval);
        Ok(Some(approval))
    }

    async fn consume(&self, entry: StoreEntry<Approval>) -> Result<bool, Refusal> {
        let mark_used = |approval: &mut Approval| approval.state = ApprovalState::Used;
        Ok(self.update(entry, "used", mark_used).await?.is_some())
    }

    async fn expire(&self, entry: StoreEntry<Approval>, reason: &str) -> Result<(), Refusal> {
        let reject = |approval: &mut Approval| {
            approval.decide(ApprovalState::Rejected, None);
            approval.reason = Some(reason.into());
        };
        self.update(entry, "expired", reject).await.map(drop)
    }

    /// Updates and audits an approval. `None` if another writer changed it first.
    async fn update(
        &self,
        entry: StoreEntry<Approval>,
        action: &str,
        change: impl FnOnce(&mut Approval),
    ) -> Result<Option<Approval>, Refusal> {
        let (key, revision, mut approval) = (entry.key, Some(entry.revision), entry.value);
        change(&mut approval);
        let expires = Some(approval.stored_until());
        let write = self
            .store
            .swap(APPROVALS, &key, revision, &approval, expires);
        if !write.await? {
            return Ok(None);
        }
        self.record_event(action, &approval);
        self.decided.notify_waiters();
        // A failure is harmless, since the preview expires.
        let _ = self.store.delete(PREVIEWS, &approval.id).await;
        Ok(Some(approval))
    }

    async fn pending(&self) -> Result<Vec<StoreEntry<Approval>>, Refusal> {
        let mut entries = self.store.list::<Approval>(APPROVALS).await?;
        entries.retain(|entry| entry.value.state == ApprovalState::Pending);
        self.waiting.set(entries.len() as i64);
        Ok(entries)
    }

    /// Rejects approvals that were not decided in time, even if their clients have stopped
    /// retrying. Removes the approvals and grants of sandboxes that have ended.
    pub async fn run(self: Arc<Self>, identities: Arc<Identities>) {
        let has_ended =
            async |it: &Approval| it.is_registered && identities.has_ended(&it.sandbox_id).await;
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            for entry in self.pending().await.unwrap_or_default() {
                if entry.value.is_overdue() {
                    let _ = self.expire(entry, UNANSWERED).await;
                } else if has_ended(&entry.value).await {
                    let _ = self.expire(entry, "its sandbox has ended").await;
                }
            }
            for (key, grant) in self
                .visible_grants(&RoleScope::All)
                .await
                .unwrap_or_default()
            {
                if has_ended(&grant).await {
                    let _ = self.store.delete(GRANTS, &key).await;
                }
            }
        }
    }

    fn record_event(&self, action: &str, approval: &Approval) {
        self.events.with_label_values(&[action]).inc();
        let record = json!({
            "action": action, "approval": approval.id, "sandbox": approval.sandbox,
            "sandbox_id": approval.sandbox_id, "role": approval.role, "service": approval.service,
            "rule": approval.rule, "method": approval.method, "host": approval.host,
            "path": approval.path, "operator": approval.operator, "reason": approval.reason,
            "granted_until": approval.granted_until.map(rfc3339),
        });
        self.audit.record("approval", &record);
    }
}

/// After a loss of data, stored decisions are discarded, since they may have been used.
pub fn merge_rules() -> Vec<MergeRule> {
    vec![MergeRule::discard(APPROVALS), MergeRule::discard(GRANTS)]
}
