//! This process's copy of the sandboxes in the store.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use super::expiry_queue::ExpiryQueue;
use super::record::{SandboxKind, SandboxRecord, SandboxState, SandboxSummary, has_passed};
use crate::common::Sandbox;
use crate::policy::Policy;
use crate::store::StoreChanges;
use crate::telemetry::audit;

/// The cap for each role and kind, so that many addresses cannot lock other sandboxes out.
pub const MAX_SANDBOXES: usize = 50_000;

#[derive(Default)]
pub struct SandboxTable {
    by_name: BTreeMap<Arc<str>, Arc<SandboxEntry>>,
    by_id: HashMap<Arc<str>, Arc<SandboxEntry>>,
    /// The sandbox of `run`, for its children to find.
    adopted: Option<Arc<SandboxEntry>>,
    expiry: ExpiryQueue,
    /// With the time of each removal, oldest first.
    removed: VecDeque<(Instant, Arc<Sandbox>)>,
}

/// One version of a record. Versions with the same id and parameters share `sandbox` and `flags`.
pub struct SandboxEntry {
    pub sandbox: Arc<Sandbox>,
    pub record: SandboxRecord,
    pub parent: Option<Arc<Self>>,
    flags: Arc<SandboxFlags>,
}

#[derive(Default)]
struct SandboxFlags {
    /// The sandbox has called since its record was last renewed.
    seen: AtomicBool,
    ended: AtomicBool,
}

/// The result of one sweep over the sandboxes that are due.
#[derive(Default)]
pub struct SweepResult {
    pub live: HashMap<SandboxKind, i64>,
    pub to_renew: Vec<Arc<SandboxEntry>>,
    pub to_forget: Vec<Arc<str>>,
}

impl SandboxTable {
    pub fn get_by_name(&self, name: &str) -> Option<Arc<SandboxEntry>> {
        self.by_name.get(name).cloned()
    }

    pub fn get_by_id(&self, id: &str) -> Option<Arc<SandboxEntry>> {
        self.by_id.get(id).cloned()
    }

    pub fn adopt(&mut self, sandbox: Arc<Sandbox>) {
        self.adopted = Some(Arc::new(SandboxEntry {
            record: SandboxRecord::describing(&sandbox),
            sandbox,
            parent: None,
            flags: Arc::default(),
        }));
    }

    pub fn after(&self, name: &str) -> impl Iterator<Item = &Arc<SandboxEntry>> {
        let range = (Bound::Excluded(name), Bound::Unbounded);
        self.by_name.range::<str, _>(range).map(|entry| entry.1)
    }

    pub fn has_capacity_for(&self, record: &SandboxRecord) -> bool {
        self.expiry.count_in_group(record) < MAX_SANDBOXES
    }

    pub fn apply(&mut self, mut changes: StoreChanges<SandboxRecord>, audit: &audit::AuditLog) {
        let mut gone = changes.deleted;
        if changes.complete {
            let kept: HashSet<_> = changes.put.iter().map(|entry| &*entry.key).collect();
            let names = self.by_name.keys().filter(|name| !kept.contains(&***name));
            gone.extend(names.map(|name| name.to_string()));
        }
        for name in gone {
            self.forget(&name, audit);
        }
        // A parent must be known before its children.
        (changes.put).sort_by_key(|entry| entry.value.parent.as_ref().map(|it| it.depth));
        for entry in changes.put {
            self.put(&entry.key, entry.value, audit);
        }
    }

    /// Ends the sandbox before the store has the revocation, unless its name has been reused.
    pub fn revoke(&mut self, name: &str, revoked: &SandboxRecord, audit: &audit::AuditLog) {
        if (self.get_by_name(name)).is_some_and(|entry| entry.record.id == revoked.id) {
            self.put(name, revoked.clone(), audit);
        }
    }

    pub fn take_removed_older_than(&mut self, age: Duration) -> Vec<Arc<Sandbox>> {
        let due = self.removed.partition_point(|(at, _)| at.elapsed() >= age);
        let removed = self.removed.drain(..due).map(|(_, sandbox)| sandbox);
        // A change of parameters keeps the id.
        (removed.filter(|sandbox| !self.by_id.contains_key(&sandbox.id))).collect()
    }

