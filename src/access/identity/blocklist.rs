//! The hosts that an operator has blocked for every sandbox, without a change of policy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::common::Host;
use crate::policy::{HostMap, NamePattern};
use crate::store::StoreChanges;

pub const KIND: &str = "block";

/// Stored under its `host`.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockedHost {
    pub host: String,
    pub(super) operator: String,
    pub(super) created_at: String,
}

#[derive(Default)]
pub struct Blocklist {
    pub listed: BTreeMap<String, BlockedHost>,
    hosts: HostMap<()>,
}

impl Blocklist {
    pub fn covers(&self, host: &Host) -> bool {
        !self.listed.is_empty()
            && (self.hosts.get(host).next().is_some() || !self.hosts.catch_all().is_empty())
    }

    pub fn apply(&mut self, changes: StoreChanges<BlockedHost>) {
        if changes.complete || !changes.deleted.is_empty() {
            let mut kept = std::mem::take(self).listed;
            for host in &changes.deleted {
                kept.remove(host);
            }
            let kept = kept.into_values().filter(|_| !changes.complete);
            kept.for_each(|block| self.insert(block));
        }
        for entry in changes.put {
            self.insert(entry.value);
        }
    }

    pub fn insert(&mut self, block: BlockedHost) {
        if !self.listed.contains_key(&block.host)
            && let Ok(names) = NamePattern::parse(&block.host)
        {
            self.hosts.insert(&names, ());
        }
        self.listed.insert(block.host.clone(), block);
    }
}
