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
    /// The same for every site with these `hosts`, whatever the role.
    pub group: usize,
    pub first: Arc<Service>,
    pub allow: RuleIndex,
    pub ask: RuleIndex,
    pub deny: RuleIndex,
    /// The rules that have limits.
    pub limited: RuleIndex,
    pub reads_bodies: bool,
}

/// The sites at one origin. Nearly always there is just one, which costs no allocation.
#[derive(Default)]
pub struct ServiceGroups<'a> {
    first: Option<&'a ServiceGroup>,
    rest: Vec<&'a ServiceGroup>,
}

impl<'a> FromIterator<&'a ServiceGroup> for ServiceGroups<'a> {
    fn from_iter<I: IntoIterator<Item = &'a ServiceGroup>>(sites: I) -> Self {
        let mut all = Self::default();
        sites.into_iter().for_each(|site| match all.first {
            None => all.first = Some(site),
            Some(_) => all.rest.push(site),
        });
        all
    }
}

impl ServiceGroups<'_> {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &ServiceGroup> {
        self.first.iter().chain(&self.rest).map(|site| &**site)
    }

    pub fn read_bodies(&self) -> bool {
        self.iter().any(|site| site.reads_bodies)
    }
}

/// Records that a service of some role lists a host.
pub struct HostClaim {
    pub group: usize,
}

pub struct HostIndexBuilder<'a> {
    services: &'a [Arc<Service>],
    rules: &'a [Rule],
    /// For each service, its group and the positions of its rules.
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
            let key = (service.tunnel, &service.hosts);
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

    pub fn claims(&self) -> HostMap<HostClaim> {
        let mut claims = HostMap::default();
        for (group, services) in self.grouped(self.services) {
            for host in services.iter().take(1).flat_map(|first| &first.hosts) {
                claims.insert(&host.names, HostClaim { group });
            }
        }
        claims
    }

    pub fn host_index(
        &mut self,
        services: &[Arc<Service>],
    ) -> Result<Arc<HostIndex>, &'static str> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(reach) = self.host_indexes.get(&key) {
            return Ok(reach.clone());
        }
        let mut reach = HostIndex::default();
        for (group, services) in self.grouped(services) {
            let Some(site) = self.service_group(group, &services) else {
                continue;
            };
            self.entries += site.first.hosts.len();
            if self.entries > MAX_ENTRIES {
                return Err("its roles add up to more than 2,000,000 hosts and rules; \
                            let fewer roles differ by `params`");
            }
            for host in &site.first.hosts {
                let (site, pattern) = (site.clone(), host.clone());
                reach.insert(
                    &host.names,
                    HostEntry {
                        services: site,
                        pattern,
                    },
                );
            }
        }
        Ok(self
            .host_indexes
            .entry(key)
            .or_insert(Arc::new(reach))
            .clone())
    }

    fn service_group(
        &mut self,
        group: usize,
        services: &[&Arc<Service>],
    ) -> Option<Arc<ServiceGroup>> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(site) = self.service_groups.get(&key) {
            return Some(site.clone());
        }
        let members = key.iter().filter_map(|&index| self.members.get(index));
        let positions: Vec<_> = members.flat_map(|(_, rules)| rules).copied().collect();
        self.entries += positions.len();
        let rule = |position: usize| self.rules.get(position);
        let index = |pick: &dyn Fn(&'a Rule) -> Option<&'a Rule>| {
            let picked = |position| rule(position).and_then(pick);
            let patterns = |position| {
                let tokens = picked(position)
                    .into_iter()
                    .flat_map(|r| r.request.tokens());
                tokens.map(params::widen)
            };
            let positions = positions.iter().copied().filter(|&p| picked(p).is_some());
            RuleIndex::new(positions.collect(), patterns)
        };
        let of_kind = |kind| index(&|rule| (rule.effect.kind() == kind).then_some(rule));
        let mut all = positions.iter().filter_map(|&position| rule(position));
        let site = Arc::new(ServiceGroup {
            group,
            first: Arc::clone(services.first()?),
            allow: of_kind(RuleKind::Allow),
            ask: of_kind(RuleKind::Ask),
            deny: of_kind(RuleKind::Deny),
            limited: index(&|rule| Some(&rule.limited.as_ref()?.when)),
            reads_bodies: all.any(Rule::reads_body),
        });
        Some(self.service_groups.entry(key).or_insert(site).clone())
    }

    fn grouped<'s>(&self, services: &'s [Arc<Service>]) -> BTreeMap<usize, Vec<&'s Arc<Service>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for service in services {
            if let Some((group, _)) = self.members.get(service.index) {
                groups.entry(*group).or_default().push(service);
            }
        }
        groups
    }
}