    fn put(&mut self, name: &str, record: SandboxRecord, audit: &audit::AuditLog) {
        let is_same = |old: &Arc<SandboxEntry>| {
            old.record.id == record.id && old.record.params == record.params
        };
        let entry = match self.get_by_name(name).filter(is_same) {
            Some(old) => {
                self.expiry.remove(&old.sandbox.name, &old.record);
                SandboxEntry {
                    sandbox: old.sandbox.clone(),
                    flags: old.flags.clone(),
                    parent: old.parent.clone(),
                    record,
                }
            }
            None => {
                self.forget(name, audit);
                let parent = record.parent.as_ref().and_then(|link| {
                    let adopted = self.adopted.clone().filter(|it| it.record.id == link.id);
                    adopted.or_else(|| self.get_by_id(&link.id))
                });
                SandboxEntry::new(name, record, parent)
            }
        };
        if entry.record.revoked {
            entry.end(audit);
        }
        self.expiry.insert(&entry.sandbox.name, &entry.record);
        let entry = Arc::new(entry);
        self.by_id.insert(entry.record.id.clone(), entry.clone());
        self.by_name.insert(entry.sandbox.name.clone(), entry);
    }

    pub fn forget(&mut self, name: &str, audit: &audit::AuditLog) {
        let Some(entry) = self.by_name.remove(name) else {
            return;
        };
        entry.end(audit);
        self.by_id.remove(&entry.record.id);
        self.expiry.remove(&entry.sandbox.name, &entry.record);
        (self.removed).push_back((Instant::now(), entry.sandbox.clone()));
    }

    pub fn end_outlived(&self, policy: &Policy, audit: &audit::AuditLog) {
        let names = self
            .expiry
            .past_lifetime(policy, SystemTime::now())
            .into_iter();
        for entry in names.filter_map(|name| self.by_name.get(name)) {
            entry.end(audit);
        }
    }

    /// Ends the sandboxes that have expired.
    pub fn sweep(&self, now: SystemTime, audit: &audit::AuditLog) -> SweepResult {
        let mut result = SweepResult {
            live: self.expiry.unrevoked.clone(),
            ..SweepResult::default()
        };
        let due = self.expiry.due(now);
        for (name, entry) in due.filter_map(|name| self.by_name.get_key_value(name)) {
            let record = &entry.record;
            if has_passed(record.expires, now) {
                entry.end(audit);
                *result.live.entry(record.kind).or_default() -= i64::from(!record.revoked);
            }
            if has_passed(record.forget, now) {
                result.to_forget.push(name.clone());
            } else if has_passed(record.renew_at(), now) && entry.flags.seen.load(Relaxed) {
                result.to_renew.push(entry.clone());
            }
        }
        result
    }
}

impl SandboxEntry {
    fn new(name: &str, record: SandboxRecord, parent: Option<Arc<Self>>) -> Self {
        let sandbox = match &parent {
            Some(parent) => record.sandbox(name).child_of(&parent.sandbox),
            None => record.sandbox(name),
        };
        let is_orphan = record.parent.is_some() && parent.is_none();
        let flags = SandboxFlags::default();
        // Do not audit an expiry that happened before this process knew the sandbox.
        if is_orphan || !sandbox.is_live() {
            flags.ended.store(true, Relaxed);
            sandbox.end();
        }
        Self {
            sandbox: Arc::new(sandbox),
            record,
            parent,
            flags: Arc::new(flags),
        }
    }

    pub fn summary(&self, policy: &Policy) -> SandboxSummary {
        let mut summary = self.record.summary(&self.sandbox.name, policy);
        summary.sandbox = self.sandbox.clone();
        if summary.state == SandboxState::Live && !self.sandbox.is_live() {
            summary.state = SandboxState::Revoked;
        }
        summary
    }

    /// This entry, and then each ancestor's.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |entry| entry.parent.as_deref())
    }

    pub fn set_seen(&self, seen: bool) {
        // Reading first keeps the cache line shared between threads.
        if self.flags.seen.load(Relaxed) != seen {
            self.flags.seen.store(seen, Relaxed);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.flags.ended.load(Relaxed)
    }

    fn end(&self, audit: &audit::AuditLog) {
        if self.flags.ended.swap(true, Relaxed) {
            return;
        }
        self.sandbox.end();
        if has_passed(self.record.expires, SystemTime::now()) {
            let event = self.record.event(&self.sandbox.name, "expire", None);
            audit.record("sandbox", &event);
        }
    }
}
