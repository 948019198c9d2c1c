//! The blocked hosts, as the store keeps them and as this process looks them up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::common::target::Host;
use crate::policy::{HostMap, Names};
use crate::store::Changes;

pub const KIND: &str = "block";

/// Stored under its `host`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Block {
    pub host: String,
    pub(super) operator: String,
    pub(super) created_at: String,
}

#[derive(Default)]
pub struct Blocks {
    pub listed: BTreeMap<String, Block>,
    hosts: HostMap<()>,
}

impl Blocks {
    pub fn covers(&self, host: &Host) -> bool {
        !self.listed.is_empty()
            && (self.hosts.get(host).next().is_some() || !self.hosts.catch_all().is_empty())
    }

    pub fn apply(&mut self, changes: Changes<Block>) {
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

    pub fn insert(&mut self, block: Block) {
        if !self.listed.contains_key(&block.host)
            && let Ok(names) = Names::parse(&block.host)
        {
            self.hosts.insert(&names, ());
        }
        self.listed.insert(block.host.clone(), block);
    }
}
