//! Which secrets can go to which hosts, and so must be masked in their responses.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::common::Host;
use crate::policy::{HostMap, NamePattern, Service};

/// The secrets of all services that list one name or wildcard, on any port or scheme.
pub type SecretSet = BTreeSet<Arc<str>>;

#[derive(Clone, Default)]
pub struct SecretSets {
    /// No two are equal, and none is empty.
    pub sets: Vec<SecretSet>,
    hosts: HostMap<usize>,
}

impl SecretSets {
    pub fn new(services: &[Arc<Service>]) -> Self {
        let mut by_names = HashMap::<&NamePattern, SecretSet>::new();
        for service in services {
            let Some(credential) = &service.credential else {
                continue;
            };
            for host in &service.hosts {
                let set = by_names.entry(&host.names).or_default();
                set.extend(credential.secrets().cloned());
            }
        }
        let (mut found, mut positions) = (Self::default(), HashMap::new());
        for (names, set) in &by_names {
            let position = *positions.entry(set).or_insert(found.sets.len());
            if position == found.sets.len() {
                found.sets.push(set.clone());
            }
            found.hosts.insert(names, position);
        }
        found
    }

    pub fn at(&self, host: &Host) -> impl Iterator<Item = usize> {
        self.hosts.get(host).copied()
    }
}
