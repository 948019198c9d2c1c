//! What each role can reach, indexed by host and then by path.
//!
//! A role has an index of its own, so other roles' services cost it nothing and cannot show in its
//! refusals. Roles that have the same services on a host share that host's index.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::paths::RuleIndex;
use crate::policy::{HostMap, HostPattern, Kind, Rule, Service};
use crate::protocols::matching::params;

/// Roles multiply hosts and rules, so the size of the file does not bound the indexes.
const MAX_ENTRIES: usize = 2_000_000;

pub type Reach = HostMap<Listing>;

pub struct Listing {
    pub site: Arc<Site>,
    pub pattern: HostPattern,
}

/// A role's services that have the same `hosts`. They share one index, so that many services on one
/// host cost no more than one service with many rules.
pub struct Site {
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
pub struct Sites<'a> {
    first: Option<&'a Site>,
    rest: Vec<&'a Site>,
}

impl<'a> FromIterator<&'a Site> for Sites<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Site>>(sites: I) -> Self {
        let mut all = Self::default();
        sites.into_iter().for_each(|site| match all.first {
            None => all.first = Some(site),
            Some(_) => all.rest.push(site),
        });
        all
    }
}

impl Sites<'_> {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Site> {
        self.first.iter().chain(&self.rest).map(|site| &**site)
    }

    pub fn read_bodies(&self) -> bool {
        self.iter().any(|site| site.reads_bodies)
    }
}

/// Records that a service of some role lists a host.
pub struct Claim {
    pub group: usize,
}

pub struct Builder<'a> {
    services: &'a [Arc<Service>],
    rules: &'a [Rule],
    /// For each service, its group and the positions of its rules.
    members: Vec<(usize, Vec<usize>)>,
    sites: HashMap<Vec<usize>, Arc<Site>>,
    reaches: HashMap<Vec<usize>, Arc<Reach>>,
    entries: usize,
}

impl<'a> Builder<'a> {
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
            sites: HashMap::new(),
            reaches: HashMap::new(),
            entries: 0,
        }
    }

    pub fn claims(&self) -> HostMap<Claim> {
        let mut claims = HostMap::default();
        for (group, services) in self.grouped(self.services) {
            for host in services.iter().take(1).flat_map(|first| &first.hosts) {
                claims.insert(&host.names, Claim { group });
            }
        }
        claims
    }

    pub fn reach(&mut self, services: &[Arc<Service>]) -> Result<Arc<Reach>, &'static str> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(reach) = self.reaches.get(&key) {
            return Ok(reach.clone());
        }
        let mut reach = Reach::default();
        for (group, services) in self.grouped(services) {
            let Some(site) = self.site(group, &services) else {
                continue;
            };
            self.entries += site.first.hosts.len();
            if self.entries > MAX_ENTRIES {
                return Err("its roles add up to more than 2,000,000 hosts and rules; \
                            let fewer roles differ by `params`");
            }
            for host in &site.first.hosts {
                let (site, pattern) = (site.clone(), host.clone());
                reach.insert(&host.names, Listing { site, pattern });
            }
        }
        Ok(self.reaches.entry(key).or_insert(Arc::new(reach)).clone())
    }

    fn site(&mut self, group: usize, services: &[&Arc<Service>]) -> Option<Arc<Site>> {
        let key: Vec<_> = services.iter().map(|service| service.index).collect();
        if let Some(site) = self.sites.get(&key) {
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
        let site = Arc::new(Site {
            group,
            first: Arc::clone(services.first()?),
            allow: of_kind(Kind::Allow),
            ask: of_kind(Kind::Ask),
            deny: of_kind(Kind::Deny),
            limited: index(&|rule| Some(&rule.limited.as_ref()?.when)),
            reads_bodies: all.any(Rule::reads_body),
        });
        Some(self.sites.entry(key).or_insert(site).clone())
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
