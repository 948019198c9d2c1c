//! Sandbox names ordered by time, so that a sweep visits only those that are due.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use super::record::{Kind, Record, after};
use crate::policy::Policy;

type Queue = BTreeSet<(SystemTime, Arc<str>)>;

#[derive(Default)]
pub struct Agenda {
    /// Ordered by the earliest of the record's expiry, renewal and deletion times.
    dated: Queue,
    /// For each role and kind, ordered by creation, since a role's `lifetime` can change.
    groups: HashMap<(Arc<str>, Kind), Queue>,
    unrevoked: HashMap<Kind, i64>,
}

impl Agenda {
    pub fn insert(&mut self, name: &Arc<str>, record: &Record) {
        (self.dated).extend(first_date(record).map(|date| (date, name.clone())));
        let group = self.groups.entry(group_of(record)).or_default();
        group.insert((record.created, name.clone()));
        *self.unrevoked.entry(record.kind).or_default() += i64::from(!record.revoked);
    }

    /// `record` must be the version that was inserted.
    pub fn remove(&mut self, name: &Arc<str>, record: &Record) {
        if let Some(date) = first_date(record) {
            self.dated.remove(&(date, name.clone()));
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
    pub fn count_like(&self, record: &Record) -> usize {
        self.groups.get(&group_of(record)).map_or(0, Queue::len)
    }

    pub fn unrevoked(&self) -> &HashMap<Kind, i64> {
        &self.unrevoked
    }

    /// The sandboxes that have expired, or may have to be renewed or forgotten.
    pub fn due(&self, now: SystemTime) -> impl Iterator<Item = &Arc<str>> {
        let passed = self.dated.iter().take_while(move |(date, _)| *date <= now);
        passed.map(|(_, name)| name)
    }

    /// The sandboxes that are older than their role's `lifetime`.
    pub fn outlived(&self, policy: &Policy, now: SystemTime) -> Vec<&Arc<str>> {
        let mut names = Vec::new();
        for ((role, _), group) in &self.groups {
            if let Some(life) = policy.role(role).and_then(|role| role.lifetime) {
                let old = (group.iter()).take_while(|(created, _)| after(*created, life) <= now);
                names.extend(old.map(|(_, name)| name));
            }
        }
        names
    }
}

fn first_date(record: &Record) -> Option<SystemTime> {
    let dates = [record.expires, record.renewal(), record.forget];
    dates.into_iter().flatten().min()
}

fn group_of(record: &Record) -> (Arc<str>, Kind) {
    (record.role.clone(), record.kind)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::common::sandbox::Params;
    use crate::policy::Role;

    const HOUR: Duration = Duration::from_secs(3600);

    fn record(kind: Kind, ttl: Option<Duration>) -> Record {
        let role = Role {
            name: "agent".into(),
            services: Vec::new(),
            params: Vec::new(),
            lifetime: None,
            identify: Vec::new(),
            limits: Vec::new(),
        };
        Record::new(kind, &role, Params::new(), ttl)
    }

    #[test]
    fn only_those_whose_date_has_come_are_due() {
        let mut agenda = Agenda::default();
        agenda.insert(&"lasting".into(), &record(Kind::Issued, None));
        agenda.insert(&"brief".into(), &record(Kind::Issued, Some(HOUR * 3)));
        agenda.insert(&"address".into(), &record(Kind::Network, None));
        let due = |hours| -> Vec<_> {
            let then = SystemTime::now() + HOUR * hours;
            agenda.due(then).map(|name| &**name).collect()
        };
        assert!(due(0).is_empty());
        assert_eq!(due(2), ["address"]);
        assert_eq!(due(1000), ["address", "brief"]);
    }

    #[test]
    fn a_revised_record_counts_once_and_a_removed_one_leaves_nothing() {
        let (mut agenda, name) = (Agenda::default(), "one".into());
        let mut record = record(Kind::Jwt, Some(HOUR));
        agenda.insert(&name, &record);
        assert_eq!(agenda.unrevoked()[&Kind::Jwt], 1);

        agenda.remove(&name, &record);
        record.revoked = true;
        agenda.insert(&name, &record);
        assert_eq!(agenda.unrevoked()[&Kind::Jwt], 0);
        assert_eq!(agenda.count_like(&record), 1);

        agenda.remove(&name, &record);
        assert_eq!(agenda.unrevoked()[&Kind::Jwt], 0);
        assert!(agenda.dated.is_empty() && agenda.groups.is_empty());
    }
}
