//! A map that finds the patterns covering a host, in one look-up per label or prefix length.

use std::collections::BTreeSet;

use foldhash::HashMap;
use ipnet::IpNet;

use super::pattern::{LabelPattern, NamePattern};
use crate::common::Host;

type NameTable<T> = HashMap<Box<str>, Vec<T>>;

#[derive(Clone)]
pub struct HostMap<T> {
    exact: NameTable<T>,
    one_label_under: NameTable<T>,
    any_under: NameTable<T>,
    label_under: NameTable<(LabelPattern, T)>,
    networks: HashMap<IpNet, Vec<T>>,
    prefix_lengths: BTreeSet<u8>,
    all: Vec<T>,
}

impl<T> Default for HostMap<T> {
    fn default() -> Self {
        Self {
            exact: NameTable::default(),
            one_label_under: NameTable::default(),
            any_under: NameTable::default(),
            label_under: NameTable::default(),
            networks: HashMap::default(),
            prefix_lengths: BTreeSet::new(),
            all: Vec::new(),
        }
    }
}

impl<T> HostMap<T> {
    pub fn insert(&mut self, names: &NamePattern, value: T) {
        let (table, host) = match names {
            NamePattern::Exact(host) => (&mut self.exact, host),
            NamePattern::OneLabelUnder(host) => (&mut self.one_label_under, host),
            NamePattern::AnyUnder(host) => (&mut self.any_under, host),
            NamePattern::All => return self.all.push(value),
            NamePattern::LabelUnder(label, host) => {
                let entry = self.label_under.entry(host.as_str().into());
                return entry.or_default().push((label.clone(), value));
            }
            NamePattern::Network(network) => {
                self.prefix_lengths.insert(network.prefix_len());
                return self.networks.entry(*network).or_default().push(value);
            }
        };
        let entry = table.entry(host.as_str().into());
        entry.or_insert_with(|| Vec::with_capacity(1)).push(value);
    }

    /// The values whose pattern covers `host`, a lone `**` aside.
    pub fn get<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a T> {
        let name = host.as_str();
        let exact = self.exact.get(name).into_iter().flatten();
        let has_wildcards = !self.one_label_under.is_empty() || !self.any_under.is_empty();
        let wildcards = self.wildcards(has_wildcards.then(|| parent(name)).flatten());
        let split = (!self.label_under.is_empty()).then(|| name.split_once('.'));
        let labels = split.flatten().into_iter().flat_map(|(first, domain)| {
            self.labels_under(domain, move |label| label.matches(first))
        });
        let networks = (host.ip().into_iter()).flat_map(|ip| self.networks_around(ip.into()));
        exact.chain(labels).chain(wildcards).chain(networks)
    }

    /// Every name that a pattern spells, and whether a wildcard stands before it.
    pub fn names(&self) -> impl Iterator<Item = (&str, bool)> {
        let under = self.one_label_under.keys().chain(self.any_under.keys());
        let under = under.chain(self.label_under.keys());
        let exact = self.exact.keys().map(|name| (&**name, false));
        exact.chain(under.map(|name| (&**name, true)))
    }

    /// Every wildcard inside a label, with the name after it.
    pub fn labels(&self) -> impl Iterator<Item = (&LabelPattern, &str)> {
        let domains = self.label_under.iter();
        domains.flat_map(|(domain, labels)| labels.iter().map(|(label, _)| (label, &**domain)))
    }

    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.networks.keys().copied()
    }

    /// The values under a lone `**`.
    pub fn catch_all(&self) -> &[T] {
        &self.all
    }

    /// Values whose pattern overlaps `names`. Of two overlapping patterns, at least one finds the
    /// other. A lone `**` yields to every other pattern, so it overlaps only itself.
    pub fn overlapping<'a>(
        &'a self,
        names: &'a NamePattern,
    ) -> Box<dyn Iterator<Item = &'a T> + 'a> {
        match names {
            NamePattern::Exact(host) => Box::new(self.get(host)),
            NamePattern::OneLabelUnder(host) | NamePattern::AnyUnder(host) => {
                Box::new(self.wildcards(Some(host.as_str())))
            }
            NamePattern::LabelUnder(label, host) => {
                let labels = self.labels_under(host.as_str(), |other| other.overlaps(label));
                Box::new(labels.chain(self.wildcards(Some(host.as_str()))))
            }
            NamePattern::Network(network) => Box::new(self.networks_around(*network)),
            NamePattern::All => Box::new(self.all.iter()),
        }
    }

    fn labels_under<'a>(
        &'a self,
        domain: &str,
        is_wanted: impl Fn(&LabelPattern) -> bool,
    ) -> impl Iterator<Item = &'a T> {
        let labels = self.label_under.get(domain).into_iter().flatten();
        labels.filter_map(move |(label, value)| is_wanted(label).then_some(value))
    }

    fn networks_around(&self, inner: IpNet) -> impl Iterator<Item = &T> {
        let outer = move |&length| IpNet::new(inner.addr(), length).ok();
        let outer = self
            .prefix_lengths
            .range(..=inner.prefix_len())
            .filter_map(outer);
        outer
            .filter_map(|it| self.networks.get(&it.trunc()))
            .flatten()
    }

    /// The wildcards that cover the names one label under `domain`.
    fn wildcards<'a>(&'a self, domain: Option<&str>) -> impl Iterator<Item = &'a T> {
        let near = domain.and_then(|domain| self.one_label_under.get(domain));
        let far = std::iter::successors(domain, |domain| parent(domain))
            .filter_map(|domain| self.any_under.get(domain));
        near.into_iter().chain(far).flatten()
    }
}

fn parent(name: &str) -> Option<&str> {
    Some(name.split_once('.')?.1)
}
