//! Proves that a push only adds commits to a ref.
//!
//! A commit's id is the hash of its text, which names its parents. So a chain of commits from the
//! new id to the old one is a proof, whoever supplies them and whatever else the pack holds.
//! `commits` takes commits out of packs, and `graph` looks for the chain.

mod commits;
mod delta;
mod graph;

use std::path::Path;
use std::sync::Arc;

use crate::common::Refusal;
use crate::protocols::git_ids::{FastForwards, ObjectId, RefUpdate};
use crate::scan::pack::{CorruptPack, PackReader};
use commits::CommitCollector;
use graph::Trace;

/// Its methods may take long, and block on the disk.
pub struct AncestryProof {
    commits: CommitCollector,
    pack: PackReader,
    id_length: usize,
    proven: FastForwards,
    open: Vec<RefUpdate>,
}

impl AncestryProof {
    /// Large amounts of commits go to a file in `folder`. `owner` is the sandbox's id.
    pub fn new(updates: Vec<RefUpdate>, folder: &Arc<Path>, owner: &str) -> Self {
        let id_length = updates.first().map_or(20, |it| it.new.as_bytes().len());
        Self {
            commits: CommitCollector::new(id_length, folder, owner),
            pack: PackReader::verifying(id_length),
            id_length,
            proven: FastForwards::default(),
            open: updates,
        }
    }

    /// Reads more of the push, or of the pack since `next_pack`.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let before = self.commits.graph.commit_count();
        self.pack.feed(bytes, |event| self.commits.visit(event))?;
        if self.commits.graph.commit_count() > before {
            for update in std::mem::take(&mut self.open) {
                match self.commits.graph.trace(update)? {
                    Trace::Found => self.proven.insert(update),
                    Trace::Lost(_) => self.open.push(update),
                }
            }
        }
        Ok(())
    }

    /// Fails unless the pack is complete.
    pub fn end_pack(&self) -> Result<(), Refusal> {
        Ok(self.pack.end()?)
    }

    pub fn next_pack(&mut self) {
        self.pack = PackReader::verifying(self.id_length);
        self.commits.next_pack();
    }

    /// The updates that have not been proved.
    pub fn open(&self) -> &[RefUpdate] {
        &self.open
    }

    /// The commits that the new id leads to, and that no pack so far had.
    pub fn missing_commits(&mut self, update: RefUpdate) -> Result<Vec<ObjectId>, Refusal> {
        Ok(match self.commits.graph.trace(update)? {
            Trace::Found => Vec::new(),
            Trace::Lost(missing) => missing,
        })
    }

    /// The bases of deltas in a thin pack that may be commits. Each call gives less likely ones.
    pub fn take_missing_bases(&mut self) -> Option<Vec<ObjectId>> {
        self.commits.take_missing_bases()
    }

    pub fn fast_forwards(&self) -> &FastForwards {
        &self.proven
    }
}

impl From<CorruptPack> for Refusal {
    fn from(CorruptPack(why): CorruptPack) -> Self {
        Self::UnreadableBody(format!("its git pack is corrupt: {why}").into())
    }
}

pub fn oversized(what: &str) -> Refusal {
    let why = format!("to prove it a fast-forward would take reading {what}; push it in parts");
    Refusal::BodyTooLarge(why.into())
}
