//! Which sandboxes the next sweep has to visit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use super::record::{SandboxKind, SandboxRecord, add_lifetime};
use crate::policy::Policy;

type NamesByTime = BTreeSet<(SystemTime, Arc<str>)>;

/// Sandbox names ordered by time, so that a sweep visits only those that are due.
#[derive(Default)]
pub struct ExpiryQueue {
    /// Ordered by the earliest of the record's expiry, renewal and deletion times.
    by_date: NamesByTime,
    /// For each role and kind, ordered by creation, since a role's `lifetime` can change.
    groups: HashMap<(Arc<str>, SandboxKind), NamesByTime>,
    pub unrevoked: HashMap<SandboxKind, i64>,
}

impl ExpiryQueue {
    pub fn insert(&mut self, name: &Arc<str>, record: &SandboxRecord) {
        (self.by_date).extend(first_date(record).map(|date| (date, name.clone())));
        let group = self.groups.entry(group_of(record)).or_default();
        group.insert((record.created, name.clone()));
        *self.unrevoked.entry(record.kind).or_default() += i64::from(!record.revoked);
    }

    /// `record` must be the version that was inserted.
    pub fn remove(&mut self, name: &Arc<str>, record: &SandboxRecord) {
        if let Some(date) = first_date(record) {
            self.by_date.remove(&(date, name.clone()));
        }
        let key = group_of(record);
        if let Some(group) = self.groups.get_mut(&key) {
            group.remove(&(record.created, name.clone()));
            if group.is_empty() {
                self.groups.remove(&key);
            }
        }
        *self.unrevoked.entry(record.kind).or_default() -= i64::from(!record.revoked);
    }

    /// The number of sandboxes with this record's role and kind.
    pub fn count_in_group(&self, record: &SandboxRecord) -> usize {
        let group = self.groups.get(&group_of(record));
        group.map_or(0, NamesByTime::len)
    }

    /// The sandboxes that have expired, or may have to be renewed or forgotten.
    pub fn due(&self, now: SystemTime) -> impl Iterator<Item = &Arc<str>> {
        let passed = move |(date, _): &&(SystemTime, _)| *date <= now;
        self.by_date.iter().take_while(passed).map(|(_, name)| name)
    }

    /// The sandboxes that are older than their role's `lifetime`.
    pub fn past_lifetime(&self, policy: &Policy, now: SystemTime) -> Vec<&Arc<str>> {
        let mut names = Vec::new();
        for ((role, _), group) in &self.groups {
            if let Some(life) = policy.role(role).and_then(|role| role.lifetime) {
                let old =
                    (group.iter()).take_while(|(created, _)| add_lifetime(*created, life) <= now);
                names.extend(old.map(|(_, name)| name));
            }
        }
        names
    }
}

fn first_date(record: &SandboxRecord) -> Option<SystemTime> {
    let dates = [record.expires, record.renew_at(), record.forget];
    dates.into_iter().flatten().min()
}

fn group_of(record: &SandboxRecord) -> (Arc<str>, SandboxKind) {
    (record.role.clone(), record.kind)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::common::Params;
    use crate::policy::Role;

    const HOUR: Duration = Duration::from_secs(3600);

    fn record(kind: SandboxKind, ttl: Option<Duration>) -> SandboxRecord {
        let role = Role {
            name: "agent".into(),
            services: Vec::new(),
            params: Vec::new(),
            lifetime: None,
            identify: Vec::new(),
            limits: Vec::new(),
            team: None,
            children: Vec::new(),
            is_enforced: true,
        };
        SandboxRecord::new(kind, &role, Params::new(), ttl)
    }

    #[test]
    fn only_those_whose_date_has_come_are_due() {
        let mut queue = ExpiryQueue::default();
        queue.insert(&"lasting".into(), &record(SandboxKind::Issued, None));
        queue.insert(
            &"brief".into(),
            &record(SandboxKind::Issued, Some(HOUR * 3)),
        );
        queue.insert(&"address".into(), &record(SandboxKind::Network, None));
        let due = |hours| -> Vec<_> {
            let then = SystemTime::now() + HOUR * hours;
            queue.due(then).map(|name| &**name).collect()
        };
        assert!(due(0).is_empty());
        assert_eq!(due(2), ["address"]);
        assert_eq!(due(1000), ["address", "brief"]);
    }

    #[test]
    fn a_revised_record_counts_once_and_a_removed_one_leaves_nothing() {
        let (mut queue, name) = (ExpiryQueue::default(), "one".into());
        let mut record = record(SandboxKind::Jwt, Some(HOUR));
        queue.insert(&name, &record);
        assert_eq!(queue.unrevoked[&SandboxKind::Jwt], 1);

        queue.remove(&name, &record);
        record.revoked = true;
        queue.insert(&name, &record);
        assert_eq!(queue.unrevoked[&SandboxKind::Jwt], 0);
        assert_eq!(queue.count_in_group(&record), 1);

        queue.remove(&name, &record);
        assert_eq!(queue.unrevoked[&SandboxKind::Jwt], 0);
        assert!(queue.by_date.is_empty() && queue.groups.is_empty());
    }
}
