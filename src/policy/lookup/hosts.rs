//! What each role can reach, indexed by host and then by path.
//!
//! A role has an index of its own, so other roles' services cost it nothing and cannot show in its
//! refusals. Roles that have the same services on a host share that host's index.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::paths::RuleIndex;
use crate::policy::{HostMap, HostPattern, Rule, RuleKind, Service};
use crate::protocols::matching::params;

/// Roles multiply hosts and rules, so the size of the file does not bound the indexes.
const MAX_ENTRIES: usize = 2_000_000;

pub type HostIndex = HostMap<HostEntry>;

pub struct HostEntry {
    pub services: Arc<ServiceGroup>,
    pub pattern: HostPattern,
}

/// A role's services that have the same `hosts`. They share one index, so that many services on one
/// host cost no more than one service with many rules.
pub struct ServiceGroup {
    /// The same for every group with these `hosts`, whatever the role.
    pub id: usize,
    pub first: Arc<Service>,
    pub allow: RuleIndex,
    pub ask: RuleIndex,
    pub deny: RuleIndex,
    /// The rules that have limits or a decider.
    pub terms: RuleIndex,
    pub reads_bodies: bool,
    /// Whether any of its services is enforced.
    pub is_enforced: bool,
}

/// The groups at one origin. Nearly always there is just one, which costs no allocation.
pub struct ServiceGroups<'a> {
    first: Option<&'a ServiceGroup>,
    rest: Vec<&'a ServiceGroup>,
}

impl<'a> FromIterator<&'a ServiceGroup> for ServiceGroups<'a> {
    fn from_iter<I: IntoIterator<Item = &'a ServiceGroup>>(groups: I) -> Self {
        let mut groups = groups.into_iter();
        let first = groups.next();
        let rest = groups.collect();
        Self { first, rest }
    }
}

impl ServiceGroups<'_> {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &ServiceGroup> {
        self.first.iter().chain(&self.rest).map(|group| &**group)
    }

    pub fn read_bodies(&self) -> bool {
        self.iter().any(|group| group.reads_bodies)
    }
}

pub struct HostIndexBuilder<'a> {
    services: &'a [Arc<Service>],
    rules: &'a [Rule],
    /// For each service, the id of its group and the positions of its rules.
    members: Vec<(usize, Vec<usize>)>,
    service_groups: HashMap<Vec<usize>, Arc<ServiceGroup>>,
    host_indexes: HashMap<Vec<usize>, Arc<HostIndex>>,
    entries: usize,
}

impl<'a> HostIndexBuilder<'a> {
    pub fn new(services: &'a [Arc<Service>], rules: &'a [Rule]) -> Self {
        let mut groups = HashMap::new();
        let mut members = Vec::with_capacity(services.len());
        for service in services {
            // A database's service has no rules to share, and so is a group of its own.
            let alone = service.postgres.as_ref().map(|_| service.index);
            let key = (&service.team, service.tunnel, alone, &service.hosts);
            members.push((*groups.entry(key).or_insert(service.index), Vec::new()));
        }
        for (position, rule) in rules.iter().enumerate() {
            if let Some((_, positions)) = members.get_mut(rule.service.index) {
                positions.push(position);
            }
        }
        Self {
            services,
            rules,
            members,
            service_groups: HashMap::new(),
            host_indexes: HashMap::new(),
            entries: 0,
        }
    }

    pub fn listed_by(&self) -> HostMap<usize> {
        let mut ids = HostMap::default();
        for (id, services) in self.group_by_hosts(self.services) {
            for host in services.iter().take(1).flat_map(|first| &first.hosts) {
                ids.insert(&host.names, id);
            }
        }
        ids
    }

    /// A team's file has a size limit of its own, and must not use up another's.
    pub fn restart_count(&mut self) {
        self.entries = 0;
    }

    pub fn host_index(
        &mut self,
        services: &[Arc<Service>],
    ) -> Result<Arc<HostIndex>, &'static str> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(index) = self.host_indexes.get(&key) {
            return Ok(index.clone());
        }
        let mut index = HostIndex::default();
        for (id, services) in self.group_by_hosts(services) {
            let Some(group) = self.service_group(id, &services) else {
                continue;
            };
            self.entries += group.first.hosts.len();
            if self.entries > MAX_ENTRIES {
                return Err("its roles add up to more than 2,000,000 hosts and rules; \
                            let fewer roles differ by `params`");
            }
            for host in &group.first.hosts {
                let (services, pattern) = (group.clone(), host.clone());
                index.insert(&host.names, HostEntry { services, pattern });
            }
        }
        let index = Arc::new(index);
        Ok(self.host_indexes.entry(key).or_insert(index).clone())
    }

    fn service_group(
        &mut self,
        id: usize,
        services: &[&Arc<Service>],
    ) -> Option<Arc<ServiceGroup>> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(group) = self.service_groups.get(&key) {
            return Some(group.clone());
        }
        let members = key.iter().filter_map(|&index| self.members.get(index));
        let positions: Vec<_> = members.flat_map(|(_, rules)| rules).copied().collect();
        self.entries += positions.len();
        let rule = |position: usize| self.rules.get(position);
        let index = |pick: &dyn Fn(&'a Rule) -> Option<&'a Rule>| {
            let picked = |position| rule(position).and_then(pick);
            let patterns = |position| {
                let rules = picked(position).into_iter();
                rules.flat_map(|r| r.request.tokens()).map(params::widen)
            };
            let positions = positions.iter().copied().filter(|&p| picked(p).is_some());
            RuleIndex::new(positions.collect(), patterns)
        };
        let of_kind = |kind| index(&|rule| (rule.effect.kind() == kind).then_some(rule));
        let mut all = positions.iter().filter_map(|&position| rule(position));
        let group = Arc::new(ServiceGroup {
            id,
            first: Arc::clone(services.first()?),
            allow: of_kind(RuleKind::Allow),
            ask: of_kind(RuleKind::Ask),
            deny: of_kind(RuleKind::Deny),
            terms: index(&|rule| Some(&rule.terms.as_ref()?.when)),
            reads_bodies: all.any(Rule::reads_body),
            is_enforced: services.iter().any(|service| service.is_enforced),
        });
        Some(self.service_groups.entry(key).or_insert(group).clone())
    }

    fn group_by_hosts<'s>(
        &self,
        services: &'s [Arc<Service>],
    ) -> BTreeMap<usize, Vec<&'s Arc<Service>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for service in services {
            if let Some((id, _)) = self.members.get(service.index) {
                groups.entry(*id).or_default().push(service);
            }
        }
        groups
    }
}
